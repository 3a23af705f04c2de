"""Targets that are read from a log's rows, as columns and functions are, when those are in shards."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data.log import Log, concatenate
from opegym_core.errors import OpegymError
from opegym_core.files.shards import ShardedLog
from opegym_core.policies.base import BasePolicy, Policy, described
from opegym_core.policies.named_columns import from_columns
from opegym_core.policies.replay import replay
from opegym_core.policies.rules import of_the_table, read_function
from opegym_evaluators.data.partwise import partwise

_EPISODES_TRIED = 32
_RULE_ON_SHARDS = (
    "The target is the result of the rule, which was called on each shard and must not compare "
    "rows."
)


def from_shards(given: object, log: ShardedLog) -> BasePolicy | None:
    """Return the policy for columns or a function. Columns and rules are read anew from each part."""
    if callable(given):
        return _from_function(given, cross_section(log))
    if log.info.from_table and isinstance(given, str | list | tuple | Mapping):
        example = from_columns(given, log.parts[0].load())
        if example is not None:
            return partwise(partial(_on_part, from_columns, given), example)
    return None


def cross_section(log: ShardedLog) -> Log:
    """Return episodes from the start, middle and end, since one part may hold a single day."""
    places = sorted({0, len(log.parts) // 2, len(log.parts) - 1})
    return concatenate([log.parts[place].load()[:: len(places)] for place in places])


def _from_function(given: object, rows: Log) -> BasePolicy | None:
    if (function := read_function(given, rows)) is None:
        return None
    if not function.is_rule_of_the_table:
        return function.policy
    _require_row_by_row(given, function.policy, rows)
    policy = partwise(partial(_on_part, of_the_table, given), function.policy)
    return described(policy, _RULE_ON_SHARDS)


def _on_part(read: Callable[[Any, Log], BasePolicy | None], given: object, log: Log) -> BasePolicy:
    try:
        policy = read(given, log)
    except OpegymError as error:
        raise OpegymError(f"In one part of the shards: {error}") from error
    if policy is None:
        raise OpegymError(f"Some of the shards lack the target's columns {given!r}.")
    return policy


def _require_row_by_row(rule: Any, whole: BasePolicy, log: Log) -> None:
    """A rule that takes a column's mean or rank would be another policy in each part."""
    singles = np.unique(np.linspace(0, len(log) - 1, _EPISODES_TRIED).astype(np.int64))
    for episodes in (slice(None, None, 2), *singles[:, None]):
        some = log[episodes]
        if not np.allclose(
            _answers(whole, some), _answers(_on_part(of_the_table, rule, some), some)
        ):
            raise OpegymError(
                "The policy function's answer for a row depends on the other rows, as it does if it "
                "takes a column's mean, and shards are read one at a time. Put such numbers into the "
                "function, or its result into a column, or open the log with read_log."
            )


def _answers(policy: BasePolicy, log: Log) -> Array:
    """Return what tells two targets apart on a log's rows."""
    rng, found = np.random.default_rng(0), []
    for rows, situations in replay(policy, log):
        found.append(policy.draw_actions(situations, rng).ravel())
        if isinstance(policy, Policy):
            found.append(policy.action_probability(situations, log.action[rows]))
    return np.concatenate(found)

"""From whatever a user gives as the target of an evaluation to a core policy."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from opegym_agents.resolve import named_for, resolve
from opegym_core.arrays import Array
from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import number_in
from opegym_core.policies.base import BasePolicy, Policy, described
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.masks import limited_by_masks
from opegym_core.policies.named_columns import from_columns
from opegym_core.policies.replay import replay
from opegym_core.policies.row_arrays import from_row_arrays
from opegym_core.policies.rules import RULE_OF_THE_TABLE, from_function, of_the_table
from opegym_envs import ENVIRONMENTS

if TYPE_CHECKING:
    from opegym_core.files.shards import ShardedLog

_EPISODES_TRIED = 32


def target_policy(log: "Log | ShardedLog", given: object) -> BasePolicy:
    """Return the core policy for anything that `evaluate` accepts."""
    if not isinstance(log, Log):
        return _for_shards(log, given)
    for read in (from_columns, from_row_arrays, from_function):
        if (policy := read(given, log)) is not None:
            return limited_by_masks(policy, log)
    policy = _without_rows(given, log.info, log)
    if isinstance(policy, LearnedPolicy):
        policy = policy._noting(log.info.observation_space.decode(log.observation))
    return limited_by_masks(policy, log)


def _for_shards(log: "ShardedLog", given: object) -> BasePolicy:
    """Columns and rules over a table are read from each part. The first shows which form it is."""
    from opegym_evaluators.sample.partwise import partwise

    names_columns = log.info.from_table and isinstance(given, str | list | tuple | Mapping)
    if not (log.parts and (names_columns or callable(given))):
        return _without_rows(given, log.info, None)
    first = log.parts[0].load()
    if (example := from_columns(given, first)) is not None:
        return partwise(partial(_on_part, from_columns, given), example)
    if (example := from_function(given, first)) is None:
        return _without_rows(given, log.info, None)
    if RULE_OF_THE_TABLE not in example.description:
        return example
    _require_row_by_row(given, example, first)
    words = "The target is the result of the rule, which was called on each shard and must not compare rows."
    return described(partwise(partial(_on_part, of_the_table, given), example), words)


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


def _without_rows(given: object, info: LogInfo, log: Log | None) -> BasePolicy:
    """Return the policy for a form that says what to do for any observation."""
    is_name = isinstance(given, str) and given != "uniform" and number_in(given) is None
    if not is_name or info.environment not in ENVIRONMENTS:
        return resolve(given, info, log)
    named = named_policy(info, str(given))
    policy = copy.copy(resolve(named, info, log))  # The environment may share its own.
    remark = policy.description if isinstance(named, BasePolicy) else ""
    return described(policy, f"The target is the environment's policy {given!r}. {remark}".strip())


def named_policy(info: LogInfo, name: str) -> object:
    # Only our own ids are made: a foreign one could import any module that a file names.
    if info.environment not in ENVIRONMENTS or info.environment_keywords is None:
        raise OpegymError(
            f"Unknown policy {name!r}. This log names no environment with policies of its own, so "
            "give 'uniform' or the policy itself."
        )
    return named_for(info, gym.make(info.environment, **info.environment_keywords), name)

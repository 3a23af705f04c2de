"""Targets that are read from a log's rows, as columns and rules are, when those are in shards."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_core.data.log import Log, concatenate
from opegym_core.errors import OpegymError
from opegym_core.files.given_policy import from_columns, from_row_arrays
from opegym_core.files.shards import ShardedLog
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, described
from opegym_core.policies.columns import ColumnPolicy, as_table, by_row, can_tabulate
from opegym_core.policies.masks import leaves_masks, limited
from opegym_core.policies.replay import replay
from opegym_core.policies.row_forms import has_each_row, positions
from opegym_core.policies.rules import Function, from_function, from_rule
from opegym_core.progress import progress
from opegym_evaluators.data.estimand import Partwise

_Reader = Callable[[Any, Log], BasePolicy | None]
_EPISODES_TRIED = 32
_RULE_ON_SHARDS = (
    "The target is the result of the rule, which was called on each shard and must not compare "
    "rows."
)


class OnShards:
    """What a target needs from the rows of a log in shards."""

    def __init__(self, log: ShardedLog) -> None:
        self._log, self._parts, self.has_masks = log, log.parts, log.has_masks

    def examples(self) -> Log:
        """Return episodes from the start, middle and end, since one shard may hold a single day."""
        chosen = sorted({0, len(self._parts) // 2, len(self._parts) - 1})
        return concatenate([self._parts[number].load()[:: len(chosen)] for number in chosen])

    def from_columns(self, given: object) -> BasePolicy | None:
        """Return the policy for the names of columns, or None if the text names none."""
        if not self._log.info.from_table or not self._parts:
            return None
        example = from_columns(given, self._parts[0].load())
        return example and self._batch_by_batch(from_columns, given, example)

    def from_function(self, function: Function) -> BasePolicy:
        """Return the policy for a function of one observation, or a rule that decides each row alone."""
        rows = self.examples()
        policy = from_function(function, rows)
        if by_row(policy) is None:
            return policy
        singles = np.unique(np.linspace(0, len(rows) - 1, _EPISODES_TRIED).astype(np.int64))
        for episodes in (slice(None, None, 2), *singles[:, None]):
            some = rows[episodes]
            alone = _on_batch(from_rule, function, type(policy), "", some)
            if not np.allclose(_behaviour(policy, some), _behaviour(alone, some), equal_nan=True):
                raise OpegymError(
                    "The policy function's answer for a row depends on the other rows, as it does "
                    "if it takes a column's mean, and shards are read one at a time. Put such numbers "
                    "into the function, or its result into a column, or open the log with read_log."
                )
        return self._batch_by_batch(from_rule, function, described(policy, _RULE_ON_SHARDS))

    def _batch_by_batch(self, reader: _Reader, given: object, example: BasePolicy) -> BasePolicy:
        """Return a table if the target follows a discrete observation, or else read each batch anew."""
        read = partial(_on_batch, reader, given, type(example), example.description)
        if not isinstance(example, Policy) or not can_tabulate(self._log.info, steps=0):
            return Partwise(read)
        known: list[
            Log
        ] = []  # An episode for each observation so far, which later ones must match.
        for part in progress(self._parts, "Reading the target"):
            rows = concatenate([*known, part.load()])
            if isinstance(table := as_table(read(rows), rows), ColumnPolicy):
                return Partwise(read)
            index = spaces.to_index(rows.info.observation_space, rows.observation)
            firsts = np.unique(index, return_index=True)[1]
            known = [rows[np.unique(rows.episode[firsts])]]
        return table

    def from_row_arrays(self, given: Any) -> BasePolicy | None:
        """Return the policy for values by row, which it matches to the log without its wide columns."""
        info, narrow = self._log.info, []
        if info.counted_rows and has_each_row(given, info.counted_rows):
            example = from_row_arrays(given, self._parts[0].load())
            return example and self._batch_by_batch(from_row_arrays, given, example)
        if not self._parts or not has_each_row(given, self._log.steps):
            return None
        for part in progress(self._parts, "Matching the target's rows"):
            rows, extras = dataclasses.replace(part.read(), info=info), None
            if getattr(given, "ndim", 1) == 3 and spaces.is_finite(info.action_space):
                extras = pa.table({"position": positions(rows, given.shape[2])})
            rows = dataclasses.replace(rows, extras=extras, role_columns=None, action_mask=None)
            if not spaces.is_finite(info.observation_space):  # No table could be made of it.
                blank, final = np.empty((rows.steps, 0)), np.empty((len(rows), 0))
                unseen = dataclasses.replace(info, observation_space=spaces.Box((0,)))
                rows = dataclasses.replace(
                    rows, info=unseen, observation=blank, final_observation=final
                )
            narrow.append(rows)
        policy = from_row_arrays(given, rows := concatenate(narrow))
        return policy and as_table(policy, rows)

    def within_masks(self, policy: BasePolicy) -> BasePolicy:
        """Return the target limited to the allowed actions, if it leaves them in any shard."""
        batches = (part.load() for part in progress(self._parts, "Reading the masks"))
        read: Any = policy.read if isinstance(policy, Partwise) else lambda _: policy
        if not leaves_masks((read(rows), rows) for rows in batches):
            return policy
        return (
            limited(policy) if isinstance(policy, Policy) else Partwise(partial(_limited_on, read))
        )


def _behaviour(policy: BasePolicy, log: Log) -> FloatArray:
    """Return what tells two targets apart: the logged actions' probabilities, and some draws."""
    rng, found = np.random.default_rng(0), []
    for rows, situations in replay(policy, log):
        found.append(policy.action_probability(situations, log.action[rows]))
        if isinstance(policy, Policy | ContinuousPolicy):
            found.append(policy.draw_actions(situations, rng).ravel())
    return np.concatenate(found)


def _on_batch(reader: _Reader, given: object, kind: type, description: str, log: Log) -> BasePolicy:
    try:
        policy = reader(given, log)
    except OpegymError as error:
        raise OpegymError(f"In one part of the shards: {error}") from error
    if policy is None:
        raise OpegymError(f"Some of the shards lack the target's columns {given!r}.")
    if type(policy) is not kind:
        raise OpegymError("The rule must return the same kind of result for every shard.")
    return described(policy, description)


def _limited_on(read: Callable[[Log], Policy], log: Log) -> Policy:
    return limited(read(log))

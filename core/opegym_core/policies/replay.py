"""Leading a policy through a log's episodes, as if it had taken the logged actions."""

import math
from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data.log import Log, source_rows
from opegym_core.policies.base import BasePolicy, Policy, Situations

_ROWS_AT_ONCE = 16_384
# 16 MB of probabilities, of which a policy and its checks make a few copies.
_ENTRIES_AT_ONCE = 2**21
# With fewer rows than this, a policy that builds no rows spends its time on calls.
_FEWEST_WITHOUT_ROWS = 256


def row_blocks(log: Log) -> Iterator[IntArray]:
    """Yield the log's rows in blocks small enough for a row over all actions on each."""
    size = _dense_size(log)
    for start in range(0, log.steps, size):
        yield np.arange(start, min(start + size, log.steps))


def _dense_size(log: Log) -> int:
    actions = math.prod(log.info.action_space.counts or ())
    return min(max(_ENTRIES_AT_ONCE // actions, 1), _ROWS_AT_ONCE)


def _block_size(policy: BasePolicy, log: Log, dense: bool) -> int:
    if not isinstance(policy, Policy):
        return _ROWS_AT_ONCE
    if dense or policy.builds_rows:
        return _dense_size(log)
    return max(_dense_size(log), _FEWEST_WITHOUT_ROWS)


def situations_on(log: Log, rows: IntArray, memory: Array) -> Situations:
    """Return the situations on some rows, for a policy with this memory of each."""
    observation = log.info.observation_space.decode(log.observation[rows])
    allowed = None if log.action_mask is None else log.action_mask[rows]
    return Situations(
        observation, log.step[rows], memory, log.info.action_space, allowed, (log, rows)
    )


def replay(
    policy: BasePolicy, log: Log, dense: bool = False
) -> Iterator[tuple[IntArray, Situations]]:
    """Yield rows of the log and the policy's situations there, until each row has had its turn.

    `dense` says that the caller will ask for rows over all actions, which may need smaller blocks.
    """
    actions, size = log.info.action_space, _block_size(policy, log, dense)

    if not policy.has_memory:
        for start in range(0, log.steps, size):
            rows = np.arange(start, min(start + size, log.steps))
            yield rows, situations_on(log, rows, policy.initial_memory(len(rows)))
        return
    memory = policy.initial_memory(len(log))
    for running in log.rows_by_step():
        following = []
        for start in range(0, len(running), size):
            rows = running[start : start + size]
            situations = situations_on(log, rows, memory[start : start + len(rows)])
            yield rows, situations
            action = actions.decode(log.action[rows])
            following.append(policy.remember(situations.memory, situations.observation, action))
        memory = np.concatenate(following)


def table_rows(log: Log) -> IntArray:
    """Return each row's position in the user's table. A collected log is its own table."""
    if log.table_row is not None:
        return log.table_row
    return source_rows(log) if log.info.from_table else np.arange(log.steps)


def table_ranks(log: Log) -> IntArray:
    """Return each row's rank once the log's rows are put in the table's order."""
    ranks = np.empty(log.steps, dtype=np.int64)
    ranks[np.argsort(table_rows(log), kind="stable")] = np.arange(log.steps)
    return ranks


def first_in_table(log: Log, flagged: BoolArray) -> tuple[int, str]:
    """Return the flagged row of the log that comes first in the table, and its name there."""
    rows, positions = np.flatnonzero(flagged), table_rows(log)
    row = int(rows[positions[rows].argmin()])
    return row, f"row {positions[row]} (from 0)"

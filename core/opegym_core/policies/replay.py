"""Leading a policy through a log's episodes, as if it had taken the logged actions."""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import Array, IntArray
from opegym_core.data.log import Log
from opegym_core.policies.base import BasePolicy, Situations

_ROWS_AT_ONCE = 16_384


def row_blocks(log: Log) -> Iterator[IntArray]:
    """Yield the log's rows in blocks small enough for a row over all actions on each."""
    for start in range(0, log.steps, _ROWS_AT_ONCE):
        yield np.arange(start, min(start + _ROWS_AT_ONCE, log.steps))


def replay(policy: BasePolicy, log: Log) -> Iterator[tuple[IntArray, Situations]]:
    """Yield rows of the log and the policy's situations there, until each row has had its turn."""
    actions = log.info.action_space

    def situations_on(rows: IntArray, memory: Array) -> Situations:
        observation = log.info.observation_space.decode(log.observation[rows])
        allowed = None if log.action_mask is None else log.action_mask[rows]
        return Situations(observation, log.step[rows], memory, actions, allowed, (log, rows))

    if not policy.has_memory:
        for rows in row_blocks(log):
            yield rows, situations_on(rows, policy.initial_memory(len(rows)))
        return
    memory = policy.initial_memory(len(log))
    for rows in log.rows_by_step():
        situations = situations_on(rows, memory[: len(rows)])
        yield rows, situations
        action = actions.decode(log.action[rows])
        memory = np.asarray(policy.remember(situations.memory, situations.observation, action))

"""A log with discrete observations and actions, as small whole numbers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opegym_core import spaces
from opegym_core.arrays import FloatArray, IntArray, renumber
from opegym_core.log import Log

UNKNOWN = -1
_FEW_REWARDS = 12


@dataclass(frozen=True)
class Cells:
    """Each row's state, action and outcome. States number only the observations that occur.

    An outcome is the next state, `states` for an ending, or UNKNOWN. An ending at the horizon
    is UNKNOWN: it is the clock, and says nothing of the dynamics.
    """

    log: Log
    index: IntArray  # Each state's number in the observation space.
    state: IntArray
    action: IntArray
    outcome: IntArray
    actions: int

    @property
    def states(self) -> int:
        return len(self.index)

    @cached_property
    def pair(self) -> IntArray:
        """Each row's (state, action) as one number."""
        return self.state * self.actions + self.action

    @cached_property
    def reward_class(self) -> IntArray:
        return reward_classes(self.log.reward)


def number_cells(log: Log, horizon: int | None) -> Cells:
    """Return the cells of a log whose spaces are finite."""
    space = log.info.observation_space
    at_horizon = log.lengths == horizon
    continues = ~log.finished & log.final_known & ~at_horizon
    seen = [
        spaces.to_index(space, rows) for rows in (log.observation, log.final_observation[continues])
    ]
    index, numbers = renumber(np.concatenate(seen))
    state = numbers[: log.steps]
    last = np.where(log.finished & ~at_horizon, len(index), UNKNOWN)
    last[continues] = numbers[log.steps :]
    outcome = np.roll(state, -1)
    outcome[log.last_rows] = last
    actions = log.info.action_space
    return Cells(
        log, index, state, spaces.to_index(actions, log.action), outcome, spaces.size(actions)
    )


def few_values(reward: FloatArray) -> FloatArray | None:
    """Return the distinct rewards if they are few enough to treat as categories."""
    if len(np.unique(reward[:1000])) > _FEW_REWARDS:
        return None
    values = np.unique(reward)
    return values if len(values) <= _FEW_REWARDS else None


def reward_classes(reward: FloatArray) -> IntArray:
    """Number the rewards by value if they take few, and otherwise by tercile."""
    values = few_values(reward)
    return np.searchsorted(
        np.quantile(reward, [1 / 3, 2 / 3]) if values is None else values, reward
    )


def combine(*keys: IntArray) -> IntArray:
    """Return one small number for each distinct combination of keys, which may be -1 or more."""
    combined = keys[0] + 1
    for key in keys[1:]:
        combined = renumber(combined * (key.max(initial=0) + 2) + key + 1)[1]
    return combined

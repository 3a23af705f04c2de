"""A log with discrete observations and actions, as small whole numbers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, renumber
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_evaluators.data.count_table import CountTable, places

UNKNOWN = -1
_FEW_REWARDS = 12
_SAMPLED_STEPS = 200_000


@dataclass(frozen=True)
class Numbering:
    """The numbers that all batches of a log share. States number only the observations that occur."""

    index: IntArray  # Each state's number in the observation space.
    actions: int
    priors: IntArray  # The prior observations that occur.
    reward_values: FloatArray | None  # If they are few enough to treat as categories.
    reward_sample: FloatArray

    @property
    def states(self) -> int:
        return len(self.index)

    @cached_property
    def reward_edges(self) -> FloatArray:
        """Rewards are classed by value if they take few, and otherwise by tercile."""
        values = self.reward_values
        return np.quantile(self.reward_sample, [1 / 3, 2 / 3]) if values is None else values


class Occurring(NamedTuple):
    """What one batch of a log contributes to the numbering."""

    observations: CountTable
    priors: CountTable
    reward_values: list[FloatArray | None]
    reward_samples: list[FloatArray]

    def numbering(self, actions: int) -> Numbering:
        few = [values for values in self.reward_values if values is not None]
        all_few = len(few) == len(self.reward_values)
        values = few_values(np.concatenate(few)) if all_few else None
        data = np.concatenate(self.reward_samples)
        return Numbering(self.observations.keys[0], actions, self.priors.keys[0], values, data)


def occurring(log: Log, horizon: int | None, first_episode: int, all_steps: float) -> Occurring:
    stride = math.ceil(all_steps / _SAMPLED_STEPS)
    sampled = log.rows_of(np.arange(-first_episode % stride, len(log), stride))
    observations = renumber(_observed(log, horizon)[0])[0]
    priors = np.arange(0) if log.prior_observation is None else log.prior_observation
    return Occurring(
        CountTable.of([observations]),
        CountTable.of([priors]),
        [few_values(log.reward)],
        [log.reward[sampled]],
    )


def _observed(log: Log, horizon: int | None) -> tuple[IntArray, BoolArray]:
    """Return each row's observation, then the last of each episode that would go on, and which do."""
    continues = ~log.finished & log.final_known & (log.lengths != horizon)
    rows = (log.observation, log.final_observation[continues])
    return np.concatenate([spaces.to_index(log.info.observation_space, x) for x in rows]), continues


class Cells:
    """Each row's state, action and outcome.

    An outcome is the next state, `states` for an ending, or UNKNOWN. An ending at the horizon
    is UNKNOWN: it is the clock, and says nothing of the dynamics. So is that of the `cut` rows,
    whose episodes went on to a state that the log omits. They still show that no ending came, so
    a model that leaves them out ends episodes too soon.
    """

    def __init__(self, log: Log, numbering: Numbering, horizon: int | None) -> None:
        self.log, self._numbering = log, numbering
        self.index, self.states, self.actions = numbering.index, numbering.states, numbering.actions
        seen, continues = _observed(log, horizon)
        numbers = places(numbering.index, seen)
        self.state = numbers[: log.steps]
        self.action = spaces.to_index(log.info.action_space, log.action)
        last = np.where(log.finished & (log.lengths != horizon), self.states, UNKNOWN)
        last[continues] = numbers[log.steps :]
        self.outcome = np.roll(self.state, -1)
        self.outcome[log.last_rows] = last
        self.cut = log.last_rows[(last == UNKNOWN) & (log.lengths != horizon)]

    @cached_property
    def pair(self) -> IntArray:
        """Each row's (state, action) as one number."""
        return self.state * self.actions + self.action

    @cached_property
    def reward_class(self) -> IntArray:
        return np.searchsorted(self._numbering.reward_edges, self.log.reward)


def few_values(reward: FloatArray) -> FloatArray | None:
    """Return the distinct rewards if they are few enough to treat as categories."""
    if len(np.unique(reward[:1000])) > _FEW_REWARDS:
        return None
    values = np.unique(reward)
    return values if len(values) <= _FEW_REWARDS else None

"""A log with discrete observations and actions, as small whole numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, renumber
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_evaluators.merging import Tally, combine, places

if TYPE_CHECKING:
    from opegym_evaluators.evidence import Evidence

UNKNOWN = -1
_FEW_REWARDS = 12
_SAMPLED_STEPS = 200_000


@dataclass(frozen=True)
class Numbering:
    """The numbers that all parts of a log share. States number only the observations that occur."""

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


def number_log(evidence: "Evidence") -> Numbering:
    seen, priors, values, sample = evidence.total(_occurring)
    few = [some for some in values if some is not None]
    return Numbering(
        seen.keys[0],
        spaces.size(evidence.info.action_space),
        priors.keys[0],
        few_values(np.concatenate(few)) if len(few) == len(values) else None,
        np.concatenate(sample),
    )


def _occurring(part: "Evidence") -> tuple[Tally, Tally, list[FloatArray | None], list[FloatArray]]:
    log, stride = part.log, -(-part.steps // _SAMPLED_STEPS)
    sampled = log.rows_of(np.arange(-part.first_episode % stride, len(log), stride))
    priors = np.arange(0) if log.prior_observation is None else log.prior_observation
    return (
        Tally.of([renumber(_observed(log, part.horizon)[0])[0]]),
        Tally.of([priors]),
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
    is UNKNOWN: it is the clock, and says nothing of the dynamics.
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

    @cached_property
    def pair(self) -> IntArray:
        """Each row's (state, action) as one number."""
        return self.state * self.actions + self.action

    @cached_property
    def reward_class(self) -> IntArray:
        return np.searchsorted(self._numbering.reward_edges, self.log.reward)


class Visits:
    """An entry for each (step, state, action) that occurs. A situation is a (step, state)."""

    def __init__(self, evidence: "Evidence") -> None:
        self.tally = evidence.total(_visits)
        self.step, self.state, self.action = self.tally.keys
        self.rows, self.finished_rows, self.rewards = self.tally.sums
        self.situation = combine(self.step, self.state)


def _visits(part: "Evidence") -> Tally:
    log, cells = part.log, part.cells
    return Tally.of((log.step, cells.state, cells.action), log.finished[log.episode], log.reward)


def few_values(reward: FloatArray) -> FloatArray | None:
    """Return the distinct rewards if they are few enough to treat as categories."""
    if len(np.unique(reward[:1000])) > _FEW_REWARDS:
        return None
    values = np.unique(reward)
    return values if len(values) <= _FEW_REWARDS else None

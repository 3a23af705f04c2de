"""Watching rollouts for the step at which each leaves the log's region."""

import numpy as np

from opegym_core.arrays import IntArray
from opegym_evaluators.nuisance.simulator.region import Region
from opegym_evaluators.nuisance.simulator.rollouts import Visits


class Watch:
    """Makes the quick tests at every step, since one brief exit can decide an episode.

    Finding neighbours is slow, so it keeps for that test only each rollout's rarest action.
    """

    def __init__(self, region: Region, rollouts: int, gamma: float) -> None:
        self._region, self._gamma = region, gamma
        self._left_at = np.full(rollouts, np.iinfo(np.int64).max)
        self._rarity = np.full(rollouts, -np.inf)
        self._rarest: Visits | None = None
        self._steps = self._improbable_steps = 0.0

    def see(self, now: Visits) -> None:
        """Take in one step of the rollouts that are running, which at first is all of them."""
        self.mark(now.select(~self._region.in_range(now.observation, now.action, now.step)))
        rarity = self._region.rarity(now.observation, now.action)
        discount = self._gamma ** int(now.step[0])
        self._steps += discount * len(rarity)
        self._improbable_steps += discount * int((rarity > 1).sum())

        rarer = rarity > self._rarity[now.rollout]
        self._rarity[now.rollout[rarer]] = rarity[rarer]
        if self._rarest is None:
            self._rarest = Visits(*(column.copy() for column in now))
        for kept, column in zip(self._rarest, now, strict=True):
            kept[now.rollout[rarer]] = column[rarer]

    def mark(self, outside: Visits) -> None:
        np.minimum.at(self._left_at, outside.rollout, outside.step)

    @property
    def improbable_share(self) -> float:
        """The discounted share of steps with an action that the logger all but never took there."""
        return self._improbable_steps / self._steps

    def exits(self, followed: IntArray) -> IntArray:
        """Return the first step at which each of some rollouts was outside, or a huge number."""
        assert self._rarest is not None
        rarest = self._rarest.select(followed)
        inside, _ = self._region.locate(rarest.observation, rarest.action, rarest.step)
        self.mark(rarest.select(~inside))
        return self._left_at[followed]

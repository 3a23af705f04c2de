"""The returns that are possible, and the logger's own."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, outside
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_evaluators.data.clusters import mean_and_influence
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.options import Options
from opegym_evaluators.results import Interval


class Limit(NamedTuple):
    """One end of the returns, and what it takes on trust."""

    value: float
    assumes: tuple[str, ...]


class ReturnRange:
    """The range of one step's `rewards`, and of the `possible` returns over so many `steps`."""

    def __init__(self, data: Batch, options: Options) -> None:
        self._data, self._gamma = data, options.gamma
        declared = options.reward_range or data.info.reward_range
        least, most = observed = data.summary.rewards
        low, high = declared or observed
        if (beyond := outside(np.array(observed), low, high)).any():
            raise OpegymError(
                f"The log has a reward of {least if beyond[0] else most:.9g}, outside the "
                f"declared reward_range ({low:g}, {high:g})."
            )
        self.is_declared = declared is not None
        self.rewards = Interval(min(low, least), max(high, most))  # Wider only by rounding.
        self.steps = data.horizon or data.summary.longest
        worst, best = self.remaining(np.zeros(1, dtype=np.int64))
        self.possible = Interval(float(worst[0]), float(best[0]))

    @property
    def floor(self) -> Limit:
        """The least that any policy can earn. See `ceiling`."""
        once = self._data.summary.loses_only_at_the_end
        return self._limit(self.rewards.low, -1, once)

    @property
    def ceiling(self) -> Limit:
        """The most that any policy can earn.

        Unlike `possible`, it counts a prize for finishing once even if other steps have costs, and
        it does not take the longest logged episode for a horizon, so it may be infinite.
        """
        once = self._data.summary.gains_only_at_the_end
        return self._limit(self.rewards.high, 1, once)

    def _limit(self, reward: float, sign: int, only_at_the_end: bool) -> Limit:
        horizon, gamma = self._data.horizon, self._gamma
        if sign * reward <= 0:  # Each further step only moves the return away from this end.
            return Limit(reward, self._assumed_rewards)
        if only_at_the_end:
            side = "more" if sign > 0 else "less"
            once = f"Only an episode's last step pays {side} than 0, as in the log."
            return Limit(reward, (*self._assumed_rewards, once))
        steps = horizon or math.inf
        span = steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma)
        assumed_horizon = self._assumed_horizon if horizon else ()
        return Limit(reward * span, (*self._assumed_rewards, *assumed_horizon))

    def remaining(self, step: Array) -> tuple[FloatArray, FloatArray]:
        """Return the least and most that can be earned from each step on, discounted to that step."""
        if self._data.summary.pays_only_at_the_end:
            low, high = self.rewards
            return np.full(step.shape, min(low, 0.0)), np.full(step.shape, max(high, 0.0))
        return self._over(np.maximum(self.steps - step, 1))

    @cached_property
    def extremes(self) -> FloatArray:
        """`remaining` as two rows if any step may pay, with a last column of zeros."""
        return np.column_stack([self._over(np.arange(self.steps, 0, -1)), np.zeros(2)])

    def _over(self, left: Array) -> tuple[FloatArray, FloatArray]:
        (low, high), gamma = self.rewards, self._gamma
        span = left if gamma == 1 else (1 - gamma**left) / (1 - gamma)
        # The target may end episodes sooner than the logger ever did.
        return np.minimum(low, low * span), np.maximum(high, high * span)

    @property
    def assumes(self) -> tuple[str, ...]:
        """What `possible` takes on trust."""
        if self._data.summary.pays_only_at_the_end:
            return (*self._assumed_rewards, "Only an episode's last step pays, as in the log.")
        return (*self._assumed_rewards, *self._assumed_horizon)

    @property
    def _assumed_rewards(self) -> tuple[str, ...]:
        if self.is_declared:
            return ()
        return (f"Rewards stay within the observed range, {self.rewards}.",)

    @property
    def _assumed_horizon(self) -> tuple[str, ...]:
        if self._data.info.horizon is not None:
            return ()
        steps = f"{self.steps:,} step{'s' * (self.steps > 1)}"
        return (f"No episode outlasts the longest in the log, {steps}.",)

    @property
    def assumes_of_episodes(self) -> tuple[str, ...]:
        """What a bound that follows the logged episodes to their ends takes on trust."""
        found = [*self._assumed_horizon]
        if self._data.ends_early:
            found.append("An episode that the log shows as ended was not merely cut off.")
        if self.steps > 1:
            found.append(
                "No episode was left out of the log for how it went, or for still running."
            )
        return tuple(found)


def logged_returns(data: Batch, gamma: float) -> tuple[float, FloatArray]:
    """Return the mean return of the episodes that are known whole, and its influence terms."""
    return mean_and_influence(*data.sum(_returns, gamma))


def _returns(part: Batch, gamma: float) -> tuple[FloatArray, FloatArray]:
    members = part.analysis_weights
    if part.is_censored:
        members = members * ~np.logical_or.reduceat(part.incomplete, part.log.first_rows)
    returns = discounted_sums(part.log, part.log.reward, gamma)
    return part.clusters.sums(members * returns), part.clusters.sums(members)


def discounted_sums(log: Log, by_row: FloatArray, gamma: float) -> FloatArray:
    """Return each episode's Σ γ^t x_t, whether or not it finished."""
    return np.add.reduceat(by_row if gamma == 1 else by_row * gamma**log.step, log.first_rows)

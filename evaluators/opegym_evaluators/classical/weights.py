"""Importance weights over episodes of any lengths, without padding, underflow or overflow."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.log import Log

# Far above any usable weight, and low enough that squares stay finite.
_LARGEST_LOG_WEIGHT = 300.0


@dataclass(frozen=True)
class Terms:
    """A weighted estimate, with each episode's influence and each row's part in that."""

    value: float
    influence: FloatArray
    by_row: FloatArray


def running_sum(log: Log, values: FloatArray) -> FloatArray:
    """Return cumulative sums that restart with each episode."""
    restarting = values.copy()
    restarting[log.first_rows[1:]] -= np.add.reduceat(values, log.first_rows)[:-1]
    sums = np.cumsum(restarting)
    # Rounding leaks from one episode into the next, so each takes its own leak back out.
    return np.asarray(sums - (sums - values)[log.first_rows][log.episode])


class Weights:
    """w_t = ρ_0 … ρ_t for each row of a log of finished episodes, held as logarithms."""

    def __init__(self, log: Log, ratios: FloatArray, clip: float | None = None) -> None:
        self.log = log
        zero = ratios == 0
        self.logs = running_sum(log, np.log(np.where(zero, 1.0, np.minimum(ratios, 1e300))))
        if zero.any():
            self.logs[running_sum(log, zero.astype(np.float64)) > 0.5] = -np.inf
        if clip is not None:
            np.minimum(self.logs, np.log(clip), out=self.logs)

    @cached_property
    def values(self) -> FloatArray:
        return np.exp(np.minimum(self.logs, _LARGEST_LOG_WEIGHT))

    def _by_episode(self, rows: FloatArray) -> FloatArray:
        return np.add.reduceat(rows, self.log.first_rows)

    def _on_last_rows(self, by_episode: FloatArray) -> FloatArray:
        rows = np.zeros(self.log.steps)
        rows[self.log.last_rows] = by_episode
        return rows

    def _mean(self, rows: FloatArray) -> Terms:
        count = len(self.log)
        returns = self._by_episode(rows)
        return Terms(float(returns.mean()), (returns - returns.mean()) / count, rows / count)

    def whole_episode(self, payoff: FloatArray) -> Terms:
        """Return the mean of w_last · Σ payoff_t."""
        return self._mean(
            self._on_last_rows(self.values[self.log.last_rows] * self._by_episode(payoff))
        )

    def per_decision(self, payoff: FloatArray) -> Terms:
        """Return the mean of Σ w_t · payoff_t."""
        return self._mean(self.values * payoff)

    def normalised_whole_episode(self, payoff: FloatArray) -> Terms:
        """Return Σ w_last · Σ payoff_t / Σ w_last."""
        last = self.logs[self.log.last_rows]
        shares, returns = _exp_difference(last, np.logaddexp.reduce(last)), self._by_episode(payoff)
        value = float(shares @ returns)
        influence = shares * (returns - value)
        return Terms(value, influence, self._on_last_rows(influence))

    def normalised_per_decision(self, payoff: FloatArray) -> Terms:
        """Return Σ_t (Σ w_t · payoff_t / Σ w_t). A finished episode keeps its weight and earns 0."""
        log, steps = self.log, int(self.log.lengths.max())
        last = self.logs[log.last_rows]
        finished = np.logaddexp.accumulate(_log_totals(log.lengths, last, steps + 1))[:steps]
        total = np.logaddexp(_log_totals(log.step, self.logs, steps), finished)
        shares = _exp_difference(self.logs, total[log.step])
        means = totals(log.step, shares * payoff, steps)
        rows = shares * (payoff - means[log.step])
        # After its end an episode falls short of each later mean: by w_last · Σ mean_t / total_t.
        for sign in (1, -1):
            terms = np.full(steps + 1, -np.inf)
            paid = sign * means > 0
            terms[:-1][paid] = np.log(sign * means[paid]) - total[paid]
            tails = np.logaddexp.accumulate(terms[::-1])[::-1]
            rows[log.last_rows] -= sign * np.exp(last + tails[log.lengths])
        return Terms(float(means.sum()), self._by_episode(rows), rows)


def _exp_difference(logs: FloatArray, total: FloatArray) -> FloatArray:
    """Return exp(logs − total), and 0 where both weights are 0."""
    return np.exp(logs - np.where(np.isfinite(total), total, 0))


def _log_totals(group: IntArray, logs: FloatArray, size: int) -> FloatArray:
    peak = np.full(size, -np.inf)
    np.maximum.at(peak, group, logs)
    sums = totals(group, _exp_difference(logs, peak[group]), size)
    return np.asarray(peak + np.log(np.maximum(sums, 1)))

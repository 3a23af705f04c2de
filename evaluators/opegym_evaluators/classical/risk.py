"""The target's distribution of returns, from whole episodes with self-normalised weights."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.errors import OpegymError, number
from opegym_evaluators.classical.weighing import propensity_source, weigh
from opegym_evaluators.estimate import Estimate, Interval, Notice
from opegym_evaluators.intervals import percentile_interval
from opegym_evaluators.judging import run_method
from opegym_evaluators.question import Question

_FEWEST_IN_TAIL = 20


class ReturnDistribution:
    """`returns` in order with their `probabilities`. `mean` is the `wis` estimate.

    `quantile`, `cvar` and `cdf` give estimates with the mean's verdict and bootstrap intervals.
    """

    def __init__(self, question: Question) -> None:
        self._question, log = question, question.log
        self.mean = run_method(question, "wis").estimate
        logs = weigh(question, propensity_source(question))[log.last_rows[log.finished]]
        returns = log.returns(question.gamma)
        possible = np.flatnonzero(logs > -np.inf)
        order = possible[np.argsort(returns[possible], kind="stable")]
        weights = np.exp(logs[order] - logs.max())
        self.returns: FloatArray = returns[order]
        self.probabilities: FloatArray = weights / weights.sum()

    def cdf(self, value: float) -> Estimate:
        """Estimate the probability that a return is at most `value`."""
        below = self.returns <= number("value", value)
        share = float(self.probabilities @ below)
        return self._estimate(
            lambda p: float(p @ below), below if share < 0.5 else ~below, Interval(0, 1)
        )

    def quantile(self, share: float) -> Estimate:
        """Estimate the least return that at least `share` of episodes do not exceed."""
        edges = np.cumsum(self.probabilities)
        tail = edges - self.probabilities < share if _checked(share) <= 0.5 else edges > share
        return self._estimate(
            lambda p: float(self.returns[np.argmax(np.cumsum(p) >= share - 1e-12)]), tail
        )

    def cvar(self, share: float) -> Estimate:
        """Estimate the mean return over the worst `share` of episodes."""

        def worst(p: FloatArray) -> FloatArray:
            return np.clip(share - (np.cumsum(p) - p), 0, p)

        return self._estimate(
            lambda p: float(worst(p) @ self.returns) / share,
            _checked(share) * worst(self.probabilities) > 0,
        )

    def _estimate(
        self,
        statistic: Callable[[FloatArray], float],
        tail: np.ndarray,
        possible: Interval | None = None,
    ) -> Estimate:
        mean, options = self.mean, self._question.options
        possible = possible or self._question.possible_returns
        if mean.verdict == "unidentified" or not len(self.returns):
            return dataclasses.replace(
                mean, value=math.nan, interval=possible, verdict="unidentified"
            )
        rng = np.random.default_rng(options.seed)
        reweighted = (
            self.probabilities * rng.standard_exponential(len(tail))
            for _ in range(options.resamples)
        )
        interval = percentile_interval(
            np.array([statistic(p / p.sum()) for p in reweighted]), options.level
        )
        in_tail = self.probabilities[tail]
        size = float(in_tail.sum() ** 2 / max(in_tail @ in_tail, 1e-300))
        diagnostics = {name: x for name, x in mean.diagnostics.items() if name != "standard_error"}
        found = dataclasses.replace(
            mean,
            value=statistic(self.probabilities),
            interval=interval,
            diagnostics=diagnostics | {"tail_sample_size": size},
        )
        if size >= _FEWEST_IN_TAIL:
            return found
        thin = Notice(
            "thin-tail",
            f"Only about {size:.0f} episodes decide this. Ask for a larger share, or collect more.",
        )
        return dataclasses.replace(found, verdict="doubtful", warnings=(*found.warnings, thin))

    def __repr__(self) -> str:
        return f"<ReturnDistribution of {len(self.returns):,} weighted episodes; mean {self.mean.headline()}>"


def _checked(share: float) -> float:
    if not 0 < number("share", share) <= 1:
        raise OpegymError(f"share must be above 0 and at most 1, such as 0.1; found {share!r}.")
    return share

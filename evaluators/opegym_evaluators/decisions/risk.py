"""The target's distribution of returns, from whole episodes with self-normalised weights."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, totals
from opegym_core.errors import OpegymError, number
from opegym_evaluators.data import Estimand, effective_count
from opegym_evaluators.estimators.weighted import Weighted
from opegym_evaluators.evaluation import run
from opegym_evaluators.inference.resampling import bootstrap, percentile_interval
from opegym_evaluators.nuisance.propensities import fit_propensities
from opegym_evaluators.nuisance.weights import log_weights
from opegym_evaluators.results import Estimate, Interval, tested, with_finding

Statistic = Callable[[FloatArray], float]
_WHOLE_RETURNS = Weighted("wis", whole_episodes=True, normalised=True)
_FEWEST_IN_TAIL = 20


class ReturnDistribution:
    """`returns` in order with their `probabilities`. `mean` is the `wis` estimate.

    `quantile`, `value_at_risk`, `cvar` and `cdf` give estimates with the mean's verdict and
    bootstrap intervals. The worst returns are the lowest, or with `minimize` the highest.
    """

    def __init__(self, estimand: Estimand) -> None:
        self._estimand, log, options = estimand, estimand.log, estimand.options
        estimand.data.require_whole("The distribution of returns")
        # The tails read `resamples` even if the mean does not.
        for_mean = replace(options, given=options.given - {"resamples"})
        self.mean = run(estimand.with_options(for_mean), _WHOLE_RETURNS).estimate
        logs = log_weights(estimand, fit_propensities(estimand), options.clip)[log.last_rows]
        returns = np.zeros(len(log))
        returns[log.finished] = log.returns(estimand.gamma)
        weighted = np.flatnonzero(logs > -np.inf)
        self._episodes = weighted[np.argsort(returns[weighted], kind="stable")]
        weights = np.exp(logs[self._episodes] - logs.max())
        self.returns: FloatArray = returns[self._episodes]
        self.probabilities: FloatArray = weights / weights.sum()
        self._worst_first = slice(None, None, -1 if options.minimize else 1)

    def cdf(self, value: float) -> Estimate:
        """Return an estimate of the probability that a return is at most `value`."""
        below = self.returns <= number("value", value)
        share = float(self.probabilities @ below)
        rarer_side = below if share < 0.5 else ~below
        return self._estimate(lambda p: float(p @ below), rarer_side, Interval(0, 1))

    def quantile(self, share: float) -> Estimate:
        """Return an estimate of the least return that at least `share` of episodes do not exceed."""
        return self._quantile(share, slice(None))

    def value_at_risk(self, share: float) -> Estimate:
        """Return an estimate of the return at which the worst `share` of episodes ends."""
        return self._quantile(share, self._worst_first)

    def cvar(self, share: float) -> Estimate:
        """Return an estimate of the mean return over the worst `share` of episodes."""
        _check_share(share)
        order = self._worst_first

        def worst(p: FloatArray) -> FloatArray:
            worse = np.cumsum(p[order])[order] - p
            return np.clip(share - worse, 0, p)

        tail = worst(self.probabilities) > 0
        return self._estimate(lambda p: float(worst(p) @ self.returns) / share, tail)

    def _quantile(self, share: float, order: slice) -> Estimate:
        """Return where the first `share` of episodes ends, counting in this order."""
        _check_share(share)

        def last_return(p: FloatArray) -> float:
            return float(self.returns[order][np.argmax(np.cumsum(p[order]) >= share - 1e-12)])

        edges = np.cumsum(self.probabilities[order])[order]
        tail = edges - self.probabilities < share if share <= 0.5 else edges > share
        return self._estimate(last_return, tail)

    def _estimate(
        self, statistic: Statistic, tail: BoolArray, possible: Interval | None = None
    ) -> Estimate:
        mean, options = self.mean, self._estimand.options
        mean = replace(mean, precision=None)  # How its interval shrinks says nothing of this one.
        possible = possible or self._estimand.returns.possible
        if mean.verdict == "unidentified" or not len(self.returns):
            return replace(mean, value=math.nan, interval=possible, verdict="unidentified")

        def resampled(counts: IntArray) -> float:
            weights = self.probabilities * counts[self._episodes]
            return statistic(weights / weights.sum()) if weights.any() else math.nan

        values = bootstrap(self._estimand, resampled, options.resamples)
        unit = self._estimand.data.clusters.of_episodes[self._episodes]
        size = effective_count(totals(unit[tail], self.probabilities[tail], 0))
        diagnostics = {name: x for name, x in mean.diagnostics.items() if name != "standard_error"}
        diagnostics["tail_sample_size"] = size
        value = statistic(self.probabilities)
        interval = percentile_interval(values, options.level, possible)
        found = replace(mean, value=value, interval=interval, diagnostics=diagnostics)
        advice = "Ask for a larger share, or collect more."
        message = f"Only about {size:.0f} episodes decide this. {advice}"
        thin_tail = tested("thin-tail", size, fails=size < _FEWEST_IN_TAIL, message=message)
        return with_finding(found, thin_tail)

    def __repr__(self) -> str:
        return f"<ReturnDistribution of {len(self.returns):,} weighted episodes; mean {self.mean.headline()}>"


def _check_share(share: float) -> None:
    if not 0 < number("share", share) <= 1:
        raise OpegymError(f"share must be above 0 and at most 1, such as 0.1; found {share!r}.")

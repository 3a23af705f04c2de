"""The reported interval: the score's bounds, Student's or the bootstrap's, cut to what is possible."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import IntArray
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.data import Estimand, margin
from opegym_evaluators.inference.resampling import bootstrap, percentile_interval
from opegym_evaluators.inference.student import student_interval
from opegym_evaluators.results import (
    BiasBound,
    Finding,
    Interval,
    Score,
    around,
    intersection,
    tested,
)

Estimator = Callable[[Estimand], Score]
_EXPLODED_WEIGHT = 100


class Reported(NamedTuple):
    score: Score
    interval: Interval
    findings: tuple[Finding, ...] = ()
    standard_error: float | None = None


def report_interval(estimand: Estimand, score: Score, estimator: Estimator) -> Reported:
    if math.isnan(score.value) and not score.bounds:
        score = replace(
            score, bounds=(estimand.returns.possible,), assumes=estimand.returns.assumes
        )
    if score.bounds:
        common = intersection(score.bounds)
        reported = Reported(score, common if common.width > 0 else score.bounds[0])
    else:
        reported = _from_influence(estimand, score, estimator)
    if score.proven or estimand.returns.possible.width == 0:
        return reported
    return _within_possible(estimand, reported)


def _from_influence(estimand: Estimand, score: Score, estimator: Estimator) -> Reported:
    assert score.influence is not None, "A Score needs influence terms or bounds."
    level, returns = estimand.options.level, estimand.returns
    standard_error = math.sqrt(score.influence @ score.influence + score.extra_variance)
    rounding = 1e-9 * max(abs(score.value), returns.possible.width)
    never_paid = estimand.data.summary.rewards == (0, 0)
    constant = never_paid or margin(score.influence, level, score.extra_variance) <= rounding
    variation = tested(
        "no-variation",
        standard_error,
        fails=constant and returns.possible.width == 0,
        message="Every reward is the same, so nothing shows how much they could vary. Declare "
        "reward_range=, or collect more episodes.",
        assumes=returns.assumes if constant and returns.possible.width else (),
    )
    if constant:
        interval = _without_variation(estimand, score)
        score = replace(score, bounds=(interval,))
    elif estimand.options.interval == "bootstrap":
        low, high = _refitted_interval(estimand, estimator)
        interval = Interval(low - score.bias_bound.below, high + score.bias_bound.above)
    else:
        interval = student_interval(score, level)
    return Reported(score, interval, (variation,), standard_error)


def _without_variation(estimand: Estimand, score: Score) -> Interval:
    """Allow for an outcome too rare to have shown up: a zero-width interval is a false claim."""
    low, high = estimand.returns.possible
    if low == high:
        return Interval(-math.inf, math.inf)
    units, weights = estimand.data.clusters, score.weights
    size: float = units.count
    if weights is not None:
        size = weights.effective_sample_size if units.declared is None else weights.effective_units
    rare = min(1.0, math.log(2 / (1 - estimand.options.level)) / max(size, 1))
    unseen = BiasBound(rare * (score.value - low), rare * (high - score.value))
    return around(score.value, 0, unseen.plus(score.bias_bound))


def _refitted_interval(estimand: Estimand, estimator: Estimator) -> Interval:
    """Refit everything on each resample, so that normalised weights are normalised anew."""
    options = estimand.options
    if options.fit is not None:
        raise OpegymError("The bootstrap refits the model, so it cannot use a given fit.")

    def refit(counts: IntArray) -> float:
        data = estimand.data.resampled(np.arange(len(counts)).repeat(counts))
        try:
            return estimator(Estimand(data, estimand.target.policy, options)).value
        except NotApplicableError:
            return math.nan

    values = bootstrap(estimand, refit, options.resamples, refits=True)
    return percentile_interval(values, options.level, estimand.returns.possible)


def _within_possible(estimand: Estimand, reported: Reported) -> Reported:
    """Cut the interval to the returns that are possible, and doubt a value far outside them."""
    score, interval, findings, _ = reported
    possible = estimand.returns.possible
    nearest = float(np.clip(score.value, *possible))
    impossible = abs(score.value - nearest) > 1e-9 * possible.width
    exploded = impossible and score.weights is not None and score.weights.largest > _EXPLODED_WEIGHT
    finding = tested(
        "impossible-value",
        abs(score.value - nearest),
        fails=impossible,
        message=f"The formula gives {score.value:.6g}, outside the possible returns {possible}."
        f"{' The nearest possible value is shown.' * exploded} Try another method, or collect more episodes.",
        diagnostics={"formula_value": score.value} if exploded else {},
    )
    cut = Interval(*np.clip(interval, *possible).tolist())
    if exploded or (cut != interval and not impossible):
        score = replace(score, assumes=score.assumes + estimand.returns.assumes)
    if exploded:
        score, interval = replace(score, value=nearest), possible
    elif not impossible:
        holding_value = Interval(np.fmin(cut.low, score.value), np.fmax(cut.high, score.value))
        interval = holding_value if cut.width else possible
    findings = findings if math.isnan(score.value) else (*findings, finding)
    return reported._replace(score=score, interval=interval, findings=findings)

"""The reported interval: the score's bounds, Student's or the bootstrap's, cut to what is possible."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import IntArray
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.intervals.resampling import bootstrap, percentile_interval
from opegym_evaluators.intervals.student import student_interval
from opegym_evaluators.results import (
    Allowance,
    Finding,
    Interval,
    Score,
    around,
    intersection,
    tested,
)
from opegym_evaluators.sample import Question, margin

Estimator = Callable[[Question], Score]
_EXPLODED_WEIGHT = 100


class Reported(NamedTuple):
    score: Score
    interval: Interval
    findings: tuple[Finding, ...] = ()
    standard_error: float | None = None


def report_interval(question: Question, score: Score, estimator: Estimator) -> Reported:
    if math.isnan(score.value) and not score.bounds:
        score = replace(
            score, bounds=(question.returns.possible,), assumes=question.returns.assumes
        )
    if score.bounds:
        common = intersection(score.bounds)
        reported = Reported(score, common if common.width > 0 else score.bounds[0])
    else:
        reported = _from_influence(question, score, estimator)
    if score.proven or question.returns.possible.width == 0:
        return reported
    return _within_possible(question, reported)


def _from_influence(question: Question, score: Score, estimator: Estimator) -> Reported:
    assert score.influence is not None, "A Score needs influence terms or bounds."
    level, returns = question.options.level, question.returns
    standard_error = math.sqrt(score.influence @ score.influence + score.extra_variance)
    rounding = 1e-9 * max(abs(score.value), returns.possible.width)
    never_paid = question.sample.census.rewards == (0, 0)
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
        interval = _without_variation(question, score)
        score = replace(score, bounds=(interval,))
    elif question.options.interval == "bootstrap":
        low, high = _refitted_interval(question, estimator)
        interval = Interval(low - score.allowance.below, high + score.allowance.above)
    else:
        interval = student_interval(score, level)
    return Reported(score, interval, (variation,), standard_error)


def _without_variation(question: Question, score: Score) -> Interval:
    """Allow for an outcome too rare to have shown up: a zero-width interval is a false claim."""
    low, high = question.returns.possible
    if low == high:
        return Interval(-math.inf, math.inf)
    units, weights = question.sample.units, score.weights
    size: float = units.count
    if weights is not None:
        size = weights.effective_sample_size if units.declared is None else weights.effective_units
    rare = min(1.0, math.log(2 / (1 - question.options.level)) / max(size, 1))
    unseen = Allowance(rare * (score.value - low), rare * (high - score.value))
    return around(score.value, 0, unseen.plus(score.allowance))


def _refitted_interval(question: Question, estimator: Estimator) -> Interval:
    """Refit everything on each resample, so that normalised weights are normalised anew."""
    options = question.options
    if options.fit is not None:
        raise OpegymError("The bootstrap refits the model, so it cannot use a given fit.")

    def refit(counts: IntArray) -> float:
        sample = question.sample.resampled(np.arange(len(counts)).repeat(counts))
        try:
            return estimator(Question(sample, question.target.policy, options)).value
        except NotApplicableError:
            return math.nan

    values = bootstrap(question, refit, options.resamples, refits=True)
    return percentile_interval(values, options.level, question.returns.possible)


def _within_possible(question: Question, reported: Reported) -> Reported:
    """Cut the interval to the returns that are possible, and doubt a value far outside them."""
    score, interval, findings, _ = reported
    possible = question.returns.possible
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
        score = replace(score, assumes=score.assumes + question.returns.assumes)
    if exploded:
        score, interval = replace(score, value=nearest), possible
    elif not impossible:
        holding_value = Interval(np.fmin(cut.low, score.value), np.fmax(cut.high, score.value))
        interval = holding_value if cut.width else possible
    findings = findings if math.isnan(score.value) else (*findings, finding)
    return reported._replace(score=score, interval=interval, findings=findings)

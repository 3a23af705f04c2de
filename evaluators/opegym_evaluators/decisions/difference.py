"""The interval for one value less another, in which what the two share cancels."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from opegym_evaluators.data import Estimand, cached
from opegym_evaluators.estimators.base import Result
from opegym_evaluators.evaluation import run
from opegym_evaluators.inference.disagreement import alike_on_the_log, disagreement, widest_gaps
from opegym_evaluators.inference.infer import (
    check_tail,
    paired,
    student_interval,
    with_reach,
)
from opegym_evaluators.premises.environment import DRIFT, drift_in_difference
from opegym_evaluators.results import NO_BIAS, BiasBound, Interval, Score, intersection
from opegym_evaluators.results.score import Precision, standard_error

ANYTHING = Interval(-math.inf, math.inf)
_ROUNDING = 1e-9
_SINGLE_PRECISION = 1e-6  # A network's results can vary this much with its batch.
_TAIL, _LUCK = "few-rewards", "adaptive-log"
_ALIKE = "The two policies act alike on every logged step, and are taken to be one policy."


class Difference(NamedTuple):
    """The `score` has bounds in place of influence terms if the two results cannot be paired."""

    value: float
    interval: Interval
    score: Score


def difference(a: Result, b: Result, level: float) -> Difference:
    """Return the value of `a` less that of `b`, with its interval at `level`."""
    value, both_targets = (
        a.estimate.value - b.estimate.value,
        a.estimator.off_policy and b.estimator.off_policy,
    )
    chances = disagreement(a.estimand, b.estimand) if both_targets else None
    alike = a is not b and both_targets and chances is None and _seem_the_same(a, b)
    if a is b or alike or (chances is not None and not chances.any()):
        nothing = value if math.isnan(value) else 0.0
        return Difference(nothing, Interval(0.0, 0.0), Score(0.0, assumes=(_ALIKE,) * alike))
    if (score := _paired(a, b)) is not None:
        score = _with_own_tail(a.estimand, _less_shared_cells(a.score, b.score, score))
        if DRIFT in score.bias_bounds:
            ours_asked, theirs_asked = (
                x.estimand if x.estimator.off_policy else None for x in (a, b)
            )
            score = score.with_bias(DRIFT, drift_in_difference(ours_asked, theirs_asked, score))
        interval = student_interval(score, level)
    else:
        # Two intervals at this level hold together at the pair's.
        ours, theirs = (_interval_at(x, (1 + level) / 2) for x in (a, b))
        interval = Interval(ours.low - theirs.high, ours.high - theirs.low)
        score = Score(value, bounds=(interval,))
    if both_targets and (gaps := widest_gaps(a.estimand, b.estimand)) is not None:
        cut = intersection([interval, Interval(-gaps[0], gaps[0])])
        if cut != interval and cut.width > 0:
            said = f"The policies so seldom act differently that their values are within {gaps[0]:.3g}."
            score, interval = replace(score, assumes=(said, *a.estimand.returns.assumes)), cut
    holding_value = Interval(
        float(np.fmin(interval.low, value)), float(np.fmax(interval.high, value))
    )
    return Difference(value, holding_value, score)


def ratio_interval(a: Result, b: Result, level: float) -> Interval:
    """Return the interval for the value of `a` over that of `b`, which is all numbers if `b` may be 0.

    It holds each ρ for which that of a − ρ·b holds 0 (Fieller's method). So it holds 1 just when the
    difference's holds 0.
    """
    from scipy.optimize import brentq

    clusters, gap = a.estimand.data.clusters, difference(a, b, level)
    if gap.interval == (0, 0):
        return Interval(1.0, 1.0)
    if paired(clusters, gap.score, b.score) is None:
        ours, theirs = (_interval_at(x, (1 + level) / 2) for x in (a, b))
        if 0 in theirs or not math.isfinite(theirs.width):
            return ANYTHING
        corners = np.divide.outer(ours, theirs)
        return Interval(float(corners.min()), float(corners.max()))

    def room(rho: float) -> float:
        score = paired(clusters, gap.score, b.score * (rho - 1))
        assert score is not None
        low, high = student_interval(score, level)
        return min(-low, high)

    if 0 in student_interval(b.score, level):
        return ANYTHING
    centre, ends = a.score.value / b.score.value, []
    for side in (-1, 1):
        # Doubling finds a ratio that is ruled out, unless `b` all but reaches 0.
        steps = centre + side * gap.interval.width / abs(b.score.value) * 2.0 ** np.arange(40)
        beyond = next((rho for rho in steps if room(rho) < 0), None)
        ends.append(side * math.inf if beyond is None else float(brentq(room, centre, beyond)))
    return Interval(*ends)


def may_exclude_zero(a: Result, b: Result, level: float) -> bool:
    """Return False if noise alone keeps 0 in the difference's interval, which is quick to see.

    Student's quantile, skew and the bias bounds can only widen that interval.
    """
    if (score := _paired(a, b)) is None or score.influence is None:
        return True
    return not abs(score.value) < ndtri((1 + level) / 2) * math.sqrt(
        score.influence @ score.influence
    )


def precision_of_difference(a: Result, b: Result, found: Difference, level: float) -> Precision:
    """Return what a difference's interval is made of. A bias that lasts in either value lasts in it."""
    ours, theirs = a.estimate.precision, b.estimate.precision
    assert ours is not None and theirs is not None, "Every run gives its result one."
    lasting = {
        cause: ours.lasting.get(cause, NO_BIAS).plus(theirs.lasting.get(cause, NO_BIAS).times(-1))
        for cause in {**ours.lasting, **theirs.lasting}
    }
    gaps = {repr(gap[:2]): gap for gap in theirs.gaps + ours.gaps}.values()
    of_both = replace(
        ours,
        lasting=lasting if found.interval.width else {},
        gaps=tuple(sorted(gaps, key=lambda gap: (not gap.lasting, -gap.steps))),
        predictable=ours.predictable and theirs.predictable,
        learner=ours.learner or theirs.learner,
        in_blocks=ours.in_blocks or theirs.in_blocks,
    )
    return with_reach(of_both, found.score, found.interval, level)


def _paired(a: Result, b: Result) -> Score | None:
    """Return the difference of the scores, unless either has bounds in place of influence terms."""
    if (score := paired(a.estimand.data.clusters, a.score, b.score)) is None:
        return None
    rounding = _ROUNDING * max(abs(a.score.value), abs(b.score.value))
    return replace(score, assumes=()).with_bias("rounding", BiasBound(rounding, rounding))


def _less_shared_cells(a: Score, b: Score, score: Score) -> Score:
    """Return the difference of two values in one counted model, less what their cells have in common.

    Where both use a cell, its unseen outcomes and a learner's luck cancel as far as the noise does.
    """
    ours, theirs = a.pseudo_terms, b.pseudo_terms
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return score
    of_a, of_b, of_both = (np.linalg.norm(np.asarray(x.influence)) for x in (a, b, score))
    unshared = of_both / (of_a + of_b) if of_a + of_b else 1
    terms = np.abs(ours - theirs) + 2 * unshared * np.minimum(ours, theirs)
    score = replace(score, extra_variance=float(np.minimum(terms**2, ours**2 + theirs**2).sum()))
    apart = (standard_error(a) or 0) + (standard_error(b) or 0)
    if _LUCK not in score.bias_bounds or not apart:
        return score
    return score.with_bias(
        _LUCK, score.bias_bounds[_LUCK].times((standard_error(score) or 0) / apart)
    )


def _with_own_tail(estimand: Estimand, score: Score) -> Score:
    """Return the difference with the bound for its own heavy tail, in which shared rewards cancel."""
    by_cluster = (
        score.influence is not None and len(score.influence) == estimand.data.clusters.term_count
    )
    if not (by_cluster and _TAIL in score.bias_bounds):
        return score
    return score.with_bias(_TAIL, check_tail(estimand, score).bias_bound)


def _interval_at(result: Result, level: float) -> Interval:
    return run(_at_level(result.estimand, level), result.estimator).estimate.interval


@cached
def _at_level(estimand: Estimand, level: float) -> Estimand:
    return estimand.with_options(replace(estimand.options, level=level))


def _seem_the_same(a: Result, b: Result) -> bool:
    """Return whether the targets act alike on the log, and a model finds no difference off it."""
    ours, theirs = ((e.value, *e.interval) for e in (a.estimate, b.estimate))
    same_results = np.allclose(ours, theirs, rtol=_SINGLE_PRECISION, atol=0, equal_nan=True)
    return same_results and alike_on_the_log(a.estimand, b.estimand)

"""The interval for one value less another, in which what the two share cancels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray
from opegym_evaluators.data import Estimand
from opegym_evaluators.decisions.auto import Runner
from opegym_evaluators.decisions.shrinking import UNSEEN, of_paired, of_unpaired
from opegym_evaluators.estimators.logger import LOGGERS_MEAN
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.inference.disagreement import alike_on_the_log, disagreement, widest_gaps
from opegym_evaluators.inference.student import student_interval
from opegym_evaluators.premises.tails import check_tail
from opegym_evaluators.results import (
    ESTIMATOR,
    BiasBound,
    Interval,
    Pairing,
    Result,
    Score,
    intersection,
    towards,
)
from opegym_evaluators.results.interval import NO_BIAS
from opegym_evaluators.results.precision import Precision

_ROUNDING = 1e-9
_SINGLE_PRECISION = 1e-6  # A network's results can vary this much with its batch.
_TAIL = "few-rewards"
_ALIKE = "The two policies act alike on every logged step, and are taken to be one policy."


@dataclass(frozen=True)
class Side:
    """One policy of a comparison, whose pairs each have intervals at `pair_level`."""

    estimand: Estimand
    result: Result
    pair_level: float
    run: Runner

    @property
    def method(self) -> Method:
        name = self.result.estimate.method
        return LOGGERS_MEAN if name == LOGGERS_MEAN.name else METHODS[name]

    @property
    def precision(self) -> Precision:
        assert self.result.estimate.precision is not None, "The runner gives each result one."
        return self.result.estimate.precision

    @property
    def strict_level(self) -> float:
        """Two intervals at this level hold together at the pair's."""
        return (1 + self.pair_level) / 2

    @cached_property
    def strict_interval(self) -> Interval:
        options = replace(self.estimand.options, level=self.strict_level)
        return self.run(self.estimand.with_options(options), self.method).estimate.interval

    @property
    def can_pair(self) -> bool:
        """Bounds that take in every possible return say that the influence terms mean nothing."""
        score, interval = self.result.score, self.result.estimate.interval
        vacuous = bool(score.bounds) and interval.width >= self.estimand.returns.possible.width
        return score.influence is not None and not math.isnan(score.value) and not vacuous

    @cached_property
    def beyond_influence(self) -> BiasBound:
        """How far the score's bounds reach past what its influence terms and allowance explain."""
        score, estimate = self.result.score, self.result.estimate
        if not score.bounds:
            return NO_BIAS
        if not any(_overhang(estimate.interval, student_interval(score, estimate.level))):
            return NO_BIAS
        return _overhang(self.strict_interval, student_interval(score, self.strict_level))


class Difference(NamedTuple):
    value: float
    interval: Interval
    #: Gives the interval's parts, which a ranking does not need of all its pairs.
    precision: Callable[[], Precision]
    assumes: tuple[str, ...] = ()


def difference(a: Side, b: Side) -> Difference:
    """Return the value of `a` less that of `b`."""
    value = a.result.estimate.value - b.result.estimate.value
    exact = partial(Precision, a.precision.episodes, a.precision.units, a.pair_level, 0.0)
    nothing = Difference(value if math.isnan(value) else 0.0, Interval(0.0, 0.0), exact)
    if a is b:
        return nothing
    both_targets = a.method.off_policy and b.method.off_policy
    chances = disagreement(a.estimand, b.estimand) if both_targets else None
    if chances is not None and not chances.any():
        return nothing
    if both_targets and chances is None and _seem_the_same(a, b):
        return nothing._replace(assumes=(_ALIKE,))

    if a.can_pair and b.can_pair:
        score = _paired_score(a, b)
        interval = student_interval(score, a.pair_level)
        precision = partial(of_paired, a.precision, b.precision, score, a.pair_level)
    else:
        ours, theirs = a.strict_interval, b.strict_interval
        interval = Interval(ours.low - theirs.high, ours.high - theirs.low)
        precision = partial(of_unpaired, a.precision, b.precision, interval, a.pair_level)
    found = Difference(value, interval, precision)
    if both_targets:
        found = _within_widest_gap(a.estimand, b.estimand, found)
    low, high = found.interval
    return found._replace(
        interval=Interval(float(np.fmin(low, value)), float(np.fmax(high, value)))
    )


def may_exclude_zero(a: Side, b: Side) -> bool:
    """Return False if noise alone keeps 0 in the difference's interval, which is quick to see.

    Student's quantile, the allowances and the room for skew can only widen that interval.
    """
    if not (a.can_pair and b.can_pair):
        return True
    terms, gap = _paired_terms(a, b), a.result.score.value - b.result.score.value
    return not abs(gap) < ndtri((1 + a.pair_level) / 2) * math.sqrt(terms @ terms)


def _paired_terms(a: Side, b: Side) -> FloatArray:
    ours, theirs = a.result.score.influence, b.result.score.influence
    assert ours is not None and theirs is not None
    if len(ours) == len(theirs):
        return ours - theirs
    return a.estimand.data.clusters.difference(ours, theirs)


def _seem_the_same(a: Side, b: Side) -> bool:
    """A model can tell apart targets that differ only off the log, so its results must agree too."""
    ours, theirs = ((e.value, *e.interval) for e in (a.result.estimate, b.result.estimate))
    same_results = np.allclose(ours, theirs, rtol=_SINGLE_PRECISION, atol=0, equal_nan=True)
    return same_results and alike_on_the_log(a.estimand, b.estimand)


def _within_widest_gap(a: Estimand, b: Estimand, found: Difference) -> Difference:
    gaps = widest_gaps(a, b)
    if gaps is None:
        return found
    cut = intersection([found.interval, Interval(-gaps[0], gaps[0])])
    if cut == found.interval or cut.width <= 0:
        return found
    said = f"The policies so seldom act differently that their values are within {gaps[0]:.3g}."
    return found._replace(interval=cut, assumes=(said, *a.returns.assumes))


def _paired_score(a: Side, b: Side) -> Score:
    """Noise cancels term by term. Allowances add up, unless their source is known to be shared."""
    ours, theirs = a.result.score, b.result.score
    assert ours.influence is not None and theirs.influence is not None
    units = a.estimand.data.clusters
    pairing = _pairing(a, b)
    score = Score(ours.value - theirs.value, _paired_terms(a, b), pairing.extra_variance)
    bias_bounds = dict(pairing.bias_bounds)
    if ours.bias is not None and theirs.bias is not None:
        bias_bounds[ESTIMATOR] = towards(theirs.bias - ours.bias)
    by_episode = len(ours.influence) == len(theirs.influence) == units.term_count
    if by_episode and any(bias_bounds.get(_TAIL, NO_BIAS)):
        bias_bounds[_TAIL] = check_tail(a.estimand, score).bias_bound
    rounding = _ROUNDING * max(abs(ours.value), abs(theirs.value))
    unshared = a.beyond_influence.less(b.beyond_influence).plus(BiasBound(rounding, rounding))
    bias_bound = reduce(BiasBound.plus, bias_bounds.values(), unshared)
    return replace(score, bias_bound=bias_bound, bias_bounds={**bias_bounds, UNSEEN: unshared})


def _pairing(a: Side, b: Side) -> Pairing:
    """Start from errors that have nothing in common, and let the method say what they share."""
    ours, theirs = a.result.score, b.result.score
    bias_bounds = {
        source: ours.bias_bounds.get(source, NO_BIAS).less(theirs.bias_bounds.get(source, NO_BIAS))
        for source in {**ours.bias_bounds, **theirs.bias_bounds}
    }
    apart = Pairing(ours.extra_variance + theirs.extra_variance, bias_bounds)
    pair = a.method.for_estimand(a.estimand).pair
    if pair is None or pair is not b.method.for_estimand(b.estimand).pair:
        return apart
    return pair(a.estimand, b.estimand, apart)


def _overhang(outer: Interval, inner: Interval) -> BiasBound:
    return BiasBound(max(inner.low - outer.low, 0), max(outer.high - inner.high, 0))

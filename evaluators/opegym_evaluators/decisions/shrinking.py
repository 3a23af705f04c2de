"""Taking an interval apart, into parts that each shrink at their own rate."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.decisions.gaps import Gaps, find_gaps, gaps_in_table
from opegym_evaluators.decisions.learner_trend import learners_trend
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.inference.sensitivity import Bound, Sensitivity
from opegym_evaluators.inference.student import student_interval
from opegym_evaluators.nuisance.pooling import homogeneity_p, pools_steps
from opegym_evaluators.nuisance.rollout import roll_out
from opegym_evaluators.premises.drift import logger_adapts
from opegym_evaluators.results import ESTIMATOR, BiasBound, Estimate, Finding, Interval, Score
from opegym_evaluators.results.precision import GROWTHS, Noise, Precision, Rate, Room

#: The shares of a whole, each with the rate at which it shrinks.
Rates = Sequence[tuple[float, Rate]]

CONFOUNDING, UNSEEN = "confounding", "no-variation"
COUNTED = ("model", "weighted-model", "adaptive")
#: Most room is for something that the log measures only to within its noise.
_LIKE_NOISE = 0.5
_RATES = {
    "few-rewards": 0.75,  # One less the tail's index, which is seldom known well.
    "poor-fit": 0.0,
    "extrapolation": 0.0,
}
_FOR_GAPS = ("unvisited-cells", "mean-weight")
#: The usual bandwidth falls as n^(-1/5), which leaves errors that fall as n^(-2/5).
_SMOOTHED = 0.4
#: One log in a hundred fails a test by chance, but not so badly.
CLEARLY = 1e-4
_FAINT_MISFIT = (
    "Part of its interval is for a faint misfit of the hidden-state model. That part vanishes if "
    "the misfit is chance, and stays if it is real."
)
_BARELY_UNPOOLED = (
    "Each step was counted apart, on evidence that may be chance, and that left cells unvisited. "
    "If all steps follow the same rules, pool=True may give a far narrower interval from this log."
)
_RARE_OR_NEVER = "The log cannot tell an action that is rare from one that is never taken."
_LEAST_UNSHARED = 0.05  # Of two variances' sum. A learner that explores never quite is the target.


def precision_of(
    estimand: Estimand,
    method: Method,
    score: Score,
    interval: Interval,
    findings: Sequence[Finding],
) -> Precision:
    """Return the parts of one value's interval."""
    data, units = estimand.data, estimand.data.clusters
    gaps = _gaps(estimand, method, score, findings)
    blank = Precision(
        data.episodes,
        None if units.declared is None else units.count,
        estimand.options.level,
        score.value,
        gaps=gaps.largest,
        learner=method.name == "adaptive" and logger_adapts(data),
    )
    if obstacle := _obstacle(estimand, method, gaps, findings):
        return replace(blank, predictable=False, obstacle=obstacle)
    if math.isnan(score.value):
        return _of_bound(estimand, method, blank, interval, findings)
    if gaps.largest and _failed(findings, "improbable-actions"):
        return replace(blank, predictable=False)  # The weights that matter have yet to show up.
    if score.bounds or score.influence is None:
        if not interval.width < estimand.returns.possible.width:
            return replace(blank, predictable=False)
        if not any(x.name == UNSEEN and x.assumes for x in findings):
            return _around_lasting(blank, interval, ())
        # Nothing varied, so the room is for an outcome too rare to have shown up.
        room = BiasBound(score.value - interval.low, interval.high - score.value)
        return replace(blank, rooms=(Room(UNSEEN, room, 1.0),))

    shares: dict[str, Rates] = {name: [(1.0, rate)] for name, rate in _RATES.items()}
    shares |= {x: [(gaps.lasting_share, 0.0), (1 - gaps.lasting_share, 1.0)] for x in _FOR_GAPS}
    seen: Rates = [(1.0, 1.0)]
    unseen: Rates = [(1.0, 2.0 if method.name in COUNTED else 1.0)]
    if blank.learner and data.in_memory and data.info.ordered:
        trend = learners_trend(estimand, float(score.influence @ score.influence))
        seen, unseen, shares[ESTIMATOR] = ([(1.0, rate)] for rate in trend)
    elif method.name == "latent":
        shares[ESTIMATOR] = [(1.0, 1.0)]  # The bias of a likeliest fit is of the second order.
    elif method.off_policy and estimand.target.kernel is not None:
        narrows = estimand.options.bandwidth is None
        seen = [(1.0, 2 * _SMOOTHED if narrows else 1.0)]
        shares[ESTIMATOR] = [(1.0, _SMOOTHED if narrows else 0.0)]
    found = _from_influence(blank, score, shares, seen, unseen)
    if estimand.options.interval == "bootstrap":
        return _around_lasting(blank, interval, found.lasting)
    return found


def of_paired(a: Precision, b: Precision, score: Score, level: float) -> Precision:
    """What is left of each part in a difference shrinks as it does in the two values."""
    rooms = a.rooms + b.rooms
    shares = {
        source: _normalised((sum(x.bias_bound), x.rate) for x in rooms if x.source == source)
        for source in score.bias_bounds
    }
    seen, unseen = _normalised(a.noise + b.noise, 1.0), _normalised(a.unseen + b.unseen, 1.0)
    if a.learner != b.learner:
        seen = _against_learner(a.noise + b.noise, score) or seen
    return _from_influence(_of_both(a, b, level, score.value), score, shares, seen, unseen)


def _against_learner(both: Sequence[Noise], score: Score) -> Rates:
    """Return how the noise of a gain on a learner shrinks.

    What a value shares with the logger's mean falls as 1/k, whatever the learner does. So as the
    learner comes to act like the target, the gain's noise falls much faster than the value's.
    """
    assert score.influence is not None
    now = _variance_and_freedom(score.influence, 0.0)[0]
    whole = sum(part.variance for part in both)
    if not (now > 0 and whole > 0):
        return []
    rates = []
    for growth in GROWTHS:
        apart = sum(part.after(growth) for part in both)
        then = max(apart - (whole - now) / growth, min(_LEAST_UNSHARED, now / whole) * apart)
        rates.append(math.log(now / then) / math.log(growth))
    return [(1.0, tuple(rates))]


def of_part(whole: Precision, score: Score, level: float) -> Precision:
    """Return the parts of a plain mean over some of the rows, in a log that grows as a whole."""
    blank = Precision(whole.episodes, whole.units, level, score.value)
    return _from_influence(blank, score, {}, [(1.0, 1.0)], [(1.0, 1.0)])


def for_whole_log(estimate: Estimate, whole: Batch) -> Estimate:
    """Count the `whole` log for an estimate from a part of it, which grows in step with it."""
    if (precision := estimate.precision) is None:
        return estimate
    precision = replace(
        precision,
        episodes=whole.episodes,
        units=None if whole.clusters.declared is None else whole.clusters.count,
        scored_share=precision.episodes / whole.episodes,
    )
    return replace(estimate, precision=precision)


def of_unpaired(a: Precision, b: Precision, interval: Interval, level: float) -> Precision:
    """Return the parts of a difference whose interval comes from the ends of two others."""
    opposed = (room._replace(bias_bound=BiasBound(*room.bias_bound[::-1])) for room in b.lasting)
    return _around_lasting(_of_both(a, b, level, math.nan), interval, (*a.lasting, *opposed))


def _of_both(a: Precision, b: Precision, level: float, centre: float) -> Precision:
    gaps = {repr(gap[:2]): gap for gap in b.gaps + a.gaps}.values()
    return Precision(
        a.episodes,
        a.units,
        level,
        centre,
        gaps=tuple(sorted(gaps, key=lambda gap: (not gap.lasting, -gap.steps))),
        predictable=a.predictable and b.predictable,
        obstacle=a.obstacle or b.obstacle,
        learner=a.learner or b.learner,
    )


def _from_influence(
    blank: Precision, score: Score, shares: Mapping[str, Rates], seen: Rates, unseen: Rates
) -> Precision:
    """Return the parts of Student's interval: noise, room for skew, and room for each source."""
    assert score.influence is not None
    variance, freedom = _variance_and_freedom(score.influence, score.extra_variance)
    rooms = tuple(
        Room(source, bias_bound.times(share), rate)
        for source, bias_bound in score.bias_bounds.items()
        for share, rate in shares.get(source, [(1.0, _LIKE_NOISE)])
        if share > 0 and any(bias_bound)
    )
    # Blocks grow with the log and their number stays, as does the skew that they show by chance.
    in_blocks = len(score.influence) < (blank.units or blank.episodes)
    found = replace(
        blank,
        noise=tuple(Noise(share * variance, rate) for share, rate in seen),
        unseen=tuple(Noise(share * score.extra_variance, rate) for share, rate in unseen),
        freedom=freedom,
        most_freedom=max(len(score.influence) - 1, 1) if in_blocks else blank.most_freedom,
        rooms=rooms,
    )
    whole, explained = student_interval(score, blank.level), found.interval(1)
    if not math.isfinite(whole.width):
        return replace(blank, predictable=False)
    skew = BiasBound(max(explained.low - whole.low, 0), max(whole.high - explained.high, 0))
    return replace(found, rooms=(*rooms, Room("skew", skew, _LIKE_NOISE if in_blocks else 1.0)))


def _around_lasting(blank: Precision, interval: Interval, lasting: Iterable[Room]) -> Precision:
    """Take for noise all of an interval that is not known to last."""
    if not math.isfinite(interval.width):
        return replace(blank, predictable=False)
    rooms = tuple(lasting)
    below, above = (sum(room.bias_bound[side] for room in rooms) for side in (0, 1))
    if below + above > max(interval.width, 0):  # The interval was cut to what is possible.
        cut = interval.width / (below + above)
        rooms = tuple(room._replace(bias_bound=room.bias_bound.times(cut)) for room in rooms)
        below, above = below * cut, above * cut
    half_width = (interval.width - below - above) / 2
    error = half_width / float(ndtri((1 + blank.level) / 2))
    centre = interval.low + below + half_width
    return replace(blank, centre=centre, noise=(Noise(error * error),), rooms=rooms)


def _normalised(
    sizes_and_rates: Iterable[tuple[float, Rate]], usual_rate: float = _LIKE_NOISE
) -> Rates:
    parts = [(size, rate) for size, rate in sizes_and_rates if size > 0]
    total = sum(size for size, _ in parts)
    return [(size / total, rate) for size, rate in parts] or [(1.0, usual_rate)]


def _obstacle(estimand: Estimand, method: Method, gaps: Gaps, findings: Sequence[Finding]) -> str:
    """Return why the interval of a longer log could be of another kind, if it could."""
    only_rare = gaps.largest and not any(gap.lasting for gap in gaps.largest)
    if only_rare and _failed(findings, "improbable-actions", "no-overlap"):
        return _RARE_OR_NEVER
    misfits = (x for x in findings if x.name == "poor-fit" and any(x.bias_bound))
    if any((misfit.statistic or 0) >= CLEARLY for misfit in misfits):
        return _FAINT_MISFIT
    thin = method.name in COUNTED and _failed(findings, "unvisited-cells")
    split_by_test = thin and estimand.options.pool is None and not pools_steps(estimand)
    return _BARELY_UNPOOLED if split_by_test and homogeneity_p(estimand.data) >= CLEARLY else ""


def _variance_and_freedom(influence: FloatArray, extra_variance: float) -> tuple[float, float]:
    """Return the terms' variance, and Satterthwaite's degrees of freedom as `margin` has them."""
    count, scale = len(influence), float(np.abs(influence).max(initial=0))
    if count < 2 or not 1e-150 < scale < 1e150:
        return 0.0, max(count - 1, 1)
    squares = np.square(influence / scale)
    total = float(squares.sum())
    variance = total * count / (count - 1)
    whole = variance + extra_variance / scale / scale
    unsteadiness = max(float(squares @ squares) - total * total / count, 1e-300)
    return variance * scale * scale, min(count - 1, 2 * whole * whole / unsteadiness)


def _gaps(estimand: Estimand, method: Method, score: Score, findings: Sequence[Finding]) -> Gaps:
    """Look for gaps only where a check has found some, or made room for them."""
    uncovered = bool(_failed(findings, "no-overlap", "improbable-actions"))
    if not uncovered and not any(any(score.bias_bounds.get(name, ())) for name in _FOR_GAPS):
        return Gaps()
    if method.name in COUNTED:
        weighted = method.name == "weighted-model"
        rollout = roll_out(estimand, weighted, False) if uncovered else roll_out(estimand, weighted)
        return gaps_in_table(estimand, rollout)
    if not uncovered and (method.name == "latent" or estimand.options.clip is not None):
        return Gaps()  # No observation is at fault: the room is for hidden states, or for the clip.
    return find_gaps(estimand)


def _failed(findings: Sequence[Finding], *names: str) -> list[Finding]:
    return [x for x in findings if x.name in names and x.outcome == "failed"]


def _of_bound(
    estimand: Estimand,
    method: Method,
    blank: Precision,
    interval: Interval,
    findings: Sequence[Finding],
) -> Precision:
    """A bound has sampling error at its ends, and between them a width that stays."""
    uncovered = [finding.statistic or 0.0 for finding in _failed(findings, "no-overlap")]
    if uncovered:
        source, width = "no-overlap", uncovered[0] * estimand.returns.possible.width
        if method.name in COUNTED:
            covered = roll_out(estimand, method.name == "weighted-model", False)
            lost = np.array([mass.sum() for mass in covered.unvisited])
            worst, best = estimand.returns.remaining(np.arange(len(lost)))
            width = float(lost @ (best - worst))
    elif method.name == "bounds":
        source, width = CONFOUNDING, _width_of_sensitivity_bound(estimand)
    else:
        return replace(blank, predictable=False)
    return _around_lasting(blank, interval, [Room(source, BiasBound(width / 2, width / 2), 0.0)])


def _width_of_sensitivity_bound(estimand: Estimand) -> float:
    sensitivity, options = Sensitivity(estimand), estimand.options
    bounds: list[Bound] = [sensitivity.assumption_free]
    if options.odds_ratio is not None and (bound := sensitivity.bound(options.confounder)):
        bounds.append(bound)
    return max(min(sensitivity.both_ends(x, options.odds_ratio or 1).width for x in bounds), 0)

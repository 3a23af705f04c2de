"""Taking an interval apart, into parts that each shrink at their own rate."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, totals
from opegym_evaluators.checks.drift import logger_adapts
from opegym_evaluators.decisions.gaps import Gaps, find_gaps, gaps_in_table
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.fits.rollout import first_order_errors, roll_out
from opegym_evaluators.intervals.sensitivity import Bound, Sensitivity
from opegym_evaluators.intervals.student import student_interval
from opegym_evaluators.results import ESTIMATOR, Allowance, Finding, Interval, Score
from opegym_evaluators.results.precision import Noise, Precision, Room
from opegym_evaluators.sample import Question

#: The shares of a whole, each with the rate at which it shrinks.
Rates = Sequence[tuple[float, float]]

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
_GROWTH_STEPS = 10  # A learner's cells are grouped by their rate of growth, to a tenth.
_USUAL_GROWTH = 4  # That rate is exact for a log that grows by this factor.
#: As a learner settles, the visits to the cells that it keeps even out, so their room falls faster
#: than their noise. UCB-VI and SARSA show about this much.
_SETTLING = 0.3


def precision_of(
    question: Question,
    method: Method,
    score: Score,
    interval: Interval,
    findings: Sequence[Finding],
) -> Precision:
    """Return the parts of one value's interval."""
    sample, units = question.sample, question.sample.units
    gaps = _gaps(question, method, score, findings)
    blank = Precision(
        sample.episodes,
        None if units.declared is None else units.count,
        question.options.level,
        score.value,
        gaps=gaps.largest,
        learner=method.name == "adaptive" and logger_adapts(sample),
    )
    if math.isnan(score.value):
        return _of_bound(question, method, blank, interval, findings)
    if gaps.largest and _failed(findings, "improbable-actions"):
        return replace(blank, predictable=False)  # Fitted chances cannot tell rare from never.
    if score.bounds or score.influence is None:
        if not interval.width < question.returns.possible.width:
            return replace(blank, predictable=False)
        if not any(x.name == UNSEEN and x.assumes for x in findings):
            return _around_lasting(blank, interval, ())
        # Nothing varied, so the room is for an outcome too rare to have shown up.
        unseen = Allowance(score.value - interval.low, interval.high - score.value)
        return replace(blank, rooms=(Room(UNSEEN, unseen, 1.0),))

    shares: dict[str, Rates] = {name: [(1.0, rate)] for name, rate in _RATES.items()}
    shares |= {x: [(gaps.lasting_share, 0.0), (1 - gaps.lasting_share, 1.0)] for x in _FOR_GAPS}
    seen: Rates = [(1.0, 1.0)]
    unseen_rate = 2.0 if method.name in COUNTED else 1.0
    if blank.learner and sample.in_memory and sample.info.ordered:
        seen, shares[ESTIMATOR] = _learners_rates(question, score)
        unseen_rate = 2 * _mean_rate(seen)
    elif method.off_policy and question.target.kernel is not None:
        narrows = question.options.bandwidth is None
        seen = [(1.0, 2 * _SMOOTHED if narrows else 1.0)]
        shares[ESTIMATOR] = [(1.0, _SMOOTHED if narrows else 0.0)]
    found = _from_influence(blank, score, shares, seen, unseen_rate)
    if question.options.interval == "bootstrap":
        return _around_lasting(blank, interval, found.lasting)
    return found


def of_paired(a: Precision, b: Precision, score: Score, level: float) -> Precision:
    """What is left of each part in a difference shrinks as it does in the two values."""
    rooms = a.rooms + b.rooms
    shares = {
        source: _normalised((sum(x.allowance), x.rate) for x in rooms if x.source == source)
        for source in score.allowances
    }
    seen, unseen = _normalised(a.noise + b.noise, 1.0), _normalised([a.unseen, b.unseen], 1.0)
    blank = _of_both(a, b, level, score.value)
    return _from_influence(blank, score, shares, seen, _mean_rate(unseen))


def of_unpaired(a: Precision, b: Precision, interval: Interval, level: float) -> Precision:
    """Return the parts of a difference whose interval comes from the ends of two others."""
    opposed = (room._replace(allowance=Allowance(*room.allowance[::-1])) for room in b.lasting)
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
        learner=a.learner or b.learner,
    )


def _from_influence(
    blank: Precision, score: Score, shares: Mapping[str, Rates], seen: Rates, unseen_rate: float
) -> Precision:
    """Return the parts of Student's interval: noise, room for skew, and room for each source."""
    assert score.influence is not None
    variance, freedom = _variance_and_freedom(score.influence, score.extra_variance)
    rooms = tuple(
        Room(source, allowance.times(share), rate)
        for source, allowance in score.allowances.items()
        for share, rate in shares.get(source, [(1.0, _LIKE_NOISE)])
        if share > 0 and any(allowance)
    )
    found = replace(
        blank,
        noise=tuple(Noise(share * variance, rate) for share, rate in seen),
        unseen=Noise(score.extra_variance, unseen_rate),
        freedom=freedom,
        rooms=rooms,
    )
    whole, explained = student_interval(score, blank.level), found.interval(1)
    if not math.isfinite(whole.width):
        return replace(blank, predictable=False)
    skew = Allowance(max(explained.low - whole.low, 0), max(whole.high - explained.high, 0))
    return replace(found, rooms=(*rooms, Room("skew", skew, 1.0)))


def _around_lasting(blank: Precision, interval: Interval, lasting: Iterable[Room]) -> Precision:
    """Take for noise all of an interval that is not known to last."""
    if not math.isfinite(interval.width):
        return replace(blank, predictable=False)
    rooms = tuple(lasting)
    below, above = (sum(room.allowance[side] for room in rooms) for side in (0, 1))
    if below + above > max(interval.width, 0):  # The interval was cut to what is possible.
        cut = interval.width / (below + above)
        rooms = tuple(room._replace(allowance=room.allowance.times(cut)) for room in rooms)
        below, above = below * cut, above * cut
    half_width = (interval.width - below - above) / 2
    error = half_width / float(ndtri((1 + blank.level) / 2))
    centre = interval.low + below + half_width
    return replace(blank, centre=centre, noise=(Noise(error * error),), rooms=rooms)


def _normalised(
    sizes_and_rates: Iterable[tuple[float, float]], usual_rate: float = _LIKE_NOISE
) -> Rates:
    parts = [(size, rate) for size, rate in sizes_and_rates if size > 0]
    total = sum(size for size, _ in parts)
    return [(size / total, rate) for size, rate in parts] or [(1.0, usual_rate)]


def _mean_rate(rates: Rates) -> float:
    return sum(share * rate for share, rate in rates)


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


def _gaps(question: Question, method: Method, score: Score, findings: Sequence[Finding]) -> Gaps:
    """Look for gaps only where a check has found some, or made room for them."""
    uncovered = bool(_failed(findings, "no-overlap", "improbable-actions"))
    if not uncovered and not any(any(score.allowances.get(name, ())) for name in _FOR_GAPS):
        return Gaps()
    if method.name in COUNTED:
        weighted = method.name == "weighted-model"
        rollout = roll_out(question, weighted, False) if uncovered else roll_out(question, weighted)
        return gaps_in_table(question, rollout)
    if not uncovered and (method.name == "latent" or question.options.clip is not None):
        return Gaps()  # No observation is at fault: the room is for hidden states, or for the clip.
    return find_gaps(question)


def _failed(findings: Sequence[Finding], *names: str) -> list[Finding]:
    return [x for x in findings if x.name in names and x.outcome == "failed"]


def _of_bound(
    question: Question,
    method: Method,
    blank: Precision,
    interval: Interval,
    findings: Sequence[Finding],
) -> Precision:
    """A bound has sampling error at its ends, and between them a width that stays."""
    uncovered = [finding.statistic or 0.0 for finding in _failed(findings, "no-overlap")]
    if uncovered and blank.gaps and not any(gap.lasting for gap in blank.gaps):
        return replace(blank, predictable=False)
    if uncovered:
        source, width = "no-overlap", uncovered[0] * question.returns.possible.width
        if method.name in COUNTED:
            covered = roll_out(question, method.name == "weighted-model", False)
            lost = np.array([mass.sum() for mass in covered.unvisited])
            worst, best = question.returns.remaining(np.arange(len(lost)))
            width = float(lost @ (best - worst))
    elif method.name == "bounds":
        source, width = CONFOUNDING, _width_of_sensitivity_bound(question)
    else:
        return replace(blank, predictable=False)
    return _around_lasting(blank, interval, [Room(source, Allowance(width / 2, width / 2), 0.0)])


def _width_of_sensitivity_bound(question: Question) -> float:
    sensitivity, options = Sensitivity(question), question.options
    bounds: list[Bound] = [sensitivity.assumption_free]
    if options.odds_ratio is not None and (bound := sensitivity.bound(options.confounder)):
        bounds.append(bound)
    return max(min(sensitivity.both_ends(x, options.odds_ratio or 1).width for x in bounds), 0)


def _learners_rates(question: Question, score: Score) -> tuple[Rates, Rates]:
    """Return how the variance and the room for drift shrink under a logger that learns.

    Each cell is taken to go on being visited as often as in the log's last quarter. As a power of
    the log's length, that is 1 for a cell in steady use, more for one that the learner has come to
    favour, and near 0 for one that it abandoned.
    """
    sample, rollout = question.sample, roll_out(question, False)
    model, errors = rollout.model, first_order_errors(question, rollout)
    last_quarter = slice(sample.log.first_rows[3 * sample.episodes // 4], None)
    recent = np.bincount(model.cells_of(sample)[last_quarter], minlength=model.size)
    pace = (4 * recent + 1) / (model.visits + 1)
    power = np.log1p((_USUAL_GROWTH - 1) * pace) / math.log(_USUAL_GROWTH)
    group = np.maximum(np.rint(power * _GROWTH_STEPS), 1).astype(np.int64)
    powers = np.arange(2 * _GROWTH_STEPS) / _GROWTH_STEPS

    assert score.influence is not None
    variance = totals(group, errors.cell_variance, len(powers))
    of_first_states = max(score.influence @ score.influence - variance.sum(), 0)
    variance[_GROWTH_STEPS] += of_first_states
    # A cell's room is its standard error, as far as its visits fall unevenly through the log.
    error = np.sqrt(errors.cell_variance + errors.unseen_variance)
    room = totals(group, error * np.minimum(1, 0.2 + np.abs(pace - 1)), len(powers))
    room_rates = powers / 2 + _SETTLING * np.minimum(powers, 1)
    return (
        _normalised(zip(variance.tolist(), powers.tolist(), strict=True), 1.0),
        _normalised(zip(room.tolist(), room_rates.tolist(), strict=True)),
    )

"""The one inference step: from a score and its checks to an interval that holds the truth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, ratio
from opegym_core.errors import OpegymError
from opegym_evaluators.data import CLEARLY, Batch, Clusters, Estimand, logged_returns, margin
from opegym_evaluators.inference.resampling import bootstrap_interval
from opegym_evaluators.results import (
    NO_BIAS,
    BiasBound,
    Finding,
    Interval,
    Score,
    around,
    intersection,
    most_telling,
    tested,
    towards,
)
from opegym_evaluators.results.score import Precision, standard_error

#: This cause's bound is for each unit of ln(2 / (1 − level)), so that it serves at any level.
_UNSEEN = "no-variation"
_EXPLODED_WEIGHT, _ROUNDING = 100, 1e-9
_FEWEST_CARRIERS = 20  # With fewer, intervals miss over one time in ten.
_CONCENTRATED = 20  # Terms for each carrier. Normal terms have about 3.
_LOPSIDED = 4  # The ratio of the two sides' variances.
_ALL_BUT_ZERO = 1e-12  # An episode without weight may have a term of either sign, this small.
_MOST_IN_TAIL, _HEAVIEST_TAIL = 50, 0.75


class Inference(NamedTuple):
    """The `value` to show, its interval, and the score with every bound on its bias."""

    value: float
    interval: Interval
    score: Score
    findings: tuple[Finding, ...]
    #: The interval before it was cut to what is possible.
    uncut: Interval


def infer(
    estimand: Estimand,
    score: Score,
    findings: Sequence[Finding],
    refit: Callable[[Estimand], float],
    *,
    keep_possible: bool,
) -> Inference:
    """Return the interval, widened or replaced as the checks ask, and cut to what is possible.

    If `keep_possible`, an impossible value gives way to the nearest possible one.
    """
    score, returns, made = _allowing_for(score, most_telling(findings)), estimand.returns, []
    if math.isnan(score.value) and not score.bounds:
        score = replace(score, bounds=(returns.possible,), assumes=returns.assumes)
    if not score.bounds:
        score, variation = _allowing_for_constancy(estimand, score)
        made.append(variation)
    if score.bounds:
        common = intersection(score.bounds)
        interval = common if common.width > 0 else score.bounds[0]
    elif estimand.options.interval == "bootstrap" and _UNSEEN not in score.bias_bounds:
        if estimand.options.fit is not None:
            raise OpegymError("The bootstrap refits the model, so it cannot use a given fit.")
        (low, high), bias = (
            bootstrap_interval(estimand, refit),
            total_bias(score, estimand.options.level),
        )
        interval = Interval(low - bias.below, high + bias.above)
    else:
        interval = student_interval(score, estimand.options.level)
    found = Inference(score.value, interval, score, tuple(made), interval)
    # The logged range must not cut a bound that is open because that range may not hold.
    is_open = any(x.bound is not None and math.isinf(x.bound.width) for x in findings)
    if score.proven or is_open or returns.possible.width == 0:
        return found
    return _within_limits(estimand, found, keep_possible)


def student_interval(score: Score, level: float) -> Interval:
    """Return the interval of a value or a difference: Student's, widened for skew and for bias."""
    assert score.influence is not None
    half_width = margin(score.influence, level, score.extra_variance)
    skew = _skew(score.influence, half_width, level)
    return around(score.value, half_width, total_bias(score, level).plus(skew))


def paired(clusters: Clusters, a: Score, b: Score) -> Score | None:
    """Return the difference of two scores, unless either has bounds in place of influence terms."""
    if a.influence is None or b.influence is None or a.bounds or b.bounds:
        return None
    left, right = clusters.aligned(a.influence, b.influence)
    return replace(a, influence=left) - replace(b, influence=right)


def total_bias(score: Score, level: float) -> BiasBound:
    biases = score.biases
    unseen = biases.pop(_UNSEEN, NO_BIAS).times(math.log(2 / (1 - level)))
    return reduce(BiasBound.plus, biases.values(), unseen)


def _skew(influence: FloatArray, half_width: float, level: float) -> BiasBound:
    """Return how far skewed terms shift the interval, by the Cornish–Fisher expansion.

    With rare large rewards or weights, a low estimate also has a low standard error.
    """
    scale = float(np.abs(influence).max(initial=0))
    if not 1e-150 < scale < math.inf:
        return BiasBound()
    terms, z = influence / scale, float(ndtri((1 + level) / 2))
    squares = terms * terms
    shift = scale * float(squares @ terms) / float(squares.sum()) * (2 * z * z + 1) / 6
    return towards(min(max(shift, -half_width), half_width))


def _allowing_for(score: Score, findings: Sequence[Finding]) -> Score:
    """Return the score with the bias bounds that its checks ask for, or the bound that replaces it."""
    if bounds := tuple(finding.bound for finding in findings if finding.bound is not None):
        return replace(score, value=math.nan, bounds=bounds)
    asked = {finding.name: finding.bias_bound for finding in findings if any(finding.bias_bound)}
    own = {cause: BiasBound(*bound) for cause, bound in score.bias_bounds.items()}
    both = {cause: bound.plus(own.get(cause, NO_BIAS)) for cause, bound in asked.items()}
    return replace(score, bias_bounds=own | both)


def _is_constant(estimand: Estimand, score: Score) -> bool:
    """Return whether the influence terms hold nothing but rounding error."""
    scale = max(abs(score.value), estimand.returns.possible.width)
    noise = standard_error(score) or 0.0
    return estimand.data.whole.summary.rewards == (0, 0) or noise <= _ROUNDING * scale


def _allowing_for_constancy(estimand: Estimand, score: Score) -> tuple[Score, Finding]:
    """Return the score with a bound for an outcome too rare to have shown up, if nothing varied."""
    assert score.influence is not None
    data, (low, high) = estimand.data.whole, estimand.returns.possible
    constant = _is_constant(estimand, score)
    finding = tested(
        _UNSEEN,
        standard_error(score),
        fails=constant and low == high,
        message="Every reward is the same, so nothing shows how much they could vary. Declare "
        "reward_range=, or collect more episodes.",
        assumes=estimand.returns.assumes if constant and low < high else (),
    )
    if not constant:
        return score, finding
    if low == high:
        return replace(score, bounds=(Interval(-math.inf, math.inf),)), finding
    # A subsample may be all that it saw.
    size: float = estimand.data.clusters.of_episodes.max() + 1
    if (weights := score.weights) is not None:
        by_episode = data.clusters.declared is None
        size = weights.effective_sample_size if by_episode else weights.effective_units
    unseen = BiasBound(score.value - low, high - score.value).times(1 / max(size, 1))
    return replace(score, extra_variance=0.0).with_bias(_UNSEEN, unseen), finding


def _within_limits(estimand: Estimand, found: Inference, keep_possible: bool) -> Inference:
    """Return the interval cut to the returns that are possible. A value outside them is doubted."""
    (value, interval, score, findings, uncut), returns = found, estimand.returns
    limits, nearest = returns.limits, float(np.clip(value, *returns.limits))
    impossible = abs(value - nearest) > _ROUNDING * returns.possible.width
    exploded = impossible and score.weights is not None and score.weights.largest > _EXPLODED_WEIGHT
    moves = exploded or (impossible and keep_possible)
    finding = tested(
        "impossible-value",
        abs(value - nearest),
        fails=impossible,
        message=f"The formula gives {value:.6g}, outside the possible returns {limits}."
        f"{' The nearest possible value is shown.' * moves} Try another method, or collect more episodes.",
        diagnostics={"formula_value": value} if moves else {},
    )
    findings += () if math.isnan(value) else (finding,)
    if impossible and not moves:
        return found._replace(findings=findings)
    if exploded or (moves and nearest not in interval):
        interval, score = Interval(-math.inf, math.inf), replace(score, bounds=(limits,))
    elif moves:
        # The interval moves with the value: the sliver that was possible would look precise.
        (low, high), excess = interval, value - nearest
        interval = Interval(min(low, low - excess), max(high, high - excess))
    cut = Interval(*np.clip(interval, *limits).tolist())
    if cut != interval:
        score = replace(score, assumes=score.assumes + returns.assumes_of_limits)
    return Inference(
        nearest, cut if cut.width or not interval.width else limits, score, findings, uncut
    )


def precision_of(estimand: Estimand, found: Inference, findings: Sequence[Finding]) -> Precision:
    """Return what a value's interval is made of."""
    data, score = estimand.data.whole, found.score
    gaps = next((finding.gaps for finding in findings if finding.gaps), ())
    if score.bounds:
        lasting = {x.name: BiasBound(x.lasting / 2, x.lasting / 2) for x in findings if x.lasting}
    else:
        lasting = {x.name: x.bias_bound.times(_lasting_share(x)) for x in findings}
    improbable = any(finding.name == "low-sample-size" and finding.gaps for finding in findings)
    rare_or_never = score.bounds and gaps and not any(gap.lasting for gap in gaps)
    vacuous = score.bounds and not found.interval.width < estimand.returns.limits.width
    whole_log = Precision(
        data.episodes,
        None if data.clusters.declared is None else data.clusters.count,
        score.value,
        lasting={cause: bound for cause, bound in lasting.items() if any(bound)},
        gaps=gaps,
        predictable=not (rare_or_never or improbable or (vacuous and not lasting)),
        learner="adaptive-log" in score.bias_bounds,
        in_blocks=score.influence is not None and len(score.influence) < data.clusters.term_count,
    )
    interval = found.interval if score.bounds else found.uncut
    return with_reach(whole_log, score, interval, estimand.options.level)


def _lasting_share(finding: Finding) -> float:
    """Return how much of a check's bias bound more episodes would leave."""
    clear_misfit = finding.name == "poor-fit" and (finding.statistic or 0) < CLEARLY
    return 1.0 if clear_misfit else finding.lasting


def with_reach(precision: Precision, score: Score, interval: Interval, level: float) -> Precision:
    """Return a precision with the parts of this score's interval that are not known to last."""
    lasting = np.sum([NO_BIAS, *precision.lasting.values()], axis=0)
    quantile = float(ndtri((1 + level) / 2))
    if score.bounds or score.influence is None:
        centre = interval.low / 2 + interval.high / 2
        noise = reach = np.full(2, interval.width / 2)
        error = max(interval.width - lasting.sum(), 0) / 2 / quantile
    else:
        centre, error = score.value, math.sqrt(score.influence @ score.influence)
        reach = np.array([centre - interval.low, interval.high - centre])
        measured = (bound for cause, bound in score.biases.items() if cause != _UNSEEN)
        noise = quantile * error + np.sum([NO_BIAS, *measured], axis=0)
    if not np.isfinite(reach).all():
        return replace(precision, predictable=False)
    return replace(
        precision,
        centre=centre,
        standard_error=error,
        noise=BiasBound(*np.maximum(noise - lasting, 0).tolist()),
        small_sample=BiasBound(*np.maximum(reach - noise, 0).tolist()),
    )


def check_tail(estimand: Estimand, score: Score) -> Finding:
    """Return the check of whether a few large rewards carry the estimate.

    A log that lacks the largest ones has both a low estimate and a low standard error.
    So the interval reaches further on the heavy side, by what lies past the largest term if the
    tail goes on as Pareto's.
    """
    terms = _by_episode(estimand, score)
    light, heavy = sorted((np.fmax(terms, 0), np.fmax(-terms, 0)), key=lambda side: side @ side)
    if _is_constant(estimand, score) or not (light.any() and 1e-150 < heavy.max() < 1e150):
        return tested("few-rewards", None, fails=False, message="")
    carriers = float(heavy.sum() ** 2 / (heavy @ heavy))
    lopsided = bool(heavy @ heavy > _LOPSIDED * (light @ light))
    if not (lopsided and carriers < len(terms) / _CONCENTRATED):
        return tested("few-rewards", carriers, fails=False, message="")
    heavy = heavy[heavy > _ALL_BUT_ZERO * heavy.max()]
    few, bias = carriers < _FEWEST_CARRIERS, _beyond_largest(heavy)
    if score.weights is not None and _is_one_yes_or_no(estimand.data):
        # No larger reward exists. The largest term may yet have fallen on the row that weighs most.
        most = score.weights.largest / estimand.data.whole.analysed_episodes
        room = max(most - heavy.max(), 0)
        few, bias = False, room if few else min(bias, room)
    kind = "episodes" if estimand.data.clusters.declared is None else "units"
    return tested(
        "few-rewards",
        carriers,
        fails=few and _is_uneven(heavy),
        message=f"About {carriers:.0f} {kind} carry the estimate, and larger ones may be missing "
        f"from the log. Collect more {kind}, or cap the rewards.",
        bias_bound=towards(math.copysign(bias, (terms**3).sum())),
    )


def _by_episode(estimand: Estimand, score: Score) -> FloatArray:
    """Return the influence terms. Blocks hide the tail, so for those the logged returns stand in."""
    assert score.influence is not None
    if len(score.influence) == estimand.data.clusters.term_count:
        return score.influence
    if not estimand.data.summary.finished:
        return np.zeros(0)
    terms = logged_returns(estimand.data, estimand.gamma)[1]
    return ratio(terms * np.linalg.norm(score.influence), float(np.linalg.norm(terms)))


def _is_one_yes_or_no(data: Batch) -> bool:
    """Return whether each episode is a single row of its own, with a reward of 0 or 1."""
    single = data.longest == 1 and data.clusters.declared is None
    return single and bool(np.isin(data.log.reward, (0, 1)).all())


def _is_uneven(side: FloatArray) -> bool:
    """Return whether the largest terms differ. If not they are a count, for which the interval holds."""
    largest = np.sort(side)[-5:]
    return bool(len(side) < 5 or largest[0] < 0.8 * largest[-1])


def _beyond_largest(side: FloatArray) -> float:
    count = min(len(side) // 2, int(3 * math.sqrt(len(side))), _MOST_IN_TAIL)
    if count < 2:
        return 0.0
    threshold, *tail = np.sort(side)[-count - 1 :]
    index = min(float(np.log(np.divide(tail, threshold)).mean()), _HEAVIEST_TAIL)  # Hill's.
    return float(threshold * count**index * index / (1 - index))

"""Do a few large rewards carry the estimate?"""

import math

import numpy as np

from opegym_core.arrays import FloatArray, ratio
from opegym_evaluators.data import Batch, Estimand, logged_returns
from opegym_evaluators.results import Finding, Score, tested, towards

_FEWEST_CARRIERS = 20  # With fewer, intervals miss over one time in ten.
_CONCENTRATED = 20  # Terms for each carrier. Normal terms have about 3.
_LOPSIDED = 4  # The ratio of the two sides' variances.
_ROUNDING = 1e-12  # An episode without weight may have a term of either sign, this small.
_MOST_IN_TAIL, _HEAVIEST_TAIL = 50, 0.75


def check_tail(estimand: Estimand, score: Score) -> Finding:
    """A log that lacks the largest rewards has both a low estimate and a low standard error.

    So the interval reaches further on the heavy side, by what lies past the largest term if the
    tail goes on as Pareto's.
    """
    terms = _by_episode(estimand, score)
    light, heavy = sorted((np.fmax(terms, 0), np.fmax(-terms, 0)), key=lambda side: side @ side)
    if not (light.any() and 1e-150 < heavy.max() < 1e150):
        return tested("few-rewards", None, fails=False, message="")
    carriers = float(heavy.sum() ** 2 / (heavy @ heavy))
    lopsided = bool(heavy @ heavy > _LOPSIDED * (light @ light))
    if not (lopsided and carriers < len(terms) / _CONCENTRATED):
        return tested("few-rewards", carriers, fails=False, message="")
    heavy = heavy[heavy > _ROUNDING * heavy.max()]
    few, bias = carriers < _FEWEST_CARRIERS, _beyond_largest(heavy)
    if few and score.weights is not None and _is_one_yes_or_no(estimand.data):
        # No larger reward exists. What may be missing is one more on the row that weighs most.
        low, high = estimand.data.whole.summary.rewards
        bias = max(
            bias, (high - low) * score.weights.largest / estimand.data.whole.analysed_episodes
        )
        few = False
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
    """Blocks of episodes hide the tail, so there the logged returns stand in, at the same variance."""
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
    """A few rewards of one size, such as clicks, are a count, for which the interval holds."""
    largest = np.sort(side)[-5:]
    return bool(len(side) < 5 or largest[0] < 0.8 * largest[-1])


def _beyond_largest(side: FloatArray) -> float:
    count = min(len(side) // 2, int(3 * math.sqrt(len(side))), _MOST_IN_TAIL)
    if count < 2:
        return 0.0
    threshold, *tail = np.sort(side)[-count - 1 :]
    index = min(float(np.log(np.divide(tail, threshold)).mean()), _HEAVIEST_TAIL)  # Hill's.
    return float(threshold * count**index * index / (1 - index))

"""Do a few large rewards carry the estimate?"""

import math

import numpy as np

from opegym_core.arrays import FloatArray, ratio
from opegym_evaluators.results import Finding, Score, tested, towards
from opegym_evaluators.sample import Question, Sample, logged_returns

_FEWEST_CARRIERS = 20  # With fewer, intervals miss over one time in ten.
_CONCENTRATED = 20  # Terms for each carrier. Normal terms have about 3.
_LOPSIDED = 4  # The ratio of the two sides' variances.
_MOST_IN_TAIL, _HEAVIEST_TAIL = 50, 0.75


def check_tail(question: Question, score: Score) -> Finding:
    """A log that lacks the largest rewards has both a low estimate and a low standard error.

    So the interval reaches further on the heavy side, by what lies past the largest term if the
    tail goes on as Pareto's.
    """
    terms = _by_episode(question, score)
    light, heavy = sorted((np.fmax(terms, 0), np.fmax(-terms, 0)), key=lambda side: side @ side)
    if not (light.any() and 1e-150 < heavy.max() < 1e150):
        return tested("few-rewards", None, fails=False, message="")
    carriers = float(heavy.sum() ** 2 / (heavy @ heavy))
    lopsided = bool(heavy @ heavy > _LOPSIDED * (light @ light))
    if not (lopsided and carriers < len(terms) / _CONCENTRATED):
        return tested("few-rewards", carriers, fails=False, message="")
    heavy = heavy[heavy > 0]
    few, room = carriers < _FEWEST_CARRIERS, _beyond_largest(heavy)
    if few and score.weights is not None and _is_one_yes_or_no(question.sample):
        # No larger reward exists. What may be missing is one more on the row that weighs most.
        low, high = question.sample.census.rewards
        room = max(room, (high - low) * score.weights.largest / question.sample.member_count)
        few = False
    kind = "episodes" if question.sample.units.declared is None else "units"
    return tested(
        "few-rewards",
        carriers,
        fails=few and _is_uneven(heavy),
        message=f"About {carriers:.0f} {kind} carry the estimate, and larger ones may be missing "
        f"from the log. Collect more {kind}, or cap the rewards.",
        allowance=towards(math.copysign(room, (terms**3).sum())),
    )


def _by_episode(question: Question, score: Score) -> FloatArray:
    """Blocks of episodes hide the tail, so there the logged returns stand in, at the same variance."""
    assert score.influence is not None
    if len(score.influence) == question.sample.units.term_count:
        return score.influence
    if not question.sample.census.finished:
        return np.zeros(0)
    terms = logged_returns(question.sample, question.gamma)[1]
    return ratio(terms * np.linalg.norm(score.influence), float(np.linalg.norm(terms)))


def _is_one_yes_or_no(sample: Sample) -> bool:
    """Return whether each episode is a single row of its own, with a reward of 0 or 1."""
    single = sample.census.longest == 1 and sample.units.declared is None
    return single and not sample.shared_sum(_other_rewards)


def _other_rewards(part: Sample) -> int:
    return int(np.isin(part.log.reward, (0, 1), invert=True).sum())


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

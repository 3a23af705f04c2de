"""Does the log cover the target? What the weights say."""

import math

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators import coverage
from opegym_evaluators.classical.terms import Terms
from opegym_evaluators.classical.weighing import uncovered_share, weigh
from opegym_evaluators.classical.weights import plain_weights
from opegym_evaluators.estimate import Interval, Notice, short
from opegym_evaluators.intervals import around, margin
from opegym_evaluators.question import Answer, Question
from opegym_evaluators.returns import mean_and_influence

_LEAST_SAMPLE_SIZE = 50
_HEAVY_TAIL, _SAMPLE_SIZE_FOR_HEAVY_TAIL = 0.7, 120
_MEAN_WEIGHT_LEVEL = 0.999


def check_overlap(question: Question, source: str, terms: Terms, answer: Answer) -> None:
    """Add the weights' diagnostics and warnings, and give up if the target leaves the log."""
    count, (mean, errors) = (
        question.evidence.finished,
        mean_and_influence(terms.deciding, terms.members),
    )
    log_sum, log_squares = terms.moments.log_weight
    size = math.exp(2 * log_sum - log_squares) if log_sum > -np.inf else 0.0
    tail = _tail_index(terms.largest_logs.value)
    answer.diagnostics |= {
        "effective_sample_size": size,
        "mean_weight": mean,
        "largest_weight": float(plain_weights(terms.largest_logs.value.max())),
        "weight_tail_index": tail,
    }
    if size < _LEAST_SAMPLE_SIZE:
        needed = count * (4 * _LEAST_SAMPLE_SIZE / max(size, 1) - 1)
        answer.warnings.append(
            Notice(
                "low-sample-size",
                f"The weights leave an effective sample size of {size:.1f} from {count:,} episodes. "
                f"Log with a policy nearer the target, or collect at least {short(float(f'{needed:.1g}'))} "
                "more episodes.",
            )
        )
    elif tail > _HEAVY_TAIL and size < min(_SAMPLE_SIZE_FOR_HEAVY_TAIL, count / 4):
        answer.warnings.append(
            Notice(
                "heavy-tailed-weights",
                f"The weights have a heavy tail (index {tail:.2f}), so the episodes that matter most "
                "may be missing. Log with a policy nearer the target.",
            )
        )
    if question.options.clip is not None:
        _allow_for_missing_mass(question, answer, 1 - mean)
    elif abs(mean - 1) > margin(errors, _MEAN_WEIGHT_LEVEL) + 1e-6:
        _explain_mean_weight(question, source, terms.members, answer, mean)


def _tail_index(logs: FloatArray) -> float:
    """Return Hill's estimate for the largest weights. Above 0.5 their variance looks infinite."""
    positive = logs[logs > -np.inf]
    top = int(min(len(positive) / 5, 3 * math.sqrt(len(positive))))
    if top < 5:
        return 0.0
    largest = np.sort(np.partition(positive, -top - 1)[-top - 1 :])
    # Weights that crowd under a ceiling have no tail, however widely the lesser ones spread. In a
    # real tail, the ten largest alone give under half the index only 3% of the time.
    wide, tip = (float(part[1:].mean() - part[0]) for part in (largest, largest[-11:]))
    return min(wide, 2 * tip)


def _allow_for_missing_mass(question: Question, answer: Answer, missing: float) -> None:
    if missing > 0:
        answer.slack = (missing * question.possible_returns.width,) * 2
        answer.assumptions += question.range_assumptions()


def _completed_returns(part: Question, source: str, rest: float) -> FloatArray:
    """Episodes that the weights do not account for are taken to earn `rest`."""
    log, returns = part.log, np.zeros(len(part.log))
    final = plain_weights(weigh(part, source)[log.last_rows[log.finished]])
    returns[log.finished] = final * (log.returns(part.gamma) - rest) + rest
    return part.evidence.folded(returns)


def _explain_mean_weight(
    question: Question, source: str, members: FloatArray, answer: Answer, mean: float
) -> None:
    if mean < 1 and (share := uncovered_share(question, source)) > coverage.MOST_UNCOVERED:
        ends = (
            question.total(_completed_returns, source, end) for end in question.possible_returns
        )
        low, high = (
            around(value, margin(errors, question.options.level))
            for value, errors in (mean_and_influence(sums, members) for sums in ends)
        )
        coverage.give_up(question, answer, Interval(low.low, high.high), share)
        return
    _allow_for_missing_mass(question, answer, min(1 - mean, 1))
    answer.warnings.append(
        Notice(
            "mean-weight",
            f"The weights average {mean:.3g} and should average 1: the log misses some of what "
            "the target does, or the propensities are wrong. Check them, and explore more.",
            serious=abs(mean - 1) > coverage.MOST_UNCOVERED,
        )
    )

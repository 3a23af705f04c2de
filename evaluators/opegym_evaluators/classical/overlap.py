"""Does the log cover the target? What the weights say."""

import math

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators import coverage
from opegym_evaluators.classical.weighing import Weighing
from opegym_evaluators.classical.weights import Weights
from opegym_evaluators.estimate import Interval, Notice, short
from opegym_evaluators.intervals import margin, mean_interval
from opegym_evaluators.question import Answer, Question

_LEAST_SAMPLE_SIZE = 50
_HEAVY_TAIL, _SAMPLE_SIZE_FOR_HEAVY_TAIL = 0.7, 120
_MEAN_WEIGHT_LEVEL = 0.999
_NEGLIGIBLE_DISCOUNT = 0.01


def deciding_weights(question: Question, weights: Weights) -> FloatArray:
    """Return each episode's log-weight at its last step that the discount leaves any say."""
    log, gamma = weights.log, question.gamma
    if gamma == 1:
        return weights.logs[log.last_rows]
    last_step = int(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(gamma)) if gamma else 0
    return weights.logs[np.minimum(log.last_rows, log.first_rows + last_step)]


def check_overlap(weighing: Weighing, answer: Answer) -> None:
    """Add the weights' diagnostics and warnings, and give up if the target leaves the log."""
    question, weights = weighing.question, weighing.weights
    logs = deciding_weights(question, weights)
    final = np.exp(np.minimum(logs, 300))
    scaled = np.exp(logs - logs.max()) if logs.max() > -np.inf else final
    count, mean = len(final), float(final.mean())
    size = float(scaled.sum() ** 2 / max(scaled @ scaled, 1))
    tail = _tail_index(logs)
    answer.diagnostics |= {
        "effective_sample_size": size,
        "mean_weight": mean,
        "largest_weight": float(final.max()),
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
    elif abs(mean - 1) > margin((final - mean) / count, _MEAN_WEIGHT_LEVEL) + 1e-6:
        _explain_mean_weight(weighing, answer, mean)


def _tail_index(logs: FloatArray) -> float:
    """Return Hill's estimate for the largest weights. Above 0.5 their variance looks infinite."""
    positive = logs[logs > -np.inf]
    top = int(min(len(positive) / 5, 3 * math.sqrt(len(positive))))
    if top < 5:
        return 0.0
    largest = np.partition(positive, -top - 1)[-top - 1 :]
    return float(largest[1:].mean() - largest[0])


def _allow_for_missing_mass(question: Question, answer: Answer, missing: float) -> None:
    if missing > 0:
        answer.slack = (missing * question.possible_returns.width,) * 2
        answer.assumptions += question.range_assumptions()


def _explain_mean_weight(weighing: Weighing, answer: Answer, mean: float) -> None:
    question, weights = weighing.question, weighing.weights
    if mean < 1 and (share := weighing.uncovered_share()) > coverage.MOST_UNCOVERED:
        # Episodes that the weights do not account for could have earned anything.
        final, returns = weights.values[weights.log.last_rows], weights.log.returns(question.gamma)
        low, high = (
            mean_interval(final * (returns - end) + end, question.options.level)
            for end in question.possible_returns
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

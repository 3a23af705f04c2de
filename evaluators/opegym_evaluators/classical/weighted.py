"""The weighted estimators. Each is one way of weighting, applied to rewards or to residuals.

With residuals r_t − Q(o_t, a_t) + γV(o_{t+1}) in place of rewards, and V(o_0) added, `pdis`
becomes `dr` and `wpdis` becomes `wdr`. All are valid if the propensities are those that the
logger really used, whatever it could see.
"""

from collections.abc import Callable

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.classical.baseline import cross_fitted_values
from opegym_evaluators.classical.overlap import check_overlap
from opegym_evaluators.classical.weighing import Weighing
from opegym_evaluators.classical.weights import Terms, Weights
from opegym_evaluators.estimate import Notice
from opegym_evaluators.intervals import margin
from opegym_evaluators.question import Answer, Question

Weighting = Callable[[Weights, FloatArray], Terms]


def estimate_weighted(
    question: Question, weighting: Weighting, doubly_robust: bool = False
) -> Answer:
    weighing = Weighing(question)
    whole, log, rows, weights = question.log, weighing.log, weighing.rows, weighing.weights
    payoff, start = log.reward, np.zeros(len(log))
    if doubly_robust:
        q, v = (values[rows] for values in question.once("baseline", cross_fitted_values))
        following = np.roll(v, -1)
        following[log.last_rows] = 0
        payoff, start = log.reward - q + question.gamma * following, v[log.first_rows]
    terms = weighting(weights, payoff if question.gamma == 1 else payoff * question.gamma**log.step)
    influence = terms.influence + (start - start.mean()) / len(log)
    if weighing.source == "counted":
        influence += weighing.counting_influence(terms.by_row)

    answer = Answer(terms.value + float(start.mean()), influence)
    weighing.vouch(answer)
    if log is not whole:
        answer.influence = np.zeros(len(whole))
        answer.influence[whole.finished] = influence
        _allow_for_unfinished(question, answer, influence)
    check_overlap(weighing, answer)
    if weighing.source == "fitted" and not doubly_robust and answer.interval is None:
        # An error in the classifier moves this estimate at first order, and the robust one not.
        allow_for_gap(
            answer, estimate_weighted(question, Weights.normalised_per_decision, True).value
        )
    return answer


def allow_for_gap(answer: Answer, robust_value: float) -> None:
    """Stretch the interval towards a doubly robust estimate, whose distance measures the bias."""
    gap = float(np.nan_to_num(robust_value - answer.value))
    answer.slack = (answer.slack[0] + max(-gap, 0), answer.slack[1] + max(gap, 0))
    answer.diagnostics["doubly_robust_value"] = robust_value


def _allow_for_unfinished(question: Question, answer: Answer, influence: FloatArray) -> None:
    """Long episodes are the likeliest to be cut off, so leaving them out is a bias."""
    log = question.log
    unfinished = len(log) - len(influence)
    equal_lengths = not question.evidence.ends_early
    bias = 0 if equal_lengths else unfinished / len(log) * float(log.returns(question.gamma).std())
    answer.warnings.append(
        Notice(
            "unfinished-episodes",
            f"{unfinished:,} of {len(log):,} episodes have no ending and are left out of the weighted "
            "returns. If they ran into a time limit, declare horizon=; otherwise let them finish.",
            serious=bias > margin(influence, question.options.level) / 4,
        )
    )

"""The weighted estimators. Each is one way of weighting, applied to rewards or to residuals.

With residuals r_t − Q(o_t, a_t) + γV(o_{t+1}) in place of rewards, and V(o_0) added, `pdis`
becomes `dr` and `wpdis` becomes `wdr`. All are valid if the propensities are those that the
logger really used, whatever it could see.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.errors import NotApplicableError
from opegym_evaluators import validity
from opegym_evaluators.classical.baseline import cross_fitted_values
from opegym_evaluators.classical.overlap import check_overlap
from opegym_evaluators.classical.propensity import CountedPropensities, uses_recorded
from opegym_evaluators.classical.weights import Terms, Weights, running_sum
from opegym_evaluators.estimate import Notice
from opegym_evaluators.intervals import margin
from opegym_evaluators.question import Answer, Question

Weighting = Callable[[Weights, FloatArray], Terms]


def estimate_weighted(
    question: Question, weighting: Weighting, doubly_robust: bool = False
) -> Answer:
    whole, evidence = question.log, question.evidence
    finished = whole.finished
    if not finished.any():
        raise NotApplicableError(
            "No episode in the log has finished, so there is no whole return to weigh. Mark "
            "endings as terminated or truncated, declare horizon=, or use the method 'model'."
        )
    rows = slice(None) if finished.all() else finished[whole.episode]
    log = whole if finished.all() else whole[finished]
    counted = None if uses_recorded(question) else CountedPropensities.of(question, rows)
    propensity = log.propensity if counted is None else counted.values
    assert propensity is not None
    weights = Weights(log, question.target.taken[rows] / propensity, question.options.clip)

    payoff, start = log.reward, np.zeros(len(log))
    if doubly_robust:
        q, v = (values[rows] for values in cross_fitted_values(question))
        following = np.roll(v, -1)
        following[log.last_rows] = 0
        payoff, start = log.reward - q + question.gamma * following, v[log.first_rows]
    terms = weighting(weights, payoff if question.gamma == 1 else payoff * question.gamma**log.step)
    influence = terms.influence + (start - start.mean()) / len(log)
    if counted is not None:
        before = running_sum(log, terms.by_row) - terms.by_row
        downstream = np.add.reduceat(terms.by_row, log.first_rows)[log.episode] - before
        influence += np.add.reduceat(counted.correction(downstream), log.first_rows)

    answer = Answer(terms.value + float(start.mean()), np.zeros(len(whole)))
    assert answer.influence is not None
    answer.influence[finished] = influence
    answer.diagnostics["propensities"] = "recorded" if counted is None else "estimated"
    if counted is None:
        answer.assumptions.append(validity.TRUE_PROPENSITIES)
    else:
        answer.assumptions.append(
            "The logger's probabilities are its frequencies by step and observation."
        )
        validity.require_no_confounding(question, answer)
        validity.require_fixed_logger(question, answer)
    if evidence.propensity_problem is not None:
        answer.warnings.append(replace(evidence.propensity_problem, serious=counted is None))
    if not finished.all():
        _allow_for_unfinished(question, answer, influence)
    check_overlap(question, weights, answer, recorded=counted is None)
    return answer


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

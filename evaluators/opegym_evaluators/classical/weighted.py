"""The weighted estimators. Each is one way of weighting, applied to rewards or to residuals.

With residuals r_t − Q(o_t, a_t) + γV(o_{t+1}) in place of rewards, and V(o_0) added, `pdis`
becomes `dr` and `wpdis` becomes `wdr`. All are valid if the propensities are those that the
logger really used, whatever it could see.
"""

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.classical import weighing
from opegym_evaluators.classical.baseline import fit_baseline
from opegym_evaluators.classical.overlap import check_overlap
from opegym_evaluators.classical.terms import Scales, Scheme, episode_terms, step_means
from opegym_evaluators.estimate import Notice
from opegym_evaluators.intervals import margin
from opegym_evaluators.merging import Means, share
from opegym_evaluators.question import Answer, Question
from opegym_evaluators.returns import logged_returns, mean_and_influence


def estimate_weighted(
    question: Question,
    *,
    whole_episodes: bool = False,
    normalised: bool = False,
    doubly_robust: bool = False,
) -> Answer:
    """Return the mean of Σ γ^t w_t · payoff_t, with the last weight for each w_t if `whole_episodes`.

    `normalised` divides by each step's total weight. A finished episode keeps its weight and earns 0.
    """
    evidence, source = question.evidence, weighing.propensity_source(question)
    baseline = question.once("baseline", fit_baseline) if doubly_robust else None
    scheme = Scheme(source, whole_episodes and evidence.longest > 1, baseline)
    if normalised:
        value, scales = _normalise(question, scheme)
    else:
        scales = Scales(
            np.full(evidence.longest, np.log(evidence.finished)), np.zeros(evidence.longest)
        )
    terms = question.total(episode_terms, scheme, scales)
    influence = terms.scaled
    if not normalised:
        value, influence = mean_and_influence(terms.scaled * evidence.finished, terms.members)
    start, start_influence = mean_and_influence(terms.first_values, terms.members)
    influence = influence + start_influence
    if terms.downstream is not None:
        influence += weighing.counting_influence(evidence, terms.downstream)

    answer = Answer(value + start, influence)
    weighing.vouch(question, source, answer)
    if doubly_robust and question.options.q is not None:
        answer.assumptions.append("The given Q was not fitted on this log.")
    if evidence.finished < evidence.episodes:
        _allow_for_unfinished(question, answer, influence)
    check_overlap(question, source, terms, answer)
    if source == "fitted" and not doubly_robust and answer.interval is None:
        # An error in the classifier moves this estimate at first order, and the robust one not.
        allow_for_gap(
            answer, estimate_weighted(question, normalised=True, doubly_robust=True).value
        )
    return answer


def _normalise(question: Question, scheme: Scheme) -> tuple[float, Scales]:
    (running, ended), steps = question.total(step_means, scheme), question.evidence.longest
    if scheme.whole_episodes:
        every = Means.of(np.zeros(steps, dtype=np.int64), ended.log_weight, ended.mean, 1)
        return float(every.mean[0]), Scales(
            every.log_weight.repeat(steps), every.mean.repeat(steps)
        )
    finished = np.append(-np.inf, np.logaddexp.accumulate(ended.log_weight)[:-1])
    total = np.logaddexp(running.log_weight, finished)
    means = share(running.log_weight, total) * running.mean
    return float(means @ question.gamma ** np.arange(steps)), Scales(total, means)


def allow_for_gap(answer: Answer, robust_value: float) -> None:
    """Stretch the interval towards a doubly robust estimate, whose distance measures the bias."""
    gap = float(np.nan_to_num(robust_value - answer.value))
    answer.slack = (answer.slack[0] + max(-gap, 0), answer.slack[1] + max(gap, 0))
    answer.diagnostics["doubly_robust_value"] = robust_value


def _allow_for_unfinished(question: Question, answer: Answer, influence: FloatArray) -> None:
    """Long episodes are the likeliest to be cut off, so leaving them out is a bias."""
    evidence, bias = question.evidence, 0.0
    unfinished = evidence.episodes - evidence.finished
    if evidence.ends_early:
        errors = logged_returns(evidence, question.gamma)[1]
        bias = unfinished / evidence.episodes * float(np.sqrt(evidence.finished * errors @ errors))
    answer.warnings.append(
        Notice(
            "unfinished-episodes",
            f"{unfinished:,} of {evidence.episodes:,} episodes have no ending and are left out of the "
            "weighted returns. If they ran into a time limit, declare horizon=; otherwise let them finish.",
            serious=bias > margin(influence, question.options.level) / 4,
        )
    )

"""Does the hidden-state model explain the log, and does the log pin it down?"""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_evaluators.data import Batch, Estimand, cached, combine, margin, mid_ranks
from opegym_evaluators.data.outcomes import all_outcomes
from opegym_evaluators.nuisance.censoring import may_leave
from opegym_evaluators.nuisance.latent import adequacy
from opegym_evaluators.nuisance.latent.candidates import MOST_EXCESS
from opegym_evaluators.nuisance.latent.counts import coarse
from opegym_evaluators.nuisance.latent.fit import LatentFit
from opegym_evaluators.nuisance.latent.value import latent_value
from opegym_evaluators.nuisance.logger import propensities_follow_the_log
from opegym_evaluators.premises.drift import SAME_EVERY_STEP
from opegym_evaluators.premises.hidden_state import LATE_EFFECTS, check_errors, for_target
from opegym_evaluators.premises.private_information import NO_OTHER_CONFOUNDER
from opegym_evaluators.results import BiasBound, Finding, Score, tested

_MOST_COLUMNS = 10
_FARTHEST_FIT = 3  # In half-widths of the interval.
_MOST_UNEXPLAINED = 0.005  # As a share of the variance of the target's probabilities.


def few_hidden_states(estimand: Estimand) -> Iterator[Finding]:
    """Yield the checks that a few hidden states explain the log. A faint misfit only widens the interval."""
    fit = latent_value(estimand).fit
    misfit, excess = fit.choice.misfit, fit.choice.candidate.excess
    faint = misfit.p_value < adequacy.LEVEL and not misfit.matters
    steps = estimand.data.steps / estimand.data.episodes
    bias = faint * misfit.size * fit.steps.reward_deviation * steps
    models_propensities = fit.steps.has_propensities and fit.structure.logger_sees_state
    logger_is_blind = propensities_follow_the_log(estimand.data)
    verb = "state explains" if fit.hidden_states == 1 else "states explain"
    explained = "the observations, the rewards and the logger's actions"
    if not fit.structure.logger_sees_state:
        explained = "the observations and the rewards, and the logger saw only what is logged"
    yield tested(
        "poor-fit",
        misfit.p_value,
        fails=misfit.matters,
        message=f"The fitted model misses how outcomes depend on {misfit.signal} "
        f"(p = {misfit.p_value:.2g}). Try other hidden_states=, or use 'bounds'.",
        bias_bound=BiasBound(bias, bias),
        assumes=(
            f"{fit.hidden_states} hidden {verb} {explained}.",
            *[NO_OTHER_CONFOUNDER] * (not (models_propensities or logger_is_blind)),
            SAME_EVERY_STEP,
        ),
    )
    errors = fit.choice.predictions.reward_residuals()[:, 0] * fit.steps.log.reward.std()
    yield for_target(estimand, _check_past(estimand.data, fit), errors)
    if models_propensities:
        yield tested(
            "contradicted-propensities",
            excess,
            fails=excess > MOST_EXCESS,
            message="In one fitted state an action is more frequent than its recorded propensities "
            "allow, so the states are not what the logger saw. Use 'wdr'.",
        )


@cached
def _check_past(data: Batch, fit: LatentFit) -> Finding:
    return check_errors(data, fit.choice.predictions.errors(), LATE_EFFECTS, of_belief=True)


def identified_value(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the check that the near-optimal fits roughly agree. The interval holds them all."""
    bias_bound = score.biases["ambiguous-fit"]
    low, high = score.value - bias_bound[0], score.value + bias_bound[1]
    assert score.influence is not None
    half_width = margin(score.influence, estimand.options.level, score.extra_variance)
    yield tested(
        "ambiguous-fit",
        max(bias_bound),
        fails=max(bias_bound) > _FARTHEST_FIT * half_width + 1e-9 * abs(score.value),
        message=f"Models that fit equally well give values from {low:.4g} to {high:.4g}. "
        "Collect more episodes, or log a better reading of the state.",
        bias_bound=bias_bound,
    )
    # The starts explore a flat likelihood only by luck.
    choice = latent_value(estimand).fit.choice
    is_flat = choice.candidate.structure.states > 1 and all(
        other.evidence <= choice.tried[0].evidence for other in choice.tried
    )
    if is_flat and not propensities_follow_the_log(estimand.data):
        message = (
            "One state explains the log as well as several, so it cannot show what they did to the "
            "logger and the outcomes. Leave out hidden_states=, or use 'bounds'."
        )
        yield tested("ambiguous-fit", None, fails=True, message=message)


def target_of_the_observation(estimand: Estimand) -> Iterator[Finding]:
    """Yield the checks that a target known only on rows acts on the observation and the step alone."""
    found = latent_value(estimand)
    if found.averaged_target is None:
        return
    steps, unexplained = found.fit.steps, found.averaged_target.unexplained
    groups = adequacy.groupings(steps) | {
        "the hidden state": found.fit.choice.predictions.smoothed.argmax(axis=1)
    }
    chances = estimand.target.probabilities
    varied = np.argsort(-unexplained.var(axis=0))[:2]
    misfit = adequacy.pattern_in(steps.data, [(unexplained[:, varied], groups, 0.0)])
    share = misfit.size**2 * unexplained.var(axis=0).sum() / (chances.var(axis=0).sum() or 1)
    yield tested(
        "target-saw-more",
        misfit.p_value,
        fails=misfit.matters and share > _MOST_UNEXPLAINED,
        message=f"Given the observation, the target's probabilities still follow {misfit.signal}. "
        "Add what it acts on to the observation, or give it as a Policy.",
    )
    lean = unexplained[np.arange(len(unexplained)), steps.columns["action"]]
    leaning = {"the target's lean": 1 + np.sign(lean.round(9)).astype(np.int64)}
    residuals = found.fit.choice.predictions.outcome_residuals()
    misfit = adequacy.pattern_in(steps.data, [(residuals, leaning, 1.0)])
    yield tested(
        "target-saw-more",
        misfit.p_value,
        fails=misfit.matters,
        message="The target acts on something that the model does not read, and the outcomes follow "
        "it. Use 'wdr'.",
    )


def ignorable_losses(data: Batch, cell: IntArray, reward_class: IntArray) -> Iterator[Finding]:
    """Yield the check that outcomes were lost only for what the method reads.

    That is the step and the `cell`, which numbers the observation and action, and for drop-out also
    the class of the reward.
    """
    if not data.is_censored:
        return
    log, weights = data.log, data.weights[data.log.episode]

    def residuals(lost: BoolArray, at_risk: BoolArray | bool, stratum: IntArray) -> FloatArray:
        share = ratio(*(totals(stratum, weights * at_risk * x, 0) for x in (lost, True)))
        return np.asarray(at_risk * (lost - share[stratum]))[:, None]

    stratum = combine(log.step, cell, reward_class)
    reasons = {"the size of the reward": (2 * mid_ranks(log.reward, stratum)).astype(np.int64)}
    reasons |= {f"outcome {n}": coarse(combine(x)) for n, x in enumerate(all_outcomes(log)[1:], 2)}
    if log.final_known[data.censored_episodes].all():
        for n, column in enumerate(log.next_observation.reshape(log.steps, -1).T[:_MOST_COLUMNS]):
            reasons[f"the next observation's column {n}"] = coarse(combine(column))
    patterns = [(residuals(data.incomplete, may_leave(data), stratum), reasons, 0.0)]
    if log.pending is not None:
        ends = (log.step + 1 == log.lengths[log.episode]) & log.finished[log.episode]
        late = residuals(log.pending, True, combine(log.step, cell))
        patterns.append((late, {"the ending": ends.astype(np.int64)}, 0.0))
    misfit = adequacy.pattern_in(data, patterns)
    if misfit.matters:
        message = f"Which outcomes were lost follows {misfit.signal}, which this method does not allow for."
        yield tested("drop-out", misfit.p_value, fails=True, message=message)

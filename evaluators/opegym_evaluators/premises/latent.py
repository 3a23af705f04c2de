"""Does the hidden-state model explain the log, and does the log pin it down?"""

from collections.abc import Iterator

import numpy as np

from opegym_evaluators.data import Estimand, margin
from opegym_evaluators.nuisance.latent import adequacy
from opegym_evaluators.nuisance.latent.candidates import MOST_EXCESS
from opegym_evaluators.nuisance.latent.value import latent_value
from opegym_evaluators.nuisance.logger import propensities_follow_the_log
from opegym_evaluators.premises.changing_dynamics import SAME_EVERY_STEP
from opegym_evaluators.premises.private_information import NO_OTHER_CONFOUNDER
from opegym_evaluators.results import BiasBound, Finding, Score, tested

_FEWEST_VISITS, _MOST_THIN_SHARE = 2, 0.02
_LEAST_SAMPLE_SIZE = 20
_FARTHEST_FIT = 3  # In half-widths of the interval.
_MOST_UNEXPLAINED = 0.005  # As a share of the variance of the target's probabilities.


def few_hidden_states(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """A few hidden states explain the log. A misfit too faint to reject the model widens it."""
    fit = latent_value(estimand).fit
    misfit, excess = fit.choice.misfit, fit.choice.candidate.excess
    faint = misfit.p_value < adequacy.LEVEL and not misfit.matters
    steps = estimand.data.steps / estimand.data.episodes
    bias = faint * float(np.sqrt(max(misfit.share, 0))) * fit.steps.reward_deviation * steps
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
        message=f"The fitted model misses how outcomes depend on {misfit.pattern} "
        f"(p = {misfit.p_value:.2g}). Try other hidden_states=, or use 'bounds'.",
        bias_bound=BiasBound(bias, bias),
        assumes=(
            f"{fit.hidden_states} hidden {verb} {explained}.",
            *[NO_OTHER_CONFOUNDER] * (not (models_propensities or logger_is_blind)),
            SAME_EVERY_STEP,
        ),
    )
    if models_propensities:
        yield tested(
            "contradicted-propensities",
            excess,
            fails=excess > MOST_EXCESS,
            message="In one fitted state an action is more frequent than its recorded propensities "
            "allow, so the states are not what the logger saw. Use 'wdr'.",
        )


def identified_value(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """The models that the log cannot tell apart roughly agree, and the interval holds them all."""
    found = latent_value(estimand)
    low, high = float(found.near_optimal.min()), float(found.near_optimal.max())
    bias_bound = BiasBound(found.value - low, high - found.value)
    influence = found.fit.models.influence(found.changes)
    half_width = margin(influence, estimand.options.level, found.simulation_variance)
    yield tested(
        "ambiguous-fit",
        max(bias_bound),
        fails=max(bias_bound) > _FARTHEST_FIT * half_width + 1e-9 * abs(found.value),
        message=f"Models that fit equally well give values from {low:.4g} to {high:.4g}. "
        "Collect more episodes, or log a better reading of the state.",
        bias_bound=bias_bound,
    )


def visited_states(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """In each hidden state, the logger often enough did what the target would."""
    found = latent_value(estimand)
    occupancy, visits = found.occupancy, found.fit.models.visits
    thin = float(occupancy[visits < _FEWEST_VISITS].sum())
    size = float(occupancy.sum() / (occupancy**2 / np.maximum(visits, _FEWEST_VISITS)).sum())
    bias = float(occupancy[visits < 1].sum() * np.ptp(estimand.data.summary.rewards)) / 2
    yield tested(
        "unvisited-cells",
        thin,
        fails=thin > _MOST_THIN_SHARE * occupancy.sum() or size < _LEAST_SAMPLE_SIZE,
        message="The target often takes actions that the logger hardly ever took in that hidden "
        f"state, which leaves the worth of about {size:.0f} episodes. Let the logger explore more.",
        bias_bound=BiasBound(bias, bias),
        diagnostics={"unvisited_mass": thin},
    )


def target_of_the_observation(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """A target that is known only on the log's rows acts on the observation and the step alone."""
    found = latent_value(estimand)
    if found.averaged_target is None:
        return
    steps, unexplained = found.fit.steps, found.averaged_target.unexplained
    groups = adequacy.groupings(steps) | {
        "the hidden state": found.fit.choice.predictions.smoothed.argmax(axis=1)
    }
    chances = estimand.target.probabilities
    varied = np.argsort(-unexplained.var(axis=0))[:2]
    misfit = adequacy.clearest(steps, [(unexplained[:, varied], groups, 0.0)])
    share = misfit.share * unexplained.var(axis=0).sum() / (chances.var(axis=0).sum() or 1)
    yield tested(
        "target-saw-more",
        misfit.p_value,
        fails=misfit.matters and share > _MOST_UNEXPLAINED,
        message=f"Given the observation, the target's probabilities still follow {misfit.pattern}. "
        "Add what it acts on to the observation, or give it as a Policy.",
    )
    lean = unexplained[np.arange(len(unexplained)), steps.columns["action"]]
    leaning = {"the target's lean": 1 + np.sign(lean.round(9)).astype(np.int64)}
    residuals = found.fit.choice.predictions.outcome_residuals()
    misfit = adequacy.clearest(steps, [(residuals, leaning, 1.0)])
    yield tested(
        "target-saw-more",
        misfit.p_value,
        fails=misfit.matters,
        message="The target acts on something that the model does not read, and the outcomes follow "
        "it. Use 'wdr'.",
    )

"""The default outcome model of a one-step log."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Estimand, cached
from opegym_evaluators.data.choices import TargetActions, target_choices
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.regression.choice import Regression, candidates, least_loss, linear
from opegym_evaluators.nuisance.regression.design import Design, design_with_actions
from opegym_evaluators.nuisance.regression.task import Task
from opegym_evaluators.options import Options

UNDER_TARGET = "linear under the target"


class Outcomes(NamedTuple):
    """Q(o, a) and V(o) on each row, and the kind of model that gave them."""

    q: FloatArray
    v: FloatArray
    model: str


def fit_outcomes(estimand: Estimand, importance: FloatArray) -> Outcomes:
    best, name = choose_outcome_model(estimand, importance)
    if name == UNDER_TARGET:
        q = np.clip(best.held_out, *estimand.data.summary.rewards)
        return Outcomes(q, q, name)
    return Outcomes(best.held_out, _expected(best, target_choices(estimand)), name)


def choose_outcome_model(estimand: Estimand, importance: FloatArray) -> tuple[Regression, str]:
    """Choose the model whose held-out loss is least where the target acts.

    One more candidate learns only there, by `importance` weights, and ignores the action. It wins
    when the outcome is simple under the target and intricate elsewhere.
    """
    data, options = estimand.data, estimand.options
    try:
        choices = target_choices(estimand)
    except NotApplicableError:  # The target is known only by its chance of each logged action.
        choices = None
    shared = [] if choices is None else _shared_models(data, options.folds, options.seed)
    if not importance.any():
        importance = fit_weights(data, options)
    under_target = Task(data, options, Design(data), data.log.reward, importance)
    best = least_loss([*shared, linear(under_target)], importance)
    return best, UNDER_TARGET if best.task is under_target else best.regressor.name


def _expected(regression: Regression, choices: TargetActions) -> FloatArray:
    """Return each row's forecast, averaged over the target's choices."""
    forecast = regression.predict(choices.row, choices.action)
    return totals(choices.row, choices.chance * forecast, len(regression.held_out))


@cached
def linear_model(data: Batch, folds: int, seed: int) -> Regression:
    """Return the linear model alone. Of a slate, it adds up over the slots."""
    return linear(_reward_task(data, folds, seed))


def _reward_task(data: Batch, folds: int, seed: int) -> Task:
    options = Options(folds=folds, seed=seed)
    design, weight = design_with_actions(data), fit_weights(data, options)
    return Task(data, options, design, data.log.reward, weight)


@cached
def _shared_models(data: Batch, folds: int, seed: int) -> list[Regression]:
    return candidates(_reward_task(data, folds, seed))

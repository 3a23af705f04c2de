"""The default outcome model of a one-step log."""

from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Estimand, cached
from opegym_evaluators.data.choices import target_choices
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.cross_fit import predictions
from opegym_evaluators.nuisance.regression import choice
from opegym_evaluators.nuisance.regression.choice import Predictions, Regression, Regressor
from opegym_evaluators.nuisance.regression.design import Design, Task, design_with_actions
from opegym_evaluators.nuisance.regression.items import items_are_rare
from opegym_evaluators.options import Options


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The regressor, and the range of the rewards if it ignores actions."""

    regressor: Regressor
    rewards: tuple[float, float] | None

    def predict(self, estimand: Estimand) -> FloatArray:
        """Return Q(o, a) and V(o), by row."""
        q = predictions(estimand.data, self.regressor)
        if self.rewards is not None:
            return np.clip([q, q], *self.rewards)
        row, action, chance = target_choices(estimand)
        wanted = self.regressor.taking(estimand.data, row, action)
        return np.array([q, totals(row, chance * wanted, len(q))])


def fit_outcomes(estimand: Estimand, importance: FloatArray) -> Outcomes:
    """Return the average of the models whose held-out loss is about the least where the target acts.

    One more candidate learns only there, by `importance` weights, and ignores the action. It wins
    when the outcome is simple under the target and intricate elsewhere.
    """
    data, options = estimand.data, estimand.options
    if not importance.any():
        importance = fit_weights(data, options)
    task = Task(data, options, Design(data), data.log.reward, importance)
    try:
        target_choices(estimand)
    except NotApplicableError:  # The target is known only by its chance of each logged action.
        shared = []
    else:
        shared = reward_models(data, options.folds, options.seed, False)
    under_target = choice.linear(task, "linear under the target")
    regressions = [*(Regression(model, data, task) for model in shared), under_target]
    best = choice.least_loss(regressions, importance)
    return Outcomes(best.model, data.summary.rewards if best is under_target else None)


def linear_model(data: Batch, folds: int, seed: int) -> Predictions:
    """Return the linear model alone. Of a slate, it adds up over the slots."""
    return Predictions(reward_models(data, folds, seed, True)[0], data)


@cached
def reward_models(data: Batch, folds: int, seed: int, only_linear: bool) -> list[Regressor]:
    """Return the candidate models of the reward, which all targets and `improve` share."""
    options, found = Options(folds=folds, seed=seed), []
    if data.info.action_features is not None and data.longest == 1 and not only_linear:
        found.append(choice.through_features(data, folds, seed))
        if items_are_rare(data):
            return found
    task = Task(
        data, options, design_with_actions(data), data.log.reward, fit_weights(data, options)
    )
    regressions = [choice.linear(task)] if only_linear else choice.candidates(task)
    return [each.model for each in regressions] + found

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
from opegym_evaluators.options import Options

_UNDER_TARGET = "linear under the target"


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The chosen regressor, the `name` of its kind, and the range of the rewards."""

    regressor: Regressor
    name: str
    rewards: tuple[float, float]

    def predict(self, estimand: Estimand) -> FloatArray:
        """Return Q(o, a) and V(o), by row."""
        q = predictions(estimand.data, self.regressor)
        if self.name == _UNDER_TARGET:
            return np.clip([q, q], *self.rewards)
        row, action, chance = target_choices(estimand)
        wanted = self.regressor.taking(estimand.data, row, action)
        return np.array([q, totals(row, chance * wanted, len(q))])


def fit_outcomes(estimand: Estimand, importance: FloatArray) -> Outcomes:
    """Return the model whose held-out loss is least where the target acts.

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
        shared = _reward_models(data, options.folds, options.seed, False)
    under_target = choice.linear(task)
    regressions = [*(Regression(model, data, task) for model in shared), under_target]
    best = choice.least_loss(regressions, importance)
    name = _UNDER_TARGET if best is under_target else best.model.name
    return Outcomes(best.model, name, data.summary.rewards)


def linear_model(data: Batch, folds: int, seed: int) -> Predictions:
    """Return the linear model alone. Of a slate, it adds up over the slots."""
    return Predictions(_reward_models(data, folds, seed, True)[0], data)


@cached
def _reward_models(data: Batch, folds: int, seed: int, only_linear: bool) -> list[Regressor]:
    options = Options(folds=folds, seed=seed)
    task = Task(
        data, options, design_with_actions(data), data.log.reward, fit_weights(data, options)
    )
    return [
        each.model for each in ([choice.linear(task)] if only_linear else choice.candidates(task))
    ]

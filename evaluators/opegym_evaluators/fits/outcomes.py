"""The default outcome model of a one-step log."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_core.errors import NotApplicableError
from opegym_evaluators.fits.censoring import fit_weights
from opegym_evaluators.fits.regression.choice import Regression, candidates, least_loss, linear
from opegym_evaluators.fits.regression.design import Design, design_with_actions
from opegym_evaluators.fits.regression.task import Task
from opegym_evaluators.options import Options
from opegym_evaluators.sample import Question, Sample, cached
from opegym_evaluators.sample.choices import TargetActions, target_choices

UNDER_TARGET = "linear under the target"


class Outcomes(NamedTuple):
    """Q(o, a) and V(o) on each row, and the kind of model that gave them."""

    q: FloatArray
    v: FloatArray
    model: str


def fit_outcomes(question: Question, importance: FloatArray) -> Outcomes:
    best, name = choose_outcome_model(question, importance)
    if name == UNDER_TARGET:
        q = np.clip(best.held_out, *question.sample.census.rewards)
        return Outcomes(q, q, name)
    return Outcomes(best.held_out, _expected(best, target_choices(question)), name)


def choose_outcome_model(question: Question, importance: FloatArray) -> tuple[Regression, str]:
    """Choose the model whose held-out loss is least where the target acts.

    One more candidate learns only there, by `importance` weights, and ignores the action. It wins
    when the outcome is simple under the target and intricate elsewhere.
    """
    sample, options = question.sample, question.options
    try:
        choices = target_choices(question)
    except NotApplicableError:  # The target is known only by its chance of each logged action.
        choices = None
    shared = [] if choices is None else _shared_models(sample, options.folds, options.seed)
    if not importance.any():
        importance = fit_weights(sample, options)
    under_target = Task(sample, options, Design(sample), sample.log.reward, importance)
    best = least_loss([*shared, linear(under_target)], importance)
    return best, UNDER_TARGET if best.task is under_target else best.regressor.name


def _expected(regression: Regression, choices: TargetActions) -> FloatArray:
    """Return each row's forecast, averaged over the target's choices."""
    forecast = regression.predict(choices.row, choices.action)
    return totals(choices.row, choices.chance * forecast, len(regression.held_out))


@cached
def linear_model(sample: Sample, folds: int, seed: int) -> Regression:
    """Return the linear model alone. Of a slate, it adds up over the slots."""
    return linear(_reward_task(sample, folds, seed))


def _reward_task(sample: Sample, folds: int, seed: int) -> Task:
    options = Options(folds=folds, seed=seed)
    design, weight = design_with_actions(sample), fit_weights(sample, options)
    return Task(sample, options, design, sample.log.reward, weight)


@cached
def _shared_models(sample: Sample, folds: int, seed: int) -> list[Regression]:
    return candidates(_reward_task(sample, folds, seed))

"""The target's value in the fitted hidden-state model, and how the log's noise moves it."""

import math
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.errors import OpegymError
from opegym_core.models.recursion import Dynamics, Stage, backward, forward, values_by_observation
from opegym_evaluators.fits.latent.fit import LatentFit, fit_latent
from opegym_evaluators.fits.latent.parameters import GAUSSIAN, Tables
from opegym_evaluators.sample import Question, cached

_EQUAL_LIKELIHOOD = 2.0
_LONGEST_RUN = 5000


class LatentValue(NamedTuple):
    fit: LatentFit
    value: float
    #: The information's inverse times the value's gradient. An episode's score times it is its influence.
    direction: FloatArray
    standard_error: float
    occupancy: FloatArray  # By (state, action), over all steps.
    rivals: FloatArray  # The values in the fits that are about as likely as the best.


def latent_fit_for(question: Question) -> LatentFit:
    options = question.options
    if options.fit is None:
        return fit_latent(question.sample, options.hidden_states, options.seed)
    if not isinstance(options.fit, LatentFit) or options.fit.log is not question.log:
        raise OpegymError("fit must be the result of fit_latent on this same Log object.")
    return options.fit


@cached
def latent_value(question: Question) -> LatentValue:
    fit = latent_fit_for(question)
    likelihood, tables = fit.candidates.likelihood, fit.candidates.tables
    rivals = [
        _run(question, fit, {name: table[candidate] for name, table in tables.items()})
        for candidate in np.flatnonzero(likelihood > likelihood[0] - _EQUAL_LIKELIHOOD)
    ]
    values = np.array([sum(stage.reward for stage in stages) for stages in rivals])
    occupancy = np.sum([stage.occupancy.sum(axis=0) for stage in rivals[0]], axis=0)
    gradient = _gradient(question, fit, rivals[0], occupancy)
    direction: Array = np.linalg.solve(fit.posterior.information, gradient)
    return LatentValue(
        fit, float(values[0]), direction, math.sqrt(gradient @ direction), occupancy, values
    )


def _run(question: Question, fit: LatentFit, tables: Tables) -> list[Stage]:
    moves, steps = tables["moves"], question.returns.steps
    if "ending" in tables:
        moves, steps = moves * tables["ending"][..., :1], question.sample.horizon or _LONGEST_RUN
    dynamics = Dynamics(fit.mean_rewards(tables), moves.reshape(-1, len(moves)), tables["reading"])
    policy = question.target.tables.at
    return list(
        forward(tables["start"][None], lambda _: dynamics, policy, range(steps), question.gamma)
    )


def _gradient(
    question: Question, fit: LatentFit, stages: list[Stage], occupancy: FloatArray
) -> FloatArray:
    """Return the value's gradient in the logits, means and log-deviations, in `shapes` order."""
    tables, symbols = fit.posterior.tables, fit.family.symbols
    values = backward(
        lambda _: stages[0].dynamics, question.target.tables.at, len(stages), question.gamma
    )
    slopes = {name: np.zeros(shape) for name, shape in fit.family.shapes.items()}
    slopes["start"] = values[0].v[0]
    for stage, now, following in zip(stages, values, values[1:], strict=False):
        slopes["moves"] += question.gamma * np.einsum("msa,mn->san", stage.occupancy, following.v)
        slopes["reading"] += np.einsum(
            "ms,mso->so", stage.mass, values_by_observation(now.q, stage.policy)
        )
    if "ending" in tables:
        slopes["ending"][..., 0] = (slopes["moves"] * tables["moves"]).sum(axis=-1)
        slopes["moves"] *= tables["ending"][..., :1]
    if symbols.reward_values is None:
        slopes["mean"] = occupancy * symbols.scale
    else:
        slopes["reward"] = occupancy[..., None] * symbols.reward_values
    for name in slopes.keys() - GAUSSIAN:
        expected = (slopes[name] * tables[name]).sum(axis=-1, keepdims=True)
        slopes[name] = tables[name] * (slopes[name] - expected)
    return np.concatenate([slope.ravel() for slope in slopes.values()])

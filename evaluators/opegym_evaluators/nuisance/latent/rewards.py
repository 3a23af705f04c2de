"""Mean rewards and chances of going on, by hidden state, with no assumption on their distribution.

Given what the model has read, a row's expected reward is Σ_h belief(h) · mean(h). So the means are
the coefficients of a regression on the beliefs, which needs no density for the rewards. It also
serves beside many observed states, where the counts by hidden state would be too thin.
"""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, ratio
from opegym_evaluators.data import examples
from opegym_evaluators.nuisance.latent.counts import sums
from opegym_evaluators.nuisance.latent.family import Family
from opegym_evaluators.nuisance.latent.steps import UNSEEN, Steps

_PRIOR_ROWS = 1.0  # How firmly a cell's contrasts between states are held to its action's.


def state_means(
    family: Family, parameters: FloatArray, weights: FloatArray
) -> Iterator[tuple[FloatArray, FloatArray | None]]:
    """Yield each model's mean reward and chance of going on, by (entry of the reward's table, state).

    The second is None if the fit's own table serves. `weights` is by (episode, model).
    """
    steps, factor = family.steps, family.structure.factor("reward")
    log, events = steps.log, steps.entries("reward", factor.given).example
    if factor.hidden and steps.reward_values is not None:
        yield from [(log.reward[events, None], None)] * parameters.shape[1]
        return
    # Beliefs know a reward's class only if it depends on the state.
    cell = steps.contexts((*factor.given, *["reward"] * factor.hidden))
    ending, sweeps = steps.columns["ending"], family.sweeps()
    for model, weight in zip(parameters.T, weights.T, strict=True):
        predicted, belief = family.beliefs(model[:, None], sweeps)[..., 0]
        if family.regresses_endings or (steps.data.censored_episodes.any() and not factor.hidden):
            # Later rows exist only if this one went on, so the beliefs must not look ahead.
            for outcome in ("observed", "emission", "choice"):
                predicted *= family.emitted(model, outcome, slice(None))
            belief = predicted / predicted.sum(axis=1, keepdims=True)
        weight, survival = weight[log.episode], None
        if family.regresses_endings:
            hazard = regressed(steps, ending == 1, belief, cell, weight * (ending != UNSEEN))
            survival = np.clip(1 - hazard[cell[events]], 0, 1)
        rewards = regressed(steps, log.reward, belief, cell, weight * steps.arrived)
        yield rewards[cell[events]], survival


def regressed(
    steps: Steps, outcome: Array, belief: FloatArray, cell: IntArray, weight: FloatArray
) -> FloatArray:
    """Return an outcome's means by (cell, state), from its weighted regression on the beliefs.

    Each cell keeps its own average. Thin cells borrow how the states differ from their action.
    """
    weighted, action = belief * weight[:, None], steps.columns["action"][examples(cell)]
    gram = np.stack([sums(cell, weighted * column[:, None]) for column in belief.T], axis=1)
    paid, visits = sums(cell, weighted * outcome[:, None]), gram.sum(axis=-1)
    shares = ratio(visits, visits.sum(axis=-1, keepdims=True))
    average = ratio(paid.sum(axis=-1, keepdims=True), visits.sum(axis=-1, keepdims=True))
    spread = gram - visits[..., None] * shares[..., None, :]
    covariance = paid - visits * average

    def solve(matrix: FloatArray, vector: FloatArray) -> FloatArray:
        ridge = _PRIOR_ROWS * np.eye(matrix.shape[-1])
        return np.asarray(np.linalg.solve(matrix + ridge, vector[..., None])[..., 0])

    usual = solve(sums(action, spread), sums(action, covariance))[action]
    contrasts = solve(spread, covariance + _PRIOR_ROWS * usual)
    return np.asarray(average + contrasts - (shares * contrasts).sum(axis=-1, keepdims=True))

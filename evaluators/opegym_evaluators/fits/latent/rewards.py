"""Mean rewards by hidden state, without any assumption on their distribution.

Given all that the model reads, a row's expected reward is Σ_h belief(h) · mean(h). So the means are
the coefficients of a regression on the beliefs, which needs no density for the rewards.
"""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_evaluators.fits.latent.family import Family
from opegym_evaluators.fits.latent.lanes import LANES
from opegym_evaluators.sample import examples, indicator

_PRIOR_ROWS = 1.0  # How firmly a cell's contrasts between states are held to its action's.


def mean_rewards(family: Family, parameters: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the mean reward by (lane, entry of the reward's table, state).

    `weights` is by (episode, lane).
    """
    steps, factor, k = family.steps, family.structure.factor("reward"), family.states
    log, entries = steps.log, steps.entries("reward", factor.given)
    if factor.hidden and steps.reward_values is not None:
        return np.broadcast_to(log.reward[entries.example, None], (LANES, len(entries.example), k))
    # Beliefs know a reward's class only if it depends on the state.
    cell = entries.of_row if factor.hidden else entries.context[entries.of_row]
    cells = int(cell.max()) + 1
    gram, paid = np.zeros((cells, k, k, LANES)), np.zeros((cells, k, LANES))
    for rows, _, belief in family.beliefs(parameters, np.arange(len(log))):
        collect, weighted = indicator(cell[rows], cells), belief * weights[log.episode[rows], None]
        for state in range(k):
            products = (weighted[:, [state]] * belief).reshape(len(rows), -1)
            gram[:, state] += (collect @ products).reshape(cells, k, LANES)
            paid[:, state] += collect @ (weighted[:, state] * log.reward[rows, None])
    action = steps.columns["action"][examples(cell)]
    means = _regress(np.moveaxis(gram, -1, 1), np.moveaxis(paid, -1, 1), action)
    return means[cell[entries.example]].swapaxes(0, 1)


def _regress(gram: FloatArray, paid: FloatArray, action: IntArray) -> FloatArray:
    """Return the means by (cell, lane, state), from Σ belief · beliefᵀ and Σ belief · reward.

    Each cell keeps its own average. Thin cells borrow how the states differ from their action.
    """
    visits = gram.sum(axis=-1)
    shares = ratio(visits, visits.sum(axis=-1, keepdims=True))
    average = ratio(paid.sum(axis=-1, keepdims=True), visits.sum(axis=-1, keepdims=True))
    spread = gram - visits[..., None] * shares[..., None, :]
    covariance = paid - visits * average

    def solve(matrix: FloatArray, vector: FloatArray) -> FloatArray:
        ridge = _PRIOR_ROWS * np.eye(matrix.shape[-1])
        return np.asarray(np.linalg.solve(matrix + ridge, vector[..., None])[..., 0])

    def by_action(values: FloatArray) -> FloatArray:
        sums = indicator(action, int(action.max()) + 1) @ values.reshape(len(values), -1)
        return np.asarray(sums.reshape(-1, *values.shape[1:]))

    usual = solve(by_action(spread), by_action(covariance))[action]
    contrasts = solve(spread, covariance + _PRIOR_ROWS * usual)
    return np.asarray(average + contrasts - (shares * contrasts).sum(axis=-1, keepdims=True))

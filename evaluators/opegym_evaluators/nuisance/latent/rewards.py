"""Mean rewards and chances of going on, by hidden state, with no assumption on their distribution.

Given what the model has read, a row's expected reward is Σ_h belief(h) · mean(h). So the means are
the coefficients of a regression on the beliefs, which needs no density for the rewards. It also
serves beside many places, where the counts by hidden state would be too thin.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, vecdot
from opegym_evaluators.data import examples, indicator
from opegym_evaluators.nuisance.latent.family import Family
from opegym_evaluators.nuisance.latent.steps import UNSEEN
from opegym_evaluators.nuisance.latent.sweep import LANES

_PRIOR_ROWS = 1.0  # How firmly a cell's contrasts between states are held to its action's.


class Means(NamedTuple):
    """By (entry of the reward's table, state). `survival` is None if the fit's own table serves."""

    rewards: FloatArray
    survival: FloatArray | None = None


def state_means(family: Family, parameters: FloatArray, weights: FloatArray) -> list[Means]:
    """Return each lane's means. `weights` is by (episode, lane)."""
    steps, factor = family.steps, family.structure.factor("reward")
    log, entries = steps.log, steps.entries("reward", factor.given)
    if factor.hidden and steps.reward_values is not None:
        return [Means(log.reward[entries.example, None].repeat(family.states, axis=1))] * LANES

    def regressed(outcome: FloatArray, counted: FloatArray) -> FloatArray:
        # Beliefs know a reward's class only if it depends on the state.
        cell = entries.of_row if factor.hidden else entries.context[entries.of_row]
        gram, paid = _moments(family, parameters, weights, cell, outcome, counted)
        means = _regress(gram, paid, steps.columns["action"][examples(cell)])
        return means[cell[entries.example]].swapaxes(0, 1)

    rewards = regressed(log.reward, np.ones(log.steps))
    if not family.regresses_endings:
        return list(map(Means, rewards))
    ending = steps.columns["ending"]
    hazard = regressed(1.0 * (ending == 1), 1.0 * (ending != UNSEEN))
    return list(map(Means, rewards, np.clip(1 - hazard, 0, 1)))


def residuals(
    outcome: FloatArray, belief: FloatArray, cell: IntArray, action_of_cell: IntArray
) -> FloatArray:
    """Return each row's outcome less its forecast by the regression on one lane's beliefs."""
    collect = indicator(cell, len(action_of_cell))
    gram = np.stack([collect @ (belief * column[:, None]) for column in belief.T], axis=1)
    paid = collect @ (belief * outcome[:, None])
    return np.asarray(outcome - vecdot(_regress(gram, paid, action_of_cell)[cell], belief))


def _moments(
    family: Family,
    parameters: FloatArray,
    weights: FloatArray,
    cell: IntArray,
    outcome: FloatArray,
    counted: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return Σ belief · beliefᵀ and Σ belief · outcome over the counted rows, by (cell, lane)."""
    cells, k = int(cell.max()) + 1, family.states
    gram, paid = np.zeros((cells, k, k, LANES)), np.zeros((cells, k, LANES))
    for rows, belief in _beliefs(family, parameters):
        weight = weights[family.steps.log.episode[rows]] * counted[rows, None]
        collect, weighted = indicator(cell[rows], cells), belief * weight[:, None]
        for state in range(k):
            products = (weighted[:, [state]] * belief).reshape(len(rows), -1)
            gram[:, state] += (collect @ products).reshape(cells, k, LANES)
            paid[:, state] += collect @ (weighted[:, state] * outcome[rows, None])
    return np.moveaxis(gram, -1, 1), np.moveaxis(paid, -1, 1)


def _beliefs(family: Family, parameters: FloatArray) -> Iterator[tuple[IntArray, FloatArray]]:
    """Later rows exist only if this one went on, so a regression on endings must not look ahead."""
    for rows, belief, smoothed in family.beliefs(parameters, np.arange(len(family.steps.log))):
        if not family.regresses_endings:
            yield rows, smoothed
            continue
        for outcome in ("place", "reading", "choice"):
            belief = belief * family.emitted(parameters, outcome, rows)
        yield rows, belief / belief.sum(axis=1, keepdims=True)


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

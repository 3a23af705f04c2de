"""The winner's curse of a target that acts by label.

Even the true optimum often differs from the log's best action in a cell, where that leads by luck.
A target that seldom differs was fitted on the log.
"""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_evaluators.data import Batch, Estimand, cached, combine, examples

#: In standard errors: so much optimism is no chance, and so little hardly lowers the coverage.
CLEAR, NEGLIGIBLE = 4.0, 0.5


class Optimism(NamedTuple):
    """By how many standard `errors` the value may be too high, or if negative too low."""

    errors: float = 0.0
    is_clear: bool = False


class Curse(NamedTuple):
    """What taking each cell's best logged action gains by luck, in the value's standard `errors`."""

    errors: float = 0.0
    #: How far the target falls short of those actions in the log, as a share of what the optimum does.
    regret: float = 0.0
    #: Whether that is clearly less than if the target's actions really led by as much as they seem to.
    is_too_good: bool = False

    @property
    def may_be_followed(self) -> bool:
        return abs(self.errors) > NEGLIGIBLE and self.regret < 2

    @property
    def optimism(self) -> Optimism:
        """A target with little regret has all the curse, and one with an honest target's has none."""
        errors = self.errors * float(np.clip(1.5 - 2 * self.regret, 0, 1))
        return Optimism(errors, self.is_too_good and abs(errors) > CLEAR)


@cached
def actions(data: Batch) -> IntArray:
    """Return each row's number among the logged actions."""
    return combine(*data.log.action.reshape(data.steps, -1).T)


def winners_curse(
    estimand: Estimand, cell_of_row: IntArray, outcome: FloatArray, mass_of_row: FloatArray
) -> Curse:
    """Return the curse, by drawing the mean of each cell and action again around its shrunken value."""
    pair = combine(cell_of_row, actions(estimand.data))
    row = examples(pair)
    cell, action, chance = cell_of_row[row], actions(estimand.data)[row], estimand.target.taken[row]
    mean, variance = _means(estimand.data, pair, outcome)
    firsts, sizes = np.unique(cell, return_index=True)[1], np.bincount(cell)
    mass = totals(cell_of_row, mass_of_row, 0)
    error = np.sqrt(np.square(mass[cell] * chance) @ variance)
    if not (error > 0 and variance.min() > 1e-20 * np.square(outcome).max()):
        return Curse()

    def by_cell(x: FloatArray) -> FloatArray:
        return np.add.reduceat(x, firsts, axis=-1)

    def best(x: FloatArray) -> FloatArray:
        """Return 1 for each cell's greatest, which equals share."""
        is_best = 1.0 * (x == np.maximum.reduceat(x, firsts, axis=-1)[..., cell])
        return np.asarray(is_best / by_cell(is_best)[..., cell])

    def regrets(choice: FloatArray, means: FloatArray) -> FloatArray:
        return stake * by_cell((best(means) - choice) * means)

    # A target that explores is flattered only as far as it prefers one action to the rest.
    favourite = best(chance)
    top = by_cell(favourite * chance)
    stake = mass * (top - ratio(by_cell(chance) - top, sizes - 1)) / error
    # It may have been fitted to a cost.
    sign = 1 if stake @ by_cell((favourite - 1 / sizes[cell]) * mean) >= 0 else -1
    mean *= sign
    draws = int(np.clip(50_000 // len(mean), 2, 200))
    noise = estimand.rng_for_actions().normal(size=(draws, len(mean))) * np.sqrt(variance)
    noise = np.concatenate([noise, -noise])
    truth, regret = _shrunk(mean, variance, cell, action), regrets(favourite, mean).sum()
    if_real = _shrunk(mean, variance, cell, action, combine(favourite > 0))
    honest = regrets(favourite, if_real + noise)
    return Curse(
        sign * float(stake @ by_cell(best(truth + noise) * noise).mean(axis=0)),
        float(ratio(regret, regrets(best(truth), truth + noise).mean(axis=0).sum())),
        bool(honest.mean(axis=0).sum() - regret > 2.5 * np.sqrt(honest.var(axis=0).sum())),
    )


def _means(data: Batch, group: IntArray, outcome: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each group's mean outcome, and its variance by clusters."""
    rows = np.bincount(group)
    mean = totals(group, outcome, 0) / rows
    part = combine(group, data.clusters.of_episodes[data.log.episode])
    owner = group[examples(part)]
    squares = totals(owner, totals(part, outcome - mean[group], 0) ** 2, 0)
    freedom = rows * (1 - 1 / np.bincount(owner))
    # A small group borrows the others' spread, as if from four more rows.
    return mean, (squares + 4 * ratio(squares.sum(), freedom.sum())) / (freedom + 4) / rows


def _shrunk(mean: FloatArray, variance: FloatArray, *factors: IntArray) -> FloatArray:
    """Return the means, shrunk towards a sum of the factors' effects (DerSimonian and Laird, 1986)."""
    precision, additive, cell = 1 / variance, np.zeros(len(mean)), factors[0]
    for factor in factors * 5:  # Backfitting.
        sums = totals(factor, precision * (mean - additive), 0)
        additive += (sums / totals(factor, precision, 0))[factor]
    freedom = max(len(mean) - 1 - sum(int(factor.max()) for factor in factors), 1)
    scale = precision.sum() - (totals(cell, precision**2, 0) / totals(cell, precision, 0)).sum()
    real = max(float(ratio(precision @ (mean - additive) ** 2 - freedom, scale)), 0)
    return np.asarray(additive + (mean - additive) * real / (real + variance))

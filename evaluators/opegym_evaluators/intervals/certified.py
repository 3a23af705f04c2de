"""Bounds that hold for any logger and any stopping time. docs/adaptive.md has the proofs."""

import itertools
import math

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.data import spaces
from opegym_evaluators.fits.per_step import PerStepModel
from opegym_evaluators.intervals import concentration
from opegym_evaluators.intervals.concentration import CELL_BETS, GRID
from opegym_evaluators.results import Interval, around
from opegym_evaluators.sample import Question

_EVERYTHING = Interval(-math.inf, math.inf)


def uniform_bound(model: PerStepModel, delta: float) -> Interval:
    """Holds for all policies at once, so also for one that was learned from the log."""
    delta /= 2 * model.visits.size + 1
    width = model.high - model.low
    variances = model.cell_variances(model.reward / width)
    radius = width * concentration.mean_radius(model.visits, variances, delta)

    def upper(sign: int) -> float:
        ceiling = max(sign * model.low, sign * model.high)
        best = np.minimum(sign * model.mean_reward + radius, ceiling)
        value = np.zeros(model.outcomes)
        for step in reversed(range(model.shape[0])):
            moves = model.moves[step].reshape(-1, model.outcomes)
            ahead = concentration.greatest_mean(moves, value, delta)
            q = model.discount[step] * best[step] + ahead.reshape(model.shape[1:])
            value[: model.states] = (model.policy[step] * q).sum(axis=1)
        return float(concentration.greatest_mean(model.starts[None], value, delta)[0])

    return Interval(-upper(-1), upper(1))


def pointwise_bound(model: PerStepModel, delta: float) -> Interval:
    """Holds for a target fixed before the log was collected. Works in half-ranges of the reward."""
    unit, horizon = (model.high - model.low) / 2, model.shape[0]
    errors, wealth = np.zeros((0, len(GRID) - 1)), np.zeros((0, len(GRID) - 1))
    value_error = value_span = 0.0

    def prepare(count: Array, bound: float, variance: FloatArray) -> None:
        nonlocal errors, wealth
        deviation = np.minimum(bound / 2, np.sqrt(variance) / unit + value_error / 2)
        grid = bound * GRID
        added = concentration.log_wealth(count, bound, deviation, grid[:-1], grid[1:])
        errors = np.vstack([np.tile(grid[1:], (len(count), 1)), errors])
        wealth = np.vstack([added, wealth])

    used = model.policy > 0
    first, second = np.array([*itertools.combinations(range(model.outcomes), 2)] or [(0, 0)]).T
    for step in reversed(range(horizon)):
        bound = 2 * model.discount[step] + value_span
        if bound * CELL_BETS.min() >= 1:
            return _EVERYTHING
        prepare(model.visits[step][used[step]], bound, model.outcome_variance[step][used[step]])
        occupancy = model.occupancy(np.eye(model.outcomes), step)[:, step:][:, used[step:]]
        differences = occupancy[first] - occupancy[second]
        budget = math.log(2 * horizon / delta)
        value_error = float(concentration.greatest_sum(differences, errors, wealth, budget).max())
        value_span = min(bound, float(np.ptp(model.values[step])) / unit + value_error)
    prepare(np.array([model.starts.sum()]), value_span, np.array([model.start_variance]))
    weights = np.append(1, model.target_occupancy[used])
    error = concentration.greatest_sum(weights[None], errors, wealth, math.log(2 / delta))[0]
    return around(model.value, unit * error)


def pointwise_work(question: Question) -> float:
    """Return about how many operations the pointwise bound takes. It depends on no outcome."""
    info = question.sample.info
    states, steps = spaces.size(info.observation_space), question.returns.steps
    cells = steps * states * spaces.size(info.action_space)
    return steps * math.comb(states + 1, 2) * cells / 2 * len(GRID) * concentration.SEARCH_STEPS

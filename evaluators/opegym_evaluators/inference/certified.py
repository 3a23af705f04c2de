"""Bounds that hold for any logger and any stopping time. docs/adaptive.md has the proofs."""

import itertools
import math

import numpy as np

from opegym_core.arrays import Array, FloatArray, ratio
from opegym_core.data import spaces
from opegym_evaluators.data import Estimand
from opegym_evaluators.inference import concentration
from opegym_evaluators.inference.concentration import CELL_BETS, GRID
from opegym_evaluators.nuisance.per_step import PerStepModel
from opegym_evaluators.results import Interval, around

_EVERYTHING = Interval(-math.inf, math.inf)


def uniform_bound(model: PerStepModel, delta: float) -> Interval:
    """Return a bound that holds for all policies at once, so also for one learned from the log."""
    delta /= 2 * model.visits.size + 1
    width = model.high - model.low
    variances = model.cell_variances(model.reward / width)
    radius = width * concentration.mean_radius(model.visits, variances, delta)

    def upper(sign: int) -> float:
        ceiling = max(sign * model.low, sign * model.high)
        best = np.minimum(sign * model.mean_reward + radius, ceiling)
        anything = (sign * model.extremes).max(axis=0)
        value = np.zeros(model.outcomes)
        for step in reversed(range(model.shape[0])):
            moves, cut = model.moves[step].reshape(-1, model.outcomes), model.cut[step].ravel()
            to_best_state = np.eye(1, model.outcomes, int(value[:-1].argmax()))
            moves = moves + cut[:, None] * to_best_state
            ahead = concentration.greatest_mean(moves, value, delta, guessed=cut > 0)
            if not model.knows_all_states:
                ahead[model.visits[step].ravel() == 0] = max(anything[step + 1], 0)
            q = model.discount[step] * best[step] + ahead.reshape(model.shape[1:])
            value[:-1] = (model.policy[step] * q).sum(axis=1)
        return float(concentration.greatest_mean(model.starts[None], value[:-1], delta)[0])

    return Interval(-upper(-1), upper(1))


def pointwise_bound(model: PerStepModel, delta: float) -> Interval:
    """Return a bound for a target that was fixed beforehand. It works in half-ranges of the reward."""
    unit, horizon = (model.high - model.low) / 2, model.shape[0]
    errors, wealth = np.zeros((0, len(GRID) - 1)), np.zeros((0, len(GRID) - 1))
    # Bounds on the spans of V − V̂ and of V at the next step: over states, then with the ending.
    value_error, value_span = np.zeros((2, 2))

    def prepare(count: Array, bound: float, deviation: FloatArray, unseen: FloatArray) -> None:
        """Add cells, whose error may exceed what the bets see by `unseen`."""
        nonlocal errors, wealth
        grid, deviation = bound * GRID, np.minimum(bound / 2, deviation)
        added = concentration.log_wealth(count, bound, deviation, grid[:-1], grid[1:])
        errors = np.vstack([grid[1:] + unseen[:, None], errors])
        wealth = np.vstack([added, wealth])

    used, values = model.policy > 0, model.values / unit
    least, most = model.extremes / unit
    widest = np.array([most - least, np.maximum(most, 0) - np.minimum(least, 0)]).T
    first, second = np.array([*itertools.combinations(range(model.outcomes), 2)]).T
    for step in reversed(range(horizon)):
        bound = 2 * model.discount[step] + value_span[1]
        if bound * CELL_BETS.min() >= 1:
            return _EVERYTHING
        count, cut, variance = (
            x[step][used[step]] for x in (model.visits, model.cut, model.outcome_variance)
        )
        # A cut row's real next state may be worth more or less than the one imputed.
        share = ratio(cut, count)
        deviation = np.sqrt(variance) / unit + value_error[1] / 2 + np.sqrt(share) * value_span[0]
        unseen = share * value_span[0]
        if not model.knows_all_states:
            unseen[count == 0] = widest[step + 1, 1] - value_span[1]
        prepare(count, bound, deviation, unseen)
        occupancy = model.occupancy(np.eye(model.outcomes), step)[:, step:][:, used[step:]]
        differences = occupancy[first] - occupancy[second]
        budget = math.log(2 * horizon / delta)
        by_pair = concentration.greatest_sum(differences, errors, wealth, budget)
        value_error = np.array([by_pair[second < model.states].max(initial=0), by_pair.max()])
        fitted_span = np.array([np.ptp(values[step, :-1]), np.ptp(values[step])])
        value_span = np.minimum(widest[step], fitted_span + value_error)
    deviation = np.sqrt([model.start_variance]) / unit + value_error[0] / 2
    if value_span[0] * CELL_BETS.min() >= 1:
        return _EVERYTHING
    prepare(np.array([model.starts.sum()]), value_span[0], deviation, np.zeros(1))
    weights = np.append(1, model.target_occupancy[used])
    error = concentration.greatest_sum(weights[None], errors, wealth, math.log(2 / delta))[0]
    return around(model.value, unit * error)


def pointwise_work(estimand: Estimand) -> float:
    """Return about how many operations the pointwise bound takes. It depends on no outcome."""
    info = estimand.data.info
    states, steps = spaces.size(info.observation_space), estimand.returns.steps
    cells = steps * states * spaces.size(info.action_space)
    return steps * math.comb(states + 1, 2) * cells / 2 * len(GRID) * concentration.SEARCH_STEPS

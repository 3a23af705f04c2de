"""How each row of the log moves the counted model's value, to first order."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_evaluators.data import UNKNOWN, Batch, Estimand, cached, places
from opegym_evaluators.data.visits import row_weights
from opegym_evaluators.nuisance.counted import CountedModel
from opegym_evaluators.nuisance.rollout import Rollout
from opegym_evaluators.nuisance.td_sums import marginal_terms


class _Residuals(NamedTuple):
    """What the next state adds to a row's TD residual, and the first state to its episode."""

    by_move: FloatArray
    by_cut_cell: FloatArray  # For a row whose next state is missing.
    by_start: FloatArray


class Errors(NamedTuple):
    influence: FloatArray
    cell_variance: FloatArray
    #: By cell: the variance that one more extreme outcome would add. It keeps a cell that was
    #: seen once, or always alike, from passing for certain.
    unseen_variance: FloatArray
    #: By cell: the target's discounted occupancy over the log's weight.
    marginal_ratio: FloatArray


@cached
def first_order_errors(estimand: Estimand, rollout: Rollout) -> Errors:
    """Return the errors: each row adds its cell's marginal ratio times its TD residual."""
    model, returns = rollout.model, estimand.returns
    occupancy, swing = np.zeros((2, model.size))
    worth = np.zeros(len(model.origin))  # Of each move: its origin's occupancy times γV(s′).
    for step, stage in enumerate(rollout.stages):
        counts, by_memory = rollout.counts(step), stage.occupancy.reshape(len(stage.occupancy), -1)
        mass, (least, most) = by_memory.sum(axis=0), rollout.value_range_after(step)
        occupancy[counts.cells] += mass
        widest_swing = min(returns.rewards.width + most - least, returns.possible.width)
        swing[counts.cells] += mass * widest_swing
        ahead = np.zeros((len(by_memory), model.states + 1))
        ahead[:, :-1] = rollout.gamma * rollout.values[step + 1].v
        flows = by_memory[:, model.origin[counts.moves] - counts.cells.start]
        worth[counts.moves] += (flows * ahead[:, model.destination[counts.moves]]).sum(axis=0)
    worth -= totals(model.origin, worth * model.chance, model.size)[model.origin]
    # A cut row is worth the mean of its cell's moves to a state, so those rows count for more.
    onward = model.chance * (model.destination < model.states)
    if_cut = ratio(*(totals(model.origin, onward * x, model.size) for x in (worth, 1)))
    worth += (model.stands_for - 1) * (worth - if_cut[model.origin])
    first_values = rollout.values[0].v[0]
    marginal_ratio = ratio(occupancy, model.weight)
    per_departure = ratio(model.weight, model.departures * occupancy)
    residuals = _Residuals(
        worth * per_departure[model.origin],
        if_cut * per_departure,
        (first_values - model.start @ first_values) / estimand.data.whole.episodes,
    )
    influence, variance = estimand.data.whole.sum(_summed, model, marginal_ratio, residuals)
    return Errors(influence, variance, ratio(swing / 2, model.visits) ** 2, marginal_ratio)


def _summed(
    batch: Batch, model: CountedModel, marginal_ratio: FloatArray, of_states: _Residuals
) -> tuple[FloatArray, FloatArray]:
    log, cells, cell = batch.log, batch.cells, model.cells_of(batch)
    moved = cells.outcome != UNKNOWN
    move = places(model.keys, (cell * (cells.states + 1) + cells.outcome)[moved])
    residual = (log.reward - model.mean_reward[cell]) * (log.pending is None or ~log.pending)
    residual[moved] += of_states.by_move[move]
    residual[cells.cut] += of_states.by_cut_cell[cell[cells.cut]]
    ratios = marginal_ratio[cell] * row_weights(batch, model.weighted)
    first_values = of_states.by_start[cells.state[log.first_rows]]
    influence = marginal_terms(batch, ratios, residual, first_values)
    return influence, totals(cell, (ratios * residual) ** 2, model.size)

"""Two targets in one counted model: the room that their difference needs, cell by cell.

A cell's error moves both values. So it moves their difference only as far as the targets use the
cell unequally, or go on from it differently.
"""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_evaluators.data import UNKNOWN, Batch, Estimand, cached, places
from opegym_evaluators.inference.drift import room_for_luck, shortfalls
from opegym_evaluators.nuisance.counted import CountedModel
from opegym_evaluators.nuisance.rollout import Rollout, Slopes, first_order_errors
from opegym_evaluators.results import BiasBound


class Course(NamedTuple):
    """A rollout of a target without memory, as arrays whose first axis is the step."""

    cells: IntArray  # (step, state, action), as are the next three.
    occupancy: FloatArray
    unvisited: FloatArray
    q: FloatArray
    next_values: FloatArray  # (step, state), discounted by one step.
    least_ahead: FloatArray  # (step, 1, 1), as is the next.
    most_ahead: FloatArray

    def first(self, steps: int) -> "Course":
        return Course._make(array[:steps] for array in self)


class CellPair:
    """Two questions about targets without memory, and their rollouts in the same model."""

    def __init__(self, a: Estimand, b: Estimand, ours: Rollout, theirs: Rollout) -> None:
        self._estimand, self._model = a, ours.model
        self._sides = ((a, ours), (b, theirs))
        self._errors = [first_order_errors(*side) for side in self._sides]
        # Once one target's episodes are all over, nothing is shared.
        steps = min(len(ours.stages), len(theirs.stages))
        self._ours, self._theirs = (_course(*side).first(steps) for side in self._sides)

    def unseen_variance(self) -> FloatArray:
        """Return, by cell, the variance that one more extreme outcome would add to the difference.

        On the mass that both put on a cell, its reward cancels, and its next state matters only
        through the gap between the targets' values there.
        """
        ours, theirs, returns = self._ours, self._theirs, self._estimand.returns
        gap = ours.next_values - theirs.next_values
        if self._estimand.data.ends_early:
            gap = np.pad(gap, ((0, 0), (0, 1)))
        own_swings = sum(
            np.minimum(returns.rewards.width + x.most_ahead - x.least_ahead, returns.possible.width)
            for x in (ours, theirs)
        )
        common = np.minimum(ours.occupancy, theirs.occupancy)
        saved = common * (own_swings - np.ptp(gap, axis=1)[:, None, None])
        saved_by_cell = totals(ours.cells.ravel(), saved.ravel(), self._model.size)
        first, second = (errors.unseen_variance for errors in self._errors)
        deviation = np.sqrt(first) + np.sqrt(second) - ratio(saved_by_cell / 2, self._model.visits)
        return np.asarray(np.minimum(deviation**2, first + second))

    def unvisited_saving(self, gaps: FloatArray) -> BiasBound:
        """Return how much of the two worst cases cannot both happen, given the `widest_gaps`.

        An unvisited cell may lead anywhere, even to states where the model cannot see the targets
        part. So its reward cancels, and what follows only as far as the policies themselves agree.
        """
        ours, theirs, (low, high) = self._ours, self._theirs, self._estimand.returns.rewards
        common = np.minimum(ours.unvisited, theirs.unvisited)
        ahead = self._estimand.gamma * gaps[1 : len(common) + 1, None, None]

        def saving(lowered: Course, raised: Course) -> float:
            fall = np.maximum(lowered.q - low - lowered.least_ahead, 0)
            rise = np.maximum(high + raised.most_ahead - raised.q, 0)
            together = np.maximum(lowered.q - raised.q + ahead, 0)
            return float((common * np.maximum(fall + rise - together, 0)).sum())

        return BiasBound(saving(ours, theirs), saving(theirs, ours))

    def drift_bias_bound(self) -> BiasBound:
        """Return the room for a learner's luck, as for one value, from the difference's errors."""
        first, second = (errors.slopes for errors in self._errors)
        slopes = Slopes._make(x - y for x, y in zip(first, second, strict=True))
        variance = cell_variance(self._estimand.data, self._model, slopes)
        ours, theirs = (shortfalls(*side) for side in self._sides)
        return room_for_luck(
            self._estimand, self._model, variance + self.unseen_variance(), ours - theirs
        )


@cached
def _course(estimand: Estimand, rollout: Rollout) -> Course:
    steps, model = range(len(rollout.stages)), rollout.model
    first_cells = np.array([rollout.counts(step).cells.start for step in steps])
    within_a_step = np.arange(model.states * model.actions).reshape(model.shape[1:])
    least, most = np.array([rollout.value_range_after(step) for step in steps]).T
    return Course(
        cells=first_cells[:, None, None] + within_a_step,
        occupancy=np.concatenate([stage.occupancy for stage in rollout.stages]),
        unvisited=np.concatenate(rollout.unvisited),
        q=np.concatenate([values.q for values in rollout.values[:-1]]),
        next_values=rollout.gamma * np.concatenate([values.v for values in rollout.values[1:]]),
        least_ahead=least[:, None, None],
        most_ahead=most[:, None, None],
    )


def cell_variance(data: Batch, model: CountedModel, slopes: Slopes) -> FloatArray:
    """Return each cell's sum of its unweighted rows' squared terms, with no pass for each pair."""
    squares, by_move, by_cut = data.cached_sum(_residual_sums, model)
    (moves, move_residuals), (cuts, cut_residuals) = by_move, by_cut
    of_moves = slopes.move * (
        2 * slopes.reward[model.origin] * move_residuals + slopes.move * moves
    )
    of_cuts = slopes.cut * (2 * slopes.reward * cut_residuals + slopes.cut * cuts)
    variance = slopes.reward**2 * squares + totals(model.origin, of_moves, model.size) + of_cuts
    return np.asarray(np.maximum(variance, 0))


def _residual_sums(part: Batch, model: CountedModel) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Sum the rewards' squared residuals by cell, and rows and residuals by move and by cut cell."""
    cells, cell = part.cells, model.cells_of(part)
    residual = part.log.reward - model.mean_reward[cell]
    moved = cells.outcome != UNKNOWN
    move = places(model.keys, (cell * (cells.states + 1) + cells.outcome)[moved])
    summed = (np.ones(len(cell)), residual)
    return (
        totals(cell, residual**2, model.size),
        np.array([totals(move, x[moved], len(model.keys)) for x in summed]),
        np.array([totals(cell[cells.cut], x[cells.cut], model.size) for x in summed]),
    )

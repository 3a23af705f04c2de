"""Planning in the counted model: pessimistically, and keeping to the logger where the log is thin.

Each action's value is lowered by a share of its standard error, as in pessimistic value iteration
(Jin, Yang and Wang, 2021). An action that was seldom tried gets no more probability than the
logger gave it, as in Π≤b-SPIBB (Laroche, Trichelair and Tachet des Combes, 2019).
"""

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.table import LearnedTable, Ranking
from opegym_evaluators.data import CLEARLY, UNKNOWN, Batch, combine, places
from opegym_evaluators.data.count_table import indicator
from opegym_evaluators.data.visits import ONE_FOLD, row_weights
from opegym_evaluators.improve.masks import Pairs, Situations, situations_of
from opegym_evaluators.nuisance.counted import (
    CountedModel,
    counted_model,
    homogeneity_p,
    steps_agree,
)
from opegym_evaluators.options import Options

# In standard errors. The penalty is paid again at every step, so a full one would make a policy
# give up on a long task. Held-out episodes, and not this penalty, make the gain honest.
_PESSIMISM = 0.25
# With fewer rows, a cell may well have none among the held-out episodes, which then cannot score it.
_FEWEST_ROWS = 5
_PRIOR_ROWS = 2  # A cell's variance starts from its step's, so that a few like rows prove little.
_MOST_STEPS = 2000  # Without a horizon, as far as an evaluation looks.
_ROWS_TO_PLAN_BY_STEP = 20
_TIE = 1e-10
_WORTH_A_CLOCK = 0.01  # The share of the gain for which a table by step replaces a plain one.


def plan_in_tables(data: Batch, options: Options, weighted: bool = False) -> LearnedTable:
    """Return the policy for these episodes. If `weighted`, rows count for inverse propensities."""
    pooled = _pools(data) if options.pool is None else options.pool
    situations = situations_of(data)
    model = counted_model(situations.data, pooled, ONE_FOLD, None, weighted)
    kind = _Planner if situations.data is data else _PairwisePlanner
    planner = kind(situations, data.numbering.states, model, options)
    ranking = planner.best_by_step()
    if pooled and planner.needs_no_clock(ranking):
        ranking = ranking.at(slice(1))
    return LearnedTable(
        Schema.of(data.info),
        data.numbering.index,
        ranking,
        planner.overall_shares,
        obeys_masks=data.log.action_mask is not None,
    )


def _pools(data: Batch) -> bool:
    """Return whether the steps share a model.

    One log in a hundred fails the test by chance, and thin counts by step would ruin its plan.
    """
    if steps_agree(data):
        return True
    if homogeneity_p(data) < CLEARLY:
        return False
    rows_by_cell = np.unique(combine(data.log.step, data.cells.pair), return_counts=True)[1]
    return bool(np.median(rows_by_cell) < _ROWS_TO_PLAN_BY_STEP)


class _Planner:
    """Values are by situation and action, and higher is better whatever the outcome.

    Rankings are by state. Here each state is one situation.
    """

    def __init__(
        self, situations: Situations, states: int, model: CountedModel, options: Options
    ) -> None:
        data, self.situations, self.states = situations.data, situations, states
        self.model, self.gamma, self.horizon = model, options.gamma, data.horizon
        self.steps = self.horizon or (_MOST_STEPS if model.pooled else data.longest)
        self._count_rewards(data, -1 if options.minimize else 1)
        self._count_actions(data)

    def _count_rewards(self, data: Batch, sign: int) -> None:
        model, log, cells = self.model, data.log, data.cells
        cell, weight = model.cells_of(data), row_weights(data, model.weighted)
        if log.pending is not None:
            weight = weight * ~log.pending
        self.rows = ratio(model.weight**2, totals(cell, weight**2, model.size))  # In effect.
        self.reward = sign * model.mean_reward
        residual = sign * log.reward - self.reward[cell]
        self.reward_variance = ratio(totals(cell, weight * residual**2, model.size), model.weight)
        moved = cells.outcome != UNKNOWN
        move = places(model.keys, (cell * (cells.states + 1) + cells.outcome)[moved])
        by_move = (totals(move, x[moved], len(model.keys)) for x in (weight * residual, weight))
        #: How far each move's reward lies above its cell's.
        self.move_residual = ratio(*by_move)

    def _count_actions(self, data: Batch) -> None:
        """Count the logger's shares. Where a step never shows a state, the other steps' serve."""
        model = self.model
        taken = totals(model.cells_of(data), row_weights(data, False), model.size)
        self.taken = taken.reshape(model.shape)
        self.in_state = indicator(self.situations.state, self.states)
        by_step = np.stack([self.in_state @ layer for layer in self.taken])
        by_state, overall = by_step.sum(axis=0), by_step.sum(axis=(0, 1))
        by_state = np.where(by_state.any(axis=1, keepdims=True), by_state, overall)
        by_step = np.where(by_step.any(axis=2, keepdims=True), by_step, by_state)
        self.logger = by_step / by_step.sum(axis=2, keepdims=True)
        self.overall_shares = overall / overall.sum()

    def _estimates(self, step: int, ahead: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each cell's value given the next situations', that value's variance, and its rows."""
        model = self.model
        counts = model.at(step, step + 1 == self.horizon, True)
        cells, moves, shape = counts.cells, counts.moves, model.shape[1:]
        origin, chance = model.origin[moves] - cells.start, model.chance[moves]
        after = self.gamma * np.append(ahead, 0)[model.destination[moves]]
        expected = totals(origin, chance * after, counts.known.size)
        residual = after - expected[origin]
        spread = chance * residual * (residual + 2 * self.move_residual[moves])
        variance = np.maximum(
            self.reward_variance[cells] + totals(origin, spread, len(expected)), 0
        )

        rows = self.rows[cells] * (counts.known.ravel() > 0)
        typical = ratio(rows @ variance, rows.sum())
        variance = (rows * variance + _PRIOR_ROWS * typical) / (rows + _PRIOR_ROWS)
        means, of_mean = self.reward[cells] + expected, ratio(variance, rows)
        return means.reshape(shape), of_mean.reshape(shape), rows.reshape(shape)

    def _appraise(
        self, step: int, ahead: FloatArray, later_choice: FloatArray
    ) -> tuple[FloatArray, Ranking]:
        """Return pessimistic values given the next situations', and the ranking that follows."""
        means, variance, rows = self._estimates(step, ahead)
        values = _untried_at_worst(means - _PESSIMISM * np.sqrt(variance), rows > 0)
        # A tie goes to the action that served with fewer steps left. Another might dawdle.
        merit = values + _TIE * np.abs(values).max() * later_choice
        return values, self._ranking(step, np.lexsort((-self._logger_at(step), -merit)), rows)

    def _ranking(self, step: int, order: IntArray, rows: FloatArray) -> Ranking:
        most = np.where(rows >= _FEWEST_ROWS - _TIE, 1.0, self._logger_at(step))
        return Ranking(order, np.take_along_axis(most, order, axis=1))

    def _situation_values(self, ranking: Ranking, values: FloatArray) -> FloatArray:
        _, state, allowed = self.situations
        chances = ranking.at(state).chances(allowed)
        if allowed is not None:
            stranded = ~chances.any(axis=1)
            chances[stranded] = ratio(allowed, allowed.sum(axis=1, keepdims=True))[stranded]
        return np.asarray((chances * values).sum(axis=1))

    def _logger_at(self, step: int) -> FloatArray:
        return np.asarray(self.logger[min(step, len(self.logger) - 1)])

    def best_by_step(self) -> Ranking:
        """Return the rankings, from the last step back. Without a horizon, stop once values settle."""
        model = self.model
        layers: list[Ranking] = []
        ahead, later_choice = np.zeros(model.states), np.zeros(self.logger.shape[1:])
        is_timeless = model.pooled and self.horizon is None
        if not is_timeless:
            entries = self.steps * self.states * model.actions
            limits.check_table("The policy's table", entries, "Use fewer distinct observations.")
        for step in reversed(range(self.steps)):
            values, ranking = self._appraise(step, ahead, later_choice)
            if is_timeless:
                layers.clear()
            layers.append(ranking)
            later, ahead = ahead, self._situation_values(ranking, values)
            later_choice = ranking.chances() * model.pooled
            if is_timeless and np.abs(ahead - later).max() <= _TIE * np.abs(values).max():
                break
        return Ranking(*(np.stack(each[::-1]) for each in zip(*layers, strict=True)))

    def needs_no_clock(self, by_step: Ranking) -> bool:
        """Return whether the first step's rule does nearly as well at every step."""
        if len(by_step.order) == 1:
            return True
        shares = self.logger[:1]
        as_logged = Ranking(np.broadcast_to(np.arange(shares.shape[2]), shares.shape), shares)
        best, plain, logger = map(self._value, (by_step, by_step.at(slice(1)), as_logged))
        return best - plain <= _WORTH_A_CLOCK * (best - logger)

    def _value(self, ranking: Ranking) -> float:
        ahead, no_choice = np.zeros(self.model.states), np.zeros(self.logger.shape[1:])
        for step in reversed(range(self.steps)):
            values = self._appraise(step, ahead, no_choice)[0]
            ahead = self._situation_values(ranking.at(min(step, len(ranking.order) - 1)), values)
        return float(self.model.start @ ahead)


class _PairwisePlanner(_Planner):
    """For masks that vary within a state, whose one ranking must serve all of its situations."""

    def _appraise(
        self, step: int, ahead: FloatArray, later_choice: FloatArray
    ) -> tuple[FloatArray, Ranking]:
        means, variance, rows = self._estimates(step, ahead)
        pairs, tried = self._pairs(step, rows > 0), rows > 0
        merit = pairs.means(means) - _PESSIMISM * pairs.errors(variance)
        tie = _TIE * np.abs(merit).max() * later_choice[:, :, None]
        order = pairs.order(merit + tie, pairs.sums(rows) >= _FEWEST_ROWS - _TIE)

        # A small situation takes its state's values, moved by how far its own rows depart from them.
        rows_by_state = self.in_state @ rows
        usual = _untried_at_worst(merit.diagonal(axis1=1, axis2=2), rows_by_state > 0)[pairs.state]
        departure = (rows * (means - usual)).sum(axis=1) / (rows.sum(axis=1) + _PRIOR_ROWS)
        own = _untried_at_worst(means - _PESSIMISM * np.sqrt(variance), tried)
        values = np.where(pairs.is_large, own, usual + departure[:, None])
        return values, self._ranking(step, order, rows_by_state)

    def _pairs(self, step: int, tried: BoolArray) -> Pairs:
        model, layer = self.model, min(step, len(self.taken) - 1)
        entries = self.states * model.actions**2
        limits.check_table("The pairs of actions", entries, "Use fewer actions or observations.")
        inverse = model.weight.reshape(model.shape)[layer] * model.actions * tried
        taken = self.taken[layer] * tried
        return Pairs(self.situations, self.states, taken, inverse if model.weighted else None)


def _untried_at_worst(values: FloatArray, tried: BoolArray) -> FloatArray:
    """Return the values, with an untried action at the worst tried in its row, or else in any."""
    worst = np.where(tried, values, np.inf).min(axis=1, keepdims=True)
    worst[np.isinf(worst)] = worst.min() if tried.any() else 0
    return np.where(tried, values, worst)

"""The tabular model of counted transitions and mean rewards, and whether it may pool the steps."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, ratio, renumber, totals
from opegym_core.errors import NotApplicableError
from opegym_core.models.recursion import Dynamics
from opegym_evaluators.data import (
    LEVEL,
    UNKNOWN,
    Batch,
    CountTable,
    Dataset,
    Estimand,
    cached,
    cached_on_population,
    combine,
    independence_p,
)
from opegym_evaluators.data.visits import CUT, Folding, count_rows

INSTEAD = "Use a weighted method such as 'wpdis', or fewer distinct observations."
# Entries in a step and in all. Below both, dense arithmetic is faster than sparse.
_DENSE_STEP, _DENSE_MODEL = 10_000, 5_000_000
_BYTES_A_CELL = 100
BYTES_A_VALUE = 24  # A policy's occupancy, Q and unvisited mass, for a cell at one step.


@dataclass(frozen=True, kw_only=True)
class CountedStep(Dynamics):
    """One step's counts. A (state, action) is a cell, and is unvisited where `known` is 0.

    With `backoff`, an unvisited cell takes the average of its state's visited cells, and an
    unvisited state that of its step. Without, it pays nothing and ends the episode.
    """

    known: FloatArray
    backoff: bool
    cells: slice  # Among all the model's.
    moves: slice  # Likewise.

    @cached_property
    def _complete(self) -> bool:
        return bool(self.known.all())

    @cached_property
    def _shares(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Each cell's share of its state and of the step, and which states are unvisited."""
        by_state = self.known.sum(axis=1, keepdims=True)
        return ratio(self.known, by_state), ratio(self.known, by_state.sum()), by_state[:, 0] == 0

    def redirect(self, occupancy: FloatArray) -> FloatArray:
        if self._complete:
            return occupancy
        placed = occupancy * (self.known > 0)
        if self.backoff:
            of_state, of_step, unvisited_state = self._shares
            displaced = (occupancy - placed).sum(axis=2)
            placed += displaced[:, :, None] * of_state
            placed += (displaced @ unvisited_state)[:, None, None] * of_step
        return placed

    def impute(self, q_values: FloatArray) -> FloatArray:
        if self._complete or not self.backoff:
            return q_values * (self.known > 0)
        of_state, of_step, unvisited_state = self._shares
        step_average = (q_values * of_step).sum(axis=(1, 2))[:, None]
        average = (q_values * of_state).sum(axis=2) + unvisited_state * step_average
        return np.where(self.known > 0, q_values, average[:, :, None])


class CountedModel:
    """Counts by (layer, state, action), flat. A layer is a step, or all steps if they are pooled.

    Move i goes from cell `origin[i]` to `destination[i]`, a state or the ending, with probability
    `chance[i]`. Unpooled, an empty last layer stands for the steps past the longest episode.
    If `weighted`, a row counts for the inverse of its recorded propensity.
    """

    def __init__(
        self,
        data: Dataset,
        pooled: bool,
        folds: Folding,
        left_out: int | None,
        weighted: bool = False,
    ) -> None:
        self.weighted = weighted
        states, actions = data.numbering.states, data.numbering.actions
        self.pooled, self.states, self.actions = pooled, states, actions
        self.shape = (1 if pooled else data.longest + 1, states, actions)
        self.size = math.prod(self.shape)
        limits.check_table("The model", self.size, INSTEAD)
        #: What counting and using the model hold at their peak: all layers, and work on one.
        self.bytes = _BYTES_A_CELL * (self.size + states * actions)
        limits.check_fit("The model", self.bytes + BYTES_A_VALUE * self.size, INSTEAD)
        if data.dwarfed_by_its_table:
            raise NotApplicableError(
                f"The model would have {states:,} observations × {actions:,} actions, of which "
                f"{data.steps:,} rows leave nearly all unvisited; the limit is "
                f"{limits.EMPTY_CELLS:,}. {INSTEAD}"
            )
        counts = count_rows(data, folds)
        kept, inverse = counts.fold != left_out, 2 * weighted
        step, pair, outcome, arrived, rows = (x[kept] for x in counts[1:6])
        weight, reward = (x[kept] for x in counts.weighted[inverse : inverse + 2])
        cell, moved = step * (not pooled) * states * actions + pair, outcome >= 0
        #: Each move that occurs, as origin × (states + 1) + destination.
        self.keys, move = renumber((cell * (states + 1) + outcome)[moved])
        self.origin, self.destination = np.divmod(self.keys, states + 1)
        #: The rows and the weight behind each cell's reward, which must have arrived.
        self.visits = totals(cell, rows * arrived, self.size)
        self.weight = totals(cell, weight * arrived, self.size)
        self.mean_reward = ratio(totals(cell, reward * arrived, self.size), self.weight)
        seen, running = totals(move, weight[moved], 0), self.destination < states
        onward = totals(self.origin, seen * running, self.size)
        cut = totals(cell, weight * (outcome == CUT), self.size)
        #: The rows that each row of a move stands for. A cut row went on as its cell's others did.
        self.stands_for = 1 + running * ratio(cut, onward)[self.origin]
        self.departures = totals(self.origin, seen * self.stands_for, self.size)
        self.departures[(cut > 0) & (onward == 0)] = 0
        self.departures[self.visits == 0] = 0
        self.chance = ratio(seen * self.stands_for, self.departures[self.origin])
        first = totals(pair // actions, counts.weighted[0][kept] * (step == 0), states)
        self.start = ratio(first, first.sum())
        self.cache: dict[Any, CountedStep] = {}

    @cached_property
    def _transitions(self) -> Any:
        running = self.destination < self.states
        places = (self.origin[running], self.destination[running])
        matrix = sparse.csr_array((self.chance[running], places), shape=(self.size, self.states))
        small_step = self.states**2 * self.actions <= _DENSE_STEP
        small_model = self.size * self.states <= _DENSE_MODEL
        return matrix.toarray() if small_step and small_model else matrix

    def cells_of(self, batch: Batch) -> IntArray:
        """Return each row's cell."""
        pair = batch.cells.pair
        return pair if self.pooled else batch.log.step * self.states * self.actions + pair

    def at(self, step: int, last: bool, backoff: bool) -> CountedStep:
        """Return a step's counts. At the `last` step a cell needs only a reward to be known."""
        return self._layer(min(step, self.shape[0] - 1), last, backoff)

    @cached
    def _layer(self, layer: int, last: bool, backoff: bool) -> CountedStep:
        width = self.states * self.actions
        cells = slice(layer * width, (layer + 1) * width)
        known = self.visits if last else self.departures
        return CountedStep(
            self.mean_reward[cells].reshape(self.shape[1:]),
            self._transitions[cells],
            known=known[cells].reshape(self.shape[1:]),
            backoff=backoff,
            cells=cells,
            moves=slice(*np.searchsorted(self.origin, [cells.start, cells.stop]).tolist()),
        )


#: The model of all episodes, or of all but the fold that is `left_out`.
counted_model = cached(CountedModel)


def pools_steps(estimand: Estimand) -> bool:
    pool = estimand.options.pool
    return steps_agree(estimand.data) if pool is None else pool


def steps_agree(data: Batch) -> bool:
    return homogeneity_p(data.resampled_from or data) >= LEVEL


@cached_on_population
def homogeneity_p(data: Batch) -> float:
    """Return the p-value that reward and next state ignore the step, given state and action."""
    if data.summary.longest == 1:
        return 1.0
    cells = data.cells
    table = CountTable.of((data.log.step, cells.pair, cells.reward_class, cells.outcome))
    (step, pair, reward, outcome), counts = table.keys, table.counts
    known = outcome != UNKNOWN
    moves = independence_p(pair[known], step[known], combine(reward, outcome)[known], counts[known])
    # The horizon's step has a reward but no outcome, so it is compared with the rest apart.
    last_rewards = independence_p(pair, known, reward, counts)
    return min(1.0, moves / 0.75, last_rewards / 0.25)

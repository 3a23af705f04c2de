"""The tabular model of counted transitions and mean rewards, and a policy's value in it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, ratio, renumber, totals
from opegym_core.policies.tabulated import StepTable, TabulatedPolicy
from opegym_evaluators.cells import UNKNOWN
from opegym_evaluators.evidence import Evidence
from opegym_evaluators.merging import Tally

_INSTEAD = "Use a weighted method such as 'wpdis', or fewer distinct observations."
_NEGLIGIBLE_MASS = 1e-13


@dataclass(frozen=True)
class Layer:
    """The counts of one step, or of all steps pooled. Cell arrays are (states, actions).

    Transitions are sparse: move i goes from flat cell `origin[i]` to `destination[i]`, which is
    a state or the ending, with probability `chance[i]`.
    """

    visits: FloatArray
    mean_reward: FloatArray
    moves: FloatArray
    origin: IntArray
    destination: IntArray
    chance: FloatArray
    span: slice  # Of these moves among all the model's.


def count_moves(part: Evidence, pooled: bool, folds: int) -> tuple[Tally, Tally]:
    """Tally rewards by (fold, step or 0, pair, outcome), and episodes by (fold, first state)."""
    log, cells = part.log, part.cells
    fold, first = part.episode % folds, log.first_rows
    moves = Tally.of((fold, log.step * (not pooled), cells.pair, cells.outcome), log.reward)
    return moves, Tally.of((fold[first], cells.state[first]))


class CountedModel:
    """Counts from all episodes of a log, or from all but one fold of them."""

    def __init__(
        self, evidence: Evidence, pooled: bool, folds: int = 1, left_out: int | None = None
    ) -> None:
        states, actions = evidence.numbering.states, evidence.numbering.actions
        self.pooled, self.states = pooled, states
        self.shape = (1 if pooled else evidence.longest, states, actions)
        self.size = math.prod(self.shape)
        limits.check_table("The model", self.size, _INSTEAD)
        moves, starts = evidence.once(
            ("moves", pooled, folds), lambda: evidence.total(count_moves, pooled, folds)
        )
        kept = moves.keys[0] != left_out
        _, step, pair, outcome, count, reward = (x[kept] for x in (*moves.keys, *moves.sums))
        cell, moved = step * states * actions + pair, outcome != UNKNOWN
        #: Each move that occurs, as origin × (states + 1) + destination.
        self.keys, move = renumber((cell * (states + 1) + outcome)[moved])
        self.origin, self.destination = np.divmod(self.keys, states + 1)
        self.visits = totals(cell, count, self.size)
        self.mean_reward = ratio(totals(cell, reward, self.size), self.visits)
        self.moves = totals(cell[moved], count[moved], self.size)
        self.chance = totals(move, count[moved], 0) / self.moves[self.origin]
        first = totals(starts.keys[1], starts.counts * (starts.keys[0] != left_out), states)
        self.start = ratio(first, first.sum())
        self._layers: dict[int, Layer] = {}

    def cells_of(self, part: Evidence) -> IntArray:
        """Return each row's cell."""
        pair = part.cells.pair
        return pair if self.pooled else part.log.step * (self.size // self.shape[0]) + pair

    def layer(self, step: int) -> Layer:
        """Return a step's counts. Those past the longest episode are empty."""
        number = 0 if self.pooled else min(step, self.shape[0])
        if number not in self._layers:
            first, last = (n * self.size // self.shape[0] for n in (number, number + 1))
            span = slice(*np.searchsorted(self.origin, [first, last]).tolist())
            visits, mean_reward, moves = (
                table[first:last].reshape(self.shape[1:])
                if number < self.shape[0]
                else np.zeros(self.shape[1:])
                for table in (self.visits, self.mean_reward, self.moves)
            )
            sparse = (self.origin[span] - first, self.destination[span], self.chance[span])
            self._layers[number] = Layer(visits, mean_reward, moves, *sparse, span)
        return self._layers[number]


@dataclass(frozen=True)
class Stage:
    """The target at one step of the model. Mass is discounted, with shape (memory, state, action)."""

    layer: Layer
    table: StepTable
    known: FloatArray  # The counts that say whether a cell was visited.
    mass: FloatArray  # After any backing off.
    unvisited: FloatArray  # What the target wanted to put on unvisited cells.


class Rollout:
    """A policy run in a counted model, forwards for its occupancy and backwards for its values.

    With `backoff`, an unvisited cell takes the average of its state's visited cells, and an
    unvisited state that of its step. Without, it pays nothing and ends the episode.
    Without a `horizon`, episodes run until none is left, or for `longest_run` steps.
    """

    def __init__(
        self,
        model: CountedModel,
        policy: TabulatedPolicy,
        gamma: float,
        horizon: int | None,
        longest_run: int,
        backoff: bool = True,
    ) -> None:
        self.model, self.gamma, self._backoff = model, gamma, backoff
        self.stages: list[Stage] = []
        mass, entries = model.start[None], 0
        for step in range(horizon or longest_run):
            stage = self._stage(mass, model.layer(step), policy.at(step), step + 1 == horizon)
            entries += stage.mass.size
            limits.check_table("The policy's values over all steps", entries, _INSTEAD)
            self.stages.append(stage)
            mass = gamma * self._arrivals(stage)
            if mass.sum() < _NEGLIGIBLE_MASS:
                break
        #: The mass that still ran when the rollout had to stop, with no horizon to end it.
        self.endless = 0.0 if horizon else float(mass.sum())
        self.value = float(
            sum((stage.mass * stage.layer.mean_reward).sum() for stage in self.stages)
        )

    def _stage(self, mass: FloatArray, layer: Layer, table: StepTable, last: bool) -> Stage:
        known = layer.visits if last else layer.moves
        wanted = mass[:, :, None] * table.probabilities
        unvisited = wanted * (known == 0)
        placed = wanted - unvisited
        if self._backoff and unvisited.any():
            by_state, homeless = known.sum(axis=1), unvisited.sum(axis=2)
            placed += homeless[:, :, None] * ratio(known, by_state[:, None])
            placed += (homeless @ (by_state == 0))[:, None, None] * ratio(known, known.sum())
        return Stage(layer, table, known, placed, unvisited)

    def _arrivals(self, stage: Stage) -> FloatArray:
        flows, width = self.flows(stage) * stage.layer.chance, self.model.states + 1
        return _sum_by(stage.layer.destination, flows, width)[:, :-1]

    def flows(self, stage: Stage) -> FloatArray:
        """Return the mass at the origin of each move, by the memory state that follows."""
        carried = stage.table.carry(stage.mass)
        return carried.reshape(len(carried), -1)[:, stage.layer.origin]

    @cached_property
    def _solution(self) -> tuple[list[FloatArray], list[FloatArray]]:
        states, actions = self.model.shape[1:]
        values = [np.zeros((self.stages[-1].table.next_memories, states + 1))]
        q_values = []
        for stage in reversed(self.stages):
            layer, known = stage.layer, stage.known
            ahead = _sum_by(
                layer.origin, values[-1][:, layer.destination] * layer.chance, states * actions
            )
            ahead = stage.table.look_ahead(ahead.reshape(-1, states, actions))
            q = (layer.mean_reward + self.gamma * ahead) * (known > 0)
            if self._backoff and not known.all():
                sums, by_state = (q * known).sum(axis=2), known.sum(axis=1)
                overall = ratio(sums.sum(axis=1, keepdims=True), known.sum())
                average = np.where(by_state > 0, ratio(sums, by_state), overall)
                q = np.where(known > 0, q, average[:, :, None])
            q_values.append(q)
            values.append(np.zeros((len(q), states + 1)))
            values[-1][:, :-1] = (q * stage.table.probabilities).sum(axis=2)
        return values[::-1], q_values[::-1]

    @property
    def values(self) -> list[FloatArray]:
        """V by step, each (memory, states + 1): the last column is the ending, worth 0."""
        return self._solution[0]

    @property
    def q_values(self) -> list[FloatArray]:
        """Q by step, each (memory, states, actions)."""
        return self._solution[1]

    def layer_cells(self) -> Iterator[tuple[Stage, slice, FloatArray]]:
        """Yield each stage that has counts, its cells among all the model's, and the next values."""
        width = self.model.size // self.model.shape[0]
        for step, stage in enumerate(self.stages):
            first = 0 if self.model.pooled else step * width
            if first < self.model.size:
                yield stage, slice(first, first + width), self.values[step + 1]


def _sum_by(group: IntArray, values: FloatArray, size: int) -> FloatArray:
    """Sum each row of `values` within groups."""
    if len(values) == 1:
        return totals(group, values[0], size)[None]
    places = np.arange(len(values))[:, None] * size + group
    return totals(places.ravel(), values.ravel(), len(values) * size).reshape(-1, size)

"""Planning in a POMDP for a controller with a few memories.

Point-based value iteration (Pineau, Gordon and Thrun, 2003) gives a first controller, with one memory
for each of a few beliefs. Policy graph improvement (Pajarinen and Peltonen, 2011) then repeats the
backups at the beliefs that each memory really stands for when the controller runs.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from opegym_core.arrays import BoolArray, FloatArray, IntArray, draw_each, ratio, totals
from opegym_core.models.recursion import Dynamics

_MEMORIES = (1, 2, 3, 5, 8, 16)
_MOST_STEPS = 300  # A longer run is planned as if its middle were left out.
_MOST_OWN_TABLES = 30
_MOST_SWEEPS = 8
_MOST_PRODUCTS = 1e8  # In one sweep. It limits the memories of a large model.
_MOST_ENTRIES = 2e6  # In a controller's tables, and in the sampled beliefs.
_WALKS, _WALK_STEPS = 200, 12
_FAINT = 1e-9  # The weight of a memory's first belief, which decides where no episode goes.


@dataclass(frozen=True)
class Pomdp:
    """State s has the hidden state s % hidden_states. The observation shows the rest of it.

    `allowed` is by (observation, action). If `has_horizon`, the clock ends episodes after `steps`
    steps, of which the last follows `last`. Otherwise `steps` only says how far to look ahead.
    """

    start: FloatArray
    usual: Dynamics
    last: Dynamics
    hidden_states: int
    allowed: BoolArray
    steps: int
    has_horizon: bool
    gamma: float


class Table(NamedTuple):
    """By (memory, observation, action): the actions from best to worst, and the memory after each.

    One more observation than the model has stands for any other, and tells nothing.
    """

    ranking: IntArray
    next_memory: IntArray


class Plan(NamedTuple):
    """Each table serves from its first step until the next one's. Episodes start in memory 0."""

    first_steps: list[int]
    tables: list[Table]
    value: float
    #: By (memory, hidden state): the chance of each, on average, before the observation is seen.
    beliefs: FloatArray
    #: The discounted number of steps that an episode spends in each memory.
    usage: FloatArray


def plan(pomdp: Pomdp, tolerance: float, rng: np.random.Generator) -> Plan:
    """Return the smallest controller found whose value is within `tolerance` of the largest's."""
    steps = min(pomdp.steps, _MOST_STEPS)
    emissions = sparse.csr_array(pomdp.usual.emissions)
    observations, actions = pomdp.allowed.shape
    # The last steps before a horizon may have a table each. All earlier steps share one.
    endings = {0, 1, min(steps - 1, _MOST_OWN_TABLES)} if pomdp.has_horizon else {0}

    def is_affordable(count: int, ending: int) -> bool:
        products = steps * count**2 * actions * (int(emissions.nnz) + len(pomdp.start))
        entries = (ending + 1) * count * observations * actions
        return bool((count == 1 or products <= _MOST_PRODUCTS) and entries <= _MOST_ENTRIES)

    beliefs = _spread_beliefs(pomdp, emissions, max(_MEMORIES), rng)
    counts = {min(count, len(beliefs)) for count in _MEMORIES}
    sizes = {(1, 0)} | {size for size in itertools.product(counts, endings) if is_affordable(*size)}
    largest = max(sizes)
    smaller = sorted(sizes - {largest}, key=lambda size: (size[0] * (size[1] + 1), size))

    reference = _Search(pomdp, emissions, beliefs[: largest[0]], steps, largest[1]).best()
    # A smaller controller starts from the beliefs that the largest holds most often.
    busiest = reference.beliefs[[0, *(1 + np.argsort(-reference.usage[1:], kind="stable"))]]
    for count, ending in smaller:
        found = _Search(pomdp, emissions, busiest[:count], steps, ending).best()
        if found.value >= reference.value - tolerance:
            return _pruned(found)
    return _pruned(reference)


def _pruned(found: Plan) -> Plan:
    """Return the plan without the memories that no episode reaches. The nearest belief stands in."""
    used = np.flatnonzero(found.usage > 0)
    distance = np.abs(found.beliefs[:, None] - found.beliefs[used]).sum(axis=2)
    number = distance.argmin(axis=1)
    number[used] = np.arange(len(used))
    tables = [Table(table.ranking[used], number[table.next_memory[used]]) for table in found.tables]
    return found._replace(tables=tables, beliefs=found.beliefs[used], usage=found.usage[used])


def _spread_beliefs(
    pomdp: Pomdp, emissions: sparse.csr_array, count: int, rng: np.random.Generator
) -> FloatArray:
    """Return beliefs about the hidden state that random play reaches, starting with the first.

    Each is the farthest from those before it, so any leading few cover the rest.
    """
    actions = pomdp.allowed.shape[1]
    width = max(len(pomdp.start) * actions, emissions.shape[1])
    belief = np.tile(pomdp.start, (int(np.clip(_MOST_ENTRIES // width, 1, _WALKS)), 1))
    reached = [belief[:1]]
    for _ in range(min(pomdp.steps - 1, _WALK_STEPS)):
        seen = draw_each(_normalised(belief @ emissions), rng)
        taken = draw_each(_normalised(pomdp.allowed[seen].astype(np.float64)), rng)
        belief = belief * emissions.T.tocsr()[seen].toarray()
        belief = pomdp.usual.advance(belief[:, :, None] * (taken[:, None, None] == range(actions)))
        belief = np.where(belief.any(axis=1, keepdims=True), _normalised(belief), pomdp.start)
        reached.append(belief)
    points = np.vstack([_hidden_marginal(belief, pomdp.hidden_states) for belief in reached])
    chosen, distance = [0], np.full(len(points), np.inf)
    while len(chosen) < count:
        distance = np.minimum(distance, np.abs(points - points[chosen[-1]]).sum(axis=1))
        if distance.max() < 1e-6:
            break
        chosen.append(int(distance.argmax()))
    return points[chosen]


class _Search:
    """Finds a controller with a memory for each belief, and a table for each of `ending` last steps.

    Mass and values are by (memory, state), before the step's observation.
    """

    def __init__(
        self,
        pomdp: Pomdp,
        emissions: sparse.csr_array,
        beliefs: FloatArray,
        steps: int,
        ending: int,
    ) -> None:
        self._pomdp, self._steps, self._ending = pomdp, steps, ending
        self._table_at = np.maximum(np.arange(steps) - (steps - 1 - ending), 0)
        self._memories, self._states = len(beliefs), len(pomdp.start)
        self._first_mass = np.tile(beliefs, self._states // pomdp.hidden_states)
        entries = emissions.tocoo()
        self._state, self._observation, self._chance = entries.row, entries.col, entries.data
        self._allowed = np.vstack([pomdp.allowed, pomdp.allowed.any(axis=0)])
        likelihoods = sparse.vstack([emissions.T, np.ones((1, self._states))], format="csr")
        #: By ((memory, observation), state), with each entry's memory beside it.
        self._likelihoods = sparse.csr_array(sparse.vstack([likelihoods] * self._memories))
        self._memory_of_entry = np.repeat(np.arange(self._memories), likelihoods.nnz)

    def best(self) -> Plan:
        tables = self._improved(None, [self._first_mass] * self._steps)
        best, masses = self._run(tables)
        for _ in range(_MOST_SWEEPS):
            found, masses = self._run(self._improved(best.tables, masses))
            if found.value <= best.value + 1e-9 * abs(best.value):
                break
            best = found
        return best

    def _dynamics(self, step: int) -> Dynamics:
        is_last = self._pomdp.has_horizon and step + 1 == self._steps
        return self._pomdp.last if is_last else self._pomdp.usual

    def _run(self, tables: list[Table]) -> tuple[Plan, list[FloatArray]]:
        """Return the tables with their value, and the discounted mass at each step."""
        pomdp, value, masses = self._pomdp, 0.0, []
        mass = np.zeros((self._memories, self._states))
        mass[0] = pomdp.start
        shape = (*mass.shape, self._allowed.shape[1])
        cells = [self._cells(table).ravel() for table in tables]
        for step in range(self._steps):
            masses.append(mass)
            flows = (mass[:, self._state] * self._chance).ravel()
            occupancy = totals(cells[self._table_at[step]], flows, mass.size * shape[2])
            occupancy = occupancy.reshape(shape)
            value += float((occupancy * self._dynamics(step).rewards).sum())
            mass = pomdp.gamma * pomdp.usual.advance(occupancy)
        usage = np.sum(masses, axis=(0, 2))
        masses = [mass + _FAINT * self._first_mass for mass in masses]
        beliefs = _hidden_marginal(np.sum(masses, axis=0), pomdp.hidden_states)
        first_steps = [0, *range(pomdp.steps - self._ending, pomdp.steps)]
        return Plan(first_steps, tables, value, beliefs, usage), masses

    def _cells(self, table: Table) -> IntArray:
        """Return the number of the (next memory, state, action) that follows each memory and emission."""
        action = table.ranking[..., :1]
        following = np.take_along_axis(table.next_memory, action, axis=2)[:, self._observation, 0]
        cell = following * self._states + self._state
        return np.asarray(cell * self._allowed.shape[1] + action[:, self._observation, 0])

    def _improved(self, before: list[Table] | None, masses: list[FloatArray]) -> list[Table]:
        """Return the tables chosen anew, from the last step to the first, for the mass at each.

        The shared table changes once, after all its steps, as in policy iteration. If there is none
        yet, value iteration runs through those steps, and the first one's choices are kept.
        """
        values = np.zeros((self._memories, self._states))
        rows = (np.arange(self._memories)[:, None] * self._states + self._state).ravel()
        own: list[Table] = []
        shared_scores: FloatArray | float = 0.0
        for step in reversed(range(self._steps)):
            q = self._dynamics(step).backup(values, self._pomdp.gamma)
            scores = self._scores(masses[step], q)
            if self._table_at[step]:
                own.append(table := self._greedy(scores))
            elif before is None:
                table, shared_scores = self._greedy(scores), scores
            else:
                table, shared_scores = before[0], shared_scores + scores
            earned = q.ravel()[self._cells(table)] * self._chance
            values = totals(rows, earned.ravel(), values.size).reshape(values.shape)
        return [self._greedy(np.asarray(shared_scores)), *reversed(own)]

    def _scores(self, mass: FloatArray, q: FloatArray) -> FloatArray:
        """Return Σ_s mass(m, s) P(o | s) Q(m′, s, a), by (m, o, a, m′)."""
        pattern = self._likelihoods
        joint = pattern.data * mass[self._memory_of_entry, pattern.indices]
        weights = sparse.csr_array((joint, pattern.indices, pattern.indptr), pattern.shape)
        scores = weights @ q.transpose(1, 2, 0).reshape(self._states, -1)
        return np.asarray(scores.reshape(self._memories, *self._allowed.shape, self._memories))

    def _greedy(self, scores: FloatArray) -> Table:
        best = scores.max(axis=3, keepdims=True)
        # Of memories that serve equally well the first is taken, so that their twins go unused.
        next_memory = (scores >= best - 1e-12 * np.abs(best)).argmax(axis=3)
        by_action = np.where(self._allowed, best[..., 0], -np.inf)
        return Table(np.argsort(-by_action, axis=2, kind="stable"), next_memory)


def _normalised(rows: FloatArray) -> FloatArray:
    return ratio(rows, rows.sum(axis=1, keepdims=True))


def _hidden_marginal(mass: FloatArray, hidden_states: int) -> FloatArray:
    return _normalised(mass.reshape(len(mass), -1, hidden_states).sum(axis=1))

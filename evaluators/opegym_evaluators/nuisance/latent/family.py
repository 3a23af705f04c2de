"""The hidden-state models of one structure, as a vector of probabilities, and EM on them.

A step's likelihood is P(observed state) P(emission) P(choice) P(reward) P(ending), and then P(next
hidden state). Each factor may depend on the hidden state and on some columns of the log. What depends
only on the log drops out: a logger that sees no more, drop-out, and whether a reward is pending.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_evaluators.data import examples, indicator
from opegym_evaluators.nuisance.latent.ascent import Effort, Forfeit, ascend
from opegym_evaluators.nuisance.latent.counts import evidence
from opegym_evaluators.nuisance.latent.steps import ALWAYS_GIVEN, UNSEEN, Steps
from opegym_evaluators.nuisance.latent.sweep import Sweep

#: How many models are fitted at a time.
STARTS = 8
_ENTRIES_AT_ONCE = 2_000_000  # Rows × states², which bounds the memory of a pass.


class Factor(NamedTuple):
    """The distribution of an `outcome`. `extra` names what it depends on, beyond ALWAYS_GIVEN."""

    outcome: str
    hidden: bool = True
    extra: frozenset[str] = frozenset()

    @property
    def given(self) -> tuple[str, ...]:
        return (*ALWAYS_GIVEN[self.outcome], *sorted(self.extra))


class Structure(NamedTuple):
    """`tied` lets the next state depend on the reward, as it does if rewards are paid on arrival."""

    states: int
    factors: tuple[Factor, ...]
    tied: bool = False

    def factor(self, outcome: str) -> Factor:
        """Return an outcome's factor. One that never varies has no need of the hidden state."""
        return next((f for f in self.factors if f.outcome == outcome), Factor(outcome, False))

    def with_factor(self, factor: Factor) -> "Structure":
        factors = tuple(factor if f.outcome == factor.outcome else f for f in self.factors)
        return self._replace(factors=factors)

    @property
    def logger_sees_state(self) -> bool:
        return self.factor("choice").hidden


class Family:
    """Parameters are by (number, model): the start, a block of ones, the factors and the moves.

    Rows that are alike, and that follow a like move, share a matrix of the forward-backward pass.
    """

    def __init__(self, steps: Steps, structure: Structure) -> None:
        self.steps, self.structure, k = steps, structure, structure.states
        self.states, states = k, np.arange(k)[:, None]
        self.factors = [f for f in structure.factors if f.hidden or f.outcome != "choice"]
        # The number of the distribution that each parameter belongs to. The ones stand alone.
        groups = [np.zeros(k, dtype=np.int64), np.arange(1, k + 1)]
        outcomes = [np.array([k]), np.ones(k)]
        self._tables = {"start": slice(0, k)}

        def add_table(name: str, group: IntArray, possible: FloatArray) -> int:
            first = sum(map(len, groups))
            groups.append(group.ravel() + sum(map(len, outcomes)))
            outcomes.append(possible)
            self._tables[name] = slice(first, first + group.size)
            return first

        before_moves = ("observed", "action", "reward") if structure.tied else ("action",)
        read = {name for f in self.factors for name in (f.outcome, *f.given)}
        self._matrix = steps.contexts(tuple(sorted(read | {f"previous {x}" for x in before_moves})))
        rows = examples(self._matrix)
        #: The numbers of the parameters, by (factor, state, matrix).
        self._emissions = np.empty((len(self.factors), k, len(rows)), dtype=np.int64)
        for numbers, factor in zip(self._emissions, self.factors, strict=True):
            entries, width = steps.entries(factor.outcome, factor.given), k if factor.hidden else 1
            group = entries.context[:, None] * width + np.arange(width)
            first = add_table(factor.outcome, group, entries.outcomes.repeat(width))
            entry = entries.of_row[rows]
            numbers[:] = (
                np.where(entry == UNSEEN, k, first + entry * width) + states * factor.hidden
            )
        self._origin = steps.contexts(before_moves)
        origins = (self._origin.max() + 1) * k
        first = add_table("moves", np.arange(origins).repeat(k), np.full(origins, k))
        #: And by (state, next state, matrix). At the start, every state leads as state 0 does.
        move = first + self._origin[rows - 1] * k * k + states[:, None] * k
        self._moves = np.where(steps.log.step[rows] > 0, move, 0) + states
        self._group, self._outcomes = np.concatenate(groups), np.concatenate(outcomes)
        self.size = len(self._group)
        limits.check_table("The latent model", self.size * STARTS, "Use 'bounds'.")
        self._by_group = indicator(self._group, len(self._outcomes))
        self._by_move = indicator(self._moves.ravel(), self.size)
        tables = [indicator(numbers.ravel(), self.size) for numbers in self._emissions]
        self._by_emission = sum(tables, sparse.csc_array((self.size, k * len(rows))))

    @property
    def regresses_endings(self) -> bool:
        """Whether the tables leave to a regression how the hidden state moves rewards and endings."""
        by_state = self.steps.varies("reward") and self.structure.factor("reward").hidden
        return self.steps.varies("ending") and self.steps.varies("observed") and not by_state

    def normalised(self, counts: FloatArray) -> FloatArray:
        return np.asarray(counts / self._in_group(counts))

    def _in_group(self, values: FloatArray) -> FloatArray:
        return np.asarray((self._by_group @ values).take(self._group, axis=0))

    def sweeps(self, episodes: IntArray | None = None) -> list[Sweep]:
        """Return the numbered episodes, or all, laid out for passes in blocks that fit in memory."""
        log, count = self.steps.log, self._moves.shape[-1]
        episodes = np.arange(len(log)) if episodes is None else episodes
        blocks = 1 + log.lengths[episodes].sum() * self.states**2 // _ENTRIES_AT_ONCE
        return [
            Sweep(block, log.step[rows], self._matrix[rows], count, self.states)
            for block in np.array_split(episodes, min(blocks, len(episodes)))
            for rows in [log.rows_of(block)]
        ]

    def expected_counts(
        self, parameters: FloatArray, sweeps: list[Sweep], weights: FloatArray | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the log-likelihood and the counts, with the log's weights or those by (episode, model)."""
        weights = self.steps.weights[:, None] if weights is None else weights
        matrices = parameters.take(self._moves, axis=0)
        matrices *= self._emitted(parameters)
        likelihoods, gradients = zip(*(x.gradient(matrices, weights) for x in sweeps), strict=True)
        matrices *= reduce(np.add, gradients)
        self.steps.work += sum(sweep.work(parameters.shape[1]) for sweep in sweeps)
        return np.sum(likelihoods, axis=0), self._counts(matrices)

    def _emitted(self, parameters: FloatArray) -> FloatArray:
        """Return the chance of all that a row emits, by (state, matrix, model)."""
        return np.asarray(parameters.take(self._emissions, axis=0).prod(axis=0))

    def _counts(self, flows: FloatArray) -> FloatArray:
        """Return the parameters' counts, from those by (state, next state, matrix, model)."""
        arrivals = flows.sum(axis=0).reshape(-1, flows.shape[-1])
        counts = self._by_move @ flows.reshape(-1, flows.shape[-1])
        return np.asarray(counts + self._by_emission @ arrivals)

    def fitted(
        self,
        parameters: FloatArray,
        sweeps: list[Sweep],
        effort: Effort,
        weights: FloatArray | None = None,
        forfeit: Forfeit | None = None,
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each model after EM, its log-likelihood and its counts. `weights` is by model too."""

        def expectation(chances: FloatArray, models: IntArray) -> tuple[FloatArray, FloatArray]:
            own = None if weights is None else weights.take(models, axis=1)
            return self.expected_counts(chances, sweeps, own)

        return ascend(expectation, self._in_group, parameters, effort, forfeit)

    def beliefs(self, parameters: FloatArray, sweeps: list[Sweep]) -> FloatArray:
        """Return beliefs by (row, state, model): first given the earlier steps, then the episode."""
        moves, emitted = parameters.take(self._moves, axis=0), self._emitted(parameters)
        return np.concatenate([sweep.beliefs(moves, emitted) for sweep in sweeps], axis=1)

    def from_beliefs(self, rows: IntArray, belief: FloatArray) -> FloatArray:
        """Return the parameters that fit beliefs by (row, state, model), as a start for EM."""
        log, by_matrix = self.steps.log, indicator(self._matrix[rows], self._moves.shape[-1])
        by_matrix.data = self.steps.weights[log.episode[rows]]
        now = np.ascontiguousarray(belief.swapaxes(0, 1))
        before = np.roll(now, 1, axis=1)  # Any belief will do before the start.
        flows = np.array([[by_matrix @ (i * j) for j in now] for i in before])
        return self.normalised(self._counts(flows) + 0.1)

    def emitted(self, model: FloatArray, outcome: str, rows: IntArray | slice) -> FloatArray:
        """Return one model's probability of each row's outcome, by (row, state)."""
        for numbers, factor in zip(self._emissions, self.factors, strict=True):
            if factor.outcome == outcome:
                return np.asarray(model[numbers.T].take(self._matrix[rows], axis=0))
        return np.ones((len(self._matrix[rows]), self.states))

    def table_of(self, outcome: str, values: FloatArray) -> FloatArray:
        """Return the parameters, or their counts, that belong to one factor."""
        return values[self._tables[outcome]]

    def moves_after(self, model: FloatArray, rows: IntArray) -> FloatArray:
        """Return the probability of the next state by (row, state, next state)."""
        moves = self.table_of("moves", model).reshape(-1, self.states, self.states)
        return moves[self._origin[rows]]

    def complexity(self, counts: FloatArray) -> tuple[float, int]:
        """Return what one model's likelihood owes to fitting, and how many parameters it uses.

        The first is Cheeseman and Stutz's (1996) form of BIC's penalty, which suits sparse tables.
        """
        penalty, used = 0.0, 0
        for table in self._tables.values():
            first = self._group[table][0]
            group, found = self._group[table] - first, counts[table]
            fitted = found @ np.log(found / (totals(group, found, 0)[group] + 1e-300) + 1e-300)
            penalty += fitted - evidence(found, group, self._outcomes[first:][: group.max() + 1])
            used += int((found > 0.5).sum()) - len(np.unique(group[found > 0.5]))
        return float(penalty), used

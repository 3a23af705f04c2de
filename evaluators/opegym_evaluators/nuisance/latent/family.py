"""The hidden-state models of one structure, as a vector of probabilities, and EM on them.

A step's likelihood is P(place) P(reading) P(choice) P(reward) P(ending), and then P(next state).
Each factor may depend on the hidden state and on some columns of the log. A logger that sees only
what is logged has a factor that no hidden state affects, so it drops out.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.compiling import by_size
from opegym_evaluators.data import Batch, cached, examples, indicator
from opegym_evaluators.nuisance.latent.dirichlet import evidence
from opegym_evaluators.nuisance.latent.steps import ALWAYS_GIVEN, UNSEEN, Steps
from opegym_evaluators.nuisance.latent.sweep import LANES, Layout, Sweep

_PSEUDO_COUNT = 1e-3
_ROWS_AT_ONCE = 50_000
#: A fit makes hundreds of passes, so compiling pays sooner than for other loops. In NumPy, each step
#: of the longest episode costs as much as many rows.
_COST_OF_A_ROW, _COST_OF_A_STEP = 4, 600
#: Compiling takes as long as this many passes in NumPy over the largest log that goes without it.
_PASSES_A_COMPILATION = 500
_EQUAL_WEIGHTS = np.ones((1, LANES))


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


class Beliefs(NamedTuple):
    """By (row, state, lane). `predicted` knows the earlier steps, and `smoothed` the episode."""

    rows: IntArray
    predicted: FloatArray
    smoothed: FloatArray


class _Process:
    #: The cost of all passes so far. Unlike a clock, it is the same each time that a program runs.
    spent = 0


@cached
def _spent_before(data: Batch) -> int:
    """Only other logs count, so that none waits for compilation halfway through its fit."""
    return _Process.spent


class Family:
    """Parameters have shape (size, LANES): the start, a block of ones, the factors and the moves."""

    def __init__(self, steps: Steps, structure: Structure) -> None:
        self.steps, self.structure, k = steps, structure, structure.states
        self.states = k
        self.factors = [f for f in structure.factors if f.hidden or f.outcome != "choice"]
        # The number of the distribution that each parameter belongs to. The ones stand alone.
        groups = [np.zeros(k, dtype=np.int64), np.arange(1, k + 1)]
        outcomes = [np.array([k]), np.ones(k)]
        self._tables = [slice(0, k)]

        def add_table(group: IntArray, possible: FloatArray) -> int:
            first = sum(map(len, groups))
            groups.append(group.ravel() + sum(map(len, outcomes)))
            outcomes.append(possible)
            self._tables.append(slice(first, first + group.size))
            return first

        self._strides = np.array([f.hidden for f in self.factors], dtype=np.int64)
        before_moves = ("place", "action", "reward") if structure.tied else ("action",)
        read = {name for f in self.factors for name in (f.outcome, *f.given)}
        self._symbols = steps.contexts(tuple(sorted(read | set(before_moves))))
        rows = examples(self._symbols)
        self._emissions = np.empty((len(rows), len(self.factors)), dtype=np.int64)
        for number, factor in enumerate(self.factors):
            entries, width = steps.entries(factor.outcome, factor.given), k if factor.hidden else 1
            group = entries.context[:, None] * width + np.arange(width)
            first = add_table(group, entries.outcomes.repeat(width))
            entry = entries.of_row[rows]
            self._emissions[:, number] = np.where(entry == UNSEEN, k, first + entry * width)
        context = steps.contexts(before_moves)[rows]
        origins = (context.max() + 1) * k
        first = add_table(np.arange(origins).repeat(k), np.full(origins, k))
        self._moves = first + context * k * k
        self._group, self._outcomes = np.concatenate(groups), np.concatenate(outcomes)
        self.size = len(self._group)
        limits.check_table("The latent model", self.size * LANES, "Use 'bounds'.")
        self._sum_groups = indicator(self._group, len(self._outcomes))
        self._layout = Layout(k, self._symbols, self._emissions, self._strides, self._moves)
        self._sweep: Sweep | None = None

    @property
    def regresses_endings(self) -> bool:
        """Whether the tables leave to a regression how the hidden state moves rewards and endings."""
        by_state = self.steps.varies("reward") and self.structure.factor("reward").hidden
        return self.steps.varies("ending") and self.steps.varies("place") and not by_state

    def normalised(self, counts: FloatArray) -> FloatArray:
        return np.asarray(counts / (self._sum_groups @ counts).take(self._group, axis=0))

    def expected_counts(
        self, parameters: FloatArray, episodes: IntArray, weights: FloatArray = _EQUAL_WEIGHTS
    ) -> tuple[FloatArray, FloatArray]:
        """Return the log-likelihood and the counts. `episodes` comes from `spans`."""
        return self._pass(parameters, episodes, weights, np.empty((0, 0, 0, 0)))

    def improve(
        self, parameters: FloatArray, episodes: IntArray, weights: FloatArray = _EQUAL_WEIGHTS
    ) -> tuple[FloatArray, FloatArray]:
        """Return the log-likelihood, and the parameters after one step of EM."""
        likelihood, counts = self.expected_counts(parameters, episodes, weights)
        return likelihood, self.normalised(counts + _PSEUDO_COUNT)

    def _pass(
        self, parameters: FloatArray, episodes: IntArray, weights: FloatArray, beliefs: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        def compiled() -> tuple[FloatArray, FloatArray]:
            from opegym_evaluators.nuisance.latent.kernel import forward_backward  # Loads Numba.

            return forward_backward(parameters, *self._layout, episodes, weights, beliefs)

        def plain() -> tuple[FloatArray, FloatArray]:
            sweep = self._sweep
            if sweep is None or not np.array_equal(sweep.episodes, episodes):
                sweep = self._sweep = Sweep(self._layout, episodes, self.size)
            return sweep(parameters, weights, beliefs)

        data = self.steps.data
        cost = _COST_OF_A_ROW * self.steps.log.steps + _COST_OF_A_STEP * data.summary.longest
        # Many small logs in one process repay compiling as one large log does.
        size = max(cost, _spent_before(data) // _PASSES_A_COMPILATION)
        _Process.spent += cost
        return by_size(size, compiled, plain)()

    def beliefs(self, parameters: FloatArray, episodes: IntArray) -> Iterator[Beliefs]:
        """Yield the beliefs about the numbered episodes, in blocks that fit in memory."""
        log = self.steps.log
        blocks = min(1 + log.lengths[episodes].sum() // _ROWS_AT_ONCE, len(episodes))
        for block in np.array_split(episodes, blocks):
            rows = log.rows_of(block)
            found = np.empty((len(rows), 2, self.states, LANES))
            self._pass(parameters, spans(self.steps, block), _EQUAL_WEIGHTS, found)
            yield Beliefs(rows, found[:, 0], found[:, 1])

    def from_beliefs(self, rows: IntArray, belief: FloatArray) -> FloatArray:
        """Return the parameters that fit beliefs by (row, state, lane), as a start for EM."""
        k, step, symbol = self.states, self.steps.log.step[rows], self._symbols[rows]
        counts, states = np.full((self.size, LANES), 0.1), np.arange(k)
        counts[:k] += belief[step == 0].sum(axis=0)
        collect = indicator(symbol, len(self._moves))
        seen = (collect @ belief.reshape(len(rows), -1)).reshape(-1, LANES)
        for first, stride in zip(self._emissions.T, self._strides, strict=True):
            counts += indicator((first[:, None] + states * stride).ravel(), self.size) @ seen
        later = np.flatnonzero(step)
        move = self._moves[symbol[later - 1]]
        for first in np.unique(move):
            arrivals = later[move == first]
            pairs = np.einsum("nil,njl->ijl", belief[arrivals - 1], belief[arrivals])
            counts[first : first + k * k] += pairs.reshape(-1, LANES)
        return self.normalised(counts)

    def emitted(self, model: FloatArray, outcome: str, rows: IntArray) -> FloatArray:
        """Return the probability of each row's outcome by (row, state), and by lane if `model` is."""
        for number, factor in enumerate(self.factors):
            if factor.outcome == outcome:
                offsets = self._strides[number] * np.arange(self.states)
                return np.asarray(
                    model[self._emissions[self._symbols[rows], number, None] + offsets]
                )
        return np.ones((len(rows), self.states, *model.shape[1:]))

    def table_of(self, outcome: str, values: FloatArray) -> FloatArray:
        """Return the part of the parameters, or of their counts, that belongs to one factor."""
        return values[self._tables[1 + [f.outcome for f in self.factors].index(outcome)]]

    def moves_after(self, model: FloatArray, rows: IntArray) -> FloatArray:
        """Return the probability of the next state by (row, state, next state)."""
        k = self.states
        return np.asarray(
            model[self._moves[self._symbols[rows], None] + np.arange(k * k)].reshape(-1, k, k)
        )

    def complexity(self, counts: FloatArray) -> tuple[float, int]:
        """Return what one lane's likelihood owes to fitting, and how many parameters it uses.

        The first is Cheeseman and Stutz's (1996) form of BIC's penalty, which suits sparse tables.
        """
        penalty, used = 0.0, 0
        for table in self._tables:
            first = self._group[table][0]
            group, found = self._group[table] - first, counts[table]
            fitted = found @ np.log(found / (totals(group, found, 0)[group] + 1e-300) + 1e-300)
            penalty += fitted - evidence(found, group, self._outcomes[first:][: group.max() + 1])
            used += int((found > 0.5).sum()) - len(np.unique(group[found > 0.5]))
        return float(penalty), used


def spans(steps: Steps, episodes: IntArray, weight: IntArray | None = None) -> IntArray:
    """Return episodes as the kernel takes them. `weight` gives each one's row of weights."""
    weight = np.zeros_like(episodes) if weight is None else weight
    table = np.column_stack([steps.log.first_rows[episodes], steps.log.lengths[episodes], weight])
    return table[np.argsort(weight, kind="stable")].astype(np.int64)

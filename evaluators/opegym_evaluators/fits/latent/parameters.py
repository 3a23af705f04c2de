"""The model's tables, for many candidates at once, and one step of EM on them.

A step's likelihood is P(o|s) P(a|s) P(r|s,a) P(end|s,a), then P(s′|s,a). Without P(a|s) the
likelihood is wrong and the bias returns. A logger that also sees the reading has P(a|s,o).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from opegym_core.arrays import FloatArray, IntArray
from opegym_evaluators.fits.latent import kernel
from opegym_evaluators.fits.latent.symbols import ENDS, UNSEEN, Sequences, Symbols

Tables = dict[str, FloatArray]
#: In units of the rewards' standard deviation. All other tables are probabilities.
GAUSSIAN = ("mean", "deviation")
_PSEUDO_COUNT = 1e-6
_LEAST_DEVIATION = 1e-3


@dataclass(frozen=True)
class Family:
    """The models with a number of states and a kind of logger.

    Every table has axes (candidate, state, ...), and probabilities sum to 1 over the last axis.
    `start` alone is (candidate, state).
    """

    symbols: Symbols
    states: int
    logger_reads: bool

    @cached_property
    def emissions(self) -> dict[str, tuple[tuple[int, ...], IntArray]]:
        """For each categorical emission: its axes, and each symbol's flat place (-1 for none)."""
        s = self.symbols
        reading = s.observation if self.logger_reads else 0
        found = {
            "reading": ((s.observations,), s.observation),
            "logger": (
                (s.observations if self.logger_reads else 1, s.actions),
                reading * s.actions + s.action,
            ),
        }
        if s.reward_values is not None:
            found["reward"] = (
                (s.actions, len(s.reward_values)),
                s.action * len(s.reward_values) + s.reward_class,
            )
        if (s.ending == ENDS).any():
            found["ending"] = (
                (s.actions, 2),
                np.where(s.ending == UNSEEN, -1, 2 * s.action + s.ending),
            )
        return dict(found)

    @cached_property
    def _collectors(self) -> dict[str, sparse.csr_array]:
        """Matrices that sum counts by symbol into each table's entries."""
        places = {**self.emissions, "action": ((self.symbols.actions,), self.symbols.action)}
        return {
            name: indicator(place, int(np.prod(axes))) for name, (axes, place) in places.items()
        }

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        k, a = self.states, self.symbols.actions
        shapes = {"start": (k,), "moves": (k, a, k)}
        shapes |= {name: (k, *axes) for name, (axes, _) in self.emissions.items()}
        return shapes | dict.fromkeys(GAUSSIAN * self.symbols.gaussian, (k, a))

    @property
    def free_parameters(self) -> int:
        return sum(
            int(np.prod(shape)) - (0 if name in GAUSSIAN else int(np.prod(shape[:-1])))
            for name, shape in self.shapes.items()
        )

    def emitted(self, tables: Tables) -> tuple[FloatArray, FloatArray]:
        """Return each symbol's likelihood by (candidate, state, symbol), and the log of its scaling."""
        s, count = self.symbols, len(tables["start"])
        result, scaling = np.ones((count, self.states, s.count)), np.zeros((count, s.count))
        if s.gaussian:
            mean, deviation = (tables[name].take(s.action, axis=2) for name in GAUSSIAN)
            squares = (s.reward_mean / s.scale - mean) ** 2 + s.reward_variance / s.scale**2
            logs = -0.5 * squares / deviation**2 - np.log(tables["deviation"]).take(
                s.action, axis=2
            )
            scaling = logs.max(axis=1)
            result = np.exp(np.maximum(logs - scaling[:, None], -80))
        for name, (_, place) in self.emissions.items():
            factor = tables[name].reshape(count, self.states, -1).take(place, axis=2)
            result *= np.where(place < 0, 1, factor) if name == "ending" else factor
        return result, scaling

    def improve(self, tables: Tables, data: Sequences) -> tuple[FloatArray, Tables]:
        """Return the log-likelihood of `tables`, and the tables after one step of EM."""
        emitted, scaling = self.emitted(tables)
        likelihood, start, moves, by_symbol = kernel.expected_counts(
            *(data.symbol, data.lengths, data.weight, self.symbols.action),
            np.ascontiguousarray(tables["start"].T),
            np.ascontiguousarray(tables["moves"].transpose(2, 1, 3, 0)),
            np.ascontiguousarray(emitted.T),
        )
        likelihood += (by_symbol.sum(axis=1) * scaling.T).sum(axis=0)
        return likelihood, self.maximise(start.T, moves.transpose(3, 1, 0, 2), by_symbol)

    def maximise(self, start: FloatArray, moves: FloatArray, by_symbol: FloatArray) -> Tables:
        """Return the best tables for expected counts. `by_symbol` is (symbol, state, candidate)."""
        s, flat = self.symbols, by_symbol.reshape(len(by_symbol), -1)

        def collect(name: str, counts: FloatArray) -> FloatArray:
            return np.asarray((self._collectors[name] @ counts).reshape(-1, *by_symbol.shape[1:]).T)

        counts = {"start": start, "moves": moves}
        counts |= {
            name: collect(name, flat).reshape(-1, *self.shapes[name]) for name in self.emissions
        }
        tables = {name: normalised(table + _PSEUDO_COUNT) for name, table in counts.items()}
        if s.gaussian:
            centre = s.reward_mean.mean() / s.scale
            reward = (s.reward_mean / s.scale - centre)[:, None]
            visits = collect("action", flat) + _PSEUDO_COUNT
            mean = collect("action", flat * reward) / visits
            squares = collect(
                "action", flat * (reward**2 + s.reward_variance[:, None] / s.scale**2)
            )
            variance = (squares + _PSEUDO_COUNT) / visits - mean**2
            tables |= {
                "mean": mean + centre,
                "deviation": np.sqrt(np.maximum(variance, _LEAST_DEVIATION**2)),
            }
        return tables


def normalised(table: FloatArray) -> FloatArray:
    return np.asarray(table / table.sum(axis=-1, keepdims=True))


def indicator(place: IntArray, size: int) -> sparse.csr_array:
    """Return the matrix that sums items into their places, leaving out those placed at -1."""
    items = np.flatnonzero(place >= 0)
    return sparse.csr_array((np.ones(len(items)), (place[items], items)), shape=(size, len(place)))

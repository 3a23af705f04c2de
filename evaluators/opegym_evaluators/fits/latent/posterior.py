"""What a fitted model believes about each row, and each episode's score."""

from functools import cached_property

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_evaluators.fits.latent.parameters import GAUSSIAN, Family, Tables, indicator, normalised


class Posterior:
    """For one candidate. `predicted` conditions on earlier steps, and `smoothed` on the episode."""

    def __init__(self, family: Family, tables: Tables) -> None:
        self.family, self.tables = family, {name: table[0] for name, table in tables.items()}
        cells = family.symbols.cells
        self._log = log = cells.log
        emitted = family.emitted(tables)[0][0].T[family.symbols.of_row]
        moves = self.tables["moves"].swapaxes(0, 1)
        self.predicted = np.tile(self.tables["start"], (log.steps, 1))
        followed = list(log.rows_by_step(skip_last=True))
        for rows in followed:
            self.predicted[rows + 1] = np.einsum(
                "ni,nij->nj",
                normalised(self.predicted[rows] * emitted[rows]),
                moves[cells.action[rows]],
            )
        self._filtered = normalised(self.predicted * emitted)
        self.smoothed = self._filtered.copy()
        self._surprise = np.zeros_like(emitted)  # Of the next row: smoothed over predicted.
        for rows in reversed(followed):
            self._surprise[rows] = self.smoothed[rows + 1] / self.predicted[rows + 1]
            self.smoothed[rows] *= np.einsum(
                "nij,nj->ni", moves[cells.action[rows]], self._surprise[rows]
            )

    def scores(self, episodes: IntArray) -> FloatArray:
        """Return the episodes' gradients in the logits, means and log-deviations, in `shapes` order."""
        log, family, symbols = self._log, self.family, self.family.symbols
        rows, count = log.rows_of(episodes), len(episodes)
        episode = np.repeat(np.arange(count), log.lengths[episodes])
        symbol, belief = symbols.of_row[rows], self.smoothed[rows]
        action = symbols.action[symbol]

        def collect(place: IntArray, size: int, values: FloatArray) -> FloatArray:
            """Sum rows of (state, ...) into (episode, state, place, ...)."""
            sums = indicator(
                np.where(place < 0, -1, episode * size + place), count * size
            ) @ values.reshape(len(rows), -1)
            return np.asarray(sums.reshape(count, size, *values.shape[1:]).swapaxes(1, 2))

        pairs = self._filtered[rows, :, None] * self._surprise[rows, None, :]
        counts = {
            "start": self.smoothed[log.first_rows[episodes]],
            "moves": collect(action, symbols.actions, pairs) * self.tables["moves"],
        }
        for name, (axes, place) in family.emissions.items():
            counts[name] = collect(place[symbol], int(np.prod(axes)), belief).reshape(
                count, *family.shapes[name]
            )
        scores = {
            name: n - n.sum(axis=-1, keepdims=True) * self.tables[name]
            for name, n in counts.items()
        }
        if symbols.gaussian:
            mean, deviation = (self.tables[name].T[action] for name in GAUSSIAN)
            z = (log.reward[rows, None] / symbols.scale - mean) / deviation
            scores["mean"] = collect(action, symbols.actions, belief * z / deviation)
            scores["deviation"] = collect(action, symbols.actions, belief * (z * z - 1))
        return np.hstack([scores[name].reshape(count, -1) for name in family.shapes])

    def blocks(self) -> list[IntArray]:
        """Split the episodes so that a block of scores stays small."""
        size = (
            self._log.steps * self.family.states**2 + len(self._log) * self.family.free_parameters
        )
        return np.array_split(np.arange(len(self._log)), min(len(self._log), 1 + size // 2_000_000))

    @cached_property
    def prior(self) -> FloatArray:
        """The ridge that keeps logits of impossible events from passing for unknown."""
        shapes = self.family.shapes.items()
        return np.concatenate(
            [np.full(np.prod(shape), 0.01 if name in GAUSSIAN else 1.0) for name, shape in shapes]
        )

    @cached_property
    def information(self) -> FloatArray:
        return np.asarray(
            sum(scores.T @ scores for scores in map(self.scores, self.blocks()))
            + np.diag(self.prior)
        )

    @cached_property
    def visits(self) -> FloatArray:
        """The expected number of rows with each (state, action)."""
        cells = self.family.symbols.cells
        return np.asarray((indicator(cells.action, cells.actions) @ self.smoothed).T)

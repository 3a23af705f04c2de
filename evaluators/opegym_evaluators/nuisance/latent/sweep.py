"""The forward-backward pass (Baum and others, 1970), for several models at once.

An episode's likelihood is a product of matrices, one for each step. Short runs of steps recur, so
each distinct run is multiplied out once, and the pass takes it as one step (Sand and others, 2013).
Arrays have their states first and their models last, so that NumPy's inner loops are long.
"""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, renumber
from opegym_evaluators.data import indicator

_MOST_MERGES = 3  # A run of 8 steps is still too short to underflow.
_ROWS_A_STEP = 150  # NumPy's calls for one step cost as much as this many rows.


class Sweep:
    """Some episodes, laid out once for many passes.

    `matrix` numbers each row's matrix, of `count` in all. Entry (i, j) of one is the chance to move
    from state i to j and to emit the row there. An episode's start is a move from state 0.
    With `states`, rows are merged into runs as far as that pays for so many states.
    """

    def __init__(
        self, episodes: IntArray, step: IntArray, matrix: IntArray, count: int, states: int | None
    ) -> None:
        self._merges = []
        for _ in range(_MOST_MERGES if states else 0):
            even = np.flatnonzero(step % 2 == 0)
            # A run that lacks its second half takes the identity, which has the number `count`.
            following = np.append(np.where(step[1:] > 0, matrix[1:], count), count)
            pairs, merged = renumber(matrix[even] * (count + 1) + following[even])
            if len(pairs) * (states or 0) > len(step) - len(even) + _ROWS_A_STEP * step.max() / 2:
                break
            first, second = np.divmod(pairs, count + 1)
            halves = [(half, indicator(half, count + 1)) for half in (first, second)]
            self._merges.append(halves)
            matrix, step, count = merged, step[even] // 2, len(pairs)

        # With the longest episodes first, those that go on are always the first of the present step.
        starts = np.flatnonzero(step == 0)
        lengths = np.diff(starts, append=len(step))
        order = np.argsort(-lengths, kind="stable")
        running = np.bincount(step)
        self._steps = [
            slice(end - n, end) for end, n in zip(running.cumsum(), running, strict=True)
        ]
        self._row = np.concatenate([starts[order[:n]] + t for t, n in enumerate(running)])
        self._episodes, self._matrix = episodes[order], matrix[self._row]
        self._by_matrix = indicator(self._matrix, count)

    def gradient(self, matrices: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each model's log-likelihood, and its gradient by (state, next state, matrix, model).

        `weights` is by (episode of the log, model).
        """
        k, _, _, models = matrices.shape
        no_step = np.eye(k)[:, :, None, None].repeat(models, axis=3)
        halves = []
        for merge in self._merges:
            padded = np.concatenate([matrices, no_step], axis=2)
            halves.append([padded.take(half, axis=2) for half, _ in merge])
            matrices = np.einsum("ihnl,hjnl->ijnl", *halves[-1])
        likelihood, before, ahead = self._passes(matrices, weights[self._episodes])
        gradient = np.array([[self._by_matrix @ (i * j) for j in ahead] for i in before])
        for ((_, by_first), (_, by_second)), (first, second) in zip(
            self._merges[::-1], halves[::-1], strict=True
        ):
            of_first = np.einsum("ijnl,hjnl->ihnl", gradient, second).reshape(k * k, -1, models)
            of_second = np.einsum("ihnl,ijnl->hjnl", first, gradient).reshape(k * k, -1, models)
            both = [by_first @ a + by_second @ b for a, b in zip(of_first, of_second, strict=True)]
            gradient = np.reshape(both, (k, k, -1, models))[:, :, :-1]
        return likelihood, gradient

    def beliefs(self, moves: FloatArray, emitted: FloatArray) -> FloatArray:
        """Return the predicted and the smoothed beliefs by (row, state, model). Rows must be unmerged."""
        _, before, ahead = self._passes(moves * emitted, np.ones((len(self._episodes), 1)))
        predicted = np.einsum("inl,ijnl->jnl", before, moves.take(self._matrix, axis=2))
        smoothed = predicted * emitted.take(self._matrix, axis=1) * ahead
        beliefs = np.empty((2, len(self._row), len(moves), moves.shape[-1]))
        beliefs[0, self._row], beliefs[1, self._row] = (
            predicted.swapaxes(0, 1),
            smoothed.swapaxes(0, 1),
        )
        return beliefs

    def _passes(
        self, matrices: FloatArray, weights: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the log-likelihood, and the scaled forward and backward messages around each row."""
        k, _, _, models = matrices.shape
        before, ahead = np.empty((2, k, len(self._row), models))
        joint, total = np.zeros((k, len(weights), models)), np.ones((len(weights), 1))
        joint[0], likelihood, kept = 1, np.zeros(models), []
        with np.errstate(all="ignore"):  # A model that rules a row out gets NaN.
            for rows in self._steps:
                running, chances = rows.stop - rows.start, matrices.take(self._matrix[rows], axis=2)
                np.divide(joint[:, :running], total[:running], out=before[:, rows])
                joint = np.einsum("inl,ijnl->jnl", before[:, rows], chances)
                total = joint.sum(axis=0)
                likelihood += np.einsum("nl,nl->l", np.log(total), weights[:running])
                kept.append((rows, chances, total))
            # An episode keeps its weight until the backward pass comes to its last step.
            backward = weights * np.ones((k, 1, models))
            for rows, chances, total in reversed(kept):
                message = backward[:, : len(total)]
                np.divide(message, total, out=ahead[:, rows])
                if rows.start:
                    np.einsum("ijnl,jnl->inl", chances, ahead[:, rows], out=message)
        return likelihood, before, ahead

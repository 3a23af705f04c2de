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
    If `merged`, rows are joined into runs as far as that pays for so many states.
    """

    def __init__(
        self,
        episodes: IntArray,
        step: IntArray,
        matrix: IntArray,
        count: int,
        states: int,
        merged: bool,
    ) -> None:
        #: For each merge: the two halves of each run, and the sums that lead back to them.
        self._merges = []
        for _ in range(_MOST_MERGES if merged else 0):
            even = np.flatnonzero(step % 2 == 0)
            # A run that lacks its second half takes the identity, which has the number `count`.
            following = np.append(np.where(step[1:] > 0, matrix[1:], count), count)
            pairs, run = renumber(matrix[even] * (count + 1) + following[even])
            if len(pairs) * states > len(step) - len(even) + _ROWS_A_STEP * step.max() / 2:
                break
            halves = np.array(np.divmod(pairs, count + 1))
            entries = halves[:, None] + (count + 1) * np.arange(states**2)[:, None]
            self._merges.append((halves, indicator(entries.ravel(), (count + 1) * states**2)))
            matrix, step, count = run, step[even] // 2, len(pairs)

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
        self._by_matrix = [indicator(x, count) for x in np.split(self._matrix, [len(episodes)])]

    def gradient(self, matrices: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each model's log-likelihood, and its gradient by (state, next state, matrix, model).

        `weights` is by (episode of the log, model).
        """
        k, _, _, models = matrices.shape
        no_step = np.eye(k)[:, :, None, None].repeat(models, axis=3)
        factors = []
        for halves, _ in self._merges:
            padded = np.concatenate([matrices, no_step], axis=2)
            factors.append([padded.take(half, axis=2) for half in halves])
            matrices = np.einsum("ihnl,hjnl->ijnl", *factors[-1])
        likelihood, before, ahead = self._passes(matrices, weights[self._episodes])
        starts, (by_start, by_later) = len(self._episodes), self._by_matrix
        gradient = np.array(
            [[by_later @ (i * j) for j in ahead[:, starts:]] for i in before[:, starts:]]
        )
        gradient[0] += [by_start @ j for j in ahead[:, :starts]]
        for _, by_half in reversed(self._merges):
            (first, second), of_halves = factors.pop(), np.empty((2, *gradient.shape))
            np.einsum("ijnl,hjnl->ihnl", gradient, second, out=of_halves[0])
            np.einsum("ihnl,ijnl->hjnl", first, gradient, out=of_halves[1])
            gradient = (by_half @ of_halves.reshape(-1, models)).reshape(k, k, -1, models)[
                :, :, :-1
            ]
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
        (first, *later), starts = self._steps, len(weights)
        # The allocator keeps one large block for the next pass, and would give back several small ones.
        space = np.empty((2 * k + 1, len(self._row), models))
        before, ahead, totals, spare = (
            space[:k],
            space[k:-1],
            space[-1],
            np.empty(k * k * starts * models),
        )

        def chances(rows: slice) -> FloatArray:
            out = spare[: k * k * (rows.stop - rows.start) * models].reshape(k, k, -1, models)
            # In its default mode, `take` would fill a copy of `out` first.
            return matrices.take(self._matrix[rows], axis=2, out=out, mode="clip")

        before[:, first], joint = (
            np.eye(k, 1)[..., None],
            matrices[0].take(self._matrix[first], axis=1),
        )
        total = joint.sum(axis=0, out=totals[first])
        with np.errstate(all="ignore"):  # A model that rules a row out gets NaN.
            logs = np.log(total)
            for rows in later:
                running = rows.stop - rows.start
                np.divide(joint[:, :running], total[:running], out=before[:, rows])
                np.einsum("inl,ijnl->jnl", before[:, rows], chances(rows), out=joint[:, :running])
                total = joint[:, :running].sum(axis=0, out=totals[rows])
                logs[:running] += np.log(total)
            # An episode keeps its weight until the backward pass comes to its last step.
            backward = weights * np.ones((k, 1, models))
            for rows in reversed(later):
                message = backward[:, : rows.stop - rows.start]
                np.divide(message, totals[rows], out=ahead[:, rows])
                np.einsum("ijnl,jnl->inl", chances(rows), ahead[:, rows], out=message)
            np.divide(backward, totals[first], out=ahead[:, first])
        return np.einsum("nl,nl->l", logs, weights), before, ahead

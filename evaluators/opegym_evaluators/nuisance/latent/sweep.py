"""The forward-backward pass (Baum and others, 1970), for several models at once.

An episode's likelihood is a product of matrices, one for each step. Neighbouring steps are merged
into runs, two by two, and each distinct run is multiplied out once. Equal episodes are passed
once. That spares most of the work if runs recur, and most of the steps if episodes are long. Arrays
have their states first and their models last, so that NumPy's inner loops are long.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from opegym_core.arrays import BoolArray, FloatArray, IntArray, renumber
from opegym_evaluators.data import combine, examples, indicator

_ROWS_A_STEP = 150  # NumPy's calls for one step cost as much as this many rows.
_ENTRIES_A_STEP = 8000  # Or as this many entries of their matrices.


class _Merge(NamedTuple):
    run: IntArray  # Each merged row's.
    halves: IntArray  # By (half, run): the numbers of the shorter runs, or one more for none.
    exists: BoolArray  # By (merged row, half), flattened.
    by_half: sparse.csc_array  # Sums the entries of the halves into those of the shorter runs.


def _pairings(step: IntArray, matrix: IntArray, count: int) -> list[tuple[IntArray, ...]]:
    """Return for each merge, until episodes are single runs: the even rows, the pairs, and each row's."""
    merges: list[tuple[IntArray, ...]] = []
    while step.any():
        even = np.flatnonzero(step % 2 == 0)
        following = np.append(np.where(step[1:] > 0, matrix[1:], count), count)[even]
        pairs, matrix = renumber(matrix[even] * (count + 1) + following)
        merges.append((even, pairs, matrix))
        step, count = step[even] // 2, len(pairs)
    return merges


class Sweep:
    """Some episodes, laid out once for many passes with `k` states.

    `matrix` numbers each row's matrix, of `count` in all. Entry (i, j) of one is the chance to move
    from state i to j and to emit the row there. An episode's start is a move from state 0.
    """

    def __init__(self, episodes: IntArray, step: IntArray, matrix: IntArray, count: int, k: int):
        self._unmerged, self._merges = matrix, list[_Merge]()
        self._entries = k * k * count
        merged = _pairings(step, matrix, count)
        for even, pairs, run in merged:
            if len(pairs) * k > len(step) - len(even) + _ROWS_A_STEP * step.max() / 2:
                break
            halves = np.array(np.divmod(pairs, count + 1))
            entries = halves[:, None] + (count + 1) * np.arange(k * k)[:, None]
            by_half = indicator(entries.ravel(), (count + 1) * k * k)
            self._merges.append(_Merge(run, halves, halves.T[run].ravel() < count, by_half))
            matrix, step, count = run, step[even] // 2, len(pairs)
            self._entries += k**3 * count

        # One episode stands for all of its kind, which is the run that the last merge would make.
        kind = merged[-1][2] if merged else combine(matrix)
        starts = np.flatnonzero(step == 0)
        lengths, example = np.diff(starts, append=len(step)), examples(kind)
        # With the longest first, those that go on are always the first of the present step.
        example = example[np.argsort(-lengths[example], kind="stable")]
        rank = np.argsort(kind[example])[kind]
        running = np.bincount(lengths[example])[:0:-1].cumsum()[::-1]
        firsts = running.cumsum() - running
        self._steps = list(map(slice, firsts, firsts + running))
        self._place = firsts[step] + rank.repeat(lengths)
        self._episodes, self._by_kind = episodes, indicator(rank, len(example))
        self._matrix = matrix[examples(self._place)]
        self._by_matrix = indicator(self._matrix, count)
        self._entries += k * k * len(self._matrix)

    def work(self, models: int) -> int:
        """Return the cost of one `gradient`, in entries of matrices."""
        return models * self._entries + _ENTRIES_A_STEP * len(self._steps)

    def gradient(self, matrices: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each model's log-likelihood, and its gradient by (state, next state, matrix, model).

        `weights` is by (episode of the log, model).
        """
        runs, levels = self._multiplied(matrices)
        weights = self._by_kind @ weights.take(self._episodes, axis=0)
        likelihood, before, ahead = self._passes(runs, weights)
        gradient, both = np.empty_like(runs), np.empty_like(ahead[0])
        for i, j in np.ndindex(runs.shape[:2]):
            gradient[i, j] = self._by_matrix @ np.multiply(before[i], ahead[j], out=both)
        for merge, (first, second, runs, scale) in zip(self._merges[::-1], levels, strict=True):
            uses = np.einsum("ijnl,ijnl->nl", gradient, runs)
            likelihood += np.einsum("nl,nl->l", uses, np.log(scale))
            gradient /= scale
            k, _, _, models = gradient.shape
            of_halves = np.empty((2, *gradient.shape))
            np.einsum("ijnl,hjnl->ihnl", gradient, second, out=of_halves[0])
            np.einsum("ihnl,ijnl->hjnl", first, gradient, out=of_halves[1])
            padded = merge.by_half @ of_halves.reshape(-1, models)
            gradient = padded.reshape(k, k, -1, models)[:, :, :-1]
        return likelihood, gradient

    def beliefs(self, moves: FloatArray, emitted: FloatArray) -> FloatArray:
        """Return the predicted and the smoothed beliefs, by (row, state, model)."""
        runs, levels = self._multiplied(moves * emitted)
        _, *messages = self._passes(runs, np.ones((self._by_kind.shape[0], 1)))
        before, ahead = np.take(messages, self._place, axis=2)
        for merge, (first, second, *_) in zip(self._merges[::-1], levels, strict=True):
            between = np.einsum("inl,ijnl->jnl", before, first.take(merge.run, axis=2))
            beyond = np.einsum("ijnl,jnl->inl", second.take(merge.run, axis=2), ahead)
            halves = np.stack(
                [[before, beyond / beyond.sum(0)], [between / between.sum(0), ahead]], 3
            )
            before, ahead = halves.reshape(2, len(moves), -1, moves.shape[-1])[:, :, merge.exists]
        predicted = np.einsum("inl,ijnl->jnl", before, moves.take(self._unmerged, axis=2))
        beliefs = np.array([predicted, predicted * emitted.take(self._unmerged, axis=1) * ahead])
        return np.ascontiguousarray((beliefs / beliefs.sum(axis=1, keepdims=True)).swapaxes(1, 2))

    def _multiplied(self, runs: FloatArray) -> tuple[FloatArray, list[tuple[FloatArray, ...]]]:
        """Return the longest runs, and from the last merge to the first its halves, runs and scales."""
        no_step = np.eye(len(runs))[:, :, None, None].repeat(runs.shape[-1], axis=3)
        levels: list[tuple[FloatArray, ...]] = []
        for merge in self._merges:
            padded = np.concatenate([runs, no_step], axis=2)
            first, second = (padded.take(half, axis=2) for half in merge.halves)
            runs = np.einsum("ihnl,hjnl->ijnl", first, second)
            scale = runs.sum(axis=(0, 1))  # A long run's chance would underflow.
            levels.insert(0, (first, second, np.divide(runs, scale, out=runs), scale))
        return runs, levels

    def _passes(self, runs: FloatArray, weights: FloatArray) -> tuple[FloatArray, ...]:
        """Return the log-likelihood, and the scaled forward and backward messages around each row."""
        k, _, _, models = runs.shape
        first, *later = self._steps
        before, ahead = np.empty((2, k, len(self._matrix), models))
        spare = np.empty(k * k * len(weights) * models)

        def chances(rows: slice) -> FloatArray:
            out = spare[: k * k * (rows.stop - rows.start) * models].reshape(k, k, -1, models)
            # In its default mode, `take` would fill a copy of `out` first.
            return runs.take(self._matrix[rows], axis=2, out=out, mode="clip")

        before[:, first] = np.eye(k, 1)[..., None]
        joint = runs[0].take(self._matrix[first], axis=1)
        totals = [joint.sum(axis=0)]
        logs = np.log(totals[0])
        for rows in later:
            running = joint[:, : rows.stop - rows.start]
            np.divide(running, totals[-1][: running.shape[1]], out=before[:, rows])
            np.einsum("inl,ijnl->jnl", before[:, rows], chances(rows), out=running)
            totals.append(running.sum(axis=0))
            logs[: running.shape[1]] += np.log(totals[-1])
        # An episode keeps its weight until the backward pass comes to its last step.
        backward = weights * np.ones((k, 1, models))
        for rows in reversed(later):
            running = backward[:, : rows.stop - rows.start]
            np.divide(running, totals.pop(), out=ahead[:, rows])
            np.einsum("ijnl,jnl->inl", chances(rows), ahead[:, rows], out=running)
        np.divide(backward, totals.pop(), out=ahead[:, first])
        return np.einsum("nl,nl->l", logs, weights), before, ahead

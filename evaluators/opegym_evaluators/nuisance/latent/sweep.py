"""The forward-backward pass in NumPy, for small logs. It is the twin of kernel.py.

It takes one step of all episodes at a time. With the longest episodes first, those that go on to the
next step are always the first of the present one.
"""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, renumber
from opegym_evaluators.data import examples, indicator

#: Models are fitted eight at a time, which fills the processor's vector lanes.
LANES = 8


class Layout(NamedTuple):
    """Where a row's parameters are. `forward_backward` explains the fields."""

    states: int
    symbols: IntArray
    emissions: IntArray
    strides: IntArray
    moves: IntArray


class Sweep:
    """Some episodes, laid out once for many passes. Calling it is like `forward_backward`.

    A link is a move together with the symbol that follows it. An episode's start counts as a move
    from state 0. Arrays have their states first, so that NumPy's inner loops are long.
    """

    def __init__(self, layout: Layout, episodes: IntArray, size: int) -> None:
        self.episodes, k = episodes, layout.states
        order = np.argsort(-episodes[:, 1], kind="stable")
        first, length, self._weight = episodes[order].T
        step, episode = np.nonzero(np.arange(length[0])[:, None] < length)
        ends = np.bincount(step).cumsum().tolist()
        self._steps = [slice(*bounds) for bounds in zip([0, *ends[:-1]], ends, strict=True)]
        self._sum_episodes = indicator(episode, len(episodes))
        self._place_in_beliefs = (episodes[:, 1].cumsum() - episodes[:, 1])[order][episode] + step

        row = first[episode] + step
        symbol = layout.symbols[row]
        move = np.where(step > 0, layout.moves[layout.symbols[row - 1]], 0)
        self._link = renumber(move * len(layout.moves) + symbol)[1]
        example, states = examples(self._link), np.arange(k)[:, None]
        # The numbers of parameters, by (origin, arrival, link) and by (factor, state, link).
        self._moves = move[example] + states + states[:, None] * k * (step[example] > 0)
        offsets = layout.strides[:, None, None] * states
        self._factors = layout.emissions[symbol[example]].T[:, None] + offsets
        self._sum_links = indicator(self._link, len(example))
        self._sum_moves = indicator(self._moves.ravel(), size)
        self._sum_factors = indicator(self._factors.ravel(), size)

    def __call__(
        self, parameters: FloatArray, weights: FloatArray, beliefs: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        moves, weights = parameters[self._moves], weights[self._weight]
        links = moves * parameters[self._factors].prod(axis=0)
        k = len(links)
        # The allocator keeps one large block for the next pass, and would give back several small ones.
        space = np.empty((2 + 2 * k + k * k, len(self._link), LANES))
        (totals, spare), before, ahead, pairs = np.split(space, [2, 2 + k, 2 + 2 * k])
        chances = self._by_row(links, out=pairs.reshape(k, k, -1, LANES))
        with np.errstate(all="ignore"):  # A model that rules a row out gets NaN, as when compiled.
            self._forward(chances, before, totals)
            self._backward(chances, totals, weights, ahead)
            logarithms = self._sum_episodes @ np.log(totals, out=spare)
            flows = links * [
                [self._sum_links @ np.multiply(origin, arrival, out=spare) for arrival in ahead]
                for origin in before
            ]
            if len(beliefs):
                smoothed = _arrive(before, chances) * ahead
                predicted = _arrive(before, self._by_row(moves, out=chances))
                for kind, found in enumerate((predicted, smoothed)):
                    beliefs[self._place_in_beliefs, kind] = found.swapaxes(0, 1)
            likelihood = (logarithms * weights).sum(axis=0)
        seen = np.broadcast_to(flows.sum(axis=0), (*self._factors.shape, LANES))
        counts = self._sum_moves @ flows.reshape(-1, LANES)
        counts += self._sum_factors @ seen.reshape(-1, LANES)
        return likelihood, counts

    def _by_row(self, table: FloatArray, out: FloatArray) -> FloatArray:
        """Look up each row's link. In its default mode, `take` would fill a copy of `out` first."""
        return table.take(self._link, axis=2, out=out, mode="clip")

    def _forward(self, chances: FloatArray, before: FloatArray, totals: FloatArray) -> None:
        """Fill in the belief about the state that each row comes from, and each row's chance."""
        joint, total = np.zeros_like(before[:, self._steps[0]]), np.ones((len(self._weight), 1))
        joint[0] = 1
        for rows in self._steps:
            count = rows.stop - rows.start
            np.divide(joint[:, :count], total[:count], out=before[:, rows])
            joint = _arrive(before[:, rows], chances[:, :, rows])
            total = joint.sum(axis=0, out=totals[rows])

    def _backward(
        self, chances: FloatArray, totals: FloatArray, weights: FloatArray, ahead: FloatArray
    ) -> None:
        """Fill in what turns the forward pass's joint chance of each state into a weighted belief."""
        # An episode keeps its weight until the pass comes to its last step.
        backward = np.tile(weights, (len(chances), 1, 1))
        for rows in reversed(self._steps):
            running = backward[:, : rows.stop - rows.start]
            np.divide(running, totals[rows], out=ahead[:, rows])
            np.einsum("ijnl,jnl->inl", chances[:, :, rows], ahead[:, rows], out=running)


def _arrive(belief: FloatArray, chances: FloatArray) -> FloatArray:
    return np.asarray(np.einsum("inl,ijnl->jnl", belief, chances))

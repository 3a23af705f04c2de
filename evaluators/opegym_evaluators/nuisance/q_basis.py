"""The fixed features of the default Q-function, and their sums over a log's rows."""

import copy
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, IntArray, vecdot
from opegym_evaluators.nuisance.features import Scale, numeric, radial_features
from opegym_evaluators.nuisance.transitions import Transitions

ROWS_AT_ONCE = 4096
_MOST_CENTRES, _MOST_WEIGHTS, _ROWS_A_CENTRE = 250, 600, 25
_MOST_PASSES = 100  # Over the same rows, one for each step of a pooled model.
_ROWS_A_KIND = 16  # With fewer, a product for each kind of row saves nothing.


class Features(NamedTuple):
    """Rows of features, in which each action has a block: the `heights` times the action's share.

    Coefficients are by (action, height), so nothing need be as wide as all the blocks together.
    """

    shares: FloatArray
    heights: FloatArray

    def times(self, coefficients: FloatArray) -> FloatArray:
        return vecdot(self.heights @ coefficients.T, self.shares)

    def total(self, weight: FloatArray) -> FloatArray:
        return np.asarray((self.shares.T * weight) @ self.heights)

    def spread_out(self, rows: IntArray | slice = slice(None)) -> FloatArray:
        blocks = self.shares[rows, :, None] * self.heights[rows, None]
        return blocks.reshape(len(blocks), -1)

    def crossed(self, left: FloatArray, rows: IntArray) -> FloatArray:
        """Return the transpose of `left` times `spread_out(rows)`.

        A target that is constant, deterministic or ε-greedy has one row of shares for each favourite
        action. The heights can then be summed first, and spread out afterwards.
        """
        shares = self.shares[rows]
        _, first, kind = np.unique(shares.argmax(axis=1), return_index=True, return_inverse=True)
        if len(rows) < _ROWS_A_KIND * len(first) or (shares != shares[first][kind]).any():
            return left.T @ self.spread_out(rows)
        by_kind = [left[kind == k].T @ self.heights[rows[kind == k]] for k in range(len(first))]
        return np.asarray(shares[first].T @ np.stack(by_kind, axis=1)).reshape(left.shape[1], -1)


class Moves(NamedTuple):
    """Some rows of one layer: φ of the action `taken`, and φ′, the target's mean on the next row."""

    rows: IntArray
    taken: Features
    following: Features


class Basis:
    """A constant, the standardised inputs and bumps around logged points, in a block for each action."""

    def __init__(self, transitions: Transitions, folds: int = 1) -> None:
        log, numbers = transitions.log, numeric(transitions.data).to_numpy()
        self._scales = Scale.of(numbers), Scale.of(log.action.astype(np.float64))
        self._read(transitions, numbers)
        self.plain = 1 + self._logged.shape[1]
        rows = log.steps if transitions.pooled else int((log.lengths == log.lengths.max()).sum())
        affordable = min(_MOST_CENTRES, _MOST_WEIGHTS // transitions.actions)
        count = min(affordable, rows // (_ROWS_A_CENTRE * transitions.actions))
        shuffled = np.random.default_rng(transitions.estimand.options.seed).permutation(log.steps)
        self._centres = self._logged[shuffled[:count]]
        self.width = self.plain + count
        self.size = self.width * transitions.actions
        self.layers = 1 if transitions.pooled else transitions.steps

        # Each fold has its own sums and their inverses. Solving takes a few more.
        blocks, crossed = (self.layers * self.size * across for across in (self.width, self.size))
        summed, kept = (2 * folds + 1) * crossed, 2 * log.steps * (self.width + transitions.actions)
        #: Whether backups pass over the rows, because Σφφ′ᵀ would be larger than they are.
        self.keeps_rows = kept < summed and transitions.steps <= _MOST_PASSES * self.layers
        entries = blocks if self.keeps_rows else crossed
        held = (3 * folds + 3) * blocks + (kept if self.keeps_rows else summed)
        limits.check_table("The Q-function's sums", entries, "Pass q_model=.", 8 * held / entries)

    def _read(self, transitions: Transitions, numbers: FloatArray) -> None:
        """The target is asked here, and never from a fold's thread."""
        self.transitions, (of_numbers, of_doses) = transitions, self._scales
        self._chances = transitions.chances
        self._logged = self._wanted = of_numbers(numbers)
        if not transitions.discrete:
            self._logged, self._wanted = (
                np.hstack([self._logged, of_doses(a)])
                for a in (transitions.log.action, transitions.drawn)
            )

    def over(self, transitions: Transitions, numbers: FloatArray) -> "Basis":
        """Return the same functions on other rows, given their `numbers` in the same columns."""
        basis = self.without_rows()
        basis._read(transitions, numbers)
        return basis

    def without_rows(self) -> "Basis":
        basis = copy.copy(self)
        for name in ("data", "_logged", "_wanted", "_chances", "_usable", "kept_moves"):
            vars(basis).pop(name, None)
        return basis

    def values(self, weights: FloatArray, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return Q(o, a) and V(o), for the weights of each step."""
        transitions, (q, v) = self.transitions, np.zeros((2, len(rows)))
        step = np.minimum(
            transitions.log.step[rows], 0 if transitions.timeless else transitions.steps
        )
        by_step = np.argsort(step, kind="stable")
        for start in range(0, len(rows), ROWS_AT_ONCE):
            part = by_step[start : start + ROWS_AT_ONCE]
            steps, first = np.unique(step[part], return_index=True)
            runs = list(zip(steps, itertools.pairwise([*first, None]), strict=True))
            both = self.taken_and_expected(rows[part], rows[part])
            for values, (shares, heights) in zip((q, v), both, strict=True):
                by_action = [heights[begin:end] @ weights[t].T for t, (begin, end) in runs]
                values[part] = vecdot(np.concatenate(by_action), shares)
        return q, v

    def _heights(self, x: FloatArray) -> FloatArray:
        heights = np.empty((len(x), self.width))
        heights[:, 0], heights[:, 1 : self.plain] = 1, x
        radial_features(x, self._centres, out=heights[:, self.plain :])
        return heights

    def expected(self, rows: IntArray) -> Features:
        """The features' mean over the target's actions."""
        return Features(self._chances[rows], self._heights(self._wanted[rows]))

    def taken(self, rows: IntArray) -> Features:
        """The features of the logged actions."""
        chosen = self.transitions.action[rows, None] == np.arange(self.transitions.actions)
        return Features(chosen.astype(np.float64), self._heights(self._logged[rows]))

    def taken_and_expected(self, rows: IntArray, later: IntArray) -> tuple[Features, Features]:
        """The features of the logged actions on `rows`, and the expected ones on `later` rows."""
        taken = self.taken(rows)
        if not self.transitions.discrete:
            return taken, self.expected(later)
        if np.array_equal(rows, later):
            return taken, Features(self._chances[later], taken.heights)
        # Most of the later rows are among the first, and need no heights of their own.
        order = np.argsort(rows)
        place = order[np.searchsorted(rows[order[:-1]], later)]
        then, new = taken.heights[place], rows[place] != later
        then[new] = self._heights(self._logged[later[new]])
        return taken, Features(self._chances[later], then)

    def moves(self, layer: int, episodes: BoolArray) -> Iterator[Moves]:
        """Yield a layer's usable rows in these episodes, some at a time."""
        transitions, every = self.transitions, self._usable[layer]
        every = every[episodes[transitions.log.episode[every]]]
        for start in range(0, len(every), ROWS_AT_ONCE):
            rows = every[start : start + ROWS_AT_ONCE]
            goes_on = transitions.continues[rows]
            taken, (chances, heights) = self.taken_and_expected(rows, rows + goes_on)
            yield Moves(rows, taken, Features(chances * goes_on[:, None], heights))

    @cached_property
    def kept_moves(self) -> list[list[Moves]]:
        """Those of all episodes, by layer."""
        everyone = np.ones(len(self.transitions.log), dtype=bool)
        return [list(self.moves(layer, everyone)) for layer in range(self.layers)]

    @cached_property
    def _usable(self) -> list[IntArray]:
        transitions = self.transitions
        layers = (
            [np.arange(transitions.log.steps)]
            if transitions.pooled
            else transitions.log.rows_by_step()
        )
        return [rows[transitions.usable[rows]] for rows in layers]


class Sums(NamedTuple):
    """By layer: each action's block of Σφφᵀ, Σφφ′ᵀ, Σφr, and the count and Σr².

    `members` is 1 for each episode in the sums. `cross` is empty if the basis keeps its rows.
    """

    gram: FloatArray
    cross: FloatArray
    response: FloatArray
    moments: FloatArray
    members: FloatArray

    @classmethod
    def of(cls, basis: Basis, episodes: BoolArray) -> "Sums":
        transitions, block = basis.transitions, (basis.transitions.actions, basis.width)
        across = 0 if basis.keeps_rows else basis.size
        shapes = ((*block, basis.width), (*block, across), block, (2,))
        gram, cross, response, moments = (np.zeros((basis.layers, *shape)) for shape in shapes)
        for layer in range(basis.layers):
            for rows, taken, following in basis.moves(layer, episodes):
                reward, weight, actions = (
                    transitions.log.reward[rows],
                    transitions.weight[rows],
                    transitions.action[rows],
                )
                response[layer] += taken.total(weight * reward)
                moments[layer] += weight.sum(), weight @ reward**2
                for action in np.unique(actions):
                    own = np.flatnonzero(actions == action)
                    root = np.sqrt(weight[own, None])
                    scaled = taken.heights[own] * root
                    gram[layer, action] += scaled.T @ scaled
                    if across and (goes_on := transitions.continues[rows[own]]).any():
                        scaled *= root
                        cross[layer, action] += following.crossed(scaled[goes_on], own[goes_on])
        return cls(gram, cross, response, moments, episodes.astype(np.float64))

    def plus(self, other: "Sums", sign: int = 1) -> "Sums":
        return Sums(*(ours + sign * theirs for ours, theirs in zip(self, other, strict=True)))

    def backward(self, basis: Basis, layer: int, later: FloatArray) -> FloatArray:
        """Return Σφφ′ᵀ times the next step's coefficients."""
        if not basis.keeps_rows:
            return np.asarray(self.cross[layer] @ later.ravel())
        total = np.zeros_like(later)
        for rows, taken, following in basis.kept_moves[layer]:
            total += taken.total(self._weight(basis, rows) * following.times(later))
        return total

    def forward(self, basis: Basis, layer: int, dual: FloatArray) -> FloatArray:
        """Return the transpose of Σφφ′ᵀ times `dual`."""
        if not basis.keeps_rows:
            return np.tensordot(dual, self.cross[layer], 2).reshape(dual.shape)
        total = np.zeros_like(dual)
        for rows, taken, following in basis.kept_moves[layer]:
            total += following.total(self._weight(basis, rows) * taken.times(dual))
        return total

    def _weight(self, basis: Basis, rows: IntArray) -> FloatArray:
        return np.asarray(
            basis.transitions.weight[rows] * self.members[basis.transitions.log.episode[rows]]
        )

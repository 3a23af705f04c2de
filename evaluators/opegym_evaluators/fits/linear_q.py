"""The default fitted Q-evaluation: ridge regression on fixed radial features.

With fixed features a backup is θ_t = b + γ M θ_{t+1}, so hundreds of steps cost no more passes over
the log, and the estimate is a weighted sum of rewards whose weights show how far it extrapolates.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, vecdot
from opegym_evaluators.fits.features import bumps, numeric, standardised
from opegym_evaluators.fits.transitions import Transitions

_MOST_CENTRES, _MOST_WEIGHTS, _ROWS_A_CENTRE = 250, 600, 25
_ROWS_AT_ONCE = 4096
_RIDGES = 10.0 ** np.arange(-2, 5)
_POOLED_RIDGE = 0.01


class Basis:
    """A constant, the standardised inputs and bumps around logged points, in a block for each action."""

    def __init__(self, data: Transitions, folds: int = 1) -> None:
        log, self.data = data.log, data
        self._logged = self._wanted = standardised(numeric(data.sample).to_numpy())
        if not data.discrete:
            taken = log.action.astype(np.float64)
            self._logged, self._wanted = (
                np.hstack([self._logged, standardised(a, taken)]) for a in (taken, data.drawn)
            )
        self.plain = 1 + self._logged.shape[1]
        rows = log.steps if data.pooled else int((log.lengths == log.lengths.max()).sum())
        affordable = min(_MOST_CENTRES, _MOST_WEIGHTS // data.actions)
        count = min(affordable, rows // (_ROWS_A_CENTRE * data.actions))
        shuffled = np.random.default_rng(data.question.options.seed).permutation(log.steps)
        self._centres = self._logged[shuffled[:count]]
        self.width = self.plain + count
        self.size = self.width * data.actions
        self.layers = 1 if data.pooled else data.steps
        # Each fold has two tables of sums. Solving takes four more, and five of one layer.
        each = 8 * (2 * folds + 4 + 5 / self.layers)
        entries = self.layers * self.size**2
        limits.check_table("The Q-function's sums", entries, "Pass q_model=.", each)

    def _bumps(self, x: FloatArray) -> FloatArray:
        return np.column_stack([np.ones(len(x)), x, bumps(x, self._centres)])

    def own(self, rows: IntArray) -> FloatArray:
        """The one block of each row's features that is not zero: that of its logged action."""
        return self._bumps(self._logged[rows])

    def taken(self, rows: IntArray) -> FloatArray:
        features = np.zeros((len(rows), self.data.actions, self.width))
        features[np.arange(len(rows)), self.data.action[rows]] = self.own(rows)
        return features.reshape(len(rows), self.size)

    def expected(self, rows: IntArray) -> FloatArray:
        """The features' mean over the target's actions."""
        by_action = self.data.chances[rows, :, None] * self._bumps(self._wanted[rows])[:, None]
        return by_action.reshape(len(rows), self.size)

    def following(self, rows: IntArray) -> FloatArray:
        goes_on = self.data.continues[rows]
        return np.asarray(self.expected(rows + goes_on) * goes_on[:, None])

    def blocks(self, chosen: BoolArray) -> Iterator[tuple[int, IntArray]]:
        """Yield the chosen rows in blocks that lie within one layer."""
        log = self.data.log
        layers = [np.arange(log.steps)] if self.data.pooled else log.rows_by_step()
        for layer, rows in enumerate(layers):
            rows = rows[chosen[rows]]
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                yield layer, rows[start : start + _ROWS_AT_ONCE]


class Sums(NamedTuple):
    """By layer: Σφφᵀ, Σφφ′ᵀ, Σφr, and the count and Σr²."""

    gram: FloatArray
    cross: FloatArray
    response: FloatArray
    moments: FloatArray

    @classmethod
    def of(cls, basis: Basis, episodes: BoolArray) -> "Sums":
        data, size, width = basis.data, basis.size, basis.width
        shapes = ((size, size), (size, size), (size,), (2,))
        sums = cls(*(np.zeros((basis.layers, *shape)) for shape in shapes))
        for layer, block in basis.blocks(data.usable & episodes[data.log.episode]):
            for action in np.unique(data.action[block]):
                rows = block[data.action[block] == action]
                own = slice(action * width, (action + 1) * width)
                features, reward = basis.own(rows), data.log.reward[rows]
                weight = data.weight[rows]
                weighted = features * weight[:, None]
                sums.gram[layer, own, own] += weighted.T @ features
                sums.response[layer, own] += reward @ weighted
                sums.moments[layer] += weight.sum(), weight @ reward**2
                if data.continues[rows].any():
                    sums.cross[layer, own] += weighted.T @ basis.following(rows)
        return sums

    def plus(self, other: "Sums", sign: int = 1) -> "Sums":
        return Sums(*(ours + sign * theirs for ours, theirs in zip(self, other, strict=True)))


class LinearQ:
    """Q at every step. `coarse` leaves out half of the bumps, to show what they decide."""

    def __init__(self, basis: Basis, sums: Sums, coarse: bool = False) -> None:
        data, self._basis = basis.data, basis
        place = np.arange(basis.size) % basis.width
        dropped = coarse & (place >= (basis.plain + basis.width) / 2)
        # Intercepts shrink only towards each other, so that an untried action gets the average.
        constant = (place == 0).astype(np.float64)
        fixed = np.diag(np.where(dropped, 1e15, 1e-9 + 1e-3 * (place < basis.plain) * (place > 0)))
        fixed += 1e-3 * (np.diag(constant) - np.outer(constant, constant) / data.actions)
        on_bumps = np.diag((place >= basis.plain).astype(np.float64))
        ridges = [_POOLED_RIDGE] if data.pooled else _RIDGES
        self._inverse, self.reward_weights, self._backup = [], [], []
        for gram, cross, response, moments in zip(*sums, strict=True):
            inverses = (np.linalg.inv(gram + fixed + ridge * on_bumps) for ridge in ridges)
            inverse = min(inverses, key=partial(_cross_validation_error, gram, response, moments))
            self._inverse.append(inverse)
            self.reward_weights.append(inverse @ response)
            self._backup.append(data.question.gamma * inverse @ cross)
        self.weights = np.zeros((data.steps + 1, basis.size))
        for step in reversed(range(data.steps)):
            layer = self._layer(step)
            backed_up = self.reward_weights[layer] + self._backup[layer] @ self.weights[step + 1]
            self.weights[step] = np.clip(backed_up, -1e100, 1e100)

    def _layer(self, step: int) -> int:
        return 0 if self._basis.data.pooled else step

    def predict(self, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return Q(o, a) and V(o)."""
        data, (q, v) = self._basis.data, np.zeros((2, len(rows)))
        step = np.minimum(data.log.step[rows], 0 if data.timeless else data.steps)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            weights = self.weights[step[part]]
            q[part] = vecdot(self._basis.taken(rows[part]), weights)
            v[part] = vecdot(self._basis.expected(rows[part]), weights)
        return q, v

    def row_terms(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each row's weight in the estimate, its influence, and its reward's residual."""
        basis, data, log = self._basis, self._basis.data, self._basis.data.log
        starts = basis.blocks(log.step == 0)
        mass = sum(basis.expected(rows).sum(axis=0) for _, rows in starts) / len(log)
        duals: list[Array] = []
        for step in range(data.steps):
            duals.append(self._inverse[self._layer(step)] @ mass)
            mass = np.clip(mass @ self._backup[self._layer(step)], -1e100, 1e100)
        weight, influence, residual = np.zeros((3, log.steps))
        dual = np.array(duals)
        now, later = dual.T @ self.weights[:-1], dual.T @ self.weights[1:]
        for layer, rows in basis.blocks(data.usable):
            features, following = basis.taken(rows), data.question.gamma * basis.following(rows)
            weight[rows] = features @ (dual.sum(axis=0) if data.pooled else dual[layer])
            residual[rows] = log.reward[rows] - features @ self.reward_weights[layer]
            if data.pooled:
                ahead = vecdot(features @ later, following)
                here = vecdot(features @ now, features)
            else:
                ahead = weight[rows] * (following @ self.weights[layer + 1])
                here = weight[rows] * (features @ self.weights[layer])
            influence[rows] = weight[rows] * log.reward[rows] + ahead - here
        return weight, influence, residual


def _cross_validation_error(
    gram: FloatArray, response: FloatArray, moments: FloatArray, inverse: Array
) -> float:
    """Return the generalised cross-validation error on the rewards, which chooses the bumps' ridge."""
    weights, (count, squares) = inverse @ response, moments
    residual = max(squares - 2 * weights @ response + weights @ gram @ weights, 1e-6 * squares)
    return float(residual / max(count - (inverse * gram).sum(), 1) ** 2)

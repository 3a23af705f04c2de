"""The default fitted Q-evaluation: ridge regression on fixed radial features.

With fixed features a backup is θ_t = b + γ M θ_{t+1}, so hundreds of steps cost no more passes over
the log, and the estimate is a weighted sum of rewards whose weights show how far it extrapolates.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_evaluators.features.inputs import numeric, standardised
from opegym_evaluators.features.transitions import Transitions

_MOST_CENTRES, _MOST_WEIGHTS, _ROWS_A_CENTRE = 250, 600, 25
_ROWS_AT_ONCE = 4096
_BANDWIDTH = 0.35
_RIDGES = 10.0 ** np.arange(-2, 5)
_POOLED_RIDGE = 0.01


class Basis:
    """A constant, the standardised inputs and bumps around logged points, in a block for each action."""

    def __init__(self, data: Transitions) -> None:
        log, self._data = data.log, data
        self._logged = self._wanted = standardised(numeric(data.question.evidence).to_numpy())
        if not data.discrete:
            taken = log.action.astype(np.float64)
            self._logged, self._wanted = (
                np.hstack([self._logged, standardised(a, taken)]) for a in (taken, data.drawn)
            )
        self.plain = 1 + self._logged.shape[1]
        rows = log.steps if data.pooled else int((log.lengths == log.lengths.max()).sum())
        count = min(
            _MOST_CENTRES, _MOST_WEIGHTS // data.actions, rows // (_ROWS_A_CENTRE * data.actions)
        )
        self._centres = self._logged[
            np.random.default_rng(data.question.options.seed).permutation(log.steps)[:count]
        ]
        self.width = self.plain + count
        self.size = self.width * data.actions
        limits.check_table(
            "The Q-function's sums",
            (1 if data.pooled else data.steps) * self.size**2,
            "Pass q_model=.",
        )

    def _bumps(self, x: FloatArray) -> FloatArray:
        distances = (
            (x**2).sum(axis=1)[:, None] - 2 * x @ self._centres.T + (self._centres**2).sum(axis=1)
        )
        return np.column_stack(
            [np.ones(len(x)), x, np.exp(-distances / (2 * _BANDWIDTH * x.shape[1]))]
        )

    def taken(self, rows: IntArray) -> FloatArray:
        features = np.zeros((len(rows), self._data.actions, self.width))
        features[np.arange(len(rows)), self._data.action[rows]] = self._bumps(self._logged[rows])
        return features.reshape(len(rows), self.size)

    def expected(self, rows: IntArray) -> FloatArray:
        """The features' mean over the target's actions."""
        return (
            self._data.chances[rows, :, None] * self._bumps(self._wanted[rows])[:, None]
        ).reshape(len(rows), self.size)

    def following(self, rows: IntArray) -> FloatArray:
        goes_on = self._data.continues[rows]
        return np.asarray(self.expected(rows + goes_on) * goes_on[:, None])

    def blocks(self, chosen: BoolArray) -> Iterator[tuple[int, IntArray]]:
        """Yield the chosen rows in blocks that lie within one layer."""
        log = self._data.log
        for layer, rows in enumerate(
            [np.arange(log.steps)] if self._data.pooled else log.rows_by_step()
        ):
            rows = rows[chosen[rows]]
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                yield layer, rows[start : start + _ROWS_AT_ONCE]


@dataclass(frozen=True)
class Sums:
    """By layer: Σφφᵀ, Σφφ′ᵀ, Σφr, and the count, Σr and Σr²."""

    gram: FloatArray
    cross: FloatArray
    response: FloatArray
    moments: FloatArray

    @classmethod
    def of(cls, data: Transitions, basis: Basis, episodes: BoolArray) -> "Sums":
        layers, size, width = 1 if data.pooled else data.steps, basis.size, basis.width
        sums = cls(
            np.zeros((layers, size, size)),
            np.zeros((layers, size, size)),
            np.zeros((layers, size)),
            np.zeros((layers, 3)),
        )
        for layer, block in basis.blocks(data.usable & episodes[data.log.episode]):
            for action in np.unique(data.action[block]):
                rows, own = (
                    block[data.action[block] == action],
                    slice(action * width, (action + 1) * width),
                )
                features, reward = basis.taken(rows)[:, own], data.log.reward[rows]
                sums.gram[layer, own, own] += features.T @ features
                sums.response[layer, own] += reward @ features
                sums.moments[layer] += len(rows), reward.sum(), reward @ reward
                if data.continues[rows].any():
                    sums.cross[layer, own] += features.T @ basis.following(rows)
        return sums

    def plus(self, other: "Sums", sign: int = 1) -> "Sums":
        return Sums(
            *(
                ours + sign * theirs
                for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
            )
        )


class LinearQ:
    """Q at every step. `coarse` leaves out half of the bumps, to show what they decide."""

    def __init__(self, data: Transitions, basis: Basis, sums: Sums, coarse: bool = False) -> None:
        self._data, self._basis, self._gamma = data, basis, data.question.gamma
        place = np.arange(basis.size) % basis.width
        dropped = coarse & (place >= (basis.plain + basis.width) / 2)
        # Intercepts shrink only towards each other, so that an untried action gets the average.
        constant = (place == 0).astype(np.float64)
        fixed = np.diag(np.where(dropped, 1e15, 1e-9 + 1e-3 * (place < basis.plain) * (place > 0)))
        fixed += 1e-3 * (np.diag(constant) - np.outer(constant, constant) / data.actions)
        bumps = np.diag((place >= basis.plain).astype(np.float64))
        self._inverse = [
            _best_inverse(
                gram + fixed,
                bumps,
                gram,
                response,
                moments,
                [_POOLED_RIDGE] if data.pooled else _RIDGES,
            )
            for gram, response, moments in zip(sums.gram, sums.response, sums.moments, strict=True)
        ]
        self.reward_weights = [
            inverse @ response
            for inverse, response in zip(self._inverse, sums.response, strict=True)
        ]
        self._backup = [
            self._gamma * inverse @ cross
            for inverse, cross in zip(self._inverse, sums.cross, strict=True)
        ]
        self.weights = np.zeros((data.steps + 1, basis.size))
        for step in reversed(range(data.steps)):
            layer = self._layer(step)
            self.weights[step] = np.clip(
                self.reward_weights[layer] + self._backup[layer] @ self.weights[step + 1],
                -1e100,
                1e100,
            )

    def _layer(self, step: int) -> int:
        return 0 if self._data.pooled else step

    def predict(self, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return Q(o, a) and V(o). Where the discount, not a horizon, set the steps, time has no say."""
        data, q, v = self._data, np.zeros(len(rows)), np.zeros(len(rows))
        timeless = data.pooled and data.steps != data.question.evidence.horizon
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            weights = self.weights[
                np.minimum(data.log.step[rows[part]], 0 if timeless else data.steps)
            ]
            q[part], v[part] = (
                np.vecdot(f(rows[part]), weights) for f in (self._basis.taken, self._basis.expected)
            )
        return q, v

    def row_terms(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each row's weight in the estimate, its influence, and its reward's residual."""
        data, basis, log = self._data, self._basis, self._data.log
        mass = sum(
            basis.expected(rows).sum(axis=0) for _, rows in basis.blocks(log.step == 0)
        ) / len(log)
        duals: list[Array] = []
        for step in range(data.steps):
            duals.append(self._inverse[self._layer(step)] @ mass)
            mass = np.clip(mass @ self._backup[self._layer(step)], -1e100, 1e100)
        weight, influence, residual = np.zeros((3, log.steps))
        dual = np.array(duals)
        now, later = dual.T @ self.weights[:-1], dual.T @ self.weights[1:]
        for layer, rows in basis.blocks(data.usable):
            features, following = basis.taken(rows), self._gamma * basis.following(rows)
            weight[rows] = features @ (dual.sum(axis=0) if data.pooled else dual[layer])
            residual[rows] = log.reward[rows] - features @ self.reward_weights[layer]
            if data.pooled:
                change = np.vecdot(features @ later, following) - np.vecdot(
                    features @ now, features
                )
            else:
                change = weight[rows] * (
                    following @ self.weights[layer + 1] - features @ self.weights[layer]
                )
            influence[rows] = weight[rows] * log.reward[rows] + change
        return weight, influence, residual


def _best_inverse(
    base: FloatArray,
    bumps: FloatArray,
    gram: FloatArray,
    response: FloatArray,
    moments: FloatArray,
    ridges: Array | list[float],
) -> Array:
    """Choose the bumps' ridge by generalised cross-validation on the rewards."""

    def score(inverse: Array) -> float:
        weights = inverse @ response
        residual = max(
            moments[2] - 2 * weights @ response + weights @ gram @ weights, 1e-6 * moments[2]
        )
        return float(residual / max(moments[0] - (inverse * gram).sum(), 1) ** 2)

    return min((np.linalg.inv(base + ridge * bumps) for ridge in ridges), key=score)

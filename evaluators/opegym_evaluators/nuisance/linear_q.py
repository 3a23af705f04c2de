"""The default fitted Q-evaluation: ridge regression on fixed radial features.

With fixed features a backup is θ_t = b + γ M θ_{t+1}, so hundreds of steps cost no more passes over
the log, and the estimate is a weighted sum of rewards whose weights show how far it extrapolates.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, vecdot
from opegym_evaluators.nuisance.q_basis import ROWS_AT_ONCE, Basis, Sums

FITTING = "Fitting the Q-function"
LARGEST_WEIGHT = 1e100  # Keeps a fit that diverges finite.
_RIDGES = 10.0 ** np.arange(-2, 5)
_POOLED_RIDGE = 0.01
_SLOPE_RIDGE, _INTERCEPT_RIDGE, _DROPPED = 1e-3, 1e-3, 1e15


class LinearQ:
    """Q at every step. `coarse` leaves out half of the bumps, to show what they decide."""

    def __init__(self, basis: Basis, sums: Sums, coarse: bool = False) -> None:
        transitions, self._basis, self._sums = basis.transitions, basis, sums
        layers = zip(sums.gram, sums.response, sums.moments, strict=True)
        self._inverse = [chosen_inverse(basis, *layer, coarse) for layer in layers]
        self.weights = np.zeros((transitions.steps + 1, transitions.actions, basis.width))
        for step in reversed(range(transitions.steps)):
            layer = self._layer(step)
            ahead = transitions.estimand.gamma * sums.backward(basis, layer, self.weights[step + 1])
            backed_up = self._inverse[layer].times(sums.response[layer] + ahead)
            self.weights[step] = np.clip(backed_up, -LARGEST_WEIGHT, LARGEST_WEIGHT)

    def _layer(self, step: int) -> int:
        return 0 if self._basis.transitions.pooled else step

    def predict(self, rows: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return Q(o, a) and V(o)."""
        return self._basis.values(self.weights, rows)

    def row_terms(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return each row's weight in the estimate, its influence, and its reward's residual."""
        basis, transitions, log = self._basis, self._basis.transitions, self._basis.transitions.log
        duals, everyone = self._duals(), np.ones(len(log), dtype=bool)
        weight, influence, residual = np.zeros((3, log.steps))
        for layer in range(basis.layers):
            steps = slice(None) if transitions.pooled else slice(layer, layer + 1)
            dual, now, later = duals[steps], self.weights[:-1][steps], self.weights[1:][steps]
            total_dual = dual.sum(axis=0)
            if at_once := transitions.pooled and not basis.keeps_rows:
                now, later = (np.tensordot(dual, x, (0, 0)) for x in (now, later))
            reward_weights = self._inverse[layer].times(self._sums.response[layer])
            for rows, taken, following in basis.moves(layer, everyone):
                weight[rows] = taken.times(total_dual)
                residual[rows] = log.reward[rows] - taken.times(reward_weights)
                here, ahead = np.zeros((2, len(rows)))
                if at_once:
                    for action in np.unique(transitions.action[rows]):
                        own = np.flatnonzero(transitions.action[rows] == action)
                        heights = taken.heights[own]
                        here[own] = vecdot(heights @ now[action, :, action], heights)
                        onward = heights @ later[action].reshape(basis.width, -1)
                        ahead[own] = vecdot(onward, following.spread_out(own))
                else:
                    for step in range(len(dual)):
                        share = taken.times(dual[step])
                        here += share * taken.times(now[step])
                        ahead += share * following.times(later[step])
                influence[rows] = (
                    weight[rows] * log.reward[rows] + transitions.estimand.gamma * ahead - here
                )
        return weight, influence, residual

    def _duals(self) -> FloatArray:
        """Return, by step, the coefficients that give a row's weight in the estimate."""
        basis, transitions, first_rows = (
            self._basis,
            self._basis.transitions,
            self._basis.transitions.log.first_rows,
        )
        duals, mass = np.zeros_like(self.weights[1:]), np.zeros_like(self.weights[0])
        for start in range(0, len(first_rows), ROWS_AT_ONCE):
            rows = first_rows[start : start + ROWS_AT_ONCE]
            mass += basis.expected(rows).total(np.full(len(rows), 1 / len(first_rows)))
        for step in range(transitions.steps):
            duals[step] = self._inverse[self._layer(step)].times(mass)
            onward = self._sums.forward(basis, self._layer(step), duals[step])
            mass = np.clip(transitions.estimand.gamma * onward, -LARGEST_WEIGHT, LARGEST_WEIGHT)
        return duals


class _Inverse(NamedTuple):
    """The inverse of the penalised Σφφᵀ: a block for each action, plus `link` times its transpose.

    Intercepts shrink only towards each other, so that an untried action gets the average. Nothing
    else joins the actions, and Sherman and Morrison's formula allows for that.
    """

    blocks: FloatArray
    link: FloatArray

    @classmethod
    def linking(cls, blocks: FloatArray) -> "_Inverse":
        room = len(blocks) / _INTERCEPT_RIDGE - blocks[:, 0, 0].sum()
        return cls(blocks, blocks[:, :, 0] / np.sqrt(room))

    def times(self, vector: FloatArray) -> FloatArray:
        return _by_block(self.blocks, vector) + self.link * np.vdot(self.link, vector)


def chosen_inverse(
    basis: Basis, gram: FloatArray, response: FloatArray, moments: FloatArray, coarse: bool = False
) -> _Inverse:
    """Return the inverse for one layer's sums, with the ridge that forecasts its rewards best."""
    error = partial(_cross_validation_error, gram, response, moments)
    inverses = _inverses(basis, gram, coarse)
    return next(inverses) if basis.transitions.pooled else min(inverses, key=error)


def _inverses(basis: Basis, gram: FloatArray, coarse: bool) -> Iterator[_Inverse]:
    """Yield one for each ridge on the bumps. The plain columns are eliminated only once."""
    plain, place = basis.plain, np.arange(basis.width)
    dropped = coarse & (place >= (plain + basis.width) / 2)
    penalty = np.where(dropped, _DROPPED, 1e-9)
    penalty[0] += _INTERCEPT_RIDGE
    penalty[1:plain] += _SLOPE_RIDGE
    gram = gram + np.diag(penalty)
    first, between = gram[:, :plain, :plain], gram[:, :plain, plain:]
    solved = np.linalg.solve(
        first, np.dstack([np.broadcast_to(np.eye(plain), first.shape), between])
    )
    alone, follows = solved[..., :plain], solved[..., plain:]
    rest = gram[:, plain:, plain:] - between.transpose(0, 2, 1) @ follows
    for ridge in [_POOLED_RIDGE] if basis.transitions.pooled else _RIDGES:
        of_bumps = np.linalg.inv(rest + ridge * np.eye(basis.width - plain))
        mixed = -follows @ of_bumps
        of_plain = alone - mixed @ follows.transpose(0, 2, 1)
        yield _Inverse.linking(np.block([[of_plain, mixed], [mixed.transpose(0, 2, 1), of_bumps]]))


def _by_block(blocks: FloatArray, vector: FloatArray) -> FloatArray:
    return np.asarray((blocks @ vector[..., None])[..., 0])


def _cross_validation_error(
    gram: FloatArray, response: FloatArray, moments: FloatArray, inverse: _Inverse
) -> float:
    """Return the generalised cross-validation error on the rewards, which chooses the bumps' ridge."""
    weights, (count, squares) = inverse.times(response), moments
    explained = np.vdot(weights, 2 * response - _by_block(gram, weights))
    freedom = np.vdot(inverse.blocks, gram) + np.vdot(inverse.link, _by_block(gram, inverse.link))
    return float(max(squares - explained, 1e-6 * squares) / max(count - freedom, 1) ** 2)

"""The default fitted Q-evaluation: ridge regression on fixed radial features, for each action.

With fixed features φ a backup is linear, θ_t = (Σφφᵀ + λ)⁻¹ (Σφr + γ Σφφ′ᵀ θ_{t+1}), where φ′ is the
target's mean of φ on the next row. So the estimate is a weighted sum of rewards, whose weights show
how far it extrapolates. All folds are solved together, since they share each row's features.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, matvec
from opegym_core.progress import progress
from opegym_evaluators.nuisance.cross_fit import Folds, in_blocks
from opegym_evaluators.nuisance.features import Scale, radial_features
from opegym_evaluators.nuisance.regression.design import products
from opegym_evaluators.nuisance.transitions import StepQ, Transitions

_MOST_CENTRES, _MOST_WEIGHTS, _ROWS_A_CENTRE = 250, 600, 25
_RIDGES = 10.0 ** np.arange(-2, 5)  # For the radial features. A pooled model takes the least.
_PLAIN_RIDGE = 1e-3
_LARGEST = 1e100  # Keeps a fit that diverges finite.
_MOST_PASSES = 100  # Over the same rows, one for each step of a pooled model.
_ENTRIES_AT_ONCE = 2**21


class Basis(NamedTuple):
    """A constant, the standardised inputs, and radial features around some logged points."""

    scale: Scale
    centres: FloatArray

    @classmethod
    def of(cls, moves: Transitions) -> "Basis":
        log, scale = moves.log, Scale.of(moves.logged)
        rows = log.steps if moves.layout.pooled else int((log.lengths == log.lengths.max()).sum())
        count = min(_MOST_CENTRES, min(_MOST_WEIGHTS, rows // _ROWS_A_CENTRE) // moves.actions)
        shuffled = np.random.default_rng(moves.estimand.options.seed).permutation(log.steps)
        return cls(scale, scale(moves.logged[shuffled[:count]]))

    def features(self, inputs: FloatArray) -> FloatArray:
        x = self.scale(inputs)
        return np.column_stack([np.ones(len(x)), x, radial_features(x, self.centres)])

    def times(self, coefficients: FloatArray, inputs: FloatArray) -> FloatArray:
        return self.features(inputs) @ coefficients.T


class _Features(NamedTuple):
    """Rows of φ. Each action has a block of it: the `basis` functions times that action's share."""

    shares: FloatArray
    basis: FloatArray

    def times(self, coefficients: FloatArray) -> FloatArray:
        """Return φ·θ by (row, k), for coefficients by (k, action, function)."""
        by_action = self.basis @ coefficients.reshape(-1, coefficients.shape[2]).T
        return matvec(by_action.reshape(len(self.basis), *coefficients.shape[:2]), self.shares)

    def total(self, weight: FloatArray) -> FloatArray:
        """Return Σ weight·φ by (action, function)."""
        return np.asarray((self.shares.T * weight) @ self.basis)


class _Inverse(NamedTuple):
    """The inverse of the penalised Σφφᵀ: a block for each action, plus `link` times its transpose.

    Intercepts shrink only towards each other, so that an untried action gets the average. Nothing
    else joins the actions, and Sherman and Morrison's formula allows for that.
    """

    blocks: FloatArray
    link: FloatArray

    @classmethod
    def of(cls, gram: FloatArray, plain: int, ridge: float) -> "_Inverse":
        penalty = np.where(np.arange(gram.shape[1]) < plain, _PLAIN_RIDGE, ridge) + 1e-9
        blocks = np.asarray(np.linalg.inv(gram + np.diag(penalty)), np.float64)
        slack = len(blocks) / _PLAIN_RIDGE - blocks[:, 0, 0].sum()
        return cls(blocks, blocks[:, :, 0] / np.sqrt(slack))

    def times(self, vector: FloatArray) -> FloatArray:
        product = matvec(self.blocks, vector) + self.link * np.vdot(self.link, vector)
        return np.clip(product, -_LARGEST, _LARGEST)


class _Backup:
    """The regression on one step's rows, or on all steps' rows if they are pooled, for every fold."""

    def __init__(self, fit: "LinearQ", rows: IntArray, multiply_out: bool) -> None:
        moves, self._fit, self._rows = fit.moves, fit, rows[fit.weight[rows] > 0]
        folds, (actions, width) = fit.folds, fit.shape
        # By (fold, action): Σ (φ, r)(φ, r)ᵀ, and Σφφ′ᵀ if it is to be kept.
        sums = np.zeros((folds.count, actions, width + 1, width + 1))
        self._cross = np.zeros((folds.count, actions, width, actions * width * multiply_out))
        for some, taken, (shares, following) in self.blocks(multiply_out):
            root = np.sqrt(fit.weight[some, None])
            scaled = np.column_stack([taken.basis, moves.log.reward[some]]) * root
            group = folds.of_row[some] * actions + moves.action[some]
            for each in np.unique(group):
                where, own = divmod(each, actions), np.flatnonzero(group == each)
                block = scaled[own]
                sums[where] += block.T @ block
                if multiply_out:
                    ahead = products(shares[own] * root[own], following[own])
                    self._cross[where] += block[:, :-1].T @ ahead
        sums, self._cross = folds.training_sums(sums), folds.training_sums(self._cross)
        self.response, plain = sums[..., :-1, -1].copy(), width - len(fit.basis.centres)
        ridge = _RIDGES[0]
        if not moves.layout.pooled and plain < width:
            ridge = min(_RIDGES, key=partial(_cross_validation_error, sums[0], plain))
        self.inverses = [_Inverse.of(each[:, :-1, :-1], plain, ridge) for each in sums]

    def blocks(self, onward: bool = True) -> Iterator[tuple[IntArray, _Features, _Features]]:
        """Yield some rows at a time, with φ and, if `onward`, φ′."""
        moves, basis, (actions, width) = self._fit.moves, self._fit.basis, self._fit.shape
        for rows in in_blocks(self._rows, 1 + _ENTRIES_AT_ONCE // (actions * width + 512)):
            chosen = moves.action[rows, None] == np.arange(actions)
            following = taken = _Features(1.0 * chosen, basis.features(moves.logged[rows]))
            if onward:
                later, goes_on = rows + moves.continues[rows], moves.continues[rows, None]
                shares = moves.chances[later] * goes_on
                following = _Features(shares, basis.features(moves.wanted[later]))
            yield rows, taken, following

    def backward(self, later: FloatArray) -> FloatArray:
        """Return Σφφ′ᵀ times the next step's coefficients, for each fold."""
        fit, total = self._fit, np.zeros_like(later)
        if self._cross.size:
            return np.array([x @ y.ravel() for x, y in zip(self._cross, later, strict=True)])
        for rows, taken, following in self.blocks() if later.any() else ():
            for fold, ahead in enumerate(following.times(later).T):
                total[fold] += taken.total(fit.weight[rows] * fit.train[fold][rows] * ahead)
        return total

    def forward(self, ratio: FloatArray) -> FloatArray:
        """Return the transpose of a single fold's Σφφ′ᵀ, times the marginal ratio's coefficients."""
        if self._cross.size:
            return np.tensordot(ratio, self._cross[0], 2).reshape(ratio.shape)
        total = np.zeros_like(ratio)
        for rows, taken, following in self.blocks():
            total += following.total(self._fit.weight[rows] * taken.times(ratio[None])[:, 0])
        return total


def _cross_validation_error(sums: FloatArray, plain: int, ridge: float) -> float:
    """Return the generalised cross-validation error on the rewards."""
    gram, response, squares = sums[:, :-1, :-1], sums[:, :-1, -1], sums[:, -1, -1].sum()
    inverse = _Inverse.of(gram, plain, ridge)
    coefficients, count = inverse.times(response), gram[:, 0, 0].sum()
    explained = np.vdot(coefficients, 2 * response - matvec(gram, coefficients))
    freedom = np.vdot(inverse.blocks, gram) + np.vdot(inverse.link, matvec(gram, inverse.link))
    return float(max(squares - explained, 1e-6 * squares) / max(count - freedom, 1) ** 2)


class LinearQ:
    """`coefficients` by (step, fold left out, action, function), from rows with this `weight`."""

    def __init__(self, moves: Transitions, weight: FloatArray, folds: Folds, basis: Basis) -> None:
        self.moves, self.weight, self.folds, self.basis = moves, weight * moves.usable, folds, basis
        self.train = [folds.train(fold) for fold in range(folds.count)]
        log, (_, pooled, steps, _), gamma = moves.log, moves.layout, moves.estimand.gamma
        self.shape = actions, width = moves.actions, 1 + sum(basis.centres.shape)
        # Pooled steps all use the same Σφφ′ᵀ, which is kept unless the rows are smaller than it.
        smaller = folds.count * (actions * width) ** 2 < log.steps * (actions + width)
        multiply_out = pooled and (smaller or steps > _MOST_PASSES)
        entries = actions * width**2 * (actions if multiply_out else 1)
        kept = (1 if pooled else steps) * (folds.count == 1)  # Only `row_terms` needs them again.
        size = 32 * folds.count
        limits.check_table("The Q-function's sums", entries * max(kept, 1), "Pass q_model=.", size)

        rows = [np.arange(log.steps)] if pooled else list(log.rows_by_step())
        self._backups: list[_Backup] = []
        self.coefficients = np.zeros((steps + 1, folds.count, actions, width))
        for step in progress(range(steps)[::-1], "Fitting the Q-function"):
            if rows:
                backup = _Backup(self, rows.pop(), multiply_out)
                self._backups = [backup, *self._backups][:kept]
            backed_up = backup.response + gamma * backup.backward(self.coefficients[step + 1])
            self.coefficients[step] = list(map(_Inverse.times, backup.inverses, backed_up))

    def by_step(self, fold: int) -> list[StepQ]:
        """Return each step's Q-function, which holds no rows."""
        return [partial(self.basis.times, each) for each in self.coefficients[:-1, fold]]

    def row_terms(self) -> FloatArray:
        """Return each row's weight in a single fold's estimate, its influence and its reward's residual.

        The influence is Σ_t γ^t · marginal ratio · TD residual, and each ratio is linear in φ.
        """
        moves, log, gamma = self.moves, self.moves.log, self.moves.estimand.gamma
        theta, found = self.coefficients[:, 0], np.zeros((3, log.steps))
        ratios, mass = np.zeros_like(theta[1:]), np.zeros(self.shape)
        weights = moves.estimand.data.weights
        for rows in in_blocks(log.first_rows):
            start = _Features(moves.chances[rows], self.basis.features(moves.wanted[rows]))
            mass += start.total(weights[log.episode[rows]] / weights.sum())
        for step, backup in enumerate(self._backups * (len(ratios) // len(self._backups))):
            ratios[step] = backup.inverses[0].times(mass)
            mass = gamma * backup.forward(ratios[step])
        layers = np.split(np.arange(len(ratios)), len(self._backups))
        for steps, backup in zip(layers, self._backups, strict=True):
            # Hundreds of steps' ratios span few directions, and the sum over steps needs only those.
            left, sizes, _ = np.linalg.svd(ratios[steps].reshape(len(steps), -1), False)
            mix = left[:, sizes >= 1e-9 * sizes[0]].T
            ratio, now, later = (
                np.tensordot(mix, x, 1) for x in (ratios[steps], theta[steps], theta[steps + 1])
            )
            of_reward = backup.inverses[0].times(backup.response[0])[None]
            for rows, taken, following in backup.blocks():
                reward, share = log.reward[rows], self.weight[rows, None] * taken.times(ratio)
                weight = share @ mix.sum(axis=1)
                ahead = (share * (gamma * following.times(later) - taken.times(now))).sum(axis=1)
                residual = reward - taken.times(of_reward)[:, 0]
                found[:, rows] = weight, weight * reward + ahead, residual
        return found

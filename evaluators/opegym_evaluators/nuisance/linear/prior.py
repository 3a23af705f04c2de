"""How far to shrink a Q-function's coefficients: as little as the log allows.

Each coefficient is one that all actions share, plus the action's own departure. Straight lines and
curves each have a prior variance for both, in units of the noise's variance.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri

from opegym_core.arrays import FloatArray

#: The shared lines and curves, and then the departures of each.
Variances = tuple[float, ...]
ROUGH: Variances = (1.0, 0.01, 0.1, 0.01)
_VARIANCES = (1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0, 100.0, 1e3)
_FLAT = 1e8
# An estimate that is smoothed as far as predicts best has a bias that its interval does not show.
_TOLERATED_LOSS = 1.0  # Of log likelihood.


class Prior(NamedTuple):
    """The `likeliest` variances, the `loosest` that are nearly as likely, and that of the `noise`."""

    likeliest: Variances = ROUGH
    loosest: Variances = ROUGH
    noise: float = 0.0

    def variances(self, looseness: float) -> Variances:
        """Return the loosest, with the curves' raised to so many times the likeliest, or lowered so."""
        factor = np.array([1, looseness, 1, looseness])
        return tuple(np.maximum(factor * self.likeliest, factor.clip(max=1) * self.loosest))


def _by_function(variances: Variances, width: int, straight: int) -> tuple[FloatArray, FloatArray]:
    """Return the variance of each function's shared coefficient, and of an action's departure."""
    is_curve = np.arange(width) >= straight
    shared, own = (
        np.where(is_curve, curve, line) for line, curve in (variances[:2], variances[2:])
    )
    shared[0], own[0] = _FLAT, max(own[0], 1.0)
    return shared, own


def penalty(variances: Variances, actions: int, width: int, straight: int) -> FloatArray:
    """Return the prior's precision over the coefficients by (action, function)."""
    shared, own = _by_function(variances, width, straight)
    if actions == 1:
        return np.diag(1 / shared)
    apart = np.kron(np.eye(actions) - 1 / actions, np.diag(1 / own))
    together = np.kron(
        np.full((actions, actions), 1 / actions), np.diag(1 / (own + actions * shared))
    )
    return np.asarray(apart + together)


class Posterior:
    """G = (Σφφᵀ + `penalty`)⁻¹, for `grams` by (..., action, function, function).

    Actions meet only in their shared coefficients. Each is solved apart, and then those are, so the
    cost grows with the number of actions and not with its cube.
    """

    def __init__(self, grams: FloatArray, variances: Variances, straight: int) -> None:
        actions, width = grams.shape[-3:-1]
        shared, own = _by_function(variances, width, straight)
        self._own = own = shared if actions == 1 else own
        self._apart, self.log_determinant = _inverted(grams + np.diag(1 / own))
        self._together = np.zeros_like(grams[..., :1, :, :])
        if actions > 1:
            precision = 1 / shared + actions / own
            explained = self._apart.sum(axis=-3, keepdims=True) / np.outer(own, own)
            self._together, more = _inverted(np.diag(precision) - explained)
            self.log_determinant += more - np.log(precision).sum()

    def __matmul__(self, columns: FloatArray) -> FloatArray:
        """Return G times columns by (..., action, function, column)."""
        apart, own = self._apart @ columns, self._own[:, None]
        shared = self._together @ (apart.sum(axis=-3, keepdims=True) / own)
        return np.asarray(apart + self._apart @ (shared / own))


def _inverted(matrices: FloatArray) -> tuple[FloatArray, float]:
    """Return the inverses of positive definite matrices, and the sum of their log determinants."""
    roots = np.linalg.cholesky(matrices)
    log_determinant = 2 * float(np.log(roots.diagonal(axis1=-2, axis2=-1)).sum())
    for root in roots.reshape(-1, *roots.shape[-2:]):
        inverse = dtrtri(root.T, overwrite_c=True)[0]
        root[:] = inverse @ inverse.T
    return np.asarray(roots), log_determinant


def likeliest(sums: FloatArray, straight: int) -> Prior:
    """Return the prior by marginal likelihood. `sums` is Σ (φ, y)(φ, y)ᵀ by action."""
    actions, width = len(sums), sums.shape[1] - 1
    grams, response, squares = sums[:, :-1, :-1], sums[:, :-1, -1:], sums[:, -1, -1].sum()
    rows = max(sums[:, 0, 0].sum() - 1, 1)

    @cache
    def fit(variances: Variances) -> tuple[float, float]:
        posterior = Posterior(grams, variances, straight)
        left = max(squares - np.vdot(response, posterior @ response), 0) + 1e-6 * squares + 1e-300
        shared, own = (x[1:] for x in _by_function(variances, width, straight))
        spread = np.log(shared) if actions == 1 else np.log(own + actions * shared)
        volume = (spread + (actions - 1) * np.log(own)).sum()
        return float(rows * np.log(left) + posterior.log_determinant + volume) / 2, left / rows

    best, loosest = ROUGH, list(ROUGH)
    for index in (1, 3, 0, 2) if actions > 1 else (1, 0):
        path = [(*best[:index], x, *best[index + 1 :]) for x in _VARIANCES]
        best, loose = _walk(path, _VARIANCES.index(best[index]), lambda each: fit(each)[0])
        loosest[index] = loose[index]
    return Prior(best, tuple(loosest), fit(best)[1])


def _walk(
    path: list[Variances], at: int, loss: Callable[[Variances], float]
) -> tuple[Variances, Variances]:
    """Return the likeliest on a path, and the last that is nearly so, walking from one place on it."""
    for way in (1, -1):
        while (
            0 <= at + way < len(path)
            and loss(path[at + way]) < loss(path[at]) - _TOLERATED_LOSS / 4
        ):
            at += way
    last = at
    while last + 1 < len(path) and loss(path[last + 1]) <= loss(path[at]) + _TOLERATED_LOSS:
        last += 1
    return path[at], path[last]

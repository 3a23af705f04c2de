"""How far to shrink a Q-function's coefficients: as little as the log allows.

Each coefficient is one that all actions share, plus the action's own departure. Straight lines and
curves each have a prior variance for both, in units of the noise's variance.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, cholesky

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


def penalty(variances: Variances, actions: int, width: int, straight: int) -> FloatArray:
    """Return the prior's precision over the coefficients by (action, function)."""
    is_curve = np.arange(width) >= straight
    shared, own = (
        np.where(is_curve, curve, line) for line, curve in (variances[:2], variances[2:])
    )
    shared[0], own[0] = _FLAT, max(own[0], 1.0)
    if actions == 1:
        return np.diag(1 / shared)
    apart = np.kron(np.eye(actions) - 1 / actions, np.diag(1 / own))
    together = np.kron(
        np.full((actions, actions), 1 / actions), np.diag(1 / (own + actions * shared))
    )
    return np.asarray(apart + together)


def likeliest(sums: FloatArray, straight: int) -> Prior:
    """Return the prior by marginal likelihood. `sums` is Σ (φ, y)(φ, y)ᵀ by action."""
    actions, width = len(sums), sums.shape[1] - 1
    response, squares = sums[:, :-1, -1].ravel(), sums[:, -1, -1].sum()
    joint = block_diag(*sums[:, :-1, :-1], squares * (1 + 1e-6) + 1e-300)
    joint[-1, :-1] = joint[:-1, -1] = response
    rows, is_curve = max(sums[:, 0, 0].sum() - 1, 1), np.arange(1, width) >= straight

    @cache
    def fit(variances: Variances) -> tuple[float, float]:
        system = joint.copy()
        system[:-1, :-1] += penalty(variances, actions, width, straight)
        diagonal = np.diag(cholesky(system, check_finite=False, overwrite_a=True))
        shared, own = (np.where(is_curve, x[1], x[0]) for x in (variances[:2], variances[2:]))
        spread = np.log(shared) if actions == 1 else np.log(own + actions * shared)
        volume = (spread + (actions - 1) * np.log(own)).sum() / 2
        loss = rows * np.log(diagonal[-1]) + np.log(diagonal[:-1]).sum() + volume
        return float(loss), float(diagonal[-1] ** 2 / rows)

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

"""Penalised logistic regression, for all the folds of all the splits in one search.

They share their rows, so one product of matrices serves them all. That is several times as fast as
a fit for each.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.models.basis import with_bends

_ON_INTERCEPT = 0.01  # It keeps the intercept finite for a class that a fold lacks.
_TOLERANCE = 0.02  # In a coefficient's standard errors.
_BLOCK_ENTRIES = 200_000


class Logistic(NamedTuple):
    """A model whose penalty is 1 / `strength`, and which may curve in the `bent` columns."""

    strength: float
    bent: tuple[int, ...] = ()

    def columns(self, inputs: FloatArray) -> Any:
        inputs = inputs.astype(np.float32)
        if self.bent:  # These level off, since a line through an outlier gives it a huge weight.
            inputs = with_bends(inputs.clip(-3, 3), np.array(self.bent))
        return np.hstack([np.ones((len(inputs), 1), np.float32), inputs])

    def fit(self, inputs: FloatArray, label: IntArray, weights: FloatArray) -> FloatArray:
        """Return coefficients by (fit, class, column), given `weights` by (fit, row)."""
        from scipy.optimize import minimize

        x, fits, classes = self.columns(inputs), len(weights), max(int(label.max()) + 1, 2)
        free = 1 if classes == 2 else classes  # Of two classes, the first has the score 0.
        taken, weights = np.arange(classes)[-free:, None, None] == label, weights.astype(np.float32)
        penalty = np.append(_ON_INTERCEPT, np.full(x.shape[1] - 1, 1 / self.strength))
        # The search is in coordinates in which the loss is about round.
        scaled = x * np.sqrt(weights.mean(axis=0) / 3 / classes)[:, None]
        spread, axes = np.linalg.eigh(scaled.T @ scaled + np.diag(penalty))
        unround = (axes / np.sqrt(np.maximum(spread, penalty.min()))).T
        size = 1 + _BLOCK_ENTRIES // (fits * free)

        def loss_and_slope(flat: FloatArray) -> tuple[float, FloatArray]:
            slopes = flat.reshape(free * fits, -1) @ unround
            loss, gradient = float(np.sum(slopes**2 @ penalty)) / 2, slopes * penalty
            for rows in (slice(start, start + size) for start in range(0, len(x), size)):
                scores = (slopes.astype(np.float32) @ x[rows].T).reshape(free, fits, -1)
                top = scores.max(axis=0, initial=0 if free == 1 else -np.inf)
                odds = np.exp(scores - top)
                total = odds.sum(axis=0) + (np.exp(-top) if free == 1 else 0)
                log_loss = top + np.log(total) - (scores * taken[..., rows]).sum(axis=0)
                loss += float(np.sum(weights[:, rows] * log_loss, dtype=np.float64))
                errors = (odds / total - taken[..., rows]) * weights[:, rows]
                gradient += errors.reshape(free * fits, -1) @ x[rows]
            return loss, (gradient @ unround.T).ravel()

        options = {"gtol": _TOLERANCE, "ftol": 0, "maxiter": 100, "maxcor": 5}
        start = np.zeros(free * fits * x.shape[1])
        found = minimize(loss_and_slope, start, jac=True, method="L-BFGS-B", options=options).x
        slopes = (found.reshape(free, fits, -1) @ unround).swapaxes(0, 1)
        return np.pad(slopes, ((0, 0), (classes - free, 0), (0, 0)))


class FittedLogistic(NamedTuple):
    model: Logistic
    coefficients: FloatArray

    def predict_proba(self, inputs: FloatArray) -> FloatArray:
        return np.asarray(softmax(self.model.columns(inputs) @ self.coefficients.T, axis=1))

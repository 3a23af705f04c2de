"""Each arm's estimate and confidence ellipsoid, under hard or soft constraints."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, matvec, ratio
from opegym_evaluators.bandits import offline
from opegym_evaluators.bandits.offline import OfflineFit, QueryMoments

# The candidates for ρ, as multiples of the log's residual variance per observed feature.
_DISTRUSTS = np.append(0, 10 ** np.arange(-4, 0.1, 0.5))


class Belief(NamedTuple):
    """By arm: ŵ, the matrix A of the bonus √(xᵀAx), and the information gain γ."""

    weights: FloatArray
    shape: FloatArray
    gain: FloatArray


def solutions(matrices: FloatArray, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the shortest w with M w = b, and the projection on M's kernel, for M of any rank."""
    inverse = np.linalg.pinv(matrices, rcond=1e-10)
    return matvec(inverse, values), np.eye(matrices.shape[-1]) - inverse @ matrices


def hard(
    gram: FloatArray, response: FloatArray, ridge: float, anchor: FloatArray, kernel: FloatArray
) -> Belief:
    """Return the ridge estimate among the `solutions` of M w = b: line 5 of Algorithm 1.

    With the shortest solution w₀ (`anchor`) and the projection P (`kernel`),
    A = P (λI + P Σxxᵀ P)⁻¹ P and ŵ = w₀ + A (Σxr − Σxxᵀ w₀).
    """
    information = np.eye(gram.shape[1]) + kernel @ gram @ kernel / ridge
    shape = kernel @ np.linalg.inv(information) @ kernel / ridge
    weights = anchor + matvec(shape, response - matvec(gram, anchor))
    return Belief(weights, shape, np.linalg.slogdet(information)[1])


def soft(
    gram: FloatArray, response: FloatArray, variance: float, fit: OfflineFit, queries: QueryMoments
) -> Belief:
    """Return the estimate if b is a noisy measurement of M w, distrusted as far as data disagree.

    Its covariance C adds b's sampling error, M's error and a distrust ρ chosen by likelihood. Then
    A = (σ²I + σ² MᵀC⁻¹M + Σxxᵀ)⁻¹ and ŵ = A (Σxr + σ² MᵀC⁻¹b).
    """
    matrices, shrink = offline.constraint_matrices(fit, queries)
    values = offline.whitened_b(fit)
    observed, features = matrices.shape[1:]
    identity = np.eye(observed)

    # C without distrust. M's error matters as far as the hidden features move the reward.
    residual = np.maximum(fit.residual_variance, 1e-9 * variance)[:, None, None]
    rows = np.maximum(fit.counts, observed + 1)[:, None, None]
    hidden_signal = np.maximum(residual - variance, 0) + residual * np.sqrt(2 / (rows - observed))
    spread = fit.whitening.swapaxes(-1, -2) @ queries.squared @ fit.whitening + identity
    covariance = residual / rows * identity + hidden_signal * shrink @ spread @ shrink
    per_distrust = ratio(residual, observed) * identity * fit.known[:, None]

    # Choose ρ by the Gaussian likelihood of the gap between b and the online estimate of M w.
    ridge = variance * np.eye(features)
    projected = matrices @ np.linalg.inv(ridge + gram)
    gap = values - matvec(projected, response)
    distrusts = _DISTRUSTS[:, None, None, None] * per_distrust
    gap_covariance = covariance + variance * projected @ matrices.swapaxes(-1, -2) + distrusts
    mahalanobis = (gap * np.linalg.solve(gap_covariance, gap[..., None])[..., 0]).sum(-1)
    deviance = np.linalg.slogdet(gap_covariance)[1] + mahalanobis
    covariance = covariance + distrusts[deviance.sum(axis=1).argmin()]

    trusted = variance * np.linalg.solve(covariance, matrices).swapaxes(-1, -2)  # σ² MᵀC⁻¹
    prior = ridge + trusted @ matrices
    shape: Array = np.linalg.inv(prior + gram)
    gain = np.linalg.slogdet(prior + gram)[1] - np.linalg.slogdet(prior)[1]
    return Belief(matvec(shape, response + matvec(trusted, values)), shape, gain)

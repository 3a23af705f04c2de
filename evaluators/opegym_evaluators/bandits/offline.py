"""What a partial log and queries of its logger say about each arm's weights.

Least squares on the L observed features tends to b = (I, R11⁻¹R12) w: L linear constraints on w.
The log gives b and R11. R12 involves the hidden features, so it takes queries of the logger.
"""

import warnings
from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, matvec, ratio
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.data.spaces import Finite
from opegym_core.errors import NotApplicableError, OpegymError, listing

_SPARE_ROWS = 10


@dataclass(frozen=True)
class OfflineFit:
    """By arm. `whitening` T has TᵀR11T = I, with a zero column for each direction that is unknown."""

    counts: IntArray
    b: FloatArray
    r11: FloatArray
    residual_variance: FloatArray
    whitening: FloatArray

    @property
    def known(self) -> BoolArray:
        return np.asarray(self.whitening.any(axis=1))

    @property
    def pooled_variance(self) -> float:
        """The mean squared residual, which overstates the noise; 0 if no arm has enough rows."""
        used = self.counts * (self.residual_variance > 0)
        return float(ratio(used @ self.residual_variance, used.sum()))


def contexts_of(log: Log, with_hidden: bool) -> FloatArray:
    """Return a bandit log's features, followed by any hidden ones if asked."""
    if not isinstance(log, Log):
        raise OpegymError(f"Expected a Log, as from read_log(path); found {type(log).__name__}.")
    for name in ("unit", "weight", "pending"):
        if getattr(log, name) is not None:
            raise NotApplicableError(
                f"A bandit learner cannot honour the log's {name}=. Read the log without it, if "
                "that is sound."
            )
    if log.steps != len(log):
        raise OpegymError("A bandit log has one step an episode. Read it with episode=False.")
    space = log.info.observation_space
    if space == spaces.CONSTANT:
        contexts = np.zeros((log.steps, 0))
    else:
        contexts = spaces.to_numbers(space, log.observation)
    if with_hidden and log.hidden_state is not None:
        contexts = np.column_stack([contexts, log.hidden_state])
    if not np.isfinite(contexts).all():
        row = int(np.argmin(np.isfinite(contexts).all(axis=1)))
        raise OpegymError(
            f"The log's features must be finite; row {row} has {contexts[row].tolist()}."
        )
    return contexts


def arms_of(log: Log, arms: Finite) -> IntArray:
    """Return the number of each row's arm."""
    try:
        return arms.encode(log.info.action_space.decode(log.action))
    except OpegymError as error:
        raise OpegymError(f"The log's actions do not match the arms. {error}") from error


def fit_offline(
    contexts: FloatArray, arm: IntArray, reward: FloatArray, arms: Finite
) -> OfflineFit:
    """Return each arm's fit. Too few rows, or a direction without variation, give no constraint."""
    count, observed = len(arms.labels), contexts.shape[1]
    counts = np.bincount(arm, minlength=count)
    b = np.zeros((count, observed))
    r11, whitening = np.zeros((2, count, observed, observed))
    residual_variance = np.zeros(count)
    enough = counts >= observed + _SPARE_ROWS
    for each in np.flatnonzero(enough):
        x, y = contexts[arm == each], reward[arm == each]
        r11[each] = x.T @ x / len(x)
        scale = ratio(np.ones(1), np.sqrt(r11[each].diagonal()))
        variances, directions = np.linalg.eigh(r11[each] * np.outer(scale, scale))
        varying = directions * (variances > 1e-9)
        whitening[each] = scale[:, None] * varying / np.sqrt(np.maximum(variances, 1e-9))
        b[each] = whitening[each] @ (whitening[each].T @ (x.T @ y)) / len(x)
        residual_variance[each] = ((y - x @ b[each]) ** 2).sum() / (len(x) - observed)
    fit = OfflineFit(counts, b, r11, residual_variance, whitening)
    collinear = enough & ~fit.known.all(axis=1)
    problems = {
        f"have fewer than {observed + _SPARE_ROWS} rows in the log, so they use plain OFUL": ~enough,
        "have collinear features in the log, so only the other directions are constrained": collinear,
    }
    for problem, affected in problems.items():
        if len(arm) and observed and affected.any():
            labels = arms.decode(np.flatnonzero(affected)).tolist()
            warnings.warn(f"Arms {listing(labels)} {problem}.", stacklevel=4)
    return fit


@dataclass(frozen=True)
class QueryMoments:
    """Sums over queried contexts x with observed part o, weighted by the logger's p(arm | x)."""

    count: FloatArray
    cross: FloatArray  # Σ p·o xᵀ
    squared: FloatArray  # Σ p²·o oᵀ

    @classmethod
    def empty(cls, arms: int, observed: int, features: int) -> "QueryMoments":
        return cls(
            np.zeros(()), np.zeros((arms, observed, features)), np.zeros((arms, observed, observed))
        )

    def plus(self, contexts: FloatArray, probabilities: FloatArray) -> "QueryMoments":
        """Return the sums with more queries. A sampled action is a row of `probabilities` with a single 1."""
        observed = self.cross.shape[1]
        cross, squared = np.empty_like(self.cross), np.empty_like(self.squared)
        columns = np.ascontiguousarray(contexts.T)
        squares = probabilities**2
        for i in range(observed):  # Row by row, to stay in the cache and use the symmetry.
            products = columns[i] * columns[i:]
            cross[:, i, i:] = (products @ probabilities).T
            squared[:, i, i:] = (products[: observed - i] @ squares).T
            cross[:, i, :i] = cross[:, :i, i]
            squared[:, i, :i] = squared[:, :i, i]
        return QueryMoments(self.count + len(contexts), self.cross + cross, self.squared + squared)

    def r12(self, fit: OfflineFit) -> FloatArray:
        """Return the slides' estimator: the weighted mean of o hᵀ, over the arm's share of the log."""
        share = ratio(fit.counts * self.count, float(fit.counts.sum()))
        return ratio(self.cross[:, :, fit.b.shape[1] :], share[:, None, None])


def constraint_matrices(
    fit: OfflineFit, queries: QueryMoments, regress: bool = True
) -> tuple[FloatArray, FloatArray]:
    """Return each arm's M in whitened coordinates, and the F that its error scales with.

    Regressing the hidden features on the observed ones is much less noisy than the slides' R11⁻¹R12.
    """
    observed = fit.b.shape[1]
    whiten = fit.whitening.swapaxes(-1, -2)
    pinned = np.zeros_like(queries.cross)
    pinned[:, :, :observed] = whiten @ fit.r11
    queried_r11 = whiten @ queries.cross[:, :, :observed] @ fit.whitening
    shrink: Array = np.linalg.inv(queried_r11 + np.eye(observed))
    if regress:
        return shrink @ (whiten @ queries.cross + pinned), shrink
    pinned[:, :, observed:] = whiten @ queries.r12(fit)
    return pinned, shrink


def whitened_b(fit: OfflineFit) -> FloatArray:
    return matvec(fit.whitening.swapaxes(-1, -2) @ fit.r11, fit.b)

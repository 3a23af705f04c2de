"""Importance weights over episodes of any lengths, without padding, underflow or overflow."""

import math

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data.log import Log
from opegym_evaluators.data import (
    Estimand,
    cached,
    running_sum,
)
from opegym_evaluators.nuisance.censoring import Censoring, fit_censoring
from opegym_evaluators.nuisance.propensities import Propensities

# Far above any usable weight, and low enough that squares stay finite.
LARGEST_LOG_WEIGHT = 300.0


def log_products(log: Log, ratios: FloatArray) -> FloatArray:
    """Return ln(ρ_0 … ρ_t) for each row."""
    zero = ratios == 0
    logs = running_sum(log, np.log(np.where(zero, 1.0, np.minimum(ratios, 1e300))))
    if zero.any():
        logs[running_sum(log, zero.astype(np.float64)) > 0.5] = -np.inf
    return logs


def plain_weights(logs: FloatArray) -> FloatArray:
    return np.exp(np.minimum(logs, LARGEST_LOG_WEIGHT))


def step_ratios(
    estimand: Estimand, propensities: Propensities, censoring: Censoring | None = None
) -> FloatArray:
    """Return each row's ρ = π / μ. Under censoring, the target is also to complete every row."""
    data = estimand.data
    with np.errstate(over="ignore"):
        ratios = estimand.target.taken / propensities.on_rows(data)
    if data.is_censored:
        ratios = ratios * (censoring or fit_censoring(data, estimand.options)).weights(data)
    return np.asarray(np.minimum(ratios, 1e300))


@cached
def log_importance(
    estimand: Estimand, propensities: Propensities, censoring: Censoring | None = None
) -> FloatArray:
    """Return ln(ρ_0 … ρ_t) for each row."""
    return log_products(estimand.log, step_ratios(estimand, propensities, censoring))


def log_weights(
    estimand: Estimand,
    propensities: Propensities,
    clip: float | None,
    censoring: Censoring | None = None,
) -> FloatArray:
    """Return the logarithm of each row's importance weight times its episode's analysis weight."""
    logs = log_importance(estimand, propensities, censoring)
    if clip is not None:
        logs = np.minimum(logs, math.log(clip))
    with np.errstate(divide="ignore"):
        return np.asarray(logs + np.log(estimand.data.analysis_weights)[estimand.log.episode])


def weight_on_arrival(estimand: Estimand, propensities: Propensities) -> FloatArray:
    """Return each row's weight before its own action."""
    weight = np.roll(plain_weights(log_weights(estimand, propensities, None)), 1)
    weight[estimand.log.first_rows] = estimand.data.analysis_weights
    return weight

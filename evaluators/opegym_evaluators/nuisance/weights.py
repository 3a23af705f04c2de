"""Importance weights over episodes of any lengths, without padding, underflow or overflow."""

import math
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data.log import Log
from opegym_evaluators.data import (
    Estimand,
    Means,
    Peak,
    cached,
    effective_count,
    mean_and_influence,
)
from opegym_evaluators.nuisance.censoring import censoring_weights
from opegym_evaluators.nuisance.propensities import Propensities
from opegym_evaluators.results import WeightSummary

# Far above any usable weight, and low enough that squares stay finite.
LARGEST_LOG_WEIGHT = 300.0
_NEGLIGIBLE_DISCOUNT = 0.01


def running_sum(log: Log, values: FloatArray) -> FloatArray:
    """Return cumulative sums that restart with each episode."""
    restarting = values.copy()
    restarting[log.first_rows[1:]] -= np.add.reduceat(values, log.first_rows)[:-1]
    sums = np.cumsum(restarting)
    # Rounding leaks from one episode into the next, so each takes its own leak back out.
    return np.asarray(sums - (sums - values)[log.first_rows][log.episode])


def log_products(log: Log, ratios: FloatArray) -> FloatArray:
    """Return ln(ρ_0 … ρ_t) for each row."""
    zero = ratios == 0
    logs = running_sum(log, np.log(np.where(zero, 1.0, np.minimum(ratios, 1e300))))
    if zero.any():
        logs[running_sum(log, zero.astype(np.float64)) > 0.5] = -np.inf
    return logs


def plain_weights(logs: FloatArray) -> FloatArray:
    return np.exp(np.minimum(logs, LARGEST_LOG_WEIGHT))


def log_weights(part: Estimand, propensities: Propensities, clip: float | None) -> FloatArray:
    """Return the logarithm of each row's importance weight times its episode's share of a mean."""
    logs = log_importance(part, propensities)
    if clip is not None:
        logs = np.minimum(logs, math.log(clip))
    return logs + logarithm(part.data.analysis_weights)[part.log.episode]


@cached
def log_importance(part: Estimand, propensities: Propensities) -> FloatArray:
    """Return ln(ρ_0 … ρ_t). Under censoring, the target is also to complete every row."""
    ratios = part.target.taken / propensities.on_rows(part.data)
    if part.data.is_censored:
        ratios = ratios * censoring_weights(part.data, part.options)
    return log_products(part.log, ratios)


def logarithm(values: FloatArray) -> FloatArray:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.fmax(values, 0.0)))


def deciding_step(estimand: Estimand) -> int:
    """Return the last step that the discount leaves a say. Its weight stands for the episode."""
    if estimand.gamma == 1:
        return estimand.data.summary.longest
    return int(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(estimand.gamma)) if estimand.gamma else 0


class WeightSums(NamedTuple):
    """By influence term: its members, their deciding weights, and the largest log."""

    members: FloatArray
    weights: FloatArray
    largest_logs: Peak
    moments: Means  # Its log-weights are those of Σw and Σw².

    def summary(self) -> WeightSummary:
        log_sum, log_squares = self.moments.log_weight
        effective_sample_size = math.exp(2 * log_sum - log_squares) if log_sum > -np.inf else 0.0
        mean, influence = mean_and_influence(self.weights, self.members)
        logs = self.largest_logs.value
        largest = float(plain_weights(logs.max()))
        return WeightSummary(
            effective_sample_size,
            mean,
            influence,
            largest,
            _tail_index(logs),
            effective_count(self.weights),
        )


def weight_sums(part: Estimand, propensities: Propensities, clip: float | None) -> WeightSums:
    log, units = part.log, part.data.clusters
    deciding_rows = np.minimum(log.last_rows, log.first_rows + deciding_step(part))
    logs = log_weights(part, propensities, clip)[deciding_rows]
    largest = np.full(units.term_count, -np.inf)
    np.maximum.at(largest, units.term, logs)
    powers = np.concatenate([logs, 2 * logs])
    moments = Means.of(np.arange(2).repeat(len(log)), powers, np.zeros(len(powers)), 2)
    return WeightSums(
        units.sums(part.data.analysis_weights),
        units.sums(plain_weights(logs)),
        Peak(largest),
        moments,
    )


def _tail_index(logs: FloatArray) -> float:
    """Return Hill's estimate for the largest weights. Above 0.5 their variance looks infinite."""
    positive = logs[logs > -np.inf]
    top = int(min(len(positive) / 5, 3 * math.sqrt(len(positive))))
    if top < 5:
        return 0.0
    largest = np.sort(np.partition(positive, -top - 1)[-top - 1 :])
    # Weights that crowd under a ceiling have no tail, however widely the lesser ones spread. In a
    # real tail, the ten largest alone give under half the index only 3% of the time.
    wide, tip = (float(part[1:].mean() - part[0]) for part in (largest, largest[-11:]))
    return min(wide, 2 * tip)

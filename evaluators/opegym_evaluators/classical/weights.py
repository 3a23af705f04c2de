"""Importance weights over episodes of any lengths, without padding, underflow or overflow."""

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data.log import Log

# Far above any usable weight, and low enough that squares stay finite.
LARGEST_LOG_WEIGHT = 300.0


def running_sum(log: Log, values: FloatArray) -> FloatArray:
    """Return cumulative sums that restart with each episode."""
    restarting = values.copy()
    restarting[log.first_rows[1:]] -= np.add.reduceat(values, log.first_rows)[:-1]
    sums = np.cumsum(restarting)
    # Rounding leaks from one episode into the next, so each takes its own leak back out.
    return np.asarray(sums - (sums - values)[log.first_rows][log.episode])


def log_weights(log: Log, ratios: FloatArray) -> FloatArray:
    """Return ln w_t = ln(ρ_0 … ρ_t) for each row."""
    zero = ratios == 0
    logs = running_sum(log, np.log(np.where(zero, 1.0, np.minimum(ratios, 1e300))))
    if zero.any():
        logs[running_sum(log, zero.astype(np.float64)) > 0.5] = -np.inf
    return logs


def plain_weights(logs: FloatArray) -> FloatArray:
    return np.exp(np.minimum(logs, LARGEST_LOG_WEIGHT))

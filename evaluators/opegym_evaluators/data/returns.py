"""Sums along episodes, and the logger's own returns."""

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data.log import Log
from opegym_evaluators.data.dataset import Batch, Dataset
from opegym_evaluators.results.score import mean_and_influence


def logged_returns(data: Dataset, gamma: float) -> tuple[float, FloatArray]:
    """Return the mean return of the episodes that are known whole, and its influence terms."""
    return mean_and_influence(*data.cached_sum(_returns, gamma))


def _returns(batch: Batch, gamma: float) -> tuple[FloatArray, FloatArray]:
    weights = batch.analysis_weights
    if batch.is_censored:
        weights = weights * ~np.logical_or.reduceat(batch.incomplete, batch.log.first_rows)
    returns = batch.discounted_sums(batch.log.reward, gamma)
    return batch.clusters.sums(weights * returns), batch.clusters.sums(weights)


def running_sum(log: Log, values: FloatArray) -> FloatArray:
    """Return cumulative sums that restart with each episode."""
    restarting = values.copy()
    restarting[log.first_rows[1:]] -= np.add.reduceat(values, log.first_rows)[:-1]
    sums = np.cumsum(restarting)
    # Rounding leaks from one episode into the next, so each takes its own leak back out.
    return np.asarray(sums - (sums - values)[log.first_rows][log.episode])


def sum_to_go(log: Log, values: FloatArray) -> FloatArray:
    """Return each row's value plus those of its episode's later rows."""
    so_far = running_sum(log, values)
    return np.asarray(so_far[log.last_rows][log.episode] - so_far + values)

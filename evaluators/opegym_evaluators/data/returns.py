"""The logger's own returns."""

import numpy as np

from opegym_core.arrays import FloatArray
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

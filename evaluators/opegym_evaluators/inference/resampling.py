"""Running an estimator again on other counts of the same clusters."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.cores import on_cores
from opegym_core.errors import NotApplicableError
from opegym_core.progress import progress
from opegym_evaluators.data import Estimand
from opegym_evaluators.results import Interval

_BLOCKS = 20


def bootstrap(
    estimand: Estimand, statistic: Callable[[IntArray], Any], resamples: int
) -> FloatArray:
    """Return `statistic` of each resample, which is given as how often it draws each episode."""
    return np.array(on_cores(statistic, _draws(estimand, resamples), "Resampling", resamples))


def bootstrap_interval(estimand: Estimand, refit: Callable[[Estimand], float]) -> Interval:
    """Return the percentile interval of refits. They call the user's models, so they use no threads."""
    options = estimand.options
    estimand.data.require_whole("The bootstrap")
    draws = progress(_draws(estimand, options.resamples), "Resampling", options.resamples)
    values = np.array([_refitted(estimand, refit, counts) for counts in draws])
    return percentile_interval(values, options.level, estimand.returns.possible)


def jackknife(estimand: Estimand, refit: Callable[[Estimand], float]) -> FloatArray:
    """Return influence terms by block, from refits that leave out each. All targets share the blocks."""
    count = min(_BLOCKS, estimand.data.clusters.term_count)
    if count < 2:
        return np.zeros(count)
    block = estimand.data.clusters.blocks(count)
    kept = ((block != number).astype(np.int64) for number in range(count))
    values = np.array([_refitted(estimand, refit, x) for x in progress(kept, "Resampling", count)])
    return jackknife_terms(values)


def jackknife_terms(left_out: FloatArray) -> FloatArray:
    """Return influence terms from the values with each block left out. A missing one is infinite."""
    influence = (left_out.mean() - left_out) * math.sqrt(1 - 1 / len(left_out))
    return np.where(np.isnan(influence), math.inf, influence)


def percentile_interval(values: FloatArray, level: float, possible: Interval) -> Interval:
    """Return the values' central `level`, or all that is `possible` if a tail's worth are NaN."""
    tail = (1 - level) / 2
    if np.isnan(values).mean() > tail:
        return possible
    return Interval(*np.nanquantile(values, [tail, 1 - tail]).tolist())


def _draws(estimand: Estimand, resamples: int) -> Iterator[IntArray]:
    rng = np.random.default_rng(estimand.options.seed)
    return (estimand.data.clusters.resample(rng) for _ in range(resamples))


def _refitted(estimand: Estimand, refit: Callable[[Estimand], float], counts: IntArray) -> float:
    try:
        data = estimand.data.resampled(counts)
        return refit(Estimand(data, estimand.policy, estimand.options, estimand.target.kernel))
    except NotApplicableError:
        return math.nan

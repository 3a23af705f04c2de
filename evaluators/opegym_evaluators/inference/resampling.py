"""The bootstrap over sampling units."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.cores import on_cores
from opegym_core.progress import progress
from opegym_evaluators.data import Estimand
from opegym_evaluators.results import Interval


def bootstrap(
    estimand: Estimand, statistic: Callable[[IntArray], Any], resamples: int, refits: bool = False
) -> FloatArray:
    """Return `statistic` of each resample, which is given as how often it draws each episode.

    One that `refits` calls the user's policy and models, so it stays in the calling thread.
    """
    rng = np.random.default_rng(estimand.options.seed)
    draws = (estimand.data.clusters.resample(rng) for _ in range(resamples))
    if refits:
        return np.array(list(map(statistic, progress(draws, "Resampling", resamples))))
    return np.array(on_cores(statistic, draws, "Resampling", resamples))


def percentile_interval(values: FloatArray, level: float, possible: Interval) -> Interval:
    """A resample without a value counts as NaN. If a tail's worth have none, anything is `possible`."""
    tail = (1 - level) / 2
    if np.isnan(values).mean() > tail:
        return possible
    return Interval(*np.nanquantile(values, [tail, 1 - tail]).tolist())

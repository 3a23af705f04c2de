"""The bootstrap over sampling units."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_evaluators.results import Interval
from opegym_evaluators.sample import Question


def bootstrap(
    question: Question, statistic: Callable[[IntArray], Any], resamples: int
) -> FloatArray:
    """Return `statistic` of each resample, which is given as how often it draws each episode."""
    rng = np.random.default_rng(question.options.seed)
    return np.array([statistic(question.sample.units.resample(rng)) for _ in range(resamples)])


def percentile_interval(values: FloatArray, level: float, possible: Interval) -> Interval:
    """A resample without a value counts as NaN. If a tail's worth have none, anything is `possible`."""
    tail = (1 - level) / 2
    if np.isnan(values).mean() > tail:
        return possible
    return Interval(*np.nanquantile(values, [tail, 1 - tail]).tolist())

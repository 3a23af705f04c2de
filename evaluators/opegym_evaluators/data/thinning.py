"""A plain sample of the population from a weighted one, for tests that count rows."""

import dataclasses

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray
from opegym_core.data.log import Log

_NEGLIGIBLE_SHARE = 0.02


def thinned(log: Log) -> Log:
    """Return a log without weights that keeps each episode in proportion to its weight."""
    assert log.weight is not None
    return dataclasses.replace(log[kept_in_thinning(log.weight)], weight=None)


def kept_in_thinning(weight: FloatArray) -> BoolArray:
    """Return the episodes at even spaces of weight, so that the same log always gives the same ones."""
    passed = np.cumsum(np.append(0, np.minimum(weight / _ceiling(weight), 1)))
    return np.asarray(np.diff(np.floor(passed + 0.5)) > 0)


def _ceiling(weight: FloatArray) -> float:
    """Return the weight that is always kept. A few outliers must not cost all the other episodes."""
    largest_first = np.sort(weight)[::-1]
    cut_off = np.cumsum(largest_first) - largest_first * np.arange(1, len(weight) + 1)
    lowest = largest_first[cut_off <= _NEGLIGIBLE_SHARE * weight.sum()][-1]
    return float(lowest if lowest < largest_first[0] / 2 else largest_first[0])

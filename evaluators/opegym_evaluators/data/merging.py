"""Summaries of part of a log that add up to the summary of the whole."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, totals


def merged(a: Any, b: Any) -> Any:
    """Add two summaries: tuples item by item, lists end to end, and arrays padded with zeros."""
    if isinstance(a, tuple):
        return getattr(type(a), "_make", tuple)(map(merged, a, b))
    if isinstance(a, np.ndarray) and a.ndim and len(a) != len(b):
        short, total = (a, b.copy()) if len(a) < len(b) else (b, a.copy())
        total[: len(short)] += short
        return total
    return None if a is None else a + b


@dataclass(frozen=True)
class Peak:
    """The greatest value so far, in each place."""

    value: Any

    def __add__(self, other: Self) -> Self:
        return type(self)(np.maximum(self.value, other.value))


@dataclass(frozen=True)
class Means:
    """A weighted mean in each place. Total weights are logarithms, since they may overflow."""

    log_weight: FloatArray
    mean: FloatArray

    @classmethod
    def of(cls, group: IntArray, logs: FloatArray, values: FloatArray, size: int) -> Self:
        peak = np.full(size, -np.inf)
        np.maximum.at(peak, group, logs)
        scaled = share(logs, peak[group])
        sums = np.maximum(totals(group, scaled, size), 1)
        return cls(peak + np.log(sums), totals(group, scaled * values, size) / sums)

    def __add__(self, other: Self) -> Self:
        total = np.logaddexp(self.log_weight, other.log_weight)
        ours, theirs = (share(side.log_weight, total) * side.mean for side in (self, other))
        return type(self)(total, ours + theirs)


def share(logs: Array, log_total: Array | float) -> FloatArray:
    """Return exp(logs − log_total), and 0 where both weights are 0."""
    return np.asarray(np.exp(logs - np.where(np.isfinite(log_total), log_total, 0)))

"""Rows in numbered groups."""

import numpy as np
from scipy import sparse

from opegym_core.arrays import Array, FloatArray, IntArray, totals
from opegym_evaluators.data.count_table import combine


def indicator(place: IntArray, size: int) -> sparse.csc_array:
    """Return the matrix that sums items into their places."""
    items = len(place)
    return sparse.csc_array((np.ones(items), place, np.arange(items + 1)), shape=(size, items))


def examples(groups: IntArray) -> IntArray:
    """Return one position of each group, for groups numbered from 0."""
    example = np.zeros(groups.max(initial=-1) + 1, dtype=np.int64)
    example[groups] = np.arange(len(groups))
    return example


def common(column: IntArray, count: int) -> IntArray:
    """Number the commonest values from 0, and merge the rest into the last of `count` classes."""
    rank = np.argsort(-np.bincount(column), kind="stable").argsort()
    return np.asarray(np.minimum(rank, count - 1)[column])


def mid_ranks(values: Array, group: IntArray) -> FloatArray:
    """Return each value's quantile within its group. Equal values share theirs."""
    distinct = combine(group, values)
    counts, owner = np.bincount(distinct), group[examples(distinct)]
    sizes = totals(owner, counts, 0)
    below = np.cumsum(counts) - counts / 2 - (np.cumsum(sizes) - sizes)[owner]
    return np.asarray((below / sizes[owner])[distinct])

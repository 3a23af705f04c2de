"""Numbering and counting rows by combinations of keys, in a form that adds up across batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, renumber, totals

#: Of a column with more values, for a test with few degrees of freedom.
CLASSES = 4
_MOST_SPREADS = 1_000_000
_ROWS_AT_ONCE = 1 << 16


def _roomy(rows: int) -> int:
    """Return the most possible values for which counting the rows' keys beats sorting them."""
    return 4 * rows + 1024


def combine(*keys: Array) -> IntArray:
    """Return each row's number among the distinct combinations of keys, in sorted order."""
    combined, size = np.zeros(len(keys[0]), dtype=np.int64), 1
    roomy = _roomy(len(combined))
    for key in keys:
        low, high = key.min(initial=0), key.max(initial=0)
        if key.dtype.kind == "f" or int(high) - int(low) > roomy:
            key, low, high = np.unique(key, return_inverse=True)[1], 0, len(key)
        width = int(high) - int(low) + 1
        if size > 1 and size * width > roomy:
            distinct, combined = renumber(combined)
            size = len(distinct)
        combined *= width
        combined += key
        if low:
            combined -= low
        size *= width
    return renumber(combined)[1]


def places(known: IntArray, keys: IntArray) -> IntArray:
    """Return where each key stands among the sorted, non-negative keys `known`, which include it."""
    if len(known) and known[-1] < _roomy(len(keys)):
        table = np.zeros(known[-1] + 1, dtype=np.int64)
        table[known] = np.arange(len(known))
        return table[keys]
    return np.searchsorted(known, keys)


class _Grid(NamedTuple):
    """A place for every possible combination of keys, in sorted order.

    Rows find theirs by arithmetic alone, with none of the copies that numbering them needs.
    """

    lows: list[int]
    shape: list[int]

    @classmethod
    def around(cls, *sets: Sequence[Array]) -> "_Grid | None":
        """Return one that holds each set of keys, or None if it would be too large for the rows."""
        if any(key.dtype.kind not in "bi" for keys in sets for key in keys):
            return None
        columns = list(zip(*sets, strict=True))
        lows = [min(int(key.min(initial=0)) for key in column) for column in columns]
        highs = [max(int(key.max(initial=0)) for key in column) for column in columns]
        shape = [high - low + 1 for low, high in zip(lows, highs, strict=True)]
        rows = sum(map(len, columns[0]))
        return cls(lows, shape) if math.prod(shape) <= _roomy(rows) else None

    def places(self, keys: Sequence[Array]) -> IntArray:
        place = np.zeros(len(keys[0]), dtype=np.int64)
        for start in range(0, len(place), _ROWS_AT_ONCE):  # A block stays in the processor's cache.
            block = place[start : start + _ROWS_AT_ONCE]
            for key, low, width in zip(keys, self.lows, self.shape, strict=True):
                block *= width
                block += key[start : start + _ROWS_AT_ONCE]
                block -= low
        return place

    def keys_at(self, places: IntArray) -> list[IntArray]:
        offsets = np.unravel_index(places, self.shape)
        return [offset + low for offset, low in zip(offsets, self.lows, strict=True)]


@dataclass(frozen=True)
class CountTable:
    """Each combination of keys that occurs, in sorted order, with sums over its rows."""

    keys: tuple[Array, ...]
    sums: tuple[FloatArray, ...]

    @classmethod
    def of(cls, keys: Sequence[Array], *values: Array) -> Self:
        """Return the table of these rows. Its first sum counts them."""
        grid = _Grid.around(keys)
        if grid is None:
            return cls._grouped(keys, (np.ones(len(keys[0])), *values))
        place = grid.places(keys)
        counts = np.bincount(place)
        seen = np.flatnonzero(counts)
        sums = (counts[seen].astype(np.float64), *(totals(place, x, 0)[seen] for x in values))
        found = zip(grid.keys_at(seen), keys, strict=True)
        return cls(tuple(distinct.astype(key.dtype) for distinct, key in found), sums)

    @classmethod
    def _grouped(cls, keys: Sequence[Array], values: Sequence[Array]) -> Self:
        group = combine(*keys)
        example = np.zeros(group.max(initial=-1) + 1, dtype=np.int64)
        example[group] = np.arange(len(group))
        return cls(
            tuple(key[example] for key in keys),
            tuple(cls._reduced(group, column, len(example)) for column in values),
        )

    _reduced = staticmethod(totals)

    @property
    def counts(self) -> FloatArray:
        return self.sums[0]

    def __len__(self) -> int:
        return len(self.counts)

    def __add__(self, other: Self) -> Self:
        keys, sums = (
            [np.concatenate(pair) for pair in zip(ours, theirs, strict=True)]
            for ours, theirs in ((self.keys, other.keys), (self.sums, other.sums))
        )
        limits.check_table(
            "The counts over all shards",
            len(keys[0]) * (len(keys) + len(sums)),
            "Use 'wpdis' with recorded propensities, or fewer distinct observations.",
        )
        return self._grouped(keys, sums)

    def find(self, *keys: Array) -> IntArray:
        """Return the entry of each combination of keys, or -1 where there is none."""
        if (grid := _Grid.around(self.keys, keys)) is not None:
            entry = np.full(math.prod(grid.shape), -1)
            entry[grid.places(self.keys)] = np.arange(len(self))
            return entry[grid.places(keys)]
        group = combine(*map(np.concatenate, zip(self.keys, keys, strict=True)))
        entry = np.full(group.max(initial=0) + 1, -1)
        entry[group[: len(self)]] = np.arange(len(self))
        return entry[group[len(self) :]]


class Spreads(CountTable):
    """How far a value varies within each of the first million combinations of keys."""

    @classmethod
    def of(cls, keys: Sequence[Array], *values: Array) -> Self:
        return cls._grouped(keys, (values[0], -values[0]))

    @classmethod
    def _grouped(cls, keys: Sequence[Array], values: Sequence[Array]) -> Self:
        whole = super()._grouped(keys, values)
        return cls(*(tuple(x[:_MOST_SPREADS] for x in part) for part in (whole.keys, whole.sums)))

    @staticmethod
    def _reduced(groups: Array, values: Array, size: int) -> FloatArray:
        greatest = np.full(size, -np.inf)
        np.maximum.at(greatest, groups, values.astype(np.float64))
        return greatest

    @property
    def widest(self) -> float:
        return float((self.sums[0] + self.sums[1]).max(initial=0))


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
    """Return each value's rank by frequency, with the rarest merged into the last of `count` classes."""
    rank = np.argsort(-np.bincount(column), kind="stable").argsort()
    return np.asarray(np.minimum(rank, count - 1)[column])


def mid_ranks(values: Array, group: IntArray) -> FloatArray:
    """Return each value's quantile within its group. Equal values share theirs."""
    distinct = combine(group, values)
    counts, owner = np.bincount(distinct), group[examples(distinct)]
    sizes = totals(owner, counts, 0)
    below = np.cumsum(counts) - counts / 2 - (np.cumsum(sizes) - sizes)[owner]
    return np.asarray((below / sizes[owner])[distinct])

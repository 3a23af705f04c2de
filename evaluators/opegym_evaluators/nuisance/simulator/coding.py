"""A log's rows as a network sees them: real numbers, and labels."""

import numpy as np

from opegym_core.arrays import Array, IntArray
from opegym_core.data.spaces import Box, Finite, Space

_FEW_VALUES = 4  # A column of numbers with no more values, such as a flag, is a label.


class Coding:
    """Which columns are `real`, which are `labelled`, and the `values` that each of those takes.

    With `find_labels`, columns of numbers that take few values count as labels too.
    """

    def __init__(self, space: Space, rows: Array, *, find_labels: bool) -> None:
        matrix = as_matrix(rows)
        self.labelled: list[int] = []
        self.values: list[Array] = []
        for column, is_finite in enumerate(finite_columns(space)):
            values = np.unique(matrix[:, column])
            if is_finite or (find_labels and len(values) <= _FEW_VALUES):
                self.labelled.append(column)
                self.values.append(values)
        self.real = [column for column in range(space.width) if column not in self.labelled]
        self._centre, deviation = (
            matrix[:, self.real].mean(axis=0),
            matrix[:, self.real].std(axis=0),
        )
        self.scale = np.where(deviation > 0, deviation, 1.0)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.values))

    def standardised(self, rows: Array) -> Array:
        return np.asarray((as_matrix(rows)[:, self.real] - self._centre) / self.scale)

    def indicators(self, rows: Array) -> list[Array]:
        """Return each label as one column for each value. One that the log lacks is all zeros."""
        pairs = zip(self.labelled, self.values, strict=True)
        return [as_matrix(rows)[:, [column]] == values for column, values in pairs]

    def labels(self, rows: Array) -> IntArray:
        """Return each label's place among its values, or -1 if the log lacks it."""
        places = np.empty((len(rows), len(self.labelled)), dtype=np.int64)
        for column, matches in enumerate(self.indicators(rows)):
            places[:, column] = np.where(matches.any(axis=1), matches.argmax(axis=1), -1)
        return places

    def features(self, rows: Array) -> Array:
        return np.hstack([self.standardised(rows), *self.indicators(rows)], dtype=np.float32)


def as_matrix(rows: Array) -> Array:
    return (rows[:, None] if rows.ndim == 1 else rows).astype(np.float64, copy=False)


def finite_columns(space: Space) -> list[bool]:
    """Return whether the space declares each column to hold labels."""
    if isinstance(space, Finite | Box):
        return [isinstance(space, Finite)] * space.width
    return [is_finite for part in space.parts for is_finite in finite_columns(part)]

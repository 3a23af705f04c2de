"""The yes-or-no questions that a tree asks of a row, and how they read in words."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.data.labels import for_print
from opegym_core.data.spaces import Box
from opegym_core.policies.learned.schema import Column, Schema, column_values


class Features:
    """A batch of observations, each column of which can be read as numbers or as labels."""

    def __init__(self, schema: Schema, rows: Array, values: Sequence[Array] | None = None) -> None:
        self.schema, self._rows = schema, rows.reshape(len(rows), len(schema.columns))
        self.values = column_values(schema.observations, rows) if values is None else values
        self._numbers: dict[int, FloatArray] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def holds_numbers(self, column: int) -> bool:
        return self.schema.columns[column].holds_numbers

    def numbers(self, column: int) -> FloatArray:
        """Return the values themselves, so that a whole number need not have been in the log."""
        if column not in self._numbers:
            alone = Schema(Box(()), self.schema.actions, self.schema.columns[column].name)
            self._numbers[column] = alone.rows_for([self.values[column]])[:, 0]
        return self._numbers[column]

    def places(self, column: int) -> IntArray:
        """Return each row's place among the column's labels, or `UNSEEN`."""
        return self._rows[:, column].astype(np.int64)


class Below(NamedTuple):
    """Is the number below a threshold? `missing` is the answer for a row that has none."""

    column: int
    threshold: float
    missing: bool
    #: Whether the log had such rows. Otherwise they follow the majority.
    met_missing: bool = False

    def holds(self, features: Features, rows: IntArray) -> BoolArray:
        numbers = features.numbers(self.column)[rows]
        return np.asarray(np.where(np.isnan(numbers), self.missing, numbers < self.threshold))


class Among(NamedTuple):
    """Is the label at one of these places? For a label that the log never showed, it is not."""

    column: int
    places: tuple[int, ...]

    def holds(self, features: Features, rows: IntArray) -> BoolArray:
        return np.isin(features.places(self.column)[rows], self.places)


Test = Below | Among
Answer = tuple[Test, bool]


def in_words(answers: Sequence[Answer], schema: Schema) -> str:
    """Return what the answers say together, with one clause for each column."""
    by_column: dict[tuple[int, type], list[Answer]] = {}
    for test, answer in answers:
        by_column.setdefault((test.column, type(test)), []).append((test, answer))
    clauses = []
    for (place, kind), alike in by_column.items():
        column = schema.columns[place]
        clauses.append(_range(column.name, alike) if kind is Below else _labels(column, alike))
    return " and ".join(clauses) or "always"


def _range(name: str, answers: Sequence[Answer]) -> str:
    tests = [(test, answer) for test, answer in answers if isinstance(test, Below)]
    low = max((test.threshold for test, below in tests if not below), default=-math.inf)
    high = min((test.threshold for test, below in tests if below), default=math.inf)
    takes_missing = all(test.missing == answer for test, answer in tests)
    if low >= high:
        return f"{name} is missing"
    if low == -math.inf and high == math.inf:
        return f"{name} is not missing"
    if low == -math.inf:
        clause = f"{name} < {high:.15g}"
    else:
        clause = (
            f"{name} >= {low:.15g}" if high == math.inf else f"{low:.15g} <= {name} < {high:.15g}"
        )
    return f"({clause} or missing)" if takes_missing and tests[0][0].met_missing else clause


def _labels(column: Column, answers: Sequence[Answer]) -> str:
    assert column.labels is not None
    sets = [(set(test.places), answer) for test, answer in answers if isinstance(test, Among)]
    wanted = [places for places, answer in sets if answer]
    unwanted = {place for places, answer in sets if not answer for place in places}
    shown = sorted(set.intersection(*wanted) - unwanted if wanted else unwanted)
    labels = [str(for_print(column.labels[place])) for place in shown]
    listed = labels[0] if len(labels) == 1 else f"in {{{', '.join(labels)}}}"
    return f"{column.name} is {'' if wanted else 'not '}{listed}"

"""An observation as one of finitely many signals: some of its labels, and a cell for the rest."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data.labels import UNSEEN, for_print
from opegym_core.errors import listing
from opegym_core.policies.learned.schema import Lookup, Schema

_MOST_INDICATORS = 12  # A column with more labels counts by their order.
_MOST_NAMED = 10
_ANY = "(any)"
T = TypeVar("T")


@dataclass(frozen=True)
class Gauge:
    """Projects some columns linearly on a few scores, and gives the cell with the nearest centre."""

    columns: list[int]
    means: FloatArray  # By term.
    slopes: FloatArray  # By (term, score).
    centres: FloatArray  # By (cell, score).

    @classmethod
    def fitted(
        cls,
        schema: Schema,
        columns: list[int],
        rows: Array,
        scores: FloatArray,
        centres: FloatArray,
    ) -> Self:
        """Return the gauge that gives these scores on these rows."""
        terms = _terms(schema, columns, rows)
        means = np.nansum(terms, axis=0) / np.maximum((~np.isnan(terms)).sum(axis=0), 1)
        centred, middle = np.nan_to_num(terms - means), scores.mean(axis=0)
        sizes = np.where(centred.any(axis=0), centred.std(axis=0), 1) + 1e-300
        slopes = np.linalg.lstsq(centred / sizes, scores - middle, rcond=1e-9)[0]
        return cls(columns, means, slopes / sizes[:, None], centres - middle)

    def cells(self, schema: Schema, rows: Array) -> IntArray:
        scores = np.nan_to_num(_terms(schema, self.columns, rows) - self.means) @ self.slopes
        closeness = scores @ self.centres.T - (self.centres**2).sum(axis=1) / 2
        return np.asarray(closeness.argmax(axis=1))

    def in_words(self, schema: Schema) -> str:
        """Return a sentence on what the cells are, with their borders if they lie on one line."""
        columns = [schema.columns[column] for column in self.columns]
        names = [column.name for column in columns]
        are_numbers = all(column.labels is None for column in columns)
        slopes = self.slopes[::2, 0]  # Every other term says that a number is missing.
        is_one_score = self.slopes.shape[1] == 1 and slopes.any()
        if not (is_one_score and are_numbers and len(names) <= _MOST_NAMED):
            return f"The cells are regions of a linear projection of {listing(names)}."
        unit = np.abs(slopes).max()
        borders = (self.centres[1:, 0] + self.centres[:-1, 0]) / 2 + self.means[::2] @ slopes
        score = " ".join(f"{x:+.4g} {name}" for x, name in zip(slopes / unit, names, strict=True))
        starts = ", ".join(f"{border:.4g}" for border in borders / unit)
        return f"Cells 1 to {len(borders)} begin where {score} reaches {starts}."


def _terms(schema: Schema, columns: list[int], rows: Array) -> FloatArray:
    """Return indicators for a few labels, and for a number itself and whether it is missing."""
    terms = []
    for column in columns:
        labels, values = schema.columns[column].labels, rows[:, [column]]
        if labels is None:
            known = np.isfinite(values)
            terms += [np.where(known, values, np.nan), ~known]
        else:
            coded = values == np.arange(len(labels)) if len(labels) <= _MOST_INDICATORS else values
            terms.append(np.where(values == UNSEEN, np.nan, coded))
    return np.hstack(terms, dtype=np.float64)


@dataclass(frozen=True)
class Signals:
    """Signal `key * cells + cell` has the labels `keys[key]` in `columns`, and that cell.

    The signal after all those, numbered `count`, stands for any other labels.
    """

    schema: Schema
    columns: list[int]
    keys: IntArray  # By (key, column): the code of each label.
    gauge: Gauge | None = None

    @property
    def cells(self) -> int:
        return 1 if self.gauge is None else len(self.gauge.centres)

    @property
    def count(self) -> int:
        return len(self.keys) * self.cells

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.keys)

    def of(self, rows: Array) -> IntArray:
        """Return the signal of each observation, from rows by (row, column)."""
        key = self._lookup(rows[:, self.columns]) if self.columns else np.zeros(len(rows), np.int64)
        cell = 0 if self.gauge is None else self.gauge.cells(self.schema, rows)
        return np.where(key == UNSEEN, self.count, key * self.cells + cell)

    @property
    def names(self) -> list[str]:
        """The headings of the words that `runs` gives."""
        return [self.schema.names[x] for x in self.columns] + ["(cells)"] * bool(self.gauge)

    def runs(self, outcomes: Sequence[T]) -> Iterator[tuple[list[Any], T]]:
        """Yield the words for each run of cells with one outcome, or for all signals if they have."""
        if len(set(outcomes if self.columns else outcomes[:-1])) == 1:
            yield [_ANY] * len(self.names), outcomes[0]
            return
        labels = [self.schema.columns[column].labels or () for column in self.columns]
        for key, codes in enumerate(self.keys):
            words = [for_print(each[code]) for each, code in zip(labels, codes, strict=True)]
            own = outcomes[key * self.cells : (key + 1) * self.cells]
            for outcome, run in itertools.groupby(range(self.cells), own.__getitem__):
                cells = list(run)
                span = _ANY if len(cells) == self.cells else f"{cells[0]} to {cells[-1]}"
                yield words + [span] * bool(self.gauge), outcome
        if self.columns:
            yield ["(other)"] * len(labels) + [_ANY] * bool(self.gauge), outcomes[-1]

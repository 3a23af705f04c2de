"""An observation as one of finitely many signals: some of its labels, and a cell for the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data.labels import UNSEEN, for_print
from opegym_core.data.lazy import pd
from opegym_core.errors import listing
from opegym_core.policies.learned.schema import Schema

_MOST_INDICATORS = 12  # A column with more labels counts by their order.
_MOST_NAMED = 10
_ANY = "(any)"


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
        if (
            self.slopes.shape[1] > 1
            or not are_numbers
            or len(names) > _MOST_NAMED
            or not slopes.any()
        ):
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
        labels, values = schema.columns[column].labels, rows.reshape(len(rows), -1)[:, [column]]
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
    def _index(self) -> "pd.MultiIndex":
        return _as_index(self.keys)

    def of(self, rows: Array) -> IntArray:
        """Return the signal of each of a log's observation rows."""
        key = np.zeros(len(rows), dtype=np.int64)
        if self.columns:
            labels = rows.reshape(len(rows), -1)[:, self.columns].astype(np.int64)
            key = self._index.get_indexer(_as_index(labels))
        cell = 0 if self.gauge is None else self.gauge.cells(self.schema, rows)
        return np.where(key < 0, self.count, key * self.cells + cell)

    def in_words(self, first: IntArray, last: IntArray) -> dict[str, list[Any]]:
        """Return columns that describe runs of signals. A run has one key, or else all."""
        key, is_all = first // self.cells, first // self.cells != last // self.cells
        words: dict[str, list[Any]] = {}
        for column, codes in zip(self.columns, self.keys.T, strict=True):
            name, labels = self.schema.columns[column]
            assert labels is not None
            named = [*(for_print(labels[code]) for code in codes), "(other)", _ANY]
            words[name] = [named[number] for number in np.where(is_all, -1, key)]
        if self.gauge is not None:
            lows = first % self.cells
            highs = np.where(last == self.count, self.cells - 1, last % self.cells)
            words["(cells)"] = [
                _ANY if high - low + 1 == self.cells else f"{low} to {high}"
                for low, high in zip(lows, highs, strict=True)
            ]
        return words

    def contents(self) -> dict[str, Any]:
        gauge = self.gauge and {
            name: np.asarray(x).tolist() for name, x in vars(self.gauge).items()
        }
        return {"columns": self.columns, "keys": self.keys.tolist(), "gauge": gauge}

    @classmethod
    def from_contents(cls, schema: Schema, contents: Mapping[str, Any]) -> Self:
        gauge, held = None, contents["gauge"]
        if held is not None:
            tables = (np.array(held[name], np.float64) for name in ("means", "slopes", "centres"))
            gauge = Gauge(list(held["columns"]), *tables)
        signals = cls(
            schema, list(contents["columns"]), np.array(contents["keys"], np.int64), gauge
        )
        # Tables that do not match the schema fail here, and not when the policy first acts.
        signals.in_words(np.arange(signals.count), np.arange(signals.count))
        signals.of(np.zeros((1, len(schema.columns))))
        return signals


def _as_index(labels: IntArray) -> "pd.MultiIndex":
    return pd.MultiIndex.from_arrays(list(labels.T))

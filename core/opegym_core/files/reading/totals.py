"""Rows that sum up other rows, which spreadsheets and reports add to a table."""

import math
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.errors import OpegymError
from opegym_core.files.reading import numerals
from opegym_core.files.reading.table import Table, characters, is_text

_WORDS = (
    r"^(\S+ )?((sub)?total[es]?|sum|\w*summe|gesamt\w*|mean|average|avg|mittelwert):?( \S+)?$|^all$"
)
_EDGE_ROWS, _LABEL_COLUMNS, _MANY_ROWS = 5, 2, 20
_PROBLEM = "That row sums up the others, and is no step. Remove it."


def refuse_totals(table: Table, name: str, reward: FloatArray) -> None:
    """Refuse a row whose reward is the sum of other rows', or by its label their mean or extreme."""
    count = len(reward)
    ends = [(row, reward[:row]) for row in range(max(count - _EDGE_ROWS, 2), count)]
    for row, others in [*ends, (0, reward[1:])] if ends else ():
        if np.count_nonzero(others) < 2:
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            total, low, high = others.sum(), others.min(), others.max()
        is_sum = np.isclose(reward[row], total, rtol=1e-3, atol=0)
        # A reward may equal the sum by chance, but hardly one far beyond all of many others.
        stands_out = len(others) >= _MANY_ROWS and abs(reward[row]) / 3 > max(high, -low)
        is_mean = np.isclose(reward[row], total / len(others), rtol=1e-3, atol=0.005)
        is_mean &= reward[row] not in others
        is_unnamed = is_sum and len(others) >= 5 and _lone_label(table, row, "^$")
        is_extreme = reward[row] in (low, high) and _lone_label(table, row, r"^(min|max)(imum)?:?$")
        if (
            is_unnamed
            or is_extreme
            or (is_sum and stands_out)
            or ((is_sum or is_mean) and _is_labelled(table.data, row))
        ):
            table.refuse(name, np.arange(count) == row, _PROBLEM)
    for place, column in enumerate(table.data.columns[:_LABEL_COLUMNS]):
        if is_text(column):
            cells = Table(table.data.select([place])).column(table.data.column_names[place])
            table.refuse(name, _subtotals(cells, reward), _PROBLEM)


class RunningTotal:
    """Finds a grand total in a table that is read in parts, where one part has no total of its own.

    The sum of so many rows stands out from them all, so the two largest rewards tell.
    """

    def __init__(self) -> None:
        self._rows, self._sum = 0, 0.0
        self._largest: list[tuple[float, float, int]] = []

    def add(self, reward: FloatArray, table_row: IntArray | None) -> None:
        sizes = np.abs(reward)
        for step in np.argpartition(sizes, -min(2, len(sizes)))[-2:]:
            row = self._rows + int(step if table_row is None else table_row[step])
            self._largest.append((float(sizes[step]), float(reward[step]), row))
        self._largest = sorted(self._largest)[-2:]
        with np.errstate(over="ignore", invalid="ignore"):
            self._rows, self._sum = self._rows + len(reward), self._sum + float(reward.sum())

    def refuse(self, name: str, where: Callable[[int], str]) -> None:
        (second, _, _), (size, value, row) = self._largest
        at_an_edge = self._rows > _MANY_ROWS and (row == 0 or row >= self._rows - _EDGE_ROWS)
        is_sum = math.isclose(value, self._sum - value, rel_tol=1e-3)
        if at_an_edge and is_sum and size / 3 > second:
            raise OpegymError(f"Column {name!r}, {where(row)}, has {value!r}. {_PROBLEM}")


def _is_labelled(data: pa.Table, row: int) -> bool:
    """Return whether the row has a word such as Total, which no other row has in that column."""
    return any(
        numerals.matches(column.slice(row, 1).combine_chunks(), _WORDS)[0]
        and pc.sum(pc.equal(column, column[row])).as_py() == 1
        for column in data.columns
        if is_text(column)
    )


def _lone_label(table: Table, row: int, pattern: str) -> bool:
    """Return whether the row's first cell has the pattern, below ids that all have digits."""
    column = table.data.column(0)
    if not row or not is_text(column):
        return False
    if not re.search(pattern, column[row].as_py() or "", re.IGNORECASE):
        return False
    return bool(numerals.matches(column.slice(0, row).combine_chunks(), r"\d").all())


def _subtotals(cells: pa.Array, reward: FloatArray) -> BoolArray:
    """Return the rows that are labelled as totals, if most do sum up the rows since the last."""
    found = np.zeros(len(reward), dtype=bool)
    text = characters(cells)
    if text.max(initial=0) >= ord("T") and re.search(rb"otal|OTAL|umme", text.data):
        rows = np.flatnonzero(numerals.matches(cells, _WORDS))
        running = np.append(0, np.cumsum(reward))
        starts = np.append(0, rows + 1)[:-1]
        fits = np.isclose(reward[rows], running[rows] - running[starts], rtol=1e-3, atol=0)
        fits &= (reward[rows] != 0) & (rows - starts > 1)
        found[rows[fits]] = fits.sum() > max(1, len(rows) / 2)
    return found

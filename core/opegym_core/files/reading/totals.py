"""Rows that sum up other rows, which spreadsheets and reports add to a table."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import Array, BoolArray, FloatArray
from opegym_core.files.reading.numerals import matches
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.types import is_missing, is_text, plain

_WORDS = (
    r"^(\S+ )?((sub)?total[es]?|sum|\w*summe|gesamt\w*|mean|average|avg|mittelwert):?( \S+)?$|^all$"
)
_EXTREMES = r"^(min|max)(imum)?:?$"
_EDGE_ROWS, _MANY_ROWS = 5, 20
_PROBLEM = "That row sums up the others, and is no step. Remove it."


class Earlier(NamedTuple):
    """The rewards in the parts of a table before this one."""

    total: float = 0.0
    largest: float = 0.0


@np.errstate(over="ignore", invalid="ignore")
def refuse_totals(table: Table, name: str, reward: FloatArray, earlier: Earlier) -> Earlier:
    """Return `earlier` with this part, unless a row at an edge sums up others. Subtotals end so too."""
    reward = np.where(np.isfinite(reward), reward, 0)
    count, sizes = len(reward), np.abs(reward)
    edges = np.unique([0, *range(max(count - _EDGE_ROWS, 0), count)])
    inner = sizes[1:-_EDGE_ROWS].max(initial=earlier.largest)
    for row in edges[sizes[edges] > inner] if table.first_row + count > _MANY_ROWS else ():
        others = slice(row) if row or table.first_row else slice(1, None)
        # A reward may equal the sum by chance, but hardly one far beyond all of many others.
        stands_out = sizes[row] / 3 > sizes[others].max(initial=earlier.largest)
        if stands_out and _equal(reward[row], earlier.total + reward[others].sum()):
            table.refuse(name, np.arange(count) == row, _PROBLEM)
    for place, column in enumerate(table.data.columns):
        if is_text(column) and _labelled(plain(column[edges[-_EDGE_ROWS:][0] :]), column[0], place):
            table.refuse(name, _summaries(plain(column), reward, place == 0), _PROBLEM)
    return Earlier(earlier.total + reward.sum(), sizes[edges].max(initial=inner))


def refuse_last_if_named(table: Table, name: str, may_be: BoolArray) -> None:
    """Refuse a last row that `may_be` a summary, if a word such as Total names it."""
    if is_text(cells := table.column(name)):
        is_last = np.arange(len(cells)) == len(cells) - 1
        problem = "That row seems to sum up the others. Remove it, or else move it up."
        table.refuse(name, is_last & may_be & matches(cells, _WORDS), problem)


def _labelled(last: pa.Array, first: pa.Scalar, place: int) -> bool:
    cells = pa.concat_arrays([last, pa.array([first], last.type)])
    return bool(matches(cells, f"{_WORDS}|{_EXTREMES}").any() or (cells.null_count and not place))


def _summaries(cells: pa.Array, reward: FloatArray, is_first: bool) -> BoolArray:
    """Return the rows with a word such as Total, whose rewards are what such a row would hold."""
    worded = matches(cells, _WORDS)
    # Among ids, which have digits, Min or no label at all marks such a row too.
    extreme, unnamed = matches(cells, _EXTREMES), is_missing(cells)
    if not (is_first and (matches(cells, r"\d") | worded | extreme | unnamed).all()):
        extreme = unnamed = np.zeros(len(cells), dtype=bool)
    is_step = ~(worded | extreme | unnamed)
    steps = reward[is_step]
    if np.count_nonzero(steps) < 2:
        return np.zeros(len(cells), dtype=bool)
    counts = pc.value_counts(cells)
    is_lone = np.asarray(pc.is_in(cells, counts.field(0).filter(pc.equal(counts.field(1), 1))))
    is_mean = np.isclose(reward, steps.mean(), rtol=1e-3, atol=0.005) & ~np.isin(reward, steps)
    found = worded & is_mean | extreme & np.isin(reward, [steps.min(), steps.max()])
    found |= (worded | unnamed & (len(steps) >= _EDGE_ROWS)) & _equal(reward, steps.sum())
    rows = np.flatnonzero(worded)
    running, starts = np.append(0, np.cumsum(reward)), np.append(0, rows + 1)[:-1]
    fits = _equal(reward[rows], running[rows] - running[starts]) & (rows - starts > 1)
    is_outside = np.isin(np.cumsum(is_step), [0, len(steps)])  # Above or below all steps.
    found &= is_lone & is_outside
    found[rows[fits]] |= fits.sum() > max(1, len(rows) / 2)
    return np.asarray(found)


def _equal(reward: Array, total: Array | float) -> BoolArray:
    return np.asarray(np.isclose(reward, total, rtol=1e-3, atol=0) & (reward != 0))

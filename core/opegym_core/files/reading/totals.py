"""Rows that sum up other rows, which spreadsheets and reports add to a table."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import FloatArray
from opegym_core.files.reading import numerals
from opegym_core.files.reading.table import Table, is_text

_WORDS = r"\b((sub)?totals?|totale|sum|summe|gesamt\w*|mean|average|avg|mittelwert|all)\b"
_EDGE_ROWS = 3
_PROBLEM = "That row sums up the others, and is no step. Remove it."


def refuse_totals(table: Table, name: str, reward: FloatArray) -> None:
    """Refuse a row at either end whose reward is the others' sum, or by its label their mean."""
    count = len(reward)
    ends = [(row, reward[:row]) for row in range(max(count - _EDGE_ROWS, 2), count)]
    for row, others in [*ends, (0, reward[1:])] if ends else ():
        if np.count_nonzero(others) < 2:
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            total, largest = others.sum(), np.abs(others).max()
        is_sum = np.isclose(reward[row], total, rtol=1e-3, atol=0)
        # A reward may equal the sum by chance, but hardly one far beyond all of many others.
        stands_out = len(others) >= 20 and abs(reward[row]) / 3 > largest
        is_mean = np.isclose(reward[row], total / len(others), rtol=1e-3, atol=0.005)
        is_mean &= reward[row] not in others
        if (is_sum and stands_out) or ((is_sum or is_mean) and _is_labelled(table.data, row)):
            table.refuse(name, np.arange(count) == row, _PROBLEM)


def _is_labelled(data: pa.Table, row: int) -> bool:
    """Return whether the row's first text is a word such as Total, which no other row has there."""
    for column in data.columns:
        if is_text(column) and column[row].is_valid:
            is_word = numerals.matches(column.slice(row, 1).combine_chunks(), _WORDS)[0]
            return bool(is_word and pc.sum(pc.equal(column, column[row])).as_py() == 1)
    return False

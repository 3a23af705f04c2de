"""Matching a log's rows to those of the user's table."""

import numpy as np

from opegym_core.arrays import BoolArray, IntArray
from opegym_core.data.log import Log, source_rows


def table_rows(log: Log) -> IntArray:
    """Return each row's position in the user's table. A collected log is its own table."""
    if log.table_row is not None:
        return log.table_row
    return source_rows(log) if log.info.from_table else np.arange(log.steps)


def table_ranks(log: Log) -> IntArray:
    """Return each row's rank once the log's rows are put in the table's order."""
    ranks = np.empty(log.steps, dtype=np.int64)
    ranks[np.argsort(table_rows(log), kind="stable")] = np.arange(log.steps)
    return ranks


def first_in_table(log: Log, flagged: BoolArray) -> tuple[int, str]:
    """Return the flagged row of the log that comes first in the table, and its name there."""
    rows, positions = np.flatnonzero(flagged), table_rows(log)
    row = int(rows[positions[rows].argmin()])
    return row, f"row {positions[row]} (from 0)"

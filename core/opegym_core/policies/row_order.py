"""Matching a log's rows to those of the user's table, and to those of the log's slices."""

import numpy as np

from opegym_core.arrays import BoolArray, IntArray
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Situations

ONLY_ON_ROWS = (
    "A target given as columns is known only on the log's rows. Use 'dr', 'wdr' or 'fqe'."
)


def source_rows(log: Log) -> IntArray:
    """Return each row's number in the log that this one was sliced from."""
    return np.arange(log.steps) if log.source_row is None else log.source_row


def table_rows(log: Log) -> IntArray:
    """Return each row's position in the user's table. A collected log is its own table."""
    if log.table_row is not None:
        return log.table_row
    return source_rows(log) if log.info.from_table else np.arange(log.steps)


def table_ranks(log: Log) -> IntArray:
    """Return each row's place once the log's rows are put in the table's order."""
    ranks = np.empty(log.steps, dtype=np.int64)
    ranks[np.argsort(table_rows(log), kind="stable")] = np.arange(log.steps)
    return ranks


def first_in_table(log: Log, flagged: BoolArray) -> tuple[int, str]:
    """Return the flagged row of the log that comes first in the table, and its name there."""
    rows, positions = np.flatnonzero(flagged), table_rows(log)
    row = int(rows[positions[rows].argmin()])
    return row, f"row {positions[row]} (from 0)"


class RowFinder:
    """Finds rows of one log again after evaluators have sliced or resampled it."""

    def __init__(self, log: Log) -> None:
        sources = source_rows(log)
        # The last entry stays -1, and stands for every later row.
        self._row_of = np.full(sources.max(initial=0) + 2, -1)
        self._row_of[sources] = np.arange(log.steps)
        self._action = log.action

    def rows(self, situations: Situations) -> IntArray:
        """Return the first log's row for each situation."""
        if situations.logged is None:
            raise NotApplicableError(ONLY_ON_ROWS)
        log, rows = situations.logged
        sources = rows if log.source_row is None else log.source_row[rows]
        found = self._row_of.take(sources, mode="clip")
        # Another log's rows have numbers too, but not the same actions.
        if (found < 0).any() or not np.array_equal(self._action[found], log.action[rows]):
            raise NotApplicableError(ONLY_ON_ROWS)
        return found

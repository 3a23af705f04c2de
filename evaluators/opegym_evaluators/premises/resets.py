"""Finding a time limit that no flag marks, at which a table's rows jump back to the starts."""

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, totals
from opegym_core.data.log import Log
from opegym_evaluators.data import LEVEL, Batch, cached

_CLASSES = 16  # Of a column's values.


@cached
def unflagged_time_limit(data: Batch) -> int | None:
    """Return the length at whose multiples the episodes start afresh, if there is one.

    The evidence for a length is the likelihood ratio that the observations at its multiples are
    drawn as starts are, and not from the row before. Without resets, that ratio has a mean of 1.
    """
    log = data.log
    columns = log.observation.reshape(log.steps, -1).T
    by_step = np.mean([_log_ratios(log, _classes(column)) for column in columns], axis=0)
    evidence = np.array([by_step[length::length].sum() for length in range(2, len(by_step))])
    if not len(evidence) or evidence.max() < np.log(len(evidence) / LEVEL):
        return None
    return int(evidence.argmax()) + 2


def _classes(column: Array) -> IntArray:
    """Return each value's number among a few, or else its quantile's."""
    values, number, counts = np.unique(column, return_inverse=True, return_counts=True)
    if len(values) <= _CLASSES:
        return number
    return np.asarray(((np.cumsum(counts) - counts) * _CLASSES // len(column))[number])


def _log_ratios(log: Log, value: IntArray) -> FloatArray:
    """Return each step's sum of log P(value | a start) − log P(value | the value before)."""
    rows = np.flatnonzero(log.step > 0)
    before, now = value[rows - 1], value[rows]
    starts = np.bincount(value[log.first_rows], minlength=_CLASSES) + 1 / _CLASSES
    pair = before * _CLASSES + now
    moves = np.bincount(pair)[pair] / np.bincount(before)[before]
    return totals(log.step[rows], np.log(starts[now] / starts.sum() / moves), 0)

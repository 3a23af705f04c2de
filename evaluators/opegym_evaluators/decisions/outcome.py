"""Another column of the log as the outcome, in place of the reward."""

from dataclasses import replace

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray
from opegym_core.data.columns import find_column
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, unknown
from opegym_core.policies.row_order import table_rows


def with_outcome(log: Log, column: object) -> Log:
    """Return the log with `column` as its reward. The old reward's range and delays do not apply."""
    if not isinstance(column, str):
        raise OpegymError(f"An outcome must be the name of a column; found {column!r}.")
    names = [log.info.outcome, *extra_columns(log)]
    name = find_column(list(dict.fromkeys(names)), column)
    if name is None:
        raise unknown("outcome column", column, names)
    if name == log.info.outcome:
        return log
    values = _numbers(log, name)
    pending = np.zeros(log.steps, dtype=bool)
    if log.pending is not None:
        pending = np.isnan(values) & log.pending
    _refuse(log, name, values, ~np.isfinite(values) & ~pending)
    return replace(
        log,
        info=replace(log.info, outcome=name, reward_range=None),
        reward=np.where(pending, 0.0, values),
        pending=pending if pending.any() else None,
    )


def extra_columns(log: Log) -> list[str]:
    return [] if log.extras is None else list(log.extras.column_names)


def _numbers(log: Log, name: str) -> FloatArray:
    from opegym_core.files.reading.table import Table
    from opegym_core.files.reading.values import floats

    assert log.extras is not None
    try:
        return floats(Table(log.extras), name)
    except OpegymError as error:
        raise OpegymError(
            f"Column {name!r} cannot be an outcome, which needs numbers, or yes and no."
        ) from error


def _refuse(log: Log, name: str, values: FloatArray, wrong: BoolArray) -> None:
    """Name the first wrong row as the user's table numbers it."""
    if not wrong.any():
        return
    rows = table_rows(log)[wrong]
    value = float(values[wrong][rows.argmin()])
    others = f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""
    raise OpegymError(
        f"Column {name!r}, row {rows.min()} (from 0){others}, has "
        f"{'no value' if np.isnan(value) else value}. An outcome needs a finite number in every "
        "row that is not pending."
    )

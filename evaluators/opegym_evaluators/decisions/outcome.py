"""Another column of the log as the outcome, in place of the reward."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray
from opegym_core.data.columns import find_column
from opegym_core.data.log import Log, is_blank_before_the_end
from opegym_core.errors import OpegymError, unknown
from opegym_core.policies.replay import table_rows
from opegym_evaluators.data import Dataset
from opegym_evaluators.data.outcomes import with_outcomes_marked


def outcome_name(log: Log, column: object) -> str:
    """Return the log's own spelling of a column that can be an outcome, or raise."""
    if not isinstance(column, str):
        raise OpegymError(f"An outcome must be the name of a column; found {column!r}.")
    names = [log.info.outcome, *extra_columns(log)]
    name = find_column(list(dict.fromkeys(names)), column)
    if name is None:
        raise unknown("outcome column", column, names)
    return name


def for_outcome(data: Dataset, name: str, outcomes: Collection[str]) -> Dataset:
    """Return the dataset with this column as its reward. People may leave for any of the `outcomes`."""
    rows = data.subsample.log
    is_other = name != rows.info.outcome
    is_final = is_other and is_blank_before_the_end(np.isnan(_numbers(rows, name)), rows)
    return data.transformed(partial(_with_outcome, name, outcomes, is_final))


def _with_outcome(name: str, outcomes: Collection[str], is_final: bool, log: Log) -> Log:
    """Return the log with another reward, to which the old one's range and delays do not apply."""
    log = with_outcomes_marked(log, outcomes)
    if name == log.info.outcome:
        return log
    values = _numbers(log, name)
    values = np.where(is_final & np.isnan(values) & ~log.concludes, 0.0, values)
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
    """Raise if a row is wrong, and name the first as the user's table numbers it."""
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

"""A table that describes the actions, as numbers in the order of the action space."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from opegym_core import limits
from opegym_core.arrays import Array
from opegym_core.data.columns import column_values, named_columns
from opegym_core.data.labels import UNSEEN, places
from opegym_core.data.log import ActionFeatures, LogInfo
from opegym_core.data.spaces import Finite, Space, in_seconds
from opegym_core.errors import OpegymError, listing
from opegym_core.files.reading import features, labels, numerals, totals, types
from opegym_core.files.reading.declarations import Declarations
from opegym_core.files.reading.sources import open_file, open_table
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat

_INDEX = "(index)"
_NEVER_TAKEN = "Actions that have features but were never taken join the others."
_FEWER = "Give action_features fewer columns, or text with fewer labels."


def read_features(
    declared: Declarations, space: Space, name: str, notes: list[str]
) -> tuple[Finite, ActionFeatures]:
    """Return the actions, with those that only the table has, and their features.

    `name` is that of the log's column of actions. `notes` gains those on how the table was read.
    """
    if not isinstance(space, Finite):
        raise OpegymError(
            f"action_features describes single labels, but the action is {space}. "
            "If its numbers are labels, list them with actions=."
        )
    try:
        table = _open(declared, name)
        key = _key(table, space, name)
        table.refuse(key, types.is_missing(table.column(key)), "Every row needs its action.")
        items = _items(table, key)
        if declared.actions is None:
            is_new = places(space.labels, items) == UNSEEN
            totals.refuse_last_if_named(table, key, is_new)
            space = features.widened(key, space, items)
            notes += [_NEVER_TAKEN] * bool(is_new.any())
        found = places(space.labels, items)
        twice = pd.Series(found).duplicated().to_numpy() & (found != UNSEEN)
        table.refuse(key, twice, "An earlier row describes that action.")
        rows = places(found.tolist(), np.arange(len(space.labels)))
        refuse_undescribed(space, rows == UNSEEN)
        if declared.actions is None:
            table.refuse(key, found == UNSEEN, f"The log's actions are like {space.labels[0]!r}.")
        described = _encoded(table, key, rows)
    except OpegymError as error:
        raise OpegymError(f"In action_features: {error}") from error
    notes += [f"In action_features: {note}" for note in table.notes]
    return space, described


def carried_over(stored: LogInfo, space: Space) -> ActionFeatures | None:
    """Return a saved log's features, for actions that may have been declared anew."""
    known, old = stored.action_features, stored.action_space
    if known is None or not isinstance(space, Finite) or not isinstance(old, Finite):
        return None
    rows = places(old.labels, list(space.labels))
    refuse_undescribed(space, rows == UNSEEN)
    return ActionFeatures(known.names, known.values[rows])


def refuse_undescribed(space: Finite, lacking: Array) -> None:
    if lacking.any():
        actions = listing((space.labels[place] for place in np.flatnonzero(lacking).tolist()), 8)
        raise OpegymError(
            f"Every action needs a row of features, and there is none for {actions}. "
            "The row's cells may be empty."
        )


def _open(declared: Declarations, name: str) -> Table:
    """Return the table. A pandas index becomes its first column."""
    source, text = declared.action_features, TextFormat(declared.encoding, declared.decimal)
    if isinstance(source, str | os.PathLike):
        source = open_file(Path(source).expanduser(), [name], text)
        if source.data.schema.pandas_metadata:
            source = source.data.to_pandas()
    if isinstance(source, pd.Series):
        source = source.to_frame()
    if isinstance(source, pd.DataFrame):
        if source.index.nlevels > 1:
            raise OpegymError("The index must have one level, which holds the actions.")
        key = source.index.name or _INDEX
        source = source.reset_index(drop=key in source, names=[key])
    elif not isinstance(source, dict | Table) and not hasattr(source, "__arrow_c_stream__"):
        raise OpegymError(f"Expected a data frame or a file; found {type(source).__name__}.")
    table = open_table(source, [], text)
    for fault in table.faults.values():
        raise OpegymError(fault)
    if not len(table.data):
        raise OpegymError("The table has no rows.")
    return table


def _key(table: Table, space: Finite, name: str) -> str:
    """Return the column of labels, which is named like the log's or else is the first."""
    first, *others = table.data.column_names
    if named := table.find(name) or table.find("action"):
        return named
    if first == _INDEX and _items(table, first) == list(range(len(table.data))):
        # Row numbers fit numbered actions by chance, so a column that fits too may be the key.
        for other in others:
            column = table.column(other)
            is_id = types.is_text(column) or types.is_whole(column)
            found = places(space.labels, _items(table, other)) if is_id else np.array([])
            if np.array_equal(np.sort(found[found != UNSEEN]), np.arange(len(space.labels))):
                raise OpegymError(
                    f"The index only numbers the rows, and column {other!r} may hold the actions. "
                    f"If so, call set_index({other!r}), and if not, rename_axis({name!r})."
                )
    return str(first)


def _items(table: Table, name: str) -> list[Any]:
    column = table.column(name)
    if pa.types.is_nested(column.type):
        raise OpegymError(f"Column {name!r} must hold the actions' labels; found {column.type}.")
    return list((labels.tidy(column) if types.is_text(column) else column).to_pylist())


def _encoded(table: Table, key: str, rows: Array) -> ActionFeatures:
    """Return some rows of the other columns as numbers."""
    found: dict[str, Array] = {}
    for name in (name for name in table.data.column_names if name not in (key, _INDEX)):
        space = in_seconds(given := features.space_of(table, [name], "feature", None))
        cells = column_values(space, features.rows_in(given, table, [name], "feature")[rows])
        is_category = pa.types.is_dictionary(table.data[name].type)
        for (column, _), values in zip(named_columns(space, name), cells, strict=True):
            is_text = is_category or values.dtype.kind == "U"
            if numbers := (_one_hot if is_text else _filled)(column, values):
                found |= numbers
            else:
                _leave_out(table, name)
    if not found:
        raise OpegymError("No column holds numbers, or text that two actions share.")
    if len(found) > limits.FEATURES:
        raise limits.too_many("features", len(found), limits.FEATURES, _FEWER)
    if (entries := len(found) * len(rows)) > limits.ACTION_FEATURES:
        raise limits.too_many("entries", entries, limits.ACTION_FEATURES, _FEWER)
    return ActionFeatures(tuple(found), np.column_stack(list(found.values())))


def _leave_out(table: Table, name: str) -> None:
    """Note a column that tells nothing, unless it is numbers with a slip among them."""
    if types.is_text(cells := table.column(name)):
        are_numbers, is_filled = numerals.look_numeric(cells), ~types.is_missing(cells)
        if 2 * are_numbers.sum() > len(cells):
            table.refuse(name, is_filled & ~are_numbers, "Expected a number, as in the other rows.")
    table.notes.append(f"Column {name!r} is left out, since no two actions share a value in it.")


def _one_hot(name: str, values: Array) -> dict[str, Array]:
    """Return a flag for each label, or nothing for text such as a title, which no actions share."""
    codes, known = pd.factorize(values, sort=True, use_na_sentinel=False)
    if len(known) == len(values):
        return {}
    if len(known) > limits.FEATURES:
        raise limits.too_many(f"labels in {name!r}", len(known), limits.FEATURES, _FEWER)
    return {f"{name}={label}": codes == code for code, label in enumerate(known.tolist())}


def _filled(name: str, values: Array) -> dict[str, Array]:
    """Return numbers with their mean in each gap, and a flag for the gaps if there are any."""
    numbers = values.astype(np.float64)
    if np.isinf(numbers).any():
        raise OpegymError(f"Column {name!r} has an infinite value.")
    if not (gaps := np.isnan(numbers)).any():
        return {name: numbers}
    if gaps.all():
        return {}
    return {name: np.where(gaps, numbers[~gaps].mean(), numbers), f"{name} is missing": gaps}

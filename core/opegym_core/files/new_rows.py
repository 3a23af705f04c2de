"""The rows that a learned policy is asked to act on, read as `read_log` reads a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data.columns import find_column
from opegym_core.data.labels import UNSEEN, places
from opegym_core.data.spaces import Product, Space
from opegym_core.errors import OpegymError, listing, unknown
from opegym_core.files.reading import masks
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat
from opegym_core.policies.learned.schema import Features, Schema


class NewRows:
    """A user's rows as a `frame`, and what they say in a schema's terms."""

    def __init__(self, rows: Any, schema: Schema) -> None:
        try:
            self.frame, self._schema = _as_frame(rows, schema).rename(columns=str), schema
        except (LookupError, TypeError, ValueError) as error:
            raise OpegymError(
                "Expected a data frame, a dict of columns or a list of observations, each of "
                f"which is {schema.observations}. {error}"
            ) from error
        self._names = list(self.frame.columns)

    def columns(self, names: list[str]) -> list[Array]:
        """Return the values of these columns, converted as a log's are."""
        table = _table(self.frame, names)
        return [table.column(x).to_pandas(integer_object_nulls=True).to_numpy() for x in names]

    def features(self) -> Features:
        """Return the observations. Bare values have no names, and come in the log's order."""
        schema, names = self._schema, self._names
        is_bare = names == [str(index) for index in range(len(names))]
        found = schema.columns_among(names, not is_bare or bool({*names} & {*schema.names}))
        return Features.of(schema, self.columns([names[index] for index in found]), len(self.frame))

    def steps(self, given: Any, needed: bool) -> IntArray:
        """Return a step for each row."""
        if given is None and needed and (given := self.frame.get("step")) is None:
            raise OpegymError(
                "This policy depends on the step. Give step= or a column 'step', counted from 0."
            )
        steps, count = np.asarray(0 if given is None else given), len(self.frame)
        if steps.dtype.kind not in "iu" or steps.shape not in ((), (count,)) or (steps < 0).any():
            raise OpegymError(
                f"step must be a whole number from 0, or one for each of {count:,} rows."
            )
        return np.broadcast_to(steps, count).astype(np.int64)

    def allowed(self, given: Any, needed: bool) -> BoolArray | None:
        """Return by (row, action) what `act`'s `allowed` says, or None if all is allowed."""
        if given is None and (given := find_column(self._names, "action_mask")) is None and needed:
            raise OpegymError(
                "This policy was learned on a log with masks, so it must know which actions each "
                "row allows. Name their column with allowed=, as action_mask= did for read_log, "
                "or give allowed=True if every row allows every action."
            )
        if given is None or given is True or not len(self.frame):
            return None
        count = len(self.frame)
        if isinstance(given, pd.Series) and not pd.api.types.is_numeric_dtype(given):
            if len(given) != count:
                raise OpegymError(f"allowed has {len(given):,} rows, and must have {count:,}.")
            return self._read_mask(given.to_frame("allowed"), ["allowed"], None)
        keys = given if isinstance(given, Mapping) else None
        names = list(keys.values()) if keys else given
        names = names if isinstance(names, list | tuple) else [names]
        if names and all(isinstance(name, str) for name in names):
            return self._read_mask(self.frame, names, keys)
        return _flags(given, count, self._schema.action_labels)

    def _read_mask(self, frame: pd.DataFrame, names: Sequence[str], keys: object) -> BoolArray:
        """Return the mask in these columns. `keys` may map the actions to them."""
        found = [find_column(list(frame.columns), name) or name for name in names]
        if missing := [name for name in found if name not in frame]:
            raise unknown("column of allowed actions", missing[0], frame.columns)
        table, actions = _table(frame, found), self._schema.actions
        try:
            return masks.allowed_actions(table, found, keys, actions, None, closed=True)[1]
        except OpegymError as error:
            raise OpegymError(
                f"allowed= is read as read_log reads action_mask=. {error}"
            ) from error


def _table(frame: pd.DataFrame, names: list[str]) -> Table:
    """Return these columns through the reader, which gives each type of value its meaning."""
    used = frame.loc[:, frame.columns.isin(names)].reset_index(drop=True)
    return open_table(used, names, TextFormat())


def _flags(given: Any, count: int, labels: list[Any]) -> BoolArray:
    """Return flags, in the actions' order or under their labels, by (row, action)."""
    expected = f"allowed must hold True or False for each of {listing(labels)}, on each row."
    try:
        if hasattr(given, "keys"):
            keys = list(given.keys())
            columns = [given[keys[index]] for index in places(keys, labels) if index != UNSEEN]
            given = np.column_stack(np.broadcast_arrays(*columns))
        mask = np.broadcast_to(np.asarray(given, dtype=float), (count, len(labels)))
    except (TypeError, ValueError) as error:
        raise OpegymError(expected) from error
    if np.shape(given)[-1:] != (len(labels),) or not np.isin(mask, (0, 1)).all():
        raise OpegymError(expected)
    if not (possible := mask.any(axis=1)).all():
        raise OpegymError(f"Row {possible.argmin()}, counted from 0, allows no action.")
    return mask.astype(bool)


def _as_frame(rows: Any, schema: Schema) -> pd.DataFrame:
    """Return the rows with a column for each part of an observation."""
    if isinstance(rows, pd.Series):
        is_one_row = len(schema.columns) > 1 or schema.names[0] in rows.index
        rows = rows.to_frame().T if is_one_row else rows.to_frame(0)
    elif isinstance(rows, Mapping) and all(np.ndim(value) == 0 for value in rows.values()):
        rows = [rows]
    elif isinstance(rows, list | np.ndarray) and len(getattr(schema.observations, "shape", ())) > 1:
        rows = np.reshape(rows, (len(rows), schema.observations.width))  # Images.
    elif not isinstance(rows, pd.DataFrame) and hasattr(rows, "schema"):  # Arrow or Polars.
        rows = pa.table(rows).to_pandas(types_mapper=pd.ArrowDtype)
    frame = pd.DataFrame(rows.to_pandas() if hasattr(rows, "to_pandas") else rows)
    # One column may hold whole observations, as in Log.to_pandas, or a part that is a vector.
    whole = schema.observations
    by_name = {schema.observation_name: whole} if schema.has_observations else {}
    if isinstance(whole, Product):
        by_name |= zip(whole.names, whole.parts, strict=False)
    for name, space in by_name.items():
        if name in frame and len(frame) and pd.api.types.is_list_like(frame[name].iloc[0]):
            names = Schema(space, schema.actions, name).names
            parts = pd.DataFrame([_parts(cell, space) for cell in frame[name]], frame.index, names)
            frame = pd.concat([frame.drop(columns=names, errors="ignore"), parts], axis=1)
    return frame


def _parts(cell: Any, space: Space) -> list[Any]:
    """Return one observation's labels and numbers. A frame from Arrow holds a tuple as a dict."""
    if not isinstance(space, Product) or space.form == "vector":
        return list(np.asarray(cell, getattr(space, "dtype", None)).reshape(space.width).tolist())
    if space.form == "tuple" and isinstance(cell, Mapping):
        cell = list(cell.values())
    pairs = zip(space.keys, space.parts, strict=True)
    return [value for key, part in pairs for value in _parts(cell[key], part)]

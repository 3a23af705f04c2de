"""New rows as users hold them, read for a learned policy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import BoolArray, IntArray
from opegym_core.data.columns import find_column
from opegym_core.data.labels import UNSEEN, places
from opegym_core.data.lazy import pd
from opegym_core.data.spaces import Box, Finite, Product, Space
from opegym_core.errors import OpegymError, listing
from opegym_core.policies.learned.schema import Features, Schema, column_values

_MASK_COLUMN = "action_mask"
_NEEDS_MASKS = (
    "This policy was learned on a log with masks, so it must know which actions each row allows. "
    "Name their column with allowed=, as action_mask= did for read_log, or give allowed=True if "
    "every row allows every action."
)


def features_in(rows: Any, schema: Schema) -> tuple["pd.DataFrame", Features]:
    """Return the rows as a frame, and as the schema's features."""
    frame = _with_parts_apart(_frame(rows, schema), schema)
    if not schema.has_observations:
        return frame, Features(schema, np.zeros(len(frame), dtype=np.int64))
    names = [str(name) for name in frame.columns]
    if names == [str(index) for index in range(len(schema.columns))] and not any(
        column.name in names for column in schema.columns
    ):
        found = names  # Bare values have no names, and come in the order of the log's columns.
    else:
        found = schema.columns_named(names)
    values = [frame.iloc[:, names.index(name)].to_numpy() for name in found]
    return frame, Features(schema, schema.rows_for(values), values)


def _frame(rows: Any, schema: Schema) -> "pd.DataFrame":
    if isinstance(rows, pd.Series):
        is_one_row = len(schema.columns) > 1 or schema.columns[0].name in rows.index
        return rows.to_frame().T if is_one_row else rows.to_frame(0)
    if isinstance(rows, Mapping) and all(np.ndim(value) == 0 for value in rows.values()):
        rows = [rows]
    try:
        if isinstance(space := schema.observations, Box) and len(space.shape) > 1:  # Images.
            is_batch = isinstance(rows, list | np.ndarray) and np.shape(rows)[1:] == space.shape
            rows = space.encode(rows) if is_batch else rows
        return pd.DataFrame(rows.to_pandas() if hasattr(rows, "to_pandas") else rows)
    except (TypeError, ValueError) as error:
        raise OpegymError(
            f"Expected a data frame, a dict of columns or a list of observations. {error}"
        ) from error


def _with_parts_apart(frame: "pd.DataFrame", schema: Schema) -> "pd.DataFrame":
    """Return a column for each part of observations that lie whole in one, as in `Log.to_pandas`."""
    name = schema.observation_name
    if not len(frame) or name not in frame or np.isscalar(frame[name].iloc[0]):
        return frame
    space = schema.observations
    if isinstance(space, Finite) or (isinstance(space, Box) and not space.shape):
        return frame
    try:
        batch = space.stack([_as_value(cell, space) for cell in frame[name]])
        parts = column_values(space, space.encode(batch))
    except (LookupError, TypeError, ValueError) as error:
        raise OpegymError(f"The column {name!r} must hold {space}. {error}") from error
    apart = {column.name: part for column, part in zip(schema.columns, parts, strict=True)}
    return pd.DataFrame(dict(frame.items()) | apart, index=frame.index)


def _as_value(cell: Any, space: Space) -> Any:
    """Return a cell as a value of the space. A frame from Arrow holds a tuple as a dict."""
    if not isinstance(space, Product) or space.form == "vector":
        return cell
    cells = cell if space.form == "dict" or not isinstance(cell, Mapping) else list(cell.values())
    return {
        key: _as_value(cells[key], part) for key, part in zip(space.keys, space.parts, strict=True)
    }


def steps_in(step: Any, count: int, needed: bool) -> IntArray:
    """Return a step for each row."""
    if step is None and needed:
        raise OpegymError(
            "This policy depends on the step. Give step= or a column 'step', counted from 0."
        )
    steps = np.asarray(0 if step is None else step)
    if steps.dtype.kind not in "iu" or steps.shape not in ((), (count,)) or (steps < 0).any():
        raise OpegymError(f"step must be a whole number from 0, or one for each of {count:,} rows.")
    return np.broadcast_to(steps, count).astype(np.int64)


def allowed_in(
    allowed: Any, frame: "pd.DataFrame", schema: Schema, needed: bool
) -> BoolArray | None:
    """Return by (row, action) what `act`'s `allowed` says, or None if all is allowed."""
    from opegym_core.files.reading.allowed import read_allowed

    if allowed is None:
        allowed = find_column([str(name) for name in frame.columns], _MASK_COLUMN)
    if allowed is None and needed:
        raise OpegymError(_NEEDS_MASKS)
    if allowed is None or allowed is True or not len(frame):
        return None
    if isinstance(allowed, pd.Series) and not pd.api.types.is_numeric_dtype(allowed):
        if len(allowed) != len(frame):
            raise OpegymError(f"allowed has {len(allowed):,} rows, and must have {len(frame):,}.")
        frame, allowed = allowed.to_frame("allowed"), "allowed"
    names = list(allowed.values()) if isinstance(allowed, Mapping) else allowed
    names = names if isinstance(names, list | tuple) else [names]
    if names and all(isinstance(name, str) for name in names):
        return read_allowed(frame, allowed, schema.actions)
    return _flags(allowed, len(frame), schema)


def _flags(allowed: Any, count: int, schema: Schema) -> BoolArray:
    """Return flags, in sorted order or under the actions' labels, by (row, action)."""
    labels = schema.action_labels
    expected = f"allowed must hold True or False for each of {listing(labels)}, on each row"
    try:
        if hasattr(allowed, "keys"):
            keys = list(allowed.keys())
            order = places(keys, labels)
            if (order == UNSEEN).any():
                raise OpegymError(f"{expected}; found {listing(keys)}.")
            allowed = np.column_stack(np.broadcast_arrays(*(allowed[keys[n]] for n in order)))
        mask = np.asarray(allowed, dtype=float)
        if mask.shape[-1:] != (len(labels),) or not np.isin(mask, (0, 1)).all():
            raise OpegymError(f"{expected}.")
        mask = np.broadcast_to(mask, (count, len(labels)))
    except OpegymError:
        raise
    except (TypeError, ValueError) as error:
        raise OpegymError(f"{expected}.") from error
    if not (possible := mask.any(axis=1)).all():
        raise OpegymError(f"Row {possible.argmin()}, counted from 0, allows no action.")
    return mask.astype(bool)

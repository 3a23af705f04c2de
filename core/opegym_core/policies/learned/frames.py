"""New rows as users hold them, read for a learned policy."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.errors import OpegymError, listing
from opegym_core.policies.learned.schema import UNSEEN, Schema, places

if TYPE_CHECKING:
    import pandas as pd


def values_in(rows: Any, schema: Schema) -> tuple["pd.DataFrame", list[Array]]:
    """Return the rows as a frame, and the values in each of the schema's columns."""
    frame = _frame(rows, schema)
    if not schema.has_observations:
        return frame, [np.zeros(len(frame), dtype=np.int64)]
    names = [str(name) for name in frame.columns]
    if list(frame.columns) == list(range(len(schema.columns))) and schema.columns[0].name != "0":
        found = names  # Bare values have no names, and come in the order of the log's columns.
    else:
        found = schema.columns_named(names)
    return frame, [frame.iloc[:, names.index(name)].to_numpy() for name in found]


def _frame(rows: Any, schema: Schema) -> "pd.DataFrame":
    import pandas as pd

    if isinstance(rows, pd.Series):
        is_one_row = len(schema.columns) > 1 or schema.columns[0].name in rows.index
        return rows.to_frame().T if is_one_row else rows.to_frame(0)
    if isinstance(rows, Mapping) and all(np.ndim(value) == 0 for value in rows.values()):
        rows = [rows]
    try:
        return pd.DataFrame(rows.to_pandas() if hasattr(rows, "to_pandas") else rows)
    except (TypeError, ValueError) as error:
        raise OpegymError(
            f"Expected a data frame, a dict of columns or a list of observations. {error}"
        ) from error


def steps_in(step: Any, count: int, needed: bool) -> IntArray:
    """Return a step for each row."""
    if step is None and needed:
        raise OpegymError("This policy depends on the step. Give step=, counted from 0.")
    steps = np.asarray(0 if step is None else step)
    if steps.dtype.kind not in "iu" or steps.shape not in ((), (count,)) or (steps < 0).any():
        raise OpegymError(f"step must be a whole number from 0, or one for each of {count:,} rows.")
    return np.broadcast_to(steps, count).astype(np.int64)


def allowed_in(allowed: Any, count: int, schema: Schema) -> BoolArray | None:
    """Return the allowed actions by (row, action)."""
    if allowed is None:
        return None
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

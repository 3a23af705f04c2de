"""Rows whose labels a learned policy does not know: a few are normal, and many are a mistake."""

from collections.abc import Sequence

import numpy as np

from opegym_core.arrays import Array, BoolArray
from opegym_core.data.labels import UNSEEN, for_print
from opegym_core.errors import OpegymError, listing
from opegym_core.policies.learned.schema import Column, Schema

#: Fewer rows than this may all be new by chance, as when rows come one at a time.
_ROWS_TO_REFUSE = 10
_SHARE_TO_WARN = 0.05


def _contrast(column: Column, strange: Array) -> str:
    import pandas as pd

    found = [for_print(cell) for cell in pd.Series(strange).drop_duplicates().tolist()]
    known = [for_print(label) for label in column.labels or ()]
    return f"has {listing(found, 4)}, and the policy knows {listing(known, 6)}"


def none_known(column: Column, cells: Array) -> OpegymError:
    return OpegymError(
        f"No value in the column {column.name!r} is a label that the policy was learned on. The "
        f"column {_contrast(column, cells)}. Write the labels as its log did."
    )


def unknown_labels(
    schema: Schema, columns: Sequence[int], rows: Array, values: Sequence[Array]
) -> tuple[BoolArray, str]:
    """Return which rows have an unknown label in the columns, and a sentence on the worst column.

    Refuse a column in which nothing is known.
    """
    unseen = rows.reshape(len(rows), len(schema.columns))[:, list(columns)] == UNSEEN
    if not unseen.any():
        return np.zeros(len(rows), dtype=bool), ""
    worst = int(unseen.sum(axis=0).argmax())
    column, cells = schema.columns[columns[worst]], values[columns[worst]][unseen[:, worst]]
    if len(cells) == len(rows) >= _ROWS_TO_REFUSE:
        raise none_known(column, cells)
    return np.asarray(
        unseen.any(axis=1)
    ), f" The column {column.name!r} {_contrast(column, cells)}."


def share_in_words(falls_back: BoolArray, cause: str) -> str:
    """Return a warning if many rows fall back, and else nothing."""
    if falls_back.sum() <= _SHARE_TO_WARN * len(falls_back):
        return ""
    return (
        f"On {falls_back.mean():.0%} of the rows ({falls_back.sum():,} of {len(falls_back):,}) the "
        f"policy meets something that it was not learned on, and falls back on its default.{cause}"
    )

"""Columns: finding one by the name that a user typed, and giving rows a column for each part."""

import re
from collections.abc import Sequence
from typing import Any

from opegym_core.arrays import Array
from opegym_core.data.lazy import pa, pd
from opegym_core.data.spaces import Box, Finite, Product, Space
from opegym_core.errors import OpegymError


def plain_name(name: object) -> str:
    """Return a column's name without the differences in case and spacing that people type."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def find_column(names: Sequence[str], wanted: object) -> str | None:
    """Return the column with this name, or else with this name in another case or spacing."""
    matches = [name for name in names if name == str(wanted)]
    if not matches:
        plain = plain_name(wanted)
        matches = [name for name in names if plain_name(name) == plain]
    if len(matches) > 1:
        raise OpegymError(f"Several columns are named {wanted!r}: {matches}. Rename all but one.")
    return matches[0] if matches else None


def to_frame(table: Any) -> Any:
    """Return an Arrow table as pandas' own, in which long whole numbers with gaps stay exact."""
    frame = table.to_pandas(ignore_metadata=True)
    for place, column in enumerate(table.columns):
        is_rounded = pa.types.is_integer(column.type) and column.null_count
        if is_rounded and frame.iloc[:, place].abs().max() >= 2**53:
            kind = "UInt64" if column.type == pa.uint64() else "Int64"
            frame.isetitem(place, pd.array(column.to_pylist(), kind))
    return frame


def named_columns(space: Space, name: str) -> list[tuple[str, Finite | Box]]:
    """Return a name for each label or number of a space, with the part that it belongs to."""
    if isinstance(space, Product):
        names = space.names or [f"{name}_{index}" for index in range(len(space.parts))]
        return [column for part in map(named_columns, space.parts, names) for column in part]
    return [
        (name if space.width == 1 else f"{name}_{index}", space) for index in range(space.width)
    ]


def column_values(space: Space, rows: Array) -> list[Array]:
    """Return a log's rows as one array for each of those columns."""
    if isinstance(space, Product):
        return [x for part in map(column_values, space.parts, space.split(rows)) for x in part]
    return list(space.decode(rows).reshape(len(rows), space.width).T)


def as_frame(space: Space, rows: Array, name: str = "observation") -> Any:
    """Return rows as a pandas table of those columns."""
    names = [column for column, _ in named_columns(space, name)]
    if isinstance(space, Product):
        return pd.DataFrame(dict(enumerate(column_values(space, rows)))).set_axis(names, axis=1)
    return pd.DataFrame(space.decode(rows).reshape(len(rows), space.width), columns=names)

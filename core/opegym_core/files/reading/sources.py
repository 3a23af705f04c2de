"""Opening what a user points to: a file in any format that we read, or a data frame."""

import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from opegym_core.errors import OpegymError
from opegym_core.files.folders import naming
from opegym_core.files.formats import file_format
from opegym_core.files.reading import types
from opegym_core.files.reading.records import read_records
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat, read_text
from opegym_core.files.reading.workbook import read_workbook
from opegym_core.files.storage import read_parquet

_KINDS = {
    bool | np.bool_: "flags",
    Real: "numbers",
    str: "text",
    list | tuple | np.ndarray: "lists",
}


def open_table(source: Any, header: Sequence[str], text: TextFormat) -> Table:
    """Return the source as a table. `header` names the columns that will be looked for."""
    if isinstance(source, str | os.PathLike):
        table = open_file(Path(source).expanduser(), header, text)
    elif isinstance(source, Table):
        table = source
    elif isinstance(source, Mapping | pd.DataFrame) or hasattr(source, "get_columns"):
        table = _from_frame(source)
    elif hasattr(source, "__arrow_c_stream__"):
        table = Table(source if isinstance(source, pa.Table) else pa.table(source))
    else:
        raise OpegymError(
            "A log must be a path, or a pandas, Polars or Arrow table; "
            f"found {type(source).__name__}."
        )
    return with_fields(table, header)


def with_fields(table: Table, names: Sequence[str]) -> Table:
    """Return the table with a column for each name such as "out.reward" that leads to a field."""
    for name in names:
        if "." in name and table.find(name) is None and (field := _field(table, name)) is not None:
            table.data = table.data.append_column(name, field)
    return table


def open_file(path: Path, header: Sequence[str] | None, text: TextFormat) -> Table:
    """Return a file's table. A `header` of None means that text or a sheet has no header."""
    kind = file_format(path)
    if kind == "other spreadsheet":
        raise OpegymError(f"{path} is a spreadsheet that we cannot read. Save it as .xlsx or CSV.")
    with naming(path):
        if kind == "parquet":
            return Table(read_parquet(path))
        if kind == "arrow":
            return Table(_read_arrow(path))
        if kind == "json":
            return read_records(path, text)
        return (read_workbook if kind == "excel" else read_text)(path, header, text)


def _read_arrow(path: Path) -> pa.Table:
    """Return the table in Feather, which is Arrow's file format, or in Arrow's stream format."""
    data = path.read_bytes()
    reader = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
    table = reader(data).read_all()
    table.validate(full=True)
    return table


def _field(table: Table, name: str) -> pa.Array | None:
    outer, _, inner = name.partition(".")
    if (found := table.find(outer)) is None:
        return None
    if not inner:
        return table.column(found)
    return (
        _field(table.fields(found), inner) if pa.types.is_struct(table.column(found).type) else None
    )


def _from_frame(frame: Any) -> Table:
    """Return a pandas or Polars table, or a dict of columns. A named index counts as columns."""
    if isinstance(frame, pd.DataFrame):
        levels: list[Any] = [
            x for x in frame.index.names if x is not None and x not in frame.columns
        ]
        given = [*frame.items(), *((name, frame.index.get_level_values(name)) for name in levels)]
    elif isinstance(frame, Mapping):
        given = list(frame.items())
    else:
        given = [(column.name, column) for column in frame.get_columns()]
    faults: dict[str, str] = {}
    columns = [_column(str(name), values, faults) for name, values in given]
    sizes = {len(column): name for column, (name, _) in zip(columns, given, strict=True)}
    if len(sizes) > 1:
        found = ", ".join(f"{size:,} in {name!r}" for size, name in sizes.items())
        raise OpegymError(f"Each column needs a value for every row; found {found}.")
    return Table(pa.table(columns, [str(name) for name, _ in given]), faults=faults)


def _column(name: str, values: Any, faults: dict[str, str]) -> pa.Array | pa.ChunkedArray:
    """Return a frame's column. One of several types becomes text, and gets an entry in `faults`."""
    if (
        isinstance(values, str | Mapping)
        or not hasattr(values, "__len__")
        or getattr(values, "ndim", 1) == 0
    ):
        raise OpegymError(f"Column {name!r} needs a value for every row; found {values!r:.40}.")
    try:
        if isinstance(values, np.ndarray) and values.ndim > 1:
            return types.from_array(values)
        if hasattr(
            values, "to_arrow"
        ):  # Polars would export its Python objects as their addresses.
            return (
                _column(name, list(values), faults)
                if values.dtype.is_object()
                else pa.chunked_array(values)
            )
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        column = pa.array(values, from_pandas=True)
        # After a first date, Arrow would drop the time of day of any later one.
        has_times = column.type == pa.date32() and any(
            hasattr(cell, "hour") and cell is not pd.NaT for cell in values
        )
        return pa.array(pd.to_datetime(list(values))) if has_times else column
    except types.CONVERSION_ERRORS:
        cells = pd.Series(list(values), dtype=object)
    kinds = cells.dropna().map(_kind)
    if kinds.nunique() > 1:
        usual = kinds.value_counts().idxmax()
        row: Any = (kinds != usual).idxmax()
        faults[name] = (
            f"Column {name!r}, row {row} (from 0), has {cells[row]!r}. Other rows hold {usual}, "
            "and a column must hold values of one type."
        )
    return types.from_cells(cells.where(cells.notna(), None).tolist())


def _kind(cell: object) -> str:
    words = (word for kinds, word in _KINDS.items() if isinstance(cell, kinds))
    return next(words, f"{type(cell).__name__} values")

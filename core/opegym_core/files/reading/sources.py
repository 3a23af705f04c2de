"""Opening what a user points to: a file in any format that we read, or a data frame."""

import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.data.columns import find_column, plain_name
from opegym_core.errors import OpegymError
from opegym_core.files.formats import file_format
from opegym_core.files.reading.records import read_records
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat, read_text
from opegym_core.files.reading.workbook import read_workbook
from opegym_core.files.storage import read_parquet

# Damaged bytes surface from Arrow as any of these.
_READ_ERRORS = (pa.ArrowException, OSError, EOFError, UnicodeDecodeError)
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)
_KINDS = {
    bool | np.bool_: "flags",
    Real: "numbers",
    str: "text",
    list | tuple | np.ndarray: "lists",
}


def open_table(source: object, header: Sequence[str], text: TextFormat) -> Table:
    """Return the source as a table. `header` names the columns that will be looked for."""
    if isinstance(source, str | os.PathLike):
        table = open_file(Path(source).expanduser(), header, text)
    elif isinstance(source, Table):
        table = source
    elif isinstance(source, Mapping) or hasattr(source, "__arrow_c_stream__"):
        table = Table(_from_frame(source, header))
    else:
        raise OpegymError(
            "A log must be a path, or a pandas, Polars or Arrow table; "
            f"found {type(source).__name__}."
        )
    for name in header:
        may_be_nested = "." in name and table.find(name) is None
        if may_be_nested and (field := _nested_field(table.data, name)) is not None:
            table.data = table.data.append_column(name, field)
    return table


def open_file(path: Path, header: Sequence[str] | None, text: TextFormat) -> Table:
    """Return a file's table. A `header` of None means that text or a sheet has no header."""
    kind = file_format(path)
    if kind == "other spreadsheet":
        raise OpegymError(f"{path} is a spreadsheet that we cannot read. Save it as .xlsx or CSV.")
    try:
        if kind == "parquet":
            return Table(read_parquet(path))
        if kind == "arrow":
            return Table(_read_arrow(path))
        if kind == "json":
            return read_records(path, text)
        if kind == "excel":
            return read_workbook(path, header, text)
        return read_text(path, header, text)
    except _READ_ERRORS as error:
        raise OpegymError(f"Cannot read {path}: {error}") from error


def _read_arrow(path: Path) -> pa.Table:
    """Read Feather, which is Arrow's file format, or Arrow's stream format."""
    data = path.read_bytes()
    reader = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
    table = reader(data).read_all()
    table.validate(full=True)
    return table


def _nested_field(data: pa.Table, name: str) -> pa.ChunkedArray | None:
    """Return the field that a name such as "out.reward" leads to, if there is one."""
    outer, *inner = name.split(".")
    if (found := find_column(data.column_names, outer)) is None:
        return None
    column = data[found]
    for part in inner:
        fields = [field.name for field in column.type] if pa.types.is_struct(column.type) else []
        if (found := find_column(fields, part)) is None:
            return None
        column = pc.struct_field(column, [fields.index(found)])
    return column


def _from_frame(source: Any, wanted: Sequence[str]) -> pa.Table:
    try:
        return _to_arrow(source)
    except _CONVERSION_ERRORS as error:
        if not isinstance(source, Mapping | pd.DataFrame):
            raise _not_one_type(error) from error
    # Only a column that is used must hold one type. Any other is kept as text.
    used = {plain_name(part) for name in wanted for part in (name, name.partition(".")[0])}
    source = dict(source) if isinstance(source, Mapping) else source.copy(deep=False)
    for name, column in list(source.items()):
        if np.iterable(column) and not _is_one_type(column):
            cells = pd.Series(list(column), dtype=object)
            if plain_name(name) in used:
                _refuse_mixed(name, cells.dropna())
            else:
                source[name] = [
                    None if gap else str(cell)
                    for cell, gap in zip(cells, cells.isna(), strict=True)
                ]
    try:
        return _to_arrow(source)
    except _CONVERSION_ERRORS as error:
        raise _not_one_type(error) from error


def _to_arrow(source: Any) -> pa.Table:
    if isinstance(source, pd.DataFrame):
        named_index = any(name is not None for name in source.index.names)
        return pa.Table.from_pandas(source, preserve_index=named_index)
    return source if isinstance(source, pa.Table) else pa.table(source)


def _not_one_type(error: Exception) -> OpegymError:
    reason = "; ".join(map(str, error.args))
    return OpegymError(f"Each column must hold values of one type: {reason}")


def _is_one_type(column: Any) -> bool:
    try:
        pa.array(column, from_pandas=True)
    except _CONVERSION_ERRORS:
        return False
    return True


def _refuse_mixed(name: object, cells: Any) -> None:
    """Blame the first cell that is unlike most others."""
    kinds = cells.map(_kind)
    if kinds.nunique() > 1:
        usual = kinds.value_counts().idxmax()
        odd = cells[kinds != usual]
        others = f" (and {len(odd) - 1:,} more)" if len(odd) > 1 else ""
        raise OpegymError(
            f"Column {name!r}, row {odd.index[0]} (from 0){others}, has {odd.iloc[0]!r}. "
            f"Other rows hold {usual}, and a column must hold values of one type."
        )


def _kind(cell: object) -> str:
    words = (word for types, word in _KINDS.items() if isinstance(cell, types))
    return next(words, f"{type(cell).__name__} values")

"""Opening what a user points to: a Parquet, CSV or JSON Lines file, or a data frame."""

import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from opegym_core.errors import OpegymError
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat, read_text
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
    """Return the source as a table. `header` names columns that a text file's header must have."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.is_file():
            raise OpegymError(f"There is no file {path}.")
        try:
            return _open_file(path, header, text)
        except _READ_ERRORS as error:
            raise OpegymError(f"Cannot read {path}: {error}") from error
    if not isinstance(source, Mapping) and not hasattr(source, "__arrow_c_stream__"):
        raise OpegymError(
            "A log must be a path, or a pandas, Polars or Arrow table; "
            f"found {type(source).__name__}."
        )
    try:
        if isinstance(source, pd.DataFrame):
            named_index = any(name is not None for name in source.index.names)
            return Table(pa.Table.from_pandas(source, preserve_index=named_index))
        return Table(source if isinstance(source, pa.Table) else pa.table(source))
    except _CONVERSION_ERRORS as error:
        for name, column in source.items() if isinstance(source, Mapping | pd.DataFrame) else ():
            _refuse_mixed(name, column)
        reason = "; ".join(map(str, error.args))
        raise OpegymError(f"Each column must hold values of one type: {reason}") from error


def _refuse_mixed(name: object, column: Any) -> None:
    """If Arrow cannot hold the column, blame the first cell that is unlike most others."""
    try:
        pa.array(column, from_pandas=True)
    except _CONVERSION_ERRORS:
        cells = pd.Series(list(column) if np.iterable(column) else [], dtype=object).dropna()
        kinds = cells.map(_kind)
        if kinds.nunique() > 1:
            usual = kinds.value_counts().idxmax()
            odd = cells[kinds != usual]
            others = f" (and {len(odd) - 1:,} more)" if len(odd) > 1 else ""
            raise OpegymError(
                f"Column {name!r}, row {odd.index[0]} (from 0){others}, has {odd.iloc[0]!r}. "
                f"Other rows hold {usual}, and a column must hold values of one type."
            ) from None


def _kind(cell: object) -> str:
    words = (word for types, word in _KINDS.items() if isinstance(cell, types))
    return next(words, f"{type(cell).__name__} values")


def _open_file(path: Path, header: Sequence[str], text: TextFormat) -> Table:
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet or kind in (".parquet", ".pq"):
        return Table(read_parquet(path))
    if kind in (".xlsx", ".xls", ".ods"):
        raise OpegymError(f"{path} is a spreadsheet. Save the sheet as CSV (UTF-8) first.")
    if kind in (".jsonl", ".ndjson", ".json"):
        try:
            data = pyarrow.json.read_json(path)
        except pa.ArrowInvalid as error:
            raise OpegymError(
                f"Cannot read {path} as JSON Lines (UTF-8, one object for each step): {error}"
            ) from error
        return Table(data, np.arange(data.num_rows) + 1)
    return read_text(path, header, text)

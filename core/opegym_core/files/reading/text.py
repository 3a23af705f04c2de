"""CSV and TSV as people and spreadsheets save them.

The header is the first line that names the columns we need. That settles the separator and any
title above it, where a sniffer would have to guess.
"""

import csv
import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.data.columns import plain_name
from opegym_core.errors import OpegymError
from opegym_core.files.reading.table import Table

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_NO_NUMBER = ["na", "n/a", "#n/a", "nan", "null", "none"]
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+"
_POINT = rf"(?i)^[+-]?(\d+\.?\d*|\.\d+|inf)(e[+-]?\d+)?$|{_GROUPED.format(mark='[, ]')}(\.\d*)?$"
_COMMA = rf"(?i)^[+-]?(\d+,?\d*|,\d+|inf)(e[+-]?\d+)?$|{_GROUPED.format(mark='[. ]')}(,\d*)?$"


@dataclass(frozen=True)
class TextFormat:
    """What a text file cannot say about itself."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None


def read_text(path: Path, header: Sequence[str] | None, text: TextFormat) -> Table:
    """Return the file with numbers as numbers and no blank rows. A `header` of None means none."""
    if text.decimal not in (None, ".", ","):
        raise OpegymError(f"decimal must be '.' or ','; found {text.decimal!r}.")
    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding=text.encoding) as file:
            head = list(itertools.islice(file, _HEADER_SEARCH_LINES))
            skipped, separator = _find_header(path, head, header or ())
            cells = pd.read_csv(
                io.StringIO("\n" * skipped + "".join(head[skipped:]) + file.read()),
                sep=separator,
                skiprows=skipped,
                header=None,
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except (UnicodeError, LookupError) as error:
        raise OpegymError(
            f"Cannot read {path} as {text.encoding.removesuffix('-sig')} text ({error}). "
            "Save it as UTF-8, or give its encoding, such as encoding='cp1252' or 'utf-16'."
        ) from error
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
        raise OpegymError(f"The rows of {path} do not match its header: {error}".strip()) from error

    cells = cells.fillna("").apply(lambda column: column.str.strip())
    names, rows = cells.iloc[0], cells.iloc[1:]
    if header is None:
        names, rows = names.str[:0], cells
    filled = (rows != "").any(axis=1)
    repeated_header = (rows == names).all(axis=1) & names.str.contains("[A-Za-z]").any()
    rows = rows[filled & ~repeated_header]
    notes = [f"The header is on line {skipped + 1}."] if skipped else []
    columns = [pa.array(rows[place].mask(rows[place] == ""), pa.large_string()) for place in rows]
    table = pa.table(columns, [name or f"column_{place + 1}" for place, name in enumerate(names)])
    lines = np.asarray(rows.index, dtype=np.int64) + skipped + 1
    return _with_numbers(Table(table, lines, notes), separator, text.decimal)


def _find_header(path: Path, head: Sequence[str], wanted: Sequence[str]) -> tuple[int, str]:
    if any("\0" in line for line in head):
        raise UnicodeError("it holds zero bytes")
    best, found = (0, False, False, 0), None
    for (place, line), separator in itertools.product(enumerate(head), _SEPARATORS):
        fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        names = {plain_name(name) for name in fields} - {""}
        # Failing a match, the widest line lets the error list the columns that do exist.
        several = sum(bool(field.strip()) for field in fields) > 1
        matches = sum(plain_name(name) in names for name in wanted)
        score = (matches, several, several and separator != ",", len(fields) * bool(names))
        if score > best:
            best, found = score, (place, separator)
    if found is None:
        raise OpegymError(f"{path} is empty.")
    return found


def _with_numbers(table: Table, separator: str, decimal: str | None) -> Table:
    """Convert each column whose cells are all numbers, under one decimal mark."""
    cleaned = [_clean(column) for column in table.data.columns]
    marks = [_possible_marks(column) for column in cleaned]
    proven = {mark for possible in marks if len(possible) == 1 for mark in possible}
    if decimal is None and len(proven) == 1:
        (decimal,) = proven
    data = table.data
    for place, (name, column, possible) in enumerate(
        zip(data.column_names, cleaned, marks, strict=True)
    ):
        if not possible:
            continue
        if decimal is None and len(possible) == 2:
            unclear = pc.match_substring_regex(column, "[,.]" if separator == ";" else ",")
            table.refuse(
                name,
                np.asarray(unclear.fill_null(False)),
                "Its mark could be a decimal mark or group thousands. Give decimal='.' or ','.",
            )
        mark = possible if len(possible) == 1 else decimal or "."
        data = data.set_column(place, name, _to_numbers(column, mark))
    if "," in proven:
        table.notes.append("Commas in numbers are decimal marks.")
    return Table(data, table.lines, table.notes)


def _clean(column: pa.ChunkedArray) -> pa.ChunkedArray:
    column = pc.replace_substring(column, "−", "-")
    column = pc.replace_substring_regex(column, "[\u00a0\u202f]", " ")
    return pc.if_else(pc.is_in(pc.utf8_lower(column), pa.array(_NO_NUMBER)), None, column)


def _possible_marks(column: pa.ChunkedArray) -> str:
    """Return the decimal marks under which every cell is a number."""
    distinct = pc.unique(column).drop_null()
    # Codes such as 007, and ids too long for exact arithmetic, stay text.
    if pc.any(pc.match_substring_regex(distinct, r"^0\d+$|^\d{19,}$")).as_py():
        return ""
    return "".join(
        mark
        for mark, pattern in ((".", _POINT), (",", _COMMA))
        if pc.all(pc.match_substring_regex(distinct, pattern), min_count=0).as_py()
    )


def _to_numbers(column: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    column = pc.replace_substring_regex(column, r"^\+|[, ]" if mark == "." else r"^\+|[. ]", "")
    column = pc.replace_substring(column, ",", ".")
    whole = pc.all(pc.match_substring_regex(column, r"^-?\d{1,18}$")).as_py()
    return column.cast(pa.int64() if whole else pa.float64())

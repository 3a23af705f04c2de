"""Splitting text into cells, with the line on which each row starts."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from opegym_core.arrays import IntArray
from opegym_core.errors import OpegymError, warn
from opegym_core.files.reading.table import characters

ROW_BYTES = 2**22  # Arrow reads blocks of this size, and no row may be longer.
_LINE_BREAK = r"\r\n|\r|\n"


@dataclass
class Rows:
    """`breaks` counts the line breaks inside each row's cells."""

    columns: list[pa.Array]
    lines: IntArray
    breaks: IntArray
    misfit: str | None
    notes: list[str] = field(default_factory=list)


def split(source: object, data: bytes, separator: str, width: int, first_line: int) -> Rows:
    """Return the rows of UTF-8 text, each of which must be blank or have `width` cells."""
    notes = []
    if not data.endswith((b"\n", b"\r")):
        data += b"\n"
        notes.append("The last line has no line break. If the file was cut off, check that line.")
    has_quotes = b'"' in data
    if has_quotes and b' "' in data:  # Arrow takes a quote for one only right after a separator.
        mark = re.escape(separator).encode()
        data = re.sub(mark + rb' +"(?!"[^\r\n%b])' % mark, separator.encode() + b'"', data)
    rows = _parse(data, separator, width, first_line, has_quotes)
    if rows.misfit is not None:
        raise OpegymError(f"The rows of {source} do not match its header: {rows.misfit}")
    if rows.breaks[-1] and _ends_inside_quotes(data, rows):
        raise OpegymError(
            f"In {source}, a quote in the row on line {rows.lines[-1]} is never closed. "
            "Is the file cut off?"
        )
    if (row := _swallowing_row(rows, separator)) is not None:
        notes.append(
            f"Line {rows.lines[row]} starts a quoted cell of {rows.breaks[row] + 1} lines that "
            "look like rows. If its quote is stray, remove it, since those rows are not read."
        )
        warn(f"{source}: {notes[-1]}")
    rows.notes += notes
    return rows


def _parse(data: bytes, separator: str, width: int, first_line: int, quotes: bool) -> Rows:
    misfits: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row)
        return "skip"

    names = [str(place) for place in range(width)]
    pieces = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=ROW_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char=quotes and '"',
            newlines_in_values=quotes,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(
                names, pa.string() if len(data) < 2**31 else pa.large_string()
            ),
            null_values=[""],
            strings_can_be_null=True,
            check_utf8=False,
        ),
    ).columns
    # Each column's pieces are let go as soon as they are joined.
    columns = [pieces.pop(0).combine_chunks() for _ in names]

    breaks = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns if quotes else ():
        if characters(column).min(initial=255) <= ord("\r"):
            breaks += pc.count_substring_regex(column, _LINE_BREAK).fill_null(0).to_numpy()
    if not misfits and not breaks.any():
        return Rows(columns, np.arange(first_line, first_line + len(breaks)), breaks, None)
    fits = np.ones(len(breaks) + len(misfits), dtype=bool)
    fits[[row.number - 1 for row in misfits]] = False
    heights = np.ones(len(fits), dtype=np.int64)
    heights[fits] += breaks
    lines = np.cumsum(heights) - heights + first_line
    problems = (
        f"line {lines[row.number - 1]} has {row.actual_columns} cells, and the header has "
        f"{width}. It reads {row.text[:80]!r}. {_likely_cause(row)}"
        for row in misfits
        if row.text.replace(separator, "").replace('""', "").strip()
    )
    return Rows(columns, lines[fits], breaks, next(problems, None))


def _likely_cause(row: pyarrow.csv.InvalidRow) -> str:
    if '\\"' in row.text:
        return 'Write a quote inside quotes as "", not with a backslash.'
    usual = "Is the file cut off, or a quote or separator out of place?"
    if row.number == 2 and row.actual_columns == row.expected_columns + 1:
        return f"{usual} If R's write.table added row names, give it row.names=FALSE."
    return usual


def _swallowing_row(rows: Rows, separator: str) -> int | None:
    """Return the first row whose quoted cells have the lines and separators of whole rows."""
    if not rows.breaks.any():
        return None
    inside = sum(pc.count_substring(x, separator).fill_null(0).to_numpy() for x in rows.columns)
    expected = rows.breaks * (len(rows.columns) - 1)
    suspects = np.flatnonzero((expected > 0) & (inside >= expected))
    return int(suspects[0]) if len(suspects) else None


def _ends_inside_quotes(data: bytes, rows: Rows) -> bool:
    cell = (rows.columns[-1][-1].as_py() or "").replace('"', '""').encode()
    return bool(cell.strip()) and cell.endswith((b"\n", b"\r")) and data.endswith(b'"' + cell)

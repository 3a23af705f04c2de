"""Splitting text into cells, with the line on which each row starts."""

import re
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from opegym_core.arrays import IntArray
from opegym_core.errors import OpegymError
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
        raise OpegymError(
            f"The rows of {source} do not match its header: {rows.misfit}. Is the file cut off, "
            "or a quote or separator out of place?"
        )
    if (line := _swallowing_line(rows, separator)) is not None:
        # Some writers never quote, so that a mark for inches is just a character.
        rows = _parse(data, separator, width, first_line, False)
        quoted = (pc.match_substring_regex(column, '^".*"$') for column in rows.columns)
        if rows.misfit is not None or any(pc.any(found).as_py() for found in quoted):
            raise OpegymError(
                f"In {source}, a quote on line {line} makes one cell of several lines that look "
                'like rows. Remove the stray quote, or write it as "" inside quotes.'
            )
        notes.append(f"The quote on line {line} is stray, so quotes are read as plain characters.")
    elif rows.breaks[-1] and _ends_inside_quotes(data, rows):
        raise OpegymError(
            f"In {source}, a quote in the row on line {rows.lines[-1]} is never closed. "
            "Is the file cut off?"
        )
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
        f"{width}. It reads {row.text[:80]!r}"
        for row in misfits
        if row.text.replace(separator, "").replace('""', "").strip()
    )
    return Rows(columns, lines[fits], breaks, next(problems, None))


def _swallowing_line(rows: Rows, separator: str) -> int | None:
    """Return the first line whose quoted cell holds whole rows, and note a cell that may."""
    if not rows.breaks.any():
        return None
    inside = sum(pc.count_substring(x, separator).fill_null(0).to_numpy() for x in rows.columns)
    # A quote that is never closed also takes in the file's last line break.
    expected = np.append(rows.breaks[:-1], rows.breaks[-1] - 1) * (len(rows.columns) - 1)
    suspects = np.flatnonzero((rows.breaks > 0) & (inside >= np.maximum(expected, 1)))
    for row in suspects:
        text = separator.join(column[row].as_py() or "" for column in rows.columns)
        numeric = [
            [bool(re.fullmatch(r"\s*-?[\d.,]+\s*", cell)) for cell in line.split(separator)]
            for line in re.split(_LINE_BREAK, text)
            if line
        ]
        is_grid = len(numeric) > 1 and {len(line) for line in numeric} == {len(rows.columns)}
        if is_grid and np.all(numeric, axis=0).any():
            return int(rows.lines[row])
    rows.notes += [
        f"Line {rows.lines[row]} starts a quoted cell of {rows.breaks[row] + 1} lines. If a quote "
        "is stray, those are rows that were lost."
        for row in suspects[:1]
    ]
    return None


def _ends_inside_quotes(data: bytes, rows: Rows) -> bool:
    cell = (rows.columns[-1][-1].as_py() or "").replace('"', '""').encode()
    return bool(cell.strip()) and cell.endswith((b"\n", b"\r")) and data.endswith(b'"' + cell)

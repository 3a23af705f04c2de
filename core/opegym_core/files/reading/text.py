"""CSV and TSV as people and spreadsheets save them, with every cell left as text.

The header is the first line that names the columns we need. That settles the separator and any
title above it, where a sniffer would have to guess.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from opegym_core.arrays import IntArray
from opegym_core.data.columns import plain_name
from opegym_core.errors import OpegymError, warn
from opegym_core.files.folders import naming
from opegym_core.files.reading.numerals import trimmed
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.types import characters, is_missing

HEADER_SEARCH_LINES = 100
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n)|.+")
_ROW_BYTES = 2**22  # Arrow reads blocks of this size, and no row may be longer.


@dataclass(frozen=True)
class TextFormat:
    """What a text file cannot say about itself."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise OpegymError(f"decimal must be '.' or ','; found {self.decimal!r}.")


def read_utf8(path: Path, encoding: str) -> bytes:
    """Return a file's text as UTF-8 with no byte-order mark, which is what Arrow parses."""
    with naming(path), pa.input_stream(path) as file:
        data: bytes = file.read()
    try:
        if not (encoding == TextFormat.encoding and data.isascii()):  # That is UTF-8 already.
            data = data.decode(encoding).encode()
        if b"\0" in data:
            raise UnicodeError("it holds zero bytes")
    except (UnicodeError, LookupError) as error:
        raise OpegymError(
            f"Cannot read {path} as {encoding.removesuffix('-sig')} text ({error}). "
            "Save it as UTF-8, or give its encoding, such as encoding='cp1252' or 'utf-16'."
        ) from error
    return data


def read_text(path: Path, header: Sequence[str] | None, text: TextFormat) -> Table:
    """Return the file's cells as text, without blank rows. A `header` of None means none."""
    data, notes = read_utf8(path, text.encoding), []
    if not data.endswith((b"\n", b"\r")):
        data += b"\n"
        notes.append("The last line has no line break. If the file was cut off, check that line.")
    lines = [
        x[0] for x in itertools.islice(_LINE.finditer(data, 0, _ROW_BYTES), HEADER_SEARCH_LINES)
    ]
    head = [line.decode(errors="ignore") for line in lines]
    try:
        tried = itertools.product(enumerate(head), ",;\t|")
        candidates = ((n, mark, _first_row([line], mark)) for (n, line), mark in tried)
        skipped, separator = find_header(path, candidates, header or ())
        data, mark = data[sum(map(len, lines[:skipped])) :], re.escape(separator).encode()
        names, first = (_first_row(head[n:], separator) for n in (skipped, skipped + 1))
        if first and names[len(first) :] == [""]:  # The header alone ends in a separator.
            data, names = re.sub(mark + rb" *(?=[\r\n])", b"", data, count=1), names[:-1]
        if b'"' in data and b' "' in data:  # Arrow knows a quote only right after a separator.
            data = re.sub(mark + rb' +"(?!"[^\r\n%b])' % mark, separator.encode() + b'"', data)
        columns, starts = _split(path, data, separator, len(names), skipped + 1, notes)
    except (csv.Error, pa.ArrowInvalid) as error:
        raise OpegymError(
            f"Cannot split {path} into rows ({error}). Is a quote left open? "
            f"A row may take up {_ROW_BYTES >> 20} MB."
        ) from error
    table = below(columns, starts, header)
    table.decimal, table.separator, table.notes = text.decimal, separator, table.notes + notes
    return table


def _first_row(lines: Sequence[str], separator: str) -> list[str]:
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])


def find_header(
    path: Path, candidates: Iterable[tuple[int, str, list[str]]], wanted: Sequence[str]
) -> tuple[int, str]:
    """Return the place and separator of the best candidate, each of which comes with its cells."""
    plain = set(map(plain_name, wanted))

    def score(candidate: tuple[int, str, list[str]]) -> tuple[int, ...]:
        _, separator, cells = candidate
        names = [plain_name(cell) for cell in cells]
        # A title fills one cell. So does the header ",0" of a saved Series, but it is the last.
        several = sum(map(bool, names)) > 1 or (len(names) > 1 and bool(names[-1]))
        # Failing a match, the widest line lets the error list the columns that do exist.
        return len(plain.intersection(names)), several, several and separator != ",", len(cells)

    best = max((x for x in candidates if "".join(x[2]).strip()), key=score, default=None)
    if best is None:
        raise OpegymError(f"{path} is empty.")
    return best[:2]


def _split(
    path: Path, data: bytes, separator: str, width: int, first_line: int, notes: list[str]
) -> tuple[list[pa.Array], IntArray]:
    """Return the columns, and each row's first line. A row must be blank or have `width` cells."""
    misfits: list[pyarrow.csv.InvalidRow] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row)
        return "skip"

    quotes, names = b'"' in data, [str(place) for place in range(width)]
    kinds = dict.fromkeys(names, pa.string() if len(data) < 2**31 else pa.large_string())
    pieces = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_ROW_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char=quotes and '"',
            newlines_in_values=quotes,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=kinds, null_values=[""], strings_can_be_null=True, check_utf8=False
        ),
    ).columns
    columns = [pieces.pop(0).combine_chunks() for _ in names]  # Each lets its pieces go.
    tall = [x for x in columns if quotes and characters(x).min(initial=255) <= ord("\r")]
    if not (tall or misfits):
        return columns, np.arange(first_line, first_line + len(columns[0]))
    breaks = _counts(columns, r"\r\n|\r|\n")
    fits = np.ones(len(breaks) + len(misfits), dtype=bool)
    fits[[row.number - 1 for row in misfits]] = False
    heights = np.ones(len(fits), dtype=np.int64)
    heights[fits] += breaks
    lines = np.cumsum(heights) - heights + first_line
    for row in misfits:
        if row.text.replace(separator, "").replace('""', "").strip():
            raise OpegymError(
                f"The rows of {path} do not match its header: line {lines[row.number - 1]} has "
                f"{row.actual_columns} cells, and the header has {width}. It reads "
                f"{row.text[:80]!r}. Is the file cut off, or a quote or separator out of place? "
                'A quote inside quotes is "", with no backslash, and R needs row.names=FALSE.'
            )
    lines, last = lines[fits], (columns[-1][-1].as_py() or "").replace('"', '""').encode()
    if last.strip() and last.endswith((b"\n", b"\r")) and data.endswith(b'"' + last):
        raise OpegymError(
            f"In {path}, a quote in the row on line {lines[-1]} is never closed. Is it cut off?"
        )
    hides_rows = _counts(columns, re.escape(separator)) >= breaks * (width - 1)
    for row in np.flatnonzero(hides_rows & (breaks * (width - 1) > 0))[:1]:
        notes.append(
            f"Line {lines[row]} starts a quoted cell of {breaks[row] + 1} lines that look like "
            "rows. If its quote is stray, remove it, since those rows are not read."
        )
        warn(f"{path}: {notes[-1]}")
    return columns, lines


def _counts(columns: Sequence[pa.Array], pattern: str) -> IntArray:
    """Return how often each row's cells hold the pattern."""
    found = (pc.count_substring_regex(x, pattern).fill_null(0).to_numpy() for x in columns)
    return np.asarray(sum(found))


def below(columns: list[pa.Array], lines: IntArray, header: Sequence[str] | None) -> Table:
    """Return the rows that are neither blank nor the header, which joined files repeat."""
    columns, first = list(map(trimmed, columns)), int(header is not None)
    names = [(column[0].as_py() or "") * first for column in columns]
    notes = [f"The header is on line {lines[0]}."] if lines[0] > 1 else []
    data = pa.table(columns, [name or f"column_{place + 1}" for place, name in enumerate(names)])
    data, lines = data.slice(first), lines[first:]
    dropped = np.full(len(data), bool(re.search(r"[^\W\d]", "".join(names))))
    for column, name in reversed(list(zip(data.columns, names, strict=True))):
        if dropped.any():  # Each of the joined files may begin with a byte-order mark.
            spellings = pa.array([name or None, f"\ufeff{name}"], column.type)
            dropped &= np.asarray(pc.is_in(column, spellings))
    if all(column.null_count for column in data.columns):
        dropped |= np.logical_and.reduce([is_missing(column) for column in data.columns])
    if dropped.any():
        data, lines = data.filter(~dropped), lines[~dropped]
    return Table(data, lambda row: f"line {lines[row]}", notes, untyped=True)

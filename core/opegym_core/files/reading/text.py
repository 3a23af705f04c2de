"""CSV, TSV and sheets as people and spreadsheets save them, with every cell left as text.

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

from opegym_core.arrays import BoolArray, IntArray
from opegym_core.data.columns import plain_name
from opegym_core.errors import OpegymError
from opegym_core.files.reading import numerals
from opegym_core.files.reading.rows import ROW_BYTES, split
from opegym_core.files.reading.table import Table, characters, is_missing

_SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 100


@dataclass(frozen=True)
class TextFormat:
    """What a text file cannot say about itself."""

    encoding: str = "utf-8-sig"
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise OpegymError(f"decimal must be '.' or ','; found {self.decimal!r}.")


def read_text(path: Path, header: Sequence[str] | None, text: TextFormat) -> Table:
    """Return the file's cells as text, without blank rows. A `header` of None means none."""
    data = read_utf8(path, text.encoding)
    head = [
        line.decode(errors="ignore")
        for line in data[:ROW_BYTES].splitlines(keepends=True)[:HEADER_SEARCH_LINES]
    ]
    try:
        candidates = [
            (place, separator, _first_row([line], separator))
            for (place, line), separator in itertools.product(enumerate(head), _SEPARATORS)
        ]
        skipped, separator = _find_header(path, candidates, header or ())
        names = _first_row(head[skipped:], separator)
        body = data[len("".join(head[:skipped]).encode()) :]
        below = _first_row(head[skipped + 1 :], separator)
        if len(names) == len(below) + 1 and below and not names[-1]:
            # The header alone ends in a separator.
            body, names = (
                re.sub(rb"(?m)[%b] *(?=\r|$)" % separator.encode(), b"", body, count=1),
                names[:-1],
            )
        rows = split(path, body, separator, len(names), skipped + 1)
    except (csv.Error, pa.ArrowInvalid) as error:
        raise OpegymError(
            f"Cannot split {path} into rows ({error}). Is a quote left open? "
            f"A row may take up {ROW_BYTES >> 20} MB."
        ) from error
    columns = [_trimmed(column) if _may_be_padded(column) else column for column in rows.columns]
    table = _below_header(columns, rows.lines, header is not None)
    table.notes += rows.notes
    table.decimal, table.separator = text.decimal, separator
    return table


def read_grid(
    path: Path, rows: Sequence[Sequence[str]], header: Sequence[str] | None, text: TextFormat
) -> Table:
    """Return a sheet's cells as `read_text` does a file's. `rows` start at the sheet's first."""
    head = rows[:HEADER_SEARCH_LINES]
    width = max(map(len, head), default=0)
    candidates = [
        (place, ",", [*row, *[""] * (width - len(row))]) for place, row in enumerate(head)
    ]
    skipped, _ = _find_header(path, candidates, header or ())
    columns = [
        _trimmed(pa.array(cells, pa.large_string()))
        for cells in itertools.zip_longest(*rows[skipped:])
    ]
    table = _below_header(columns, np.arange(skipped, len(rows)) + 1, header is not None)
    table.decimal = text.decimal
    return table


def read_utf8(path: Path, encoding: str) -> bytes:
    """Return a file's text as UTF-8 with no byte-order mark, which is what Arrow parses."""
    try:
        with pa.input_stream(path) as file:
            data: bytes = file.read()
        if not (encoding == TextFormat.encoding and data.isascii()):  # That is UTF-8 already.
            data = data.decode(encoding).encode()
        if b"\0" in data:
            raise UnicodeError("it holds zero bytes")
    except (UnicodeError, LookupError) as error:
        raise OpegymError(
            f"Cannot read {path} as {encoding.removesuffix('-sig')} text ({error}). "
            "Save it as UTF-8, or give its encoding, such as encoding='cp1252' or 'utf-16'."
        ) from error
    except OSError as error:
        raise OpegymError(f"Cannot read {path}: {error}") from error
    return data


def _first_row(lines: Sequence[str], separator: str) -> list[str]:
    return next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])


def _find_header(
    path: Path, candidates: Iterable[tuple[int, str, list[str]]], wanted: Sequence[str]
) -> tuple[int, str]:
    """Return the place and separator of the best candidate, each of which comes with its cells."""
    best, found = (0, False, False, 0), None
    plain = {plain_name(name) for name in wanted}
    for place, separator, fields in candidates:
        names = {plain_name(name) for name in fields} - {""}
        # Failing a match, the widest line lets the error list the columns that do exist.
        filled = [bool(field.strip()) for field in fields]
        # A title fills one cell. So does the header ",0" of a saved Series, but it is the last.
        several = sum(filled) > 1 or (len(filled) > 1 and filled[-1])
        score = (
            len(plain & names),
            several,
            several and separator != ",",
            len(fields) * bool(names),
        )
        if score > best:
            best, found = score, (place, separator)
    if found is None:
        raise OpegymError(f"{path} is empty.")
    return found


def _may_be_padded(column: pa.Array) -> bool:
    codes = characters(column)
    return bool(codes.min(initial=255) <= ord(" ") or codes.max(initial=0) > ord("~"))


def _trimmed(column: pa.Array) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    empty = pc.equal(column, "")
    return numerals.blank(column, empty) if pc.any(empty).as_py() else column


def _below_header(columns: list[pa.Array], lines: IntArray, has_header: bool) -> Table:
    """Return the rows that are neither blank nor the header, which joined files repeat."""
    names = [(column[0].as_py() or "") if has_header else "" for column in columns]
    notes = [f"The header is on line {lines[0]}."] if lines[0] > 1 else []
    data = pa.table(columns, [name or f"column_{place + 1}" for place, name in enumerate(names)])
    data, lines = data.slice(int(has_header)), lines[int(has_header) :]
    dropped = np.zeros(len(data), dtype=bool)
    if all(column.null_count for column in data.columns):
        dropped = np.logical_and.reduce([is_missing(column) for column in data.columns])
    if re.search(r"[^\W\d]", "".join(names)):
        dropped |= _repeats_header(data, names)
    if dropped.any():
        data, lines = data.filter(~dropped), lines[~dropped]
    return Table(data, lines, notes, untyped=True)


def _repeats_header(data: pa.Table, names: list[str]) -> BoolArray:
    same = np.ones(len(data), dtype=bool)
    for column, name in reversed(list(zip(data.columns, names, strict=True))):
        if same.any():
            # Each of the joined files may begin with a byte-order mark.
            found = pc.is_in(column, pa.array([name or None, f"\ufeff{name}"], column.type))
            same &= np.asarray(found)
    return same

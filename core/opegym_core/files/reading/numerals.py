"""Numbers that are written as text, under either decimal mark, and other work on cells of text."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import BoolArray
from opegym_core.files.reading.table import Table, once
from opegym_core.files.reading.types import cast, characters, is_text, plain, starts

#: What statistics programs, databases and spreadsheets write for a missing number.
MISSING = ("na", "n/a", "#n/a", "nan", "null", "<na>", "\\n", "#null!", ".")
#: These are missing among measurements, but may be labels elsewhere.
MAYBE_MISSING = ("none", "-", "--", "–", "—", "?")
NO_NUMBER = MISSING + MAYBE_MISSING
COMMAS = "Commas in numbers are decimal marks."
_SAMPLE_ROWS = 10_000
_NUMBER = r"^[+-]?((\d+|[1-9]\d{{0,2}}([{1} '’]\d{{3}})+)([{0}]\d*)?|[{0}]\d+|inf)(e[+-]?\d+)?$"
_PATTERNS = {".": _NUMBER.format(".", ","), ",": _NUMBER.format(",", ".")}
_USUAL_MARK = {",": ".", ";": ","}


def parse(table: Table, name: str) -> pa.Array:
    """Return a column's text as int64 or float64, with null for each cell that is no number."""
    numbers, mark = with_mark(table, name)
    table.notes += [COMMAS] * (mark == ",")
    return numbers


@once
def with_mark(table: Table, name: str) -> tuple[pa.Array, str]:
    """Return the same, and the decimal mark that the column has."""
    cells = table.column(name)
    if (whole := cast(cells, pa.int64())) is not None:
        return whole, "."
    if len(mark := _marks_shown(sample(cells, 1000))) == 1:
        # Most columns show their mark at once, and need no pattern matched to every cell.
        text = cells if mark == "." else _with_points(cells, "_")
        numbers = cast(text, pa.float64()) or cast(blank(text, among(cells, MISSING)), pa.float64())
        if numbers is not None:
            return numbers, mark
    encoded = cells.dictionary_encode()
    text = _tidy(encoded.dictionary)
    mark = _marks_shown(text)[:1] or _mark_from_context(table, name, cells)
    text = blank(text, ~matches(text, _PATTERNS[mark]))
    text = pc.replace_substring_regex(
        text if mark == "." else _with_points(text, ""), r"^\+|[, '’]", ""
    )
    return (cast(text, pa.int64()) or text.cast(pa.float64())).take(encoded.indices), mark


def sample(cells: pa.Array, size: int = _SAMPLE_ROWS) -> pa.Array:
    """Return at most `size` cells, from all parts of the column."""
    if len(cells) <= size:
        return cells
    # The golden ratio's multiples fall in step with no period that a log may have.
    places = np.sort(np.arange(size) * 0.6180339887498949 % 1 * len(cells)).astype(np.int64)
    return cells.take(places[np.diff(places, prepend=-1) > 0])


def holds(cells: pa.Array, wanted: bytes) -> bool:
    """Return whether any cell may hold one of the ASCII characters."""
    return any((characters(cells) == code).any() for code in wanted)


def matches(cells: pa.Array, pattern: str) -> BoolArray:
    """Return which cells hold the pattern, in any case."""
    return np.asarray(pc.match_substring_regex(cells, pattern, ignore_case=True).fill_null(False))


def among(cells: pa.Array, words: tuple[str, ...]) -> BoolArray:
    """Return which cells are empty or one of the lower-case words, in any case."""
    # Arrow's ascii_lower garbles a slice that has been cast to another type of string.
    found = pc.is_in(pc.utf8_lower(cells), pa.array(("", *words), pa.string()))
    return np.asarray(pc.or_(found, cells.is_null()))


def blank(cells: pa.Array, where: BoolArray | pa.Array) -> pa.Array:
    """Return the cells, with nulls in some places."""
    return pc.if_else(where, pa.nulls(len(cells), cells.type), cells)


def trimmed(cells: pa.Array) -> pa.Array:
    """Return text without the space around it, and with null where nothing is left."""
    codes = characters(cells)
    if codes.min(initial=255) <= ord(" ") or codes.max(initial=0) > ord("~"):
        cells = pc.utf8_trim_whitespace(cells)
    return cells if np.diff(starts(cells)).all() else blank(cells, pc.equal(cells, ""))


def look_numeric(cells: pa.Array) -> BoolArray:
    """Return which cells are numbers under one mark or the other."""
    return matches(_tidy(cells), "|".join(_PATTERNS.values()))


def _tidy(cells: pa.Array) -> pa.Array:
    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "−", "-")
    return pc.replace_substring_regex(cells, "[\u00a0\u202f\u2009]", " ")


def _with_points(cells: pa.Array, for_points: str) -> pa.Array:
    return pc.replace_substring(pc.replace_substring(cells, ".", for_points), ",", ".")


def _marks_shown(cells: pa.Array) -> str:
    """Return the marks that some cell needs in order to be a number, the more needed first."""
    point, comma = (matches(cells, pattern) for pattern in _PATTERNS.values())
    needs = {".": (point & ~comma).sum(), ",": (comma & ~point).sum()}
    return "".join(sorted((mark for mark in needs if needs[mark]), key=lambda mark: -needs[mark]))


def marks_in(columns: Iterable[pa.ChunkedArray]) -> str:
    """Return the decimal marks that any of the columns shows."""
    return "".join({mark for x in columns if is_text(x) for mark in _marks_shown(plain(sample(x)))})


def _mark_from_context(table: Table, name: str, cells: pa.Array) -> str:
    """Return the decimal mark of a column such as 1,250 and 2,500, or refuse it."""
    if table.decimal is not None or not holds(cells, b".,"):
        return table.decimal or "."
    shown = table.marks()
    points, commas = (look_numeric(cells) & matches(cells, mark) for mark in (r"\.", ","))
    has_mark = (points if shown == "." else commas).any()
    if len(shown) == 1 and (has_mark or _USUAL_MARK.get(table.separator, shown) == shown):
        return shown
    problem = "Its mark could be a decimal mark or group thousands. Give decimal='.' or ','."
    table.refuse(name, commas | points & (table.separator == ";"), problem)
    return "."

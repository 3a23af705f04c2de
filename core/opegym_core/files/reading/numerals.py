"""Numbers that are written as text, under either decimal mark."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import BoolArray, IntArray
from opegym_core.files.reading.table import Table, characters, is_text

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


def parse(table: Table, name: str, cells: pa.Array) -> pa.Array:
    """Return the cells as int64 or float64, with null for each one that is no number."""
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), pa.float64())
    if (whole := cast(cells, pa.int64())) is not None:
        return whole
    if len(shown := _marks_shown(sample(cells))) == 1:
        # Most columns show their mark at once, and need no pattern matched to every cell.
        plain = cells if shown == "." else _swap_marks(cells)
        numbers = cast(plain, pa.float64())
        if numbers is None:
            numbers = cast(blank(plain, among(cells, MISSING)), pa.float64())
        if numbers is not None:
            _note_mark(table, shown)
            return numbers
    encoded = cells.dictionary_encode()
    spellings = _tidy(encoded.dictionary)
    mark = _marks_shown(spellings)[:1] or _mark_from_context(table, name, cells)
    _note_mark(table, mark)
    plain = blank(spellings, ~matches(spellings, _PATTERNS[mark]))
    plain = pc.replace_substring_regex(
        plain if mark == "." else _swap_marks(plain, grouped=True), r"^\+|[, '’]", ""
    )
    whole = cast(plain, pa.int64())
    return (plain.cast(pa.float64()) if whole is None else whole).take(encoded.indices)


def only_numbers(table: Table, name: str, cells: pa.Array) -> pa.Array:
    """Return the cells as numbers if each is one or is missing, and else as they are."""
    numbers = parse(table, name, cells)
    is_clean = numbers.null_count == cells.null_count
    is_clean = is_clean or among(cells.filter(numbers.is_null()), NO_NUMBER).all()
    return numbers if is_clean else cells


def cast(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Return the cells as Arrow itself reads them, or None if it cannot read them all."""
    try:
        sample(cells, 100).cast(kind)  # A cast that fails is slow, so a few cells go first.
        found = cells.cast(kind)
    except pa.ArrowInvalid:
        return None
    is_hexadecimal = pa.types.is_integer(kind) and characters(cells).max(initial=0) > ord("9")
    return None if is_hexadecimal else found


def sample(cells: pa.Array, size: int = _SAMPLE_ROWS) -> pa.Array:
    """Return at most `size` cells, from all parts of the column."""
    return cells if len(cells) <= size else cells.take(sample_rows(len(cells), size))


def sample_rows(count: int, size: int = _SAMPLE_ROWS) -> IntArray:
    """Return the rows that `sample` takes from a column of `count`, in order."""
    if count <= size:
        return np.arange(count)
    # The golden ratio's multiples fall in step with no period that a log may have.
    places = np.arange(size) * 0.6180339887498949 % 1 * count
    return np.unique(places.astype(np.int64))


def holds(cells: pa.Array, wanted: bytes) -> bool:
    """Return whether any cell may hold one of the ASCII characters."""
    return any((characters(cells) == code).any() for code in wanted)


def matches(cells: pa.Array, pattern: str) -> BoolArray:
    """Return which cells hold the pattern, in any case."""
    return np.asarray(pc.match_substring_regex(cells, pattern, ignore_case=True).fill_null(False))


def blank(cells: pa.Array, where: BoolArray | pa.Array) -> pa.Array:
    """Return the cells, with nulls in some places."""
    # Given one null instead of an array, PyArrow 18 corrupts the end of a sliced text column.
    return pc.if_else(where, pa.nulls(len(cells), cells.type), cells)


def among(cells: pa.Array, words: tuple[str, ...]) -> BoolArray:
    """Return which cells are empty or one of the lower-case words, in any case."""
    # Arrow's ascii_lower garbles a slice that has been cast to another type of string.
    found = pc.is_in(pc.utf8_lower(cells), pa.array(words, pa.string()))
    return np.asarray(pc.or_(found, cells.is_null()))


def look_numeric(cells: pa.Array) -> BoolArray:
    """Return which cells are numbers under one mark or the other."""
    return matches(_tidy(cells), "|".join(_PATTERNS.values()))


def _tidy(cells: pa.Array) -> pa.Array:
    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "−", "-")
    return pc.replace_substring_regex(cells, "[\u00a0\u202f\u2009]", " ")


def _swap_marks(cells: pa.Array, grouped: bool = False) -> pa.Array:
    """Return decimal commas as points. Points are dropped if `grouped`, and else spoil the cell."""
    return pc.replace_substring(pc.replace_substring(cells, ".", "" if grouped else "_"), ",", ".")


def _marks_shown(cells: pa.Array) -> str:
    """Return the marks that some cell needs in order to be a number, the more needed first."""
    point, comma = (matches(cells, pattern) for pattern in _PATTERNS.values())
    needs = {".": (point & ~comma).sum(), ",": (comma & ~point).sum()}
    return "".join(sorted((mark for mark in needs if needs[mark]), key=lambda mark: -needs[mark]))


def _mark_from_context(table: Table, name: str, cells: pa.Array) -> str:
    """Return the decimal mark of a column such as 1,250 and 2,500, or refuse it."""
    if table.decimal is not None or not holds(cells, b".,"):
        return table.decimal or "."
    others = (
        table.column(other)
        for other in table.data.column_names
        if other in table.measured and other != name
    )
    shown = "".join({m for other in others if is_text(other) for m in _marks_shown(sample(other))})
    numeric = look_numeric(cells)
    points, commas = (numeric & matches(cells, mark) for mark in (r"\.", ","))
    if len(shown) == 1:
        is_own_mark = (points if shown == "." else commas).any()
        if is_own_mark or _USUAL_MARK.get(table.separator, shown) == shown:
            return shown
    table.refuse(
        name,
        commas | points & (table.separator == ";"),
        "Its mark could be a decimal mark or group thousands. Give decimal='.' or ','.",
    )
    return "."


def _note_mark(table: Table, mark: str) -> None:
    if mark == ",":
        table.notes.append(COMMAS)

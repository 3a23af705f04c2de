"""What a column of text holds when its role allows labels: numbers, dates, vectors or the text itself.

Numbers stay numbers unless that would lose a difference, as between the codes 1.1 and 1.10.
Text in JSON or a data frame was its maker's choice, so it stays unless it is plainly a measurement.
"""

import unicodedata
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import BoolArray
from opegym_core.data.labels import OFFSET
from opegym_core.errors import OpegymError
from opegym_core.files.reading import dates, numerals, types
from opegym_core.files.reading.numerals import among, matches, sample
from opegym_core.files.reading.table import Table, once
from opegym_core.files.reading.types import is_missing, is_text

Role = Literal["id", "action", "feature"]
# More values than this, with fewer rows each than that, are measurements rather than labels.
_FEW_LABELS, _FEW_REPEATS = 20, 5
# A column is nearly all numbers by its share of rows, or by its count of distinct values.
_ODD_SHARE, _NUMBERS_FOR_A_WORD = 0.02, 10
EXACT_IN_FLOAT, _LONG_CODE = 2**53, 10**18
_CODE = r"^[+-]?(0\d+|\d{19,})$"
# Spreadsheets round with a capital E. R writes a short round number exactly, as 1e+05.
_ROUNDED = r"^\d([.,]\d+)?((?-i:E)\+\d\d|e\+[1-9]\d)$"
_FRACTION = r"\d\.|\.\d|\de-\d"
# The brackets must match, since (0.5, 1.5] labels a bin.
_ENTRIES = r"[\s\[(]*([-+.\d]|nan|np\.)[\s\S]*"
_VECTOR = rf"^(\[{_ENTRIES}\]|(array|tensor)?\({_ENTRIES}\))$"
DATE = r"\d\d?[-/.]\d\d?[-/.]\d\d|^(19|20)\d\d-\d\d$|[a-z]{3}.{0,12}\b(19|20)\d\d\b"
_WRAPPED = {
    r"^[-+]?[$€£¥] ?[-+]?\d[\d.,]*$|^[-+]?[\d.,]*\d ?[%$€£¥]$|^[-+]?\d+[.,]\d+ ?\pL{1,5}$": (
        "Write the number without its unit."
    ),
    r"^[{\[].*\d\.\d": "Give each of its numbers a column of its own.",
}
NEARLY_ALL_NUMBERS = (
    "Nearly all of the column is numbers. Correct the cell or leave it empty, or declare "
    "labels with actions= or observations=."
)


@once
def typed(table: Table, name: str, role: Role) -> pa.Array:
    """Return a column with its text typed for the role. Labels come trimmed, and in Unicode's NFC."""
    cells = table.column(name)
    if not is_text(cells):
        return cells
    is_text_by_choice = pa.types.is_dictionary(table.data[name].type)
    if table.untyped and role != "id" and (flags := _as_flags(cells)) is not None:
        return flags
    if not (is_text_by_choice or (role == "id" and not table.untyped)):
        cells = _from_text(table, name, role)
    return tidy(cells) if is_text(cells) else cells


def _as_flags(cells: pa.Array) -> pa.Array | None:
    """Return the booleans that a text file wrote as true and false, or None if the cells are others."""
    words = ("true", "false", *numerals.MISSING)
    if not (among(sample(cells), words).all() and among(cells, words).all()):
        return None
    gaps = among(cells, numerals.MISSING)
    return None if gaps.all() else pa.array(among(cells, ("true",)), mask=gaps)


def tidy(text: pa.Array) -> pa.Array:
    """Return text without the space around it, and with one spelling of each accent."""
    if types.characters(text := numerals.trimmed(text)).max(initial=0) < 128:
        return text
    encoded = text.dictionary_encode()
    words = [unicodedata.normalize("NFC", word) for word in encoded.dictionary.to_pylist()]
    return pa.array(words, text.type).take(encoded.indices)


def ids(table: Table, name: str, of: str) -> pa.Array:
    """Return the ids of episodes or units. `of` names one of them, with its article."""
    column = typed(table, name, "id")
    if pa.types.is_nested(column.type):
        raise OpegymError(f"Column {name!r} must hold {of}'s id in each row; found {column.type}.")
    table.refuse(name, is_missing(column), f"Every row needs {of}.")
    if pa.types.is_floating(column.type):
        numbers = types.to_numpy(column)
        problem = "An id this large loses digits as a float. Read the ids as integers or text."
        table.refuse(name, np.abs(numbers) >= 2 / np.finfo(numbers.dtype).eps, problem)
    return column


def unused(table: Table, name: str) -> pa.Array:
    """Return a column that has no role, as numbers or flags if its source is untyped and nothing is lost."""
    cells = table.column(name)
    if table.untyped:
        if is_text(cells) and (flags := _as_flags(cells)) is not None:
            return flags
        try:
            is_numeric = _are_numeric(pc.unique(sample(cells))).all()
            return _from_text(table, name, "feature") if is_numeric else cells
        except OpegymError:
            pass
    return cells


def is_too_long(numbers: pa.Array) -> bool:
    """Return whether whole numbers have gaps, and would merge as the floats that can hold those."""
    if not (types.is_whole(numbers) and numbers.null_count):
        return False
    return _largest(numbers) >= EXACT_IN_FLOAT


def _largest(numbers: pa.Array) -> int:
    return int(max(abs(end.as_py() or 0) for end in pc.min_max(numbers).values()))


def _are_numeric(spellings: pa.Array) -> BoolArray:
    return numerals.look_numeric(spellings) | among(spellings, numerals.NO_NUMBER)


def _seldom_repeat(values: pa.Array) -> bool:
    distinct = len(pc.unique(values))
    return distinct > _FEW_LABELS and len(values) < _FEW_REPEATS * distinct


def _has_fractions(numbers: pa.Array) -> bool:
    return not types.is_whole(numbers) and bool(pc.any(pc.less(pc.floor(numbers), numbers)).as_py())


def _from_text(table: Table, name: str, role: Role) -> pa.Array:
    cells = table.column(name)
    spellings = pc.unique(some := sample(cells).drop_null())
    numeric, scattered = numerals.look_numeric(spellings), _seldom_repeat(some)
    if not (numeric.any() or _are_numeric(spellings).all()):
        return cells if role == "id" else _words(table, name, role, spellings, scattered)
    if not table.untyped:
        has_fractions = matches(spellings, _FRACTION).any()
        # Exports to JSON often quote measurements, so there even a few are believed.
        is_export = table.quoted and has_fractions and len(some) < _FEW_REPEATS * len(spellings)
        has_gaps = role == "feature" and not numeric.all()
        if not (is_export or (scattered and (has_gaps or has_fractions))):
            return cells
    if role == "id" and numerals.holds(cells, b"+,."):
        problem = "A spreadsheet has rounded this id, so different ones may have merged."
        table.refuse(name, matches(cells, _ROUNDED), f"{problem} Export the ids as text.")
        # Either reading of 1,250 is the same id, so neither is needed.
        if numerals.holds(cells, b",") or table.decimal == "," or table.separator == ";":
            return cells
    if table.decimal == "." and not scattered and matches(spellings, r",\d\d?$").any():
        return cells
    numbers = numerals.with_mark(table, name)[0]
    if not _has_labels(table, name, numbers, role) and _lose_nothing(table, name, numbers, role):
        return numerals.parse(table, name)
    return _words(table, name, role, spellings[:0], scattered) if role == "feature" else cells


def _has_labels(table: Table, name: str, numbers: pa.Array, role: Role) -> bool:
    """Return whether the cells that are no numbers are labels. Refuse them if they are slips."""
    cells = table.column(name)
    if numbers.null_count == cells.null_count:
        return False
    if not (odd := is_missing(numbers) & ~among(cells, numerals.MISSING)).any():
        return False
    are_rare = odd.sum() <= _ODD_SHARE * (odd.sum() + len(numbers) - numbers.null_count)
    if role == "id":
        slips = odd & ~matches(cells, r"\d")  # 17b is an id, but Total is not.
        are_lone = len(pc.unique(cells.filter(slips))) == slips.sum() < (~odd).sum()
        problem = "The other ids are numbers. Correct it, or remove its row."
        table.refuse(name, slips & (are_rare or are_lone), problem)
        return True
    known = sample(numbers).drop_null()
    distinct, fractions = len(pc.unique(known)), _has_fractions(known)
    words = len(pc.unique(sample(cells).filter(sample(pa.array(odd)))))
    is_measured = _seldom_repeat(known) and words <= distinct
    is_measured |= fractions and distinct >= _NUMBERS_FOR_A_WORD * words
    harmless: tuple[str, ...] = numerals.MAYBE_MISSING
    if role == "action":  # Doing nothing is an action, unless the others are doses.
        harmless = () if fractions and distinct > _FEW_LABELS else ("none",)
    slips = odd & ~among(cells, harmless)
    table.refuse(name, slips & (are_rare or is_measured), NEARLY_ALL_NUMBERS)
    return bool(slips.any() or role == "action" or not (are_rare or is_measured or fractions))


def _lose_nothing(table: Table, name: str, numbers: pa.Array, role: Role) -> bool:
    """Return whether numbers keep apart what their text does, and are no codes such as 007."""
    cells, some = table.column(name), sample(numbers).drop_null()
    if types.is_whole(numbers):
        codes, starts = types.characters(cells), types.starts(cells)
        heads = starts[:-1][np.diff(starts) > 1] - starts[0]
        is_padded = (
            codes.take(heads + (codes.take(heads) < ord("0"))) == ord("0")
        ).any()  # After a sign.
        is_long = is_too_long(numbers) or (role != "id" and _largest(numbers) >= _LONG_CODE)
        return not (is_long or (is_padded and matches(cells, _CODE).any()))
    if role != "id" and _seldom_repeat(some) and _has_fractions(some):
        return True
    encoded = cells.dictionary_encode()
    if matches(encoded.dictionary, _CODE).any():
        return False
    pairs = pa.table({"place": encoded.indices, "number": numbers}).filter(~is_missing(numbers))
    first: dict[float, str] = {}
    for pair in pairs.group_by(pairs.column_names, use_threads=False).aggregate([]).to_pylist():
        text = encoded.dictionary[pair["place"]].as_py()
        twins = first.setdefault(pair["number"], text), text
        # Programs write one number as 1 and 1.0, or as 0.0 and -0.0.
        plain = {x.lstrip("+-−").removesuffix(".0").removesuffix(",0").lower() for x in twins}
        if len(set(twins) if role == "id" else plain) > 1:
            table.notes.append(
                f"Column {name!r} has both {twins[0]!r} and {text!r}, so it is read as labels. "
                "If they are one number, write them alike."
            )
            return False
    return True


def _words(table: Table, name: str, role: Role, spellings: pa.Array, scattered: bool) -> pa.Array:
    """Return text as labels, unless it is measurements in some wrapping."""
    cells = table.column(name)

    def are_mostly(pattern: str) -> bool:
        return bool(2 * matches(spellings, pattern).sum() > len(spellings))

    if are_mostly(_VECTOR):
        fractions = matches(spellings, _FRACTION).any() and (scattered or table.untyped)
        is_tuple = matches(spellings, "true|false|'").any()
        return vectors(table, name) if fractions or (scattered and not is_tuple) else cells
    may_be_times = (
        role == "feature" and len(spellings) > _FEW_LABELS and (table.untyped or scattered)
    )
    if may_be_times and are_mostly(f"{dates.DURATION}|{dates.CLOCK}"):
        return dates.durations(table, name)
    if may_be_times and are_mostly(DATE):
        return moments(table, name)
    for pattern, problem in _WRAPPED.items():
        if scattered and are_mostly(pattern):
            problem = f"As labels these would hardly ever repeat. {problem}"
            table.refuse(name, matches(cells, pattern), problem)
    table.notes += [f"Column {name!r} is read as labels, though they seldom repeat."] * scattered
    return cells


@once
def moments(table: Table, name: str) -> pa.Array:
    """Return text as local dates and times if it holds nothing else but gaps, and else as it is."""
    cells = table.column(name)
    known = ~among(cells, (*numerals.NO_NUMBER, "nat"))
    local = table.of({name: pc.replace_substring_regex(cells, OFFSET, r"\1")})
    found = dates.moments(
        local.some([name], np.flatnonzero(known)), name, None, required=False, exact=True
    )
    if found is None:
        return cells
    return pa.array(found, pa.timestamp("ns")).take(pa.array(np.cumsum(known) - 1, mask=~known))


@once
def vectors(table: Table, name: str) -> pa.Array:
    """Return arrays that were printed as [0.5 1.5], [0.5, 1.5] or array([0.5, 1.5]) as lists."""
    cells = table.column(name)
    cells = numerals.blank(cells, among(cells, (*numerals.MISSING, "none")))
    bare = pc.replace_substring_regex(cells, r"dtype=[\w.]+|[\w.]*\(|[\[\]),;]", " ")
    lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(bare))
    entries = lists.flatten()
    numbers = types.cast(entries, pa.int64()) or types.cast(entries, pa.float64())
    if numbers is None:
        table.refuse(
            name,
            ~matches(entries, r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf)$"),
            "Expected an array of numbers. NumPy leaves out the middle of a long one when it "
            "prints it, so save arrays as Parquet, or give each number a column.",
            pc.list_parent_indices(lists).to_numpy(),
        )
        return cells
    return types.lists(types.list_sizes(lists), numbers, is_missing(lists))

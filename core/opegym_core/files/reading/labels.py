"""What a column of text holds when its role allows labels: numbers, vectors or the text itself.

Numbers stay numbers unless that would lose a difference, as between the codes 1.1 and 1.10.
Text in JSON or a data frame was its maker's choice, so it stays unless it is plainly a measurement.
"""

import dataclasses
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.errors import OpegymError
from opegym_core.files.reading import numerals
from opegym_core.files.reading.table import Table, is_missing, is_text

Role = Literal["id", "action", "feature", "extra"]
# More values than this, with fewer rows each than that, are measurements rather than labels.
_FEW_LABELS, _FEW_REPEATS = 20, 5
# A column is nearly all numbers by its share of rows, or by its count of distinct values.
_ODD_SHARE, _NUMBERS_FOR_A_WORD = 0.02, 10
EXACT_IN_FLOAT, _LONG_CODE = 2**53, 10**18
_PADDED, _LONG = r"^[+-]?0\d+$", r"^[+-]?\d{19,}$"
# Spreadsheets round with a capital E. R writes a short round number exactly, as 1e+05.
_ROUNDED = r"^\d([.,]\d+)?((?-i:E)\+\d\d|e\+[1-9]\d)$"
_FRACTION = r"\d\.|\.\d|\de-\d"
# The brackets must match, since (0.5, 1.5] labels a bin.
_ENTRIES = r"[\s\[(]*([-+.\d]|nan|np\.)[\s\S]*"
_VECTOR = rf"^(\[{_ENTRIES}\]|(array|tensor)?\({_ENTRIES}\))$"
_WITH_UNIT = r"^[-+]?[$€£¥] ?[-+]?\d[\d.,]*$|^[-+]?[\d.,]*\d ?[%$€£¥]$|^[-+]?\d+[.,]\d+ ?\pL{1,5}$"
_SCATTERED = "Column {!r} is read as labels, though they seldom repeat."
_NEARLY_ALL_NUMBERS = (
    "Nearly all of the column is numbers. Correct the cell or leave it empty, or declare "
    "labels with actions= or observations=."
)


def typed(table: Table, name: str, role: Role) -> pa.Array:
    """Return a column with its text typed for the role."""
    cells = table.column(name)
    if pa.types.is_struct(cells.type) and len(cells.type) and role != "extra":
        keys = [field.name for field in cells.type]
        parts = dataclasses.replace(table, data=pa.table(cells.flatten(), keys), measured=[])
        if len(set(keys)) == len(keys):
            fields = [typed(parts, key, role) for key in keys]
            return pa.StructArray.from_arrays(fields, keys, mask=cells.is_null())
    if not is_text(cells) or pa.types.is_dictionary(table.data[name].type):
        return cells
    if role in ("id", "extra") and table.says_text(cells):
        return cells
    if table.whole is None:
        return _from_text(table, name, cells, role)
    if name not in table.whole.types:
        table.whole.types[name] = _from_text(table, name, cells, role).type
    return _as_type(table, name, cells, table.whole.types[name])


def _as_type(table: Table, name: str, cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Return a part's text as the kind of value that the whole column holds."""
    if pa.types.is_nested(kind):
        return _vectors(table, name, cells)
    if is_text(pa.nulls(0, kind)):
        return cells
    numbers = numerals.parse(table, name, cells)
    odd = is_missing(numbers) & ~is_missing(cells) & ~numerals.among(cells, numerals.NO_NUMBER)
    table.refuse(name, odd, _NEARLY_ALL_NUMBERS)
    return numbers


def _from_text(table: Table, name: str, cells: pa.Array, role: Role) -> pa.Array:
    some = numerals.sample(cells).drop_null()
    spellings = pc.unique(some)
    numeric = numerals.look_numeric(spellings)
    words = ~numeric & ~numerals.among(spellings, numerals.NO_NUMBER)
    scattered = _seldom_repeat(len(spellings), len(some))
    if words.any() and role == "extra":
        return cells
    if words.any() and not numeric.any():
        return cells if role == "id" else _words(table, name, cells, spellings, scattered)
    if table.says_text(cells):
        has_gaps = role == "feature" and not numeric.all()
        has_fractions = numerals.matches(spellings, _FRACTION).any()
        # Exports to JSON often quote measurements, so there even a few are believed.
        is_export = table.quoted and has_fractions and len(some) < _FEW_REPEATS * len(spellings)
        if not (is_export or (scattered and (has_gaps or has_fractions))):
            return cells
    if table.decimal == "." and not scattered and numerals.matches(spellings, r",\d\d?$").any():
        return cells
    # Whatever its mark means, an id is the same id.
    trial = dataclasses.replace(table, notes=[], decimal="." if role == "id" else table.decimal)
    try:
        column = _numbers_or_text(trial, name, cells, role, scattered)
    except OpegymError:
        if role == "extra":
            return cells
        raise
    if role == "feature" and scattered and is_text(column):
        trial.notes.append(_SCATTERED.format(name))
    if role != "extra":
        table.notes += [x for x in trial.notes if not (is_text(column) and x == numerals.COMMAS)]
    return column


def ids(table: Table, name: str, of: str) -> pa.Array:
    """Return the ids of episodes or units. `of` names one of them, with its article."""
    column = typed(table, name, "id")
    table.refuse(name, is_missing(column), f"Every row needs {of}.")
    if pa.types.is_floating(column.type):
        table.refuse(
            name,
            np.abs(column.cast(pa.float64()).to_numpy()) >= EXACT_IN_FLOAT,
            "An id this large loses digits as a float. Read the ids as integers or text.",
        )
    return column


def _seldom_repeat(distinct: int, rows: int) -> bool:
    return distinct > _FEW_LABELS and rows < _FEW_REPEATS * distinct


def _numbers_or_text(
    table: Table, name: str, cells: pa.Array, role: Role, scattered: bool
) -> pa.Array:
    if role == "id" and numerals.holds(cells, b"+"):
        table.refuse(
            name,
            numerals.matches(cells, _ROUNDED),
            "A spreadsheet has rounded this id, so different ones may have merged. Export the "
            "table again with the ids as text.",
        )
    if role == "id" and numerals.holds(cells, b","):
        return cells  # Either reading of 1,250 is the same id, so neither is needed.
    numbers = numerals.parse(table, name, cells)
    if numbers.null_count > cells.null_count and _has_labels(table, name, cells, numbers, role):
        return cells
    if pa.types.is_integer(numbers.type):
        low, high = (end.as_py() or 0 for end in pc.min_max(numbers).values())
        is_long = role != "id" and max(high, -low) >= _LONG_CODE
        padded = cells.filter(pc.or_(pc.starts_with(cells, "0"), pc.starts_with(cells, "-0")))
        return cells if is_long or numerals.matches(pc.unique(padded), _PADDED).any() else numbers
    if scattered and role != "id" and _has_fractions(numerals.sample(numbers)):
        return numbers
    encoded = cells.dictionary_encode()
    if numerals.matches(encoded.dictionary, f"{_PADDED}|{_LONG}").any():
        return cells
    if twins := _twins(encoded, numbers, role):
        table.notes.append(
            f"Column {name!r} has both {twins[0]!r} and {twins[1]!r}, so it is read as labels. "
            "If they are one number, write them alike."
        )
        return cells
    return numbers


def _has_labels(table: Table, name: str, cells: pa.Array, numbers: pa.Array, role: Role) -> bool:
    """Return whether the cells that are no numbers are labels. Refuse them if they are slips."""
    odd = is_missing(numbers) & ~numerals.among(cells, numerals.MISSING)
    if not odd.any():
        return False
    are_rare = odd.sum() <= _ODD_SHARE * (odd.sum() + len(numbers) - numbers.null_count)
    if role == "id":
        slips = odd & ~numerals.matches(cells, r"\d")  # 17b is an id, but Total is not.
        problem = "The other ids are numbers. Correct it, or remove its row."
        are_lone = len(pc.unique(cells.filter(slips))) == slips.sum() < (~odd).sum()
        table.refuse(name, slips & (are_rare or are_lone), problem)
        return True
    known = numerals.sample(numbers).drop_null()
    distinct, fractions = len(pc.unique(known)), _has_fractions(known)
    words = len(pc.unique(numerals.sample(cells).filter(numerals.sample(pa.array(odd)))))
    is_measured = _seldom_repeat(distinct, len(known)) and words <= distinct
    is_measured |= fractions and distinct >= _NUMBERS_FOR_A_WORD * words
    harmless: tuple[str, ...] = numerals.MAYBE_MISSING
    if role == "action":  # Doing nothing is an action, unless the others are doses.
        harmless = () if fractions and distinct > _FEW_LABELS else ("none",)
    slips = odd & ~numerals.among(cells, harmless)
    if not slips.any() and role != "action":
        return not (are_rare or is_measured or fractions)
    table.refuse(name, slips & (are_rare or is_measured), _NEARLY_ALL_NUMBERS)
    return True


def _has_fractions(numbers: pa.Array) -> bool:
    if not pa.types.is_floating(numbers.type):
        return False
    return bool(pc.any(pc.less(pc.floor(numbers), numbers)).as_py())


def _twins(encoded: pa.DictionaryArray, numbers: pa.Array, role: Role) -> list[str]:
    """Return two spellings of one number, if there are any."""
    known = ~is_missing(numbers)
    values = np.full(len(encoded.dictionary), np.nan)
    values[encoded.indices.filter(known).to_numpy()] = numbers.filter(known).to_numpy()
    order = np.argsort(values)
    for place in np.flatnonzero(values[order][1:] == values[order][:-1]):
        pair: list[str] = encoded.dictionary.take(order[place : place + 2]).to_pylist()
        # Programs write one number as 1 and 1.0, or as 0.0 and -0.0.
        plain = {x.lstrip("+-−").removesuffix(".0").removesuffix(",0").lower() for x in pair}
        if role == "id" or len(plain) > 1:
            return pair
    return []


def _words(
    table: Table, name: str, cells: pa.Array, spellings: pa.Array, scattered: bool
) -> pa.Array:
    """Return text as labels, unless it is measurements in some wrapping."""
    if numerals.matches(spellings, _VECTOR).mean() > 0.5:
        fractions = numerals.matches(spellings, _FRACTION).any()
        is_tuple = numerals.matches(spellings, "true|false|'").any()
        if (scattered and not is_tuple) or (fractions and (scattered or table.untyped)):
            return _vectors(table, name, cells)
    elif scattered:
        for pattern, problem in (
            (_WITH_UNIT, "Write the number without its unit."),
            (r"^[{\[].*\d\.\d", "Give each of its numbers a column of its own."),
        ):
            if numerals.matches(spellings, pattern).mean() > 0.5:
                problem = f"As labels these would hardly ever repeat. {problem}"
                table.refuse(name, numerals.matches(cells, pattern), problem)
        table.notes.append(_SCATTERED.format(name))
    return cells


def _vectors(table: Table, name: str, cells: pa.Array) -> pa.Array:
    """Return arrays that were printed as [0.5 1.5], [0.5, 1.5] or array([0.5, 1.5]) as lists."""
    cells = numerals.blank(cells, numerals.among(cells, (*numerals.MISSING, "none")))
    bare = pc.replace_substring_regex(cells, r"dtype=[\w.]+|[\w.]*\(|[\[\]),;]", " ")
    lists = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(bare))
    entries = lists.flatten()
    for kind in (pa.int64(), pa.float64()):
        if (numbers := numerals.cast(entries, kind)) is not None:
            return type(lists).from_arrays(lists.offsets, numbers, mask=lists.is_null())
    wrong = ~numerals.matches(entries, r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf)$")
    table.refuse(
        name,
        wrong,
        "Expected an array of numbers. NumPy leaves out the middle of a long one when it prints "
        "it, so save arrays as Parquet, or give each number a column.",
        pc.list_parent_indices(lists).to_numpy(),
    )
    return cells

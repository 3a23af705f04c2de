"""What a column of text holds when its role allows labels: numbers, vectors or the text itself.

Numbers stay numbers unless that would lose a difference, as between the codes 1.1 and 1.10.
A data frame's text was its maker's choice, so it stays text unless it is plainly a measurement.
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
_FEW_LABELS, _FEW_REPEATS, _ODD_SHARE = 20, 5, 0.02
_EXACT_IN_FLOAT, _LONG_CODE = 2**53, 10**18
_PADDED, _LONG = r"^[+-]?0\d+$", r"^[+-]?\d{19,}$"
_FRACTION = r"\d\.|\.\d|\de-\d"
_VECTOR = r"^(\w+\()?[\[(][\s\[(]*([-+.\d]|nan|np\.)[\s\S]*[\])]$"
_WITH_UNIT = r"^[-+]?[$€£¥] ?[-+]?\d[\d.,]*$|^[-+]?[\d.,]*\d ?[%$€£¥]$|^[-+]?\d+[.,]\d+ ?\pL{1,5}$"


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
    if role in ("id", "extra") and not table.untyped:
        return cells
    some = numerals.sample(cells).drop_null()
    spellings = pc.unique(some)
    numeric = numerals.look_numeric(spellings)
    words = ~numeric & ~numerals.among(spellings, numerals.MISSING + numerals.MAYBE_MISSING)
    scattered = _seldom_repeat(len(spellings), len(some))
    if words.any() and role == "extra":
        return cells
    if words.any() and not numeric.any():
        return cells if role == "id" else _words(table, name, cells, spellings, scattered)
    if not table.untyped:
        has_gaps = role == "feature" and not numeric.all()
        if not (scattered and (has_gaps or numerals.matches(spellings, _FRACTION).any())):
            return cells
    if table.decimal == "." and not scattered and numerals.matches(spellings, r",\d\d?$").any():
        return cells
    if role != "extra":
        return _numbers_or_text(table, name, cells, role, scattered)
    try:
        return _numbers_or_text(dataclasses.replace(table, notes=[]), name, cells, role, scattered)
    except OpegymError:
        return cells


def ids(table: Table, name: str, of: str) -> pa.Array:
    """Return the ids of episodes or units. `of` names one of them, with its article."""
    column = typed(table, name, "id")
    table.refuse(name, is_missing(column), f"Every row needs {of}.")
    if pa.types.is_floating(column.type):
        table.refuse(
            name,
            np.abs(column.cast(pa.float64()).to_numpy()) >= _EXACT_IN_FLOAT,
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
            numerals.matches(cells, r"^\d([.,]\d+)?E\+\d\d$"),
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
    if scattered and role != "id" and pc.any(pc.not_equal(pc.floor(numbers), numbers)).as_py():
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
    known = numerals.sample(numbers).drop_null()
    distinct, words = (
        len(pc.unique(known)),
        pc.unique(numerals.sample(cells).filter(numerals.sample(pa.array(odd)))),
    )
    fractions = (
        bool(pc.any(pc.not_equal(pc.floor(known), known)).as_py())
        if pa.types.is_floating(known.type)
        else False
    )
    nearly_all = odd.sum() <= _ODD_SHARE * (odd.sum() + len(numbers) - numbers.null_count)
    if role == "id":
        odd &= ~numerals.matches(cells, r"\d") & nearly_all  # 17b is an id, but Total is not.
        table.refuse(name, odd, "The other ids are numbers. Correct it, or remove its row.")
        return True
    nearly_all |= _seldom_repeat(distinct, len(known)) and len(words) <= distinct
    nearly_all |= fractions and distinct > max(_FEW_LABELS, 10 * len(words))
    slips = odd & ~numerals.among(cells, numerals.MAYBE_MISSING)
    if role == "action":
        if not slips.any() and not _seldom_repeat(distinct, len(known)):
            slips = odd & ~numerals.among(cells, ("none",))
    elif not slips.any():
        return not (nearly_all or fractions or role == "extra")
    table.refuse(
        name,
        slips & nearly_all,
        "Nearly all of the column is numbers. Correct the cell or leave it empty, or declare "
        "labels with actions= or observations=.",
    )
    return not (role == "action" and _seldom_repeat(distinct, len(known)) and nearly_all)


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
        if scattered or (table.untyped and numerals.matches(spellings, _FRACTION).any()):
            return _vectors(table, name, cells)
    elif scattered:
        for pattern, problem in (
            (_WITH_UNIT, "Write the number without its unit."),
            (r"^[{\[].*\d\.\d", "Give each of its numbers a column of its own."),
        ):
            if numerals.matches(spellings, pattern).mean() > 0.5:
                problem = f"As labels these would hardly ever repeat. {problem}"
                table.refuse(name, numerals.matches(cells, pattern), problem)
    return cells


def _vectors(table: Table, name: str, cells: pa.Array) -> pa.Array:
    """Return arrays that were printed as [0.5 1.5], [0.5, 1.5] or array([0.5, 1.5]) as lists."""
    cells = pc.if_else(numerals.among(cells, (*numerals.MISSING, "none")), None, cells)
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

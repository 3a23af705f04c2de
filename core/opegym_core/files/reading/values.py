"""One column at a time: numbers, flags, labels and features, each checked."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import Array, BoolArray, FloatArray
from opegym_core.data.labels import MISSING_LABEL, Matcher, spelling
from opegym_core.data.spaces import Box, Finite, Label, Product, Space
from opegym_core.errors import OpegymError, listing
from opegym_core.files import storage
from opegym_core.files.reading import numerals
from opegym_core.files.reading.labels import Role, typed
from opegym_core.files.reading.table import Table, is_missing, is_text

_TRUE = ("true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "ja", "vrai", "oui", "verdadero")
_FALSE = ("false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "nein", "faux", "non", "falso")
_LISTED = 12


def floats(table: Table, name: str) -> FloatArray:
    """Return a column of numbers, with NaN where one is missing."""
    column = table.column(name)
    if is_text(column):
        column = _numbers(table, name, column)
    if not _is_number(column.type):
        raise OpegymError(f"Column {name!r} must hold numbers; found {column.type}.")
    return storage.to_numpy(column.cast(pa.float64(), safe=False))


def _numbers(table: Table, name: str, cells: pa.Array) -> pa.Array:
    """Return text as numbers, with yes and no as 1 and 0."""
    numbers = numerals.parse(table, name, cells)
    if numbers.null_count == cells.null_count:
        return numbers
    missing = numerals.among(cells, numerals.NO_NUMBER)
    if numerals.among(cells, numerals.NO_NUMBER + _TRUE + _FALSE).all():
        return pa.array(numerals.among(cells, _TRUE), mask=missing)
    odd = is_missing(numbers) & ~missing
    if odd.any():
        percent = numerals.matches(cells, "%$")
        table.refuse(name, percent, "Percentages are ambiguous: write 25% as 0.25.")
        table.refuse(name, odd & ~numerals.look_numeric(cells), "Expected a number.")
        table.refuse(name, odd, "Expected numbers with one kind of decimal mark.")
    return numbers


def flags(table: Table, name: str) -> BoolArray:
    """Return a column of true and false. An empty cell is false."""
    column = table.column(name)
    if pa.types.is_boolean(column.type):
        return storage.to_numpy(column.fill_null(False))
    if pa.types.is_nested(column.type):
        raise OpegymError(f"Column {name!r} must hold true or false; found {column.type}.")
    encoded = column.cast(pa.large_string()).fill_null("0").dictionary_encode()
    words, rows = encoded.dictionary, storage.to_numpy(encoded.indices)
    words = pc.replace_substring_regex(pc.utf8_trim_whitespace(words), r"^([01])[.,]0+$", r"\1")
    known = numerals.among(words, (*_TRUE, *_FALSE, *numerals.MISSING, "none"))
    table.refuse(name, ~known[rows], "Expected true or false, yes or no, or 1 or 0.")
    return np.asarray(numerals.among(words, _TRUE)[rows])


def propensities(table: Table, name: str, densities: bool) -> FloatArray | None:
    """Return the propensities, or None if none is known."""
    values = floats(table, name)
    table.refuse(name, values < 0, "These look like log-probabilities: take their exponential.")
    table.refuse(
        name,
        values == 0,
        "An action that was taken cannot have probability 0. It may have been rounded, be a "
        "log-probability, or stand for unknown: leave unknown ones empty.",
    )
    table.refuse(name, np.isinf(values), "A propensity must be finite.")
    if not densities:
        table.refuse(
            name,
            values > 1 + 1e-6,
            "A probability is at most 1. These may be percentages (divide by 100), or inverse "
            "weights (take 1 / weight).",
        )
    return None if np.isnan(values).all() else values


def codes(table: Table, name: str, vectors: bool = False) -> Array:
    """Return a column of numbers (or `vectors`) as it is, and labels numbered in sorted order."""
    column = typed(table, name, "action" if vectors else "id")
    table.refuse(name, is_missing(column), "Every row needs one.")
    if pa.types.is_nested(column.type):
        if not vectors or pa.types.is_struct(column.type):
            raise OpegymError(f"Column {name!r} cannot hold values of type {column.type}.")
        return _vector_values(table, name, column)
    if _is_number(column.type):
        found = storage.to_numpy(column)
        table.refuse(name, np.isinf(found), "Expected a finite number.")
        return found
    rows, distinct = pd.factorize(column.to_pandas(), sort=True)
    if table.whole is not None:
        rows = table.whole.places(name, np.asarray(distinct))[rows]
    return np.asarray(rows)


def typed_columns(
    table: Table, names: Sequence[str], role: Role, declared: Sequence[Label] | None
) -> list[pa.Array]:
    """Return the columns of observations or actions. Declared labels say what text stands for."""
    if declared is None:
        return [typed(table, name, role) for name in names]
    are_numbers = not isinstance(declared[0], str)
    return [_as_numbers(table, name) if are_numbers else table.column(name) for name in names]


def _as_numbers(table: Table, name: str) -> pa.Array:
    cells = table.column(name)
    return numerals.only_numbers(table, name, cells) if is_text(cells) else cells


def infer_space(
    table: Table,
    names: Sequence[str],
    columns: Sequence[pa.Array],
    declared: Sequence[Label] | None,
) -> tuple[Space, Array]:
    """Return the space and rows of typed columns, to which next observations may be appended."""
    if len(names) == 1:
        return _space_of(table, names[0], columns[0], declared)
    if declared is not None:
        raise OpegymError(f"Labels can be declared for one column only; found {listing(names)}.")
    return _product(table, names, columns)


def with_following(
    table: Table, names: Sequence[str], later: Sequence[str], declared: Sequence[Label] | None
) -> tuple[list[pa.Array], BoolArray]:
    """Return the observations followed by the known next ones, and which rows have those."""
    columns = typed_columns(table, names, "feature", declared)
    for name, column in zip(names, columns, strict=True):
        gaps = is_missing(column)
        is_list = pa.types.is_nested(column.type) and not pa.types.is_struct(column.type)
        is_empty = gaps.all() and table.whole is None
        is_whole = declared is not None or pa.types.is_struct(column.type) or is_empty
        if is_list or (len(names) == 1 and is_whole):
            table.refuse(name, gaps, "Every row needs one.")
    following = typed_columns(table, later, "feature", declared)
    for place, name in enumerate(later):
        if table.untyped and is_text(following[place]) and _is_number(columns[place].type):
            following[place] = _as_numbers(table, name)  # None often follows the last step.
    known = known_rows(following) if later else np.zeros(len(table.data), dtype=bool)
    if not known.any():
        return columns, known
    for place, (name, after) in enumerate(zip(names, later, strict=True)):
        pair = columns[place], following[place]
        if is_text(pair[0]) != is_text(pair[1]) and is_text(table.column(after)):
            # A label that only one of them has, such as "end", makes labels of both.
            pair = table.column(name), table.column(after)
        columns[place] = _stacked(name, pair[0], after, pair[1].filter(known))
    return columns, known


def known_rows(columns: Sequence[pa.Array]) -> BoolArray:
    """Return which rows have a value in any of the columns."""
    return np.asarray(~np.all([is_missing(column) for column in columns], axis=0))


def _stacked(name: str, column: pa.Array, later_name: str, later: pa.Array) -> pa.Array:
    if _is_number(column.type) and _is_number(later.type) and column.type != later.type:
        column = column.cast(pa.float64(), safe=False)
    try:
        return pa.concat_arrays([column, later.cast(column.type)])
    except pa.ArrowException as error:
        raise OpegymError(
            f"Columns {name!r} and {later_name!r} must hold the same kind of value; "
            f"found {column.type} and {later.type}."
        ) from error


def _product(
    table: Table, names: Sequence[str], columns: Sequence[pa.Array]
) -> tuple[Space, Array]:
    parts = [
        _space_of(table, name, column, None) for name, column in zip(names, columns, strict=True)
    ]
    space = Product(tuple(part for part, _ in parts), "dict", tuple(names))
    return space, np.column_stack([rows for _, rows in parts])


def _space_of(
    table: Table, name: str, column: pa.Array, declared: Sequence[Label] | None
) -> tuple[Space, Array]:
    if pa.types.is_struct(column.type) and len(column.type):
        keys, fields = [field.name for field in column.type], column.flatten()
        parts = Table(pa.table(fields, keys).slice(0, len(table.data)), table.lines, table.notes)
        parts.origin = table.origin
        return _product(parts, keys, fields)
    if pa.types.is_nested(column.type):
        return _vectors(table, name, column)
    gaps = int(is_missing(column).sum())
    if gaps:
        table.notes.append(f"Column {name!r} has {gaps:,} missing values, kept as missing.")
    if not _is_number(column.type) or (gaps and pa.types.is_boolean(column.type)):
        column = column.cast(pa.large_string()).fill_null(MISSING_LABEL)
    elif pa.types.is_floating(column.type) or gaps:
        values = storage.to_numpy(column.cast(pa.float64(), safe=False))
        table.refuse(name, np.isinf(values[: len(table.data)]), "Expected a finite number.")
        whole = not gaps and all(map(_are_whole, (values[:100], values)))
        if whole:
            column = pa.array(values.astype(np.int64))
        elif declared is None:
            return Box(()), values[:, None]
    return _labels(table, name, column, declared)


def _are_whole(values: FloatArray) -> bool:
    return bool((values == np.round(values)).all() and np.abs(values).max() < 2**53)


def _labels(
    table: Table, name: str, column: pa.Array, declared: Sequence[Label] | None
) -> tuple[Space, Array]:
    encoded = column.dictionary_encode()
    seen, rows = encoded.dictionary.to_pylist(), storage.to_numpy(encoded.indices)
    if declared is None and table.lines is not None and is_text(column):
        refuse_near_twins(name, seen)
    if isinstance(declared, range):
        known: Sequence[Label] = declared
        places = np.array([_place_in_range(x, declared) for x in seen])
    else:
        known = sorted(seen if declared is None else declared)
        places = np.array(list(map(Matcher(known).index, seen)))
    if (places < 0).any():
        shown = Finite(known) if len(known) > _LISTED else listing(known)
        problem = f"That is not among the declared values: {shown}."
        table.refuse(name, places[rows[: len(table.data)]] < 0, problem)
        raise OpegymError(f"A next observation is {seen[int(np.argmin(places))]!r}. {problem}")
    return Finite(known), places[rows]


def _place_in_range(label: Label, declared: range) -> int:
    """Return a label's place, or -1, without going through the range."""
    if isinstance(label, str):
        label = int(label) if re.fullmatch(r"-?[0-9]{1,18}", label) else math.nan
    is_declared = float(label).is_integer() and int(label) in declared
    return declared.index(int(label)) if is_declared else -1


def refuse_near_twins(name: str, labels: Sequence[str]) -> None:
    """Raise if two labels differ only in their `spelling`."""
    first_spelling: dict[str, str] = {}
    for label in labels:
        if (twin := first_spelling.setdefault(spelling(label), label)) != label:
            raise OpegymError(
                f"Column {name!r} has both {twin!r} and {label!r}, which look like one label. "
                "Use one spelling, or declare the labels with actions= or observations=."
            )


def _vector_values(table: Table, name: str, column: pa.Array) -> Array:
    inner = getattr(column.type, "value_type", None)
    if inner is None or pa.types.is_map(column.type) or pa.types.is_struct(inner):
        raise OpegymError(
            f"Column {name!r} must hold labels, numbers or vectors; found {column.type}."
        )
    if not len(column):
        return storage.to_numpy(column)
    sizes = storage.to_numpy(pc.list_value_length(column))
    if (sizes != sizes[0]).any() or sizes[0] == 0:
        problem = f"Vectors must have one length, and the first has {sizes[0]}."
        table.refuse(name, sizes[: len(table.data)] != sizes[0], problem)
        raise OpegymError(f"Column {name!r}: {problem}")
    if not _is_number(inner) or (values := storage.to_numpy(column)).dtype.kind not in "iubf":
        raise OpegymError(f"Column {name!r} must hold vectors of numbers; found {column.type}.")
    return values


def _vectors(table: Table, name: str, column: pa.Array) -> tuple[Space, Array]:
    values = _vector_values(table, name, column)
    if values.dtype.kind == "f":
        return Box(values.shape[1:], values.dtype.name), values
    parts = tuple(Finite(np.unique(part).tolist()) for part in values.T)
    space = Product(parts, "vector")
    return space, space.encode(values)


def _is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )

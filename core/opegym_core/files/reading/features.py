"""Observations and actions: the space that some columns show, and their rows in a space that is known.

A space may also have been declared, saved with a log, or joined from all the parts of a table.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import Array, IntArray
from opegym_core.data.labels import MISSING_LABEL, UNSEEN, Matcher, spelling
from opegym_core.data.spaces import Box, Finite, Label, Product, Space, seconds
from opegym_core.errors import OpegymError, listing
from opegym_core.files.reading import dates, labels, numerals, types, values
from opegym_core.files.reading.table import Table, once
from opegym_core.files.reading.types import is_missing, is_text

Role = Literal["action", "slot", "feature"]
_EMPTY_SLOT = -1  # Among items that are text, an empty slot is the missing label.


def space_of(table: Table, names: Sequence[str], role: Role, declared: Finite | None) -> Space:
    """Return the space of some columns. Labels that are `declared` hold for each slot of a slate."""
    if names[1:]:
        return _product(table, names, role, declared, "dict")
    (name,), column = names, table.column(names[0])
    if declared is None:
        column = labels.typed(table, name, "feature" if role == "feature" else "action")
    if pa.types.is_struct(column.type):
        return _product(table.fields(name), column.type.names, role, declared, "dict")
    if types.is_list(column):
        return _vector_space(table, name, column, role, declared)
    if declared is not None:
        return declared
    if getattr(table.data[name].type, "ordered", False) and not pa.types.is_temporal(column.type):
        return _categories(table.categorical(name))
    if pa.types.is_temporal(column.type) and role == "feature":
        return Box((), "datetime64[us]" if types.is_date(column) else "timedelta64[us]")
    if labels.is_too_long(column):
        problem = (
            "Numbers this large lose digits beside a gap. Fill the gaps, or store them as text."
        )
        table.refuse(name, is_missing(column), problem)
    if types.is_number(column) and column.type != pa.bool_():
        numbers = types.to_numpy(column)
        if numbers.dtype.kind == "f" and not (_are_whole(numbers[:100]) and _are_whole(numbers)):
            return Box((), numbers.dtype.name)
        column = column if types.is_whole(column) else column.cast(pa.int64())
    return _labels_of(table, name, column)


def _are_whole(numbers: Array) -> bool:
    is_exact = np.abs(numbers).max(initial=0) < labels.EXACT_IN_FLOAT
    return bool(is_exact and (numbers == np.round(numbers)).all())


def _categories(column: pa.DictionaryArray) -> Finite:
    """Return ordered categories, with those that never occur."""
    found = labels.tidy(column.dictionary) if is_text(column.dictionary) else column.dictionary
    own = Finite(list(dict.fromkeys(found.drop_null().to_pylist())) or [MISSING_LABEL])
    return joined_labels(own, Finite([MISSING_LABEL])) if column.null_count else own


def _labels_of(table: Table, name: str, column: pa.Array) -> Finite:
    """Return a column's labels, sorted."""
    found = labels.tidy(table.encoded(name).dictionary) if is_text(column) else column
    found = _as_labels(pc.unique(found))
    if found.null_count or not len(found):
        found = found.cast(pa.large_string()).fill_null(MISSING_LABEL)
    refuse_twins(name, known := sorted(set(found.to_pylist())))
    return Finite(known)


def _as_labels(column: pa.Array) -> pa.Array:
    """Return numbers and text as they are, and other values as pandas prints them."""
    is_plain = is_text(column) or types.is_number(column)
    return column if is_plain else types.decoded(types.as_categories(column))


def refuse_twins(name: str, found: Sequence[Label]) -> None:
    """Refuse two labels that differ only in their `spelling`."""
    first: dict[str, Label] = {}
    for label in found if len(found) and isinstance(found[0], str) else ():
        if (twin := first.setdefault(spelling(label), label)) != label:
            raise OpegymError(
                f"Column {name!r} has both {twin!r} and {label!r}, which look like one label. Use "
                "one spelling, or declare the labels with actions=, observations= or an ordered "
                "categorical column."
            )


def _product(
    table: Table,
    names: Sequence[str],
    role: Role,
    declared: Finite | None,
    form: Literal["vector", "tuple", "dict"],
) -> Space:
    if declared is not None and role == "feature":
        raise OpegymError(f"Labels can be declared for one column only; found {listing(names)}.")
    if role == "feature":
        parts = [space_of(table, [name], role, None) for name in names]
    else:
        parts = [_slot(table, name, declared) for name in names]
        if any(part.counts is None for part in parts):
            return Box((len(names),))
    return Product(tuple(parts), form, tuple(names) if form == "dict" else ())


def _slot(table: Table, name: str, declared: Finite | None) -> Space:
    """Return the items of one slot of a slate, with a label for the rows in which it is empty."""
    column = labels.typed(table, name, "action") if declared is None else table.column(name)
    are_numbers = declared is not None and not _is_text(declared)
    gaps = (
        numerals.among(column, numerals.MISSING)
        if is_text(column) and are_numbers
        else is_missing(column)
    )
    if not gaps.any():
        return space_of(table, [name], "action", declared)
    if gaps.all() and declared is None:  # Other parts of the table may fill it.
        return Finite([MISSING_LABEL if is_text(column) else _EMPTY_SLOT])
    items = space_of(table.some([name], np.flatnonzero(~gaps)), [name], "action", declared)
    if not isinstance(items, Finite) or _EMPTY_SLOT in items.labels:
        table.refuse(name, gaps, "Every row needs an action.")
    assert isinstance(items, Finite)
    empty = MISSING_LABEL if _is_text(items) else _EMPTY_SLOT
    table.notes.append(f"Where the slot {name!r} is empty, its item is {empty!r}.")
    return joined_labels(items, Finite([empty]))


def _vector_space(
    table: Table, name: str, column: pa.Array, role: Role, declared: Finite | None
) -> Space:
    items = column.flatten()
    are_pixels = role == "feature" and items.type == pa.uint8()
    if types.is_list(items) or pa.types.is_floating(items.type) or are_pixels:
        numbers = array_of(table, name)
        return Box(numbers.shape[1:], numbers.dtype.name)
    is_slate = role == "action" and (is_text(items) or types.is_number(items))
    if not is_slate:
        array_of(table, name)
    slots = entries(table, name, int(types.list_sizes(column).max(initial=0)))
    form: Literal["tuple", "vector"] = "tuple" if is_text(items) else "vector"
    space = _product(slots, slots.data.column_names, role, declared, form)
    return space if space.counts is not None else Box((space.width,))


def _lists(table: Table, name: str) -> pa.Array:
    column = labels.vectors(table, name) if is_text(table.column(name)) else table.column(name)
    if not types.is_list(column):
        raise OpegymError(f"Column {name!r} must hold vectors; found {column.type}.")
    table.refuse(name, is_missing(column) | (not len(column.flatten())), "Every row needs one.")
    return column


@once
def entries(table: Table, name: str, width: int) -> Table:
    """Return a column for each place in some lists, with gaps where a list is shorter."""
    column = _lists(table, name)
    sizes, items = types.list_sizes(column), column.flatten()
    table.refuse(name, sizes == 0, "Every row needs one.")
    table.refuse(name, sizes > width, f"Expected at most {width} entries.")
    places = (pa.array(np.cumsum(sizes) - sizes + n, mask=sizes <= n) for n in range(width))
    return table.of({f"{name}[{n}]": items.take(place) for n, place in enumerate(places)})


@once
def array_of(table: Table, name: str) -> Array:
    """Return a column of lists of numbers, which may be nested, with a row on the first axis."""
    column, shape = _lists(table, name), [len(table.data)]
    while types.is_list(column):
        sizes, column = types.list_sizes(column), column.flatten()
        shape.append(int(sizes[0]) if len(sizes) else 1)
        table.refuse(
            name,
            (sizes != shape[-1]).reshape(shape[0], -1 if len(sizes) else 0).any(axis=1),
            f"Vectors must have one length, and the first has {shape[-1]}. Pad them, or sum each "
            "list up in a few columns, such as its length and its last entry.",
        )
    if not types.is_number(column):
        raise OpegymError(
            f"Column {name!r} must hold vectors of numbers; found {table.column(name).type}. "
            "Give each label or field in its lists a column of its own."
        )
    numbers = column.cast(pa.float64(), safe=False) if column.null_count else column
    return types.to_numpy(numbers).reshape(shape)


def joined(name: str, one: Space, other: Space) -> Space:
    """Return the space that the rows of both would show together."""
    if one == other:
        return one
    if isinstance(one, Finite) and isinstance(other, Finite):
        both = joined_labels(one, other)
        refuse_twins(name, both.labels if both not in (one, other) else ())
        return both
    if isinstance(one, Product) and isinstance(other, Product) and one.names == other.names:
        empty = Finite([MISSING_LABEL if one.form == "tuple" else _EMPTY_SLOT])
        pairs = itertools.zip_longest(one.parts, other.parts, fillvalue=empty)
        return Product(tuple(joined(name, *pair) for pair in pairs), one.form, one.names)
    # One fraction or gap makes measurements of whole numbers.
    boxes = [x for x in (one, other) if isinstance(x, Box) and one.width == other.width]
    if not boxes:
        raise OpegymError(f"Some rows of {name!r} have {one}, and others have {other}.")
    times = [box for box in boxes if box.is_time]
    return (
        times[0] if times else Box(boxes[0].shape, np.result_type(*(x.dtype for x in boxes)).name)
    )


def joined_labels(one: Finite, other: Finite) -> Finite:
    """Return both sets of labels, as text if either is. An order that is not sorted stays."""
    as_text = _is_text(one) or _is_text(other)
    sets = [
        [str(x).lower() for x in space.labels] if as_text and not _is_text(space) else space.labels
        for space in (one, other)
    ]
    union = list(dict.fromkeys(itertools.chain(*sorted(sets, key=len, reverse=True))))
    are_sorted = all(list(space.labels) == sorted(space.labels) for space in (one, other))
    return Finite(sorted(union) if are_sorted else union)


def widened(name: str, space: Finite, items: Sequence[object]) -> Finite:
    """Return the space with those of a column's items that are new labels of its kind."""
    matcher = Matcher(space.labels)
    new = pd.Series([str(x) for x in items if x != "" and matcher.index(x) == UNSEEN], dtype=object)
    kind = type(space.labels[0])
    if kind is not str:
        numbers = pd.to_numeric(new.replace({"True": "1", "False": "0"}), errors="coerce").dropna()
        new = numbers[np.isfinite(numbers) & (numbers.astype(kind) == numbers)].astype(kind)
    refuse_twins(name, new.tolist())
    return joined_labels(space, Finite(sorted(set(new.tolist())))) if len(new) else space


def _is_text(space: Finite) -> bool:
    return isinstance(space.labels[0], str)


def rows_in(space: Space, table: Table, names: Sequence[str], role: Role) -> Array:
    """Return the rows of some columns, as a log holds them in the space."""
    name = names[0]
    if not names[1:] and pa.types.is_struct(table.column(name).type):
        table.refuse(name, is_missing(table.column(name)), "Every row needs one.")
        table, names = table.fields(name), table.column(name).type.names
    elif not names[1:] and isinstance(space, Finite):
        return _places(space, table, name, role)
    elif not names[1:] and isinstance(space, Box):
        if not space.shape:
            return _amounts(space, table, name, role)
        numbers = array_of(table, name)
        table.refuse(
            name, np.full(len(numbers), numbers[:1].size != space.width), f"Expected {space}."
        )
        return space.encode(numbers)
    elif not names[1:]:
        table = entries(table, name, space.width)
        names = table.data.column_names
    parts = space.parts if isinstance(space, Product) else [Box(())] * space.width
    if len(parts) != len(names) or isinstance(space, Finite):
        raise OpegymError(f"Expected {space}; found the columns {listing(names)}.")
    pairs, role = zip(parts, names, strict=True), "slot" if role == "action" else role
    return np.column_stack([rows_in(part, table, [name], role) for part, name in pairs])


def _amounts(space: Box, table: Table, name: str, role: Role) -> Array:
    column = table.column(name)
    if is_text(column) and space.is_time:
        column = (
            labels.moments(table, name) if "date" in space.dtype else dates.durations(table, name)
        )
    if pa.types.is_temporal(column.type):
        numbers = seconds(types.local_times(column))
    else:
        numbers = values.floats(table, name)
    table.refuse(name, np.isinf(numbers), "Expected a finite number.")
    table.refuse(name, np.isnan(numbers) & (role != "feature"), "Every row needs an action.")
    return numbers.astype(float if space.is_time else space.dtype, copy=False)[:, None]


def _places(space: Finite, table: Table, name: str, role: Role) -> IntArray:
    """Return each row's place among the labels."""
    column = table.column(name)
    if pa.types.is_nested(column.type):
        raise OpegymError(f"Column {name!r} must hold labels, of {space}; found {column.type}.")
    if is_text(column) and MISSING_LABEL in space.labels[:1] and "true" in space.labels[1:3]:
        column = labels.typed(table, name, "feature")  # A flag's gap may be written as NA.
    if is_text(column) and not _is_text(space):
        numbers = numerals.parse(table, name)
        column = numbers if numbers.null_count == column.null_count else column
    if pa.types.is_floating(column.type):
        column = types.cast(column, pa.int64()) or column
    if isinstance(space.labels, range) and types.is_whole(column) and not column.null_count:
        places = types.to_numpy(column).astype(np.int64) - space.labels.start
    else:
        column = _as_labels(column)
        encoded = (
            table.encoded(name)
            if column is table.column(name)
            else column.dictionary_encode("encode")
        )
        seen, matcher = encoded.dictionary.to_pylist(), Matcher(space.labels)
        if role == "slot" and not _is_text(space):
            seen = [_EMPTY_SLOT if _is_gap(cell) else cell for cell in seen]
        places = np.fromiter(map(matcher.index, seen), np.int64, len(seen)).take(encoded.indices)
    if (wrong := (places < 0) | (places >= len(space.labels))).any():
        table.refuse(name, wrong & is_missing(column), "Every row needs one.")
        table.refuse(name, wrong, f"That is not among the declared values, which are {space}.")
    return np.asarray(places)


def _is_gap(cell: object) -> bool:
    return cell is None or str(cell).strip().lower() in ("", *numerals.MISSING)

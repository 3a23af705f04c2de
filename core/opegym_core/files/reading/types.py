"""The few types to which any column is brought, with the meaning that it had.

They are flags, numbers, text, bytes, dates and durations, and lists and structs of those. Values that
have an order of their own, such as intervals and periods, become ordered categories of their text.
"""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import Array, BoolArray

CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)
_LOOKS_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
# Objects that are keyed by ids have new fields in every row, and would fill the memory with gaps.
_MOST_GAPS_FOR_A_CELL, _FEW_GAPS = 100, 1_000_000
_MOST_DEPTH = 16  # Parquet readers refuse much deeper columns, so a saved log would not open.
_WIDER = {
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.null(): pa.float64(),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}
pa.array(pd.PeriodIndex([], freq="D").array)  # Only then does Arrow know pandas' types in a file.


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column in one piece, and of a type that Arrow can sort and Parquet can store."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    kind = column.type
    if pa.types.is_dictionary(kind):
        labels = decoded(plain(column.dictionary))
        column = pa.DictionaryArray.from_arrays(column.indices, labels, ordered=kind.ordered)
        return column if kind.ordered else decoded(column)
    if isinstance(kind, pa.BaseExtensionType):
        return _unwrapped(column)
    if pa.types.is_run_end_encoded(kind):
        return plain(pc.run_end_decode(column))
    if pa.types.is_decimal(kind):  # Arrow's own cast makes 0.30000000000000004 of 0.3.
        text = column.cast(pa.large_string())
        whole = cast(text, pa.int64())
        return text.cast(pa.float64()) if kind.scale > 0 else text if whole is None else whole
    if pa.types.is_struct(kind) and len(set(kind.names)) == len(kind) > 0:
        fields = [plain(each) for each in column.flatten()]
        return pa.StructArray.from_arrays(fields, kind.names, mask=column.is_null())
    if hasattr(kind, "value_type"):
        return lists(list_sizes(column), decoded(plain(column.flatten())), is_missing(column))
    if pa.types.is_nested(kind) or pa.types.is_interval(kind):
        return _spelled(column.to_pylist())
    return column.cast(_WIDER.get(kind, kind), safe=False)


def as_pandas_had_it(column: pa.ChunkedArray) -> pa.Array:
    """Return categories, periods or intervals as such, in a type that Parquet can store."""
    whole = column.combine_chunks()
    if not pa.types.is_dictionary(whole.type):
        return whole
    if isinstance(whole.dictionary, pa.ExtensionArray):
        return whole.dictionary.take(whole.indices)
    return pa.DictionaryArray.from_arrays(
        whole.indices.cast(pa.int32()), plain(whole.dictionary), ordered=whole.type.ordered
    )


def _unwrapped(column: pa.ExtensionArray) -> pa.Array:
    name = column.type.extension_name
    if name.startswith("pandas."):
        return as_categories(column)
    if name in ("arrow.uuid", "arrow.bool8"):
        return from_cells(column.to_pylist())
    if isinstance(column.type, pa.FixedShapeTensorType):
        return from_array(column.to_numpy_ndarray())
    return plain(column.storage)


def as_categories(column: pa.Array) -> pa.Array:
    """Return values as pandas prints them, in their own order."""
    rows, values = pd.factorize(pa.table({"x": column}).to_pandas()["x"], sort=True)
    labels = pa.array([str(value) for value in values], pa.large_string())
    return pa.DictionaryArray.from_arrays(pa.array(rows, mask=rows < 0), labels, ordered=True)


def decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def cast(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Return the cells as Arrow itself converts them, or None if it cannot convert them all."""
    try:
        cells[:100].cast(kind)  # A cast that fails is slow, so a few cells go first.
        found = cells.cast(kind)
    except pa.ArrowInvalid:
        return None
    is_hexadecimal = (
        is_whole(found) and is_text(cells) and characters(cells).max(initial=0) > ord("9")
    )
    return None if is_hexadecimal else found


def characters(text: pa.Array) -> Array:
    """Return the bytes of a column of text, end to end and without a copy."""
    first, last = starts(text)[[0, -1]]
    return np.frombuffer(text.buffers()[2] or b"", dtype=np.uint8)[first:last]


def starts(text: pa.Array) -> Array:
    """Return where each cell's bytes start, and where the last one's end."""
    kind = np.int64 if pa.types.is_large_string(text.type) else np.int32
    offsets = text.buffers()[1] or bytes(8)
    return np.frombuffer(offsets, kind, text.offset + len(text) + 1)[text.offset :]


def lists(sizes: Array, entries: pa.Array, missing: BoolArray | None = None) -> pa.Array:
    """Return a column of lists that hold the entries in turn."""
    mask = None if missing is None else pa.array(missing, pa.bool_())
    return pa.LargeListArray.from_arrays(
        np.append(0, np.cumsum(sizes, dtype=int)), entries, mask=mask
    )


def list_sizes(column: pa.Array) -> Array:
    return np.asarray(pc.list_value_length(column).fill_null(0), dtype=np.int64)


def from_array(array: Array) -> pa.Array:
    """Return a column with a row for each entry of the first axis."""
    if array.ndim == 1:
        return pa.array(array)
    inner = array.reshape(len(array) * array.shape[1], *array.shape[2:])
    return lists(np.full(len(array), array.shape[1]), from_array(inner))


def from_cells(cells: Sequence[Any], depth: int = 0) -> pa.Array:
    """Return Python's values as they are if they are of one kind, and else as text, which loses nothing."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds and kinds <= {list, tuple, np.ndarray} and depth < _MOST_DEPTH:
        rows = [() if cell is None else cell for cell in cells]
        entries = from_cells(list(itertools.chain.from_iterable(rows)), depth + 1)
        return lists(np.array(list(map(len, rows))), entries, np.array([x is None for x in cells]))
    if kinds == {dict} and depth < _MOST_DEPTH:
        if fields := from_records([cell or {} for cell in cells], depth + 1):
            missing = pa.array([cell is None for cell in cells])
            return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=missing)
    elif all(issubclass(kind, int | float | str | np.generic) for kind in kinds):
        try:
            return _spelled(cells) if bool in kinds and len(kinds) > 1 else pa.array(cells)
        except CONVERSION_ERRORS:
            pass  # Whole numbers that Arrow would round, or half of a Unicode pair.
    return _spelled(cells)


def from_records(records: Sequence[dict[Any, Any]], depth: int = 0) -> dict[str, pa.Array] | None:
    """Return a column for each field, or None if nearly all of their cells would be gaps."""
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    cells = len(records) + sum(map(len, records))
    if len(names) * len(records) > _MOST_GAPS_FOR_A_CELL * cells + _FEW_GAPS:
        return None
    return {as_text(x): from_cells([record.get(x) for record in records], depth) for x in names}


def _spelled(cells: Sequence[Any]) -> pa.Array:
    return pa.array([None if cell is None else as_text(cell) for cell in cells], pa.large_string())


def as_text(cell: object) -> str:
    """Return a value as text. A number's point can never be taken to group thousands, as in 1.234."""
    if isinstance(cell, float):
        return f"{cell}0" if _LOOKS_GROUPED.fullmatch(str(cell)) else str(cell)
    if isinstance(cell, bool | list | dict):
        cell = json.dumps(cell, ensure_ascii=False, default=str, skipkeys=True)
    return str(cell).encode(errors="backslashreplace").decode()


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_number(column: pa.Array) -> bool:
    """Return whether a column holds numbers or flags."""
    return column.type == pa.bool_() or is_whole(column) or pa.types.is_floating(column.type)


def is_whole(column: pa.Array) -> bool:
    return bool(pa.types.is_integer(column.type))


def is_list(column: pa.Array) -> bool:
    return bool(pa.types.is_large_list(column.type))


def is_date(column: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(column.type) or pa.types.is_date(column.type))


def is_missing(column: pa.Array) -> BoolArray:
    return np.asarray(column.is_null(nan_is_null=True))


def to_numpy(column: pa.Array) -> Array:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def local_times(column: pa.Array) -> Array:
    """Return dates as the clocks of their place showed them, and times of day as durations."""
    if getattr(column.type, "tz", None):
        column = pc.local_timestamp(column)
    if pa.types.is_time(column.type):
        column = column.cast(pa.time64("ns")).view(pa.duration("ns"))
    return to_numpy(column)

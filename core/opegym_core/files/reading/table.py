"""A user's table, with the means to name its columns and rows in a message."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data.columns import find_column
from opegym_core.errors import OpegymError
from opegym_core.files.reading.layout import Layout
from opegym_core.files.reading.whole import Whole

_SHOWN = 200


@dataclass
class Table:
    """Columns as their source gave them. Each is typed later, by the role that it plays.

    `lines` holds each row's line number if the table came from text that a person may edit.
    `untyped` says that the source cannot tell numbers from text, so that "7" is the number 7 even
    as a label. `decimal` is the mark that the user gave. Without it, a column such as 1,250 is
    settled by the `separator` and the columns in `measured`, which are used and may hold numbers.
    `quoted` marks JSON, whose fields of `large_string` had quotes around every value. Its other
    text comes from fields of mixed types. `gap_hint` says what may have left a cell empty.
    A part of a larger table has its `whole`, and an `origin` that names each row's place in a file.
    A table that was joined from several files has their `layout`.
    """

    data: pa.Table
    lines: IntArray | None = None
    notes: list[str] = field(default_factory=list)
    untyped: bool = False
    decimal: str | None = None
    separator: str = ""
    measured: list[str] = field(default_factory=list)
    quoted: bool = False
    gap_hint: str = ""
    whole: Whole | None = None
    origin: Callable[[int], str] | None = None
    layout: Layout = field(default_factory=Layout)

    def says_text(self, cells: pa.Array) -> bool:
        """Return whether the source chose text for these cells, where it could have numbers."""
        return not self.untyped or (self.quoted and pa.types.is_large_string(cells.type))

    def find(self, name: object) -> str | None:
        """Return the column with this name, or else with this name in another case or spacing."""
        # Listing the names for each of many columns would take their square. Arrow has an index.
        if self.data.schema.get_field_index(str(name).encode(errors="surrogatepass")) >= 0:
            return str(name)
        return find_column(self.data.column_names, name)

    def column(self, name: str) -> pa.Array:
        """Return a column in one piece, with categories as their labels."""
        pieces = self.data[name]
        column = pieces.chunk(0) if pieces.num_chunks == 1 else pieces.combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.cast(pa.dictionary(pa.int64(), _storable(column.type.value_type)))
            column = column.dictionary_decode()
        return column.cast(_storable(column.type))

    def where(self, row: int) -> str:
        if self.origin is not None:
            return self.origin(row)
        return f"row {row} (from 0)" if self.lines is None else f"line {self.lines[row]}"

    def refuse(self, name: str, wrong: BoolArray, problem: str, rows: Array | None = None) -> None:
        """Raise for the first wrong value, if any. `rows` maps `wrong` to the table's rows."""
        if wrong.any():
            row = int(np.argmax(wrong) if rows is None else rows[np.argmax(wrong)])
            value = self.data[name][row].as_py()
            others = f" (and {wrong.sum() - 1:,} more)" if wrong.sum() > 1 else ""
            found = "no value" if value is None else repr(value)
            found = found if len(found) <= _SHOWN else f"{found[:_SHOWN]}..."
            problem += self.gap_hint if value is None else ""
            raise OpegymError(f"Column {name!r}, {self.where(row)}{others}, has {found}. {problem}")


def is_text(column: pa.Array) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def characters(column: pa.Array) -> Array:
    """Return the bytes of a column of text, end to end and without a copy."""
    _, offsets, data = column.buffers()
    if not len(column) or data is None:
        return np.zeros(0, dtype=np.uint8)
    starts = np.frombuffer(
        offsets,
        np.int64 if pa.types.is_large_string(column.type) else np.int32,
        column.offset + len(column) + 1,
    )
    return np.frombuffer(data, dtype=np.uint8)[starts[column.offset] : starts[-1]]


def is_missing(column: pa.Array) -> BoolArray:
    return np.asarray(column.is_null(nan_is_null=True))


def _storable(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.float64() if pa.types.is_decimal(kind) or pa.types.is_null(kind) else kind

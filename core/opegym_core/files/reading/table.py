"""A user's table, with the means to name its columns and rows in a message."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa

from opegym_core.arrays import Array, BoolArray
from opegym_core.data.columns import find_column
from opegym_core.errors import OpegymError
from opegym_core.files.reading.types import decoded, plain

Function = TypeVar("Function", bound=Callable[..., Any])
_SHOWN = 200


def once(function: Function) -> Function:
    """Return a function of a table that works once for each table and further arguments."""

    @functools.wraps(function)
    def remembered(table: "Table", *key: Any) -> Any:
        if (function, *key) not in table.memo:
            table.memo[function, *key] = function(table, *key)
        return table.memo[function, *key]

    return cast(Function, remembered)


@dataclass
class Table:
    """Columns as their source gave them. Each is typed later, by the role that it plays.

    `where` names a row for a message, and `first_row` counts the rows before a part of a table.
    `untyped` says that the source cannot tell numbers from text, so that "7" is the number 7 even
    as a label. `quoted` marks JSON, in which exports often quote numbers. `decimal` is the mark that
    the user gave. Without it, a column such as 1,250 is settled by the `separator` and the `marks`
    that other columns show. `gap_hint` says what may have left a cell empty.

    `faults` has the error for each column that must not be used, and `unlike` for each that must not
    hold labels. `absent` has a note on each that some file of a folder lacks.
    """

    data: pa.Table
    where: Callable[[int], str] = "row {} (from 0)".format
    notes: list[str] = field(default_factory=list)
    first_row: int = 0
    untyped: bool = False
    quoted: bool = False
    decimal: str | None = None
    separator: str = ""
    marks: Callable[[], str] = str
    gap_hint: str = ""
    faults: dict[str, str] = field(default_factory=dict)
    unlike: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    memo: dict[Any, Any] = field(default_factory=dict, init=False)

    def find(self, name: object) -> str | None:
        """Return the column with this name, or else with this name in another case or spacing."""
        # Listing the names for each of many columns would take their square. Arrow has an index.
        if self.data.schema.get_field_index(str(name).encode(errors="surrogatepass")) >= 0:
            return str(name)
        return find_column(self.data.column_names, name)

    @once
    def column(self, name: str) -> pa.Array:
        """Return a column in one piece and of a `plain` type, with categories as their labels."""
        return decoded(self.categorical(name))

    @once
    def categorical(self, name: str) -> pa.Array:
        """Return a column likewise, but with ordered categories as such."""
        return plain(self.data[name])

    @once
    def encoded(self, name: str) -> pa.DictionaryArray:
        """Return a column as places among its distinct values, of which a gap may be one."""
        return self.column(name).dictionary_encode("encode")

    def of(self, columns: Mapping[str, pa.Array]) -> "Table":
        """Return other columns from the same source."""
        return dataclasses.replace(self, data=pa.table(dict(columns)))

    def some(self, names: Sequence[str], rows: Array) -> "Table":
        """Return some rows of some columns."""
        return self.of({name: self.categorical(name) for name in names}).take(rows)

    def take(self, rows: Array) -> "Table":
        """Return some rows, which messages still name by their places in the whole."""
        data, where = self.data, self.where
        try:
            data = data.take(rows)
        except pa.ArrowNotImplementedError:  # Arrow cannot yet take rows of every type.
            columns = [plain(column).take(rows) for column in data.columns]
            data = pa.table(columns, data.column_names, metadata=data.schema.metadata)
        return dataclasses.replace(self, data=data, where=lambda row: where(int(rows[row])))

    @once
    def fields(self, name: str) -> "Table":
        """Return the fields of a column of structs."""
        column = self.column(name)
        return self.of(dict(zip(column.type.names, column.flatten(), strict=True)))

    def refuse(self, name: str, wrong: BoolArray, problem: str, rows: Array | None = None) -> None:
        """Raise for the first wrong value, if any. `rows` maps `wrong` to the table's rows."""
        if wrong.any():
            row = int(np.argmax(wrong) if rows is None else rows[wrong].min())
            value = self.column(name)[row].as_py()
            others = f" (and {wrong.sum() - 1:,} more)" if wrong.sum() > 1 else ""
            found = "no value" if value is None else repr(value)
            found = found if len(found) <= _SHOWN else f"{found[:_SHOWN]}..."
            problem += self.gap_hint if value is None else ""
            raise OpegymError(f"Column {name!r}, {self.where(row)}{others}, has {found}. {problem}")

"""Tables end to end, though their columns differ."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import pyarrow as pa

from opegym_core.errors import OpegymError


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Return the tables as one. A column that has numbers in one and words in another becomes text."""
    kinds = defaultdict(set)
    for table in tables:
        for field in table.schema:
            kinds[field.name].add(field.type)
    clashing = {name for name, found in kinds.items() if not _arrow_joins(found)}
    mixed = {name for name in clashing if not can_join(kinds[name])}

    def aligned(table: pa.Table) -> pa.Table:
        for name in clashing.intersection(table.column_names):
            index = table.column_names.index(name)
            kind = pa.large_string() if name in mixed else _decoded(table[name].type)
            table = table.set_column(index, name, table[name].cast(kind))
        return table

    return pa.concat_tables(map(aligned, tables), promote_options="permissive")


def join_extras(extras: Sequence[tuple[pa.Table | None, int]]) -> pa.Table:
    """Return logs' other columns, given with their numbers of rows, with gaps where one is absent."""
    names = next(table for table, _ in extras if table is not None).column_names
    tables = [pa.table({names[0]: pa.nulls(rows)}) if x is None else x for x, rows in extras]
    try:
        return join_tables(tables)
    except pa.ArrowException as error:
        raise OpegymError(
            f"The other columns of these logs do not fit together: {error}"
        ) from error


def can_join(kinds: Collection[pa.DataType]) -> bool:
    """Return whether one type holds all of these values, without making text of numbers."""
    return _arrow_joins({_decoded(kind) for kind in kinds})


def _decoded(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _arrow_joins(kinds: set[pa.DataType]) -> bool:
    try:
        pa.unify_schemas([pa.schema({"x": kind}) for kind in kinds], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True

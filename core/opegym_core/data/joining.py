"""Tables end to end, though their columns differ."""

from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Join the parts. A column that has numbers in one and words in another becomes text."""
    kinds = defaultdict(set)
    for table in tables:
        for field in table.schema:
            kinds[field.name].add(field.type)
    clashing = {name for name, found in kinds.items() if not _can_join(found)}

    def with_text(table: pa.Table) -> pa.Table:
        for name in clashing.intersection(table.column_names):
            place = table.column_names.index(name)
            table = table.set_column(place, name, table[name].cast(pa.large_string()))
        return table

    return pa.concat_tables(map(with_text, tables), promote_options="permissive")


def _can_join(kinds: set[pa.DataType]) -> bool:
    try:
        pa.unify_schemas([pa.schema({"x": kind}) for kind in kinds], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True

"""How the columns of a folder's files line up, and where they do not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from opegym_core.data.columns import plain_name
from opegym_core.data.joining import can_join
from opegym_core.errors import OpegymError

ABSENT_COLUMN = "A file lacks a column that the log uses"
# Text and numbers are different labels. In other roles, "7" is read as 7.
_LABELS = ("observation", "next_observation", "action")
# Gaps in these have rules and checks of their own.
_MAY_HAVE_GAPS = ("reward", "pending", "propensity", "next_observation")


@dataclass(frozen=True)
class Layout:
    """`names` has, for each file, the folder's spelling of each of its columns.

    `types` has, for each column, the first file that holds it in each type. `absent` has the first
    file that lacks it.
    """

    names: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)
    types: Mapping[str, Mapping[pa.DataType, Path]] = field(default_factory=dict)
    absent: Mapping[str, Path] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path, files: Mapping[Path, tuple[pa.Schema, int]]) -> "Layout":
        """Line up files, given each one's schema and number of rows."""
        spelling = _spellings([schema for schema, _ in files.values()])
        names = {
            path: {x: spelling[x] for x in schema.names} for path, (schema, _) in files.items()
        }
        types: dict[str, dict[pa.DataType, Path]] = defaultdict(dict)
        absent: dict[str, Path] = {}
        for path, (schema, rows) in files.items():
            for column in schema:
                types[spelling[column.name]].setdefault(column.type, path.relative_to(folder))
            if rows:
                for name in set(spelling.values()).difference(names[path].values()):
                    absent.setdefault(name, path.relative_to(folder))
        return cls(names, dict(types), absent)

    def check(self, roles: Mapping[str, Sequence[str]]) -> list[str]:
        """Refuse labels whose type differs between files, and return notes on absent columns."""
        notes = []
        for role, names in roles.items():
            for name in names:
                if role in _LABELS and name in self.types and not can_join(self.types[name]):
                    found = ", ".join(f"{kind} in {x}" for kind, x in self.types[name].items())
                    raise OpegymError(
                        f"Column {name!r} must hold one type of value in every file; found {found}."
                    )
                if role not in _MAY_HAVE_GAPS and name in self.absent:
                    notes.append(f"{ABSENT_COLUMN}: {name!r} is not in {self.absent[name]}.")
        return notes


def respelled(data: pa.Table, names: Mapping[str, str]) -> pa.Table:
    """Return a file's rows under the folder's names for its columns."""
    shared = [names[name] for name in data.column_names]
    if shared == data.column_names:
        return data
    return data.rename_columns(shared).replace_schema_metadata(data.schema.metadata)


def _spellings(schemas: Sequence[pa.Schema]) -> dict[str, str]:
    """Give each name its first spelling, unless some file has two columns that differ only so."""
    headers = dict.fromkeys(tuple(schema.names) for schema in schemas)
    first: dict[str, str] = {}
    distinct = set()
    for header in headers:
        in_file: dict[str, str] = {}
        for name in header:
            first.setdefault(plain_name(name), name)
            if in_file.setdefault(plain_name(name), name) != name:
                distinct.add(plain_name(name))
    return {
        name: name if plain_name(name) in distinct else first[plain_name(name)]
        for header in headers
        for name in header
    }

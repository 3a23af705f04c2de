"""JSON records as a table, from JSON Lines or from an array.

Python's parser finds the fields' types, since Arrow's would round long ids and refuse a field whose
type varies. Arrow, which is much faster, reads long files that keep to the types they begin with.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from opegym_core.errors import OpegymError
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat, read_utf8
from opegym_core.files.reading.types import as_text, from_records

_START = re.compile(r"\S")
_FIRST_LINES = 1000


def read_records(path: Path, text: TextFormat) -> Table:
    """Return a column for each field."""
    content = read_utf8(path, text.encoding)
    table = _uniform_lines(path, content) or _any_records(path, content)
    table.decimal, table.quoted = text.decimal, True
    return table


def read_document(path: Path) -> Any:
    """Return the value of a file that holds only one, or else a list of them."""
    found = [document for document, _ in _documents(path, read_utf8(path, TextFormat.encoding))]
    return found[0] if len(found) == 1 else found


def _uniform_lines(path: Path, content: bytes) -> Table | None:
    """Return the table if each line is an object with the types of the first lines, else None."""
    count = content.count(b"\n") + (not content.endswith(b"\n"))
    if count <= _FIRST_LINES:
        return None
    try:
        first = _any_records(path, b"\n".join(content.split(b"\n", _FIRST_LINES)[:-1]))
        options = pyarrow.json.ParseOptions(first.data.schema, unexpected_field_behavior="error")
        data = pyarrow.json.read_json(pa.BufferReader(content), parse_options=options)
        data.validate(full=True)
    except (pa.ArrowException, ValueError):
        return None
    return Table(data, lambda row: f"line {row + 1}") if len(data) == count else None


def _any_records(path: Path, content: bytes) -> Table:
    found = list(_documents(path, content))
    records, lines = [record for record, _ in found], [line for _, line in found]
    table = Table(pa.table({}), lambda row: f"line {lines[row]}")
    if len(records) == 1 and (inner := _records_in(path, records[0])) is not None:
        records, table = inner, Table(table.data)
    if not records:
        raise OpegymError(f"{path} is empty.")
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise OpegymError(
                f"{path} must hold one JSON object for each step, but {table.where(row)} has "
                f"{as_text(record)[:40]}."
            )
    if (fields := from_records(records)) is None:
        raise OpegymError(f"The objects in {path} have few fields in common, so they are no table.")
    return table.of(fields)


def _documents(path: Path, content: bytes) -> Iterator[tuple[Any, int]]:
    """Yield each JSON value of a file, with the line on which it starts."""
    decode, text = json.JSONDecoder(object_pairs_hook=_object).raw_decode, content.decode()
    line, counted, end = 1, 0, 0
    while start := _START.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            document, end = decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise OpegymError(
                f"Cannot read {path} as JSON, in the value that starts on line {line}: {error}."
            ) from error
        yield document, line


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"an object has the field {name!r} twice")
    return fields


def _records_in(path: Path, document: Any) -> list[Any] | None:
    """Return the records of an array, or of pandas' default {column: {row number: value}}."""
    if not isinstance(document, dict) or not document:
        return document if isinstance(document, list) else None
    keys, (first, *others) = set(document) - {"index"}, document.values()
    if all(map(str.isdigit, document)) or keys in ({"columns", "data"}, {"schema", "data"}):
        raise OpegymError(
            f"{path} is not a list of records. From pandas, save it with orient='records'."
        )
    is_by_row = isinstance(first, dict) and all(map(str.isdigit, first))
    if not (is_by_row and all(isinstance(x, dict) and x.keys() == first.keys() for x in others)):
        return None
    return [{name: column[row] for name, column in document.items()} for row in first]

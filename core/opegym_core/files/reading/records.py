"""JSON records as a table, from JSON Lines or from an array.

Python's parser finds the fields' types, since Arrow's would round long ids and refuse a field whose
type varies. Arrow, which is much faster, reads long files that keep to the types they begin with.
"""

import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from opegym_core.arrays import IntArray
from opegym_core.errors import OpegymError
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat, read_utf8

_SPACE = re.compile(r"\s*")
_LOOKS_GROUPED = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
# Objects that are keyed by ids have new fields in every row, and would fill the memory with gaps.
_MOST_GAPS_FOR_A_CELL, _FEW_GAPS = 100, 1_000_000
# Parquet readers refuse much deeper columns, so a saved log would not open.
_MOST_DEPTH = 16
_FIRST_LINES = 1000


def read_records(path: Path, text: TextFormat) -> Table:
    """Return a column for each field. Quoted labels are text, but exports do quote measurements."""
    content = _content(path, text.encoding)
    data, lines = _uniform_lines(path, content) or _any_records(path, content)
    return Table(data, lines, untyped=True, decimal=text.decimal, quoted=True)


def _uniform_lines(path: Path, content: str) -> tuple[pa.Table, IntArray] | None:
    """Return the table if each line is an object with the types of the first lines, else None."""
    count = content.count("\n") + (not content.endswith("\n"))
    if count <= _FIRST_LINES or content.count("}\n{") != count - 1:
        return None
    first = "\n".join(content.split("\n", _FIRST_LINES)[:-1])
    try:
        schema = _any_records(path, first)[0].schema
        options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error")
        data = pyarrow.json.read_json(pa.BufferReader(content.encode()), parse_options=options)
        data.validate(full=True)
    except (pa.ArrowException, ValueError):
        return None
    return (data, np.arange(count) + 1) if len(data) == count else None


def _any_records(path: Path, content: str) -> tuple[pa.Table, IntArray | None]:
    """Return the table, and each record's line unless they are all in one JSON value."""
    found = list(_documents(path, content))
    records = [document for document, _ in found]
    lines: IntArray | None = np.array([line for _, line in found], dtype=np.int64)
    if len(records) == 1 and (inner := _records_in(records[0])) is not None:
        records, lines = inner, None
    elif len(records) == 1 and _is_other_orient(records[0]):
        raise OpegymError(
            f"{path} is not a list of records. From pandas, save it with orient='records'."
        )
    if not records:
        raise OpegymError(f"{path} is empty.")
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            where = f"row {row} (from 0)" if lines is None else f"line {lines[row]}"
            raise OpegymError(
                f"{path} must hold one JSON object for each step, but {where} has "
                f"{_as_text(record)[:40]}."
            )
    fields = _fields(records, 0)
    if fields is None:
        raise OpegymError(f"The objects in {path} have few fields in common, so they are no table.")
    return pa.table(list(fields.values()), list(fields)), lines


def read_document(path: Path) -> Any:
    """Return the value of a file that holds only one, or else a list of them."""
    found = [document for document, _ in _documents(path, _content(path, TextFormat.encoding))]
    return found[0] if len(found) == 1 else found


def _content(path: Path, encoding: str) -> str:
    return io.TextIOWrapper(io.BytesIO(read_utf8(path, encoding)), encoding="utf-8").read()


def _documents(path: Path, text: str) -> Iterator[tuple[Any, int]]:
    """Yield each JSON value of a file's text, with the line on which it starts."""
    decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
    line, counted, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            document, end = decode(text, start)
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


def _records_in(document: Any) -> list[Any] | None:
    """Return the records of an array, or of pandas' default {column: {row number: value}}."""
    if isinstance(document, list):
        return document
    columns = list(document.values()) if isinstance(document, dict) else []
    if not columns or not all(
        isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns
    ):
        return None
    if not all(row.isdigit() for row in columns[0]):
        return None
    return [{name: column[row] for name, column in document.items()} for row in columns[0]]


def _is_other_orient(document: Any) -> bool:
    """Return whether pandas wrote the document with the orient split, table or index."""
    keys = set(document) if isinstance(document, dict) else set()
    is_by_row = bool(keys) and all(key.isdigit() for key in keys)
    return is_by_row or keys - {"index"} in ({"columns", "data"}, {"schema", "data"})


def _fields(records: Sequence[dict[str, Any]], depth: int) -> dict[str, pa.Array] | None:
    """Return a column for each field, or None if nearly all of their cells would be gaps."""
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    cells = len(records) + sum(map(len, records))
    if len(names) * len(records) > _MOST_GAPS_FOR_A_CELL * cells + _FEW_GAPS:
        return None
    return {
        _as_text(name): as_column([record.get(name) for record in records], depth + 1)
        for name in names
    }


def as_column(cells: list[Any], depth: int = 0) -> pa.Array:
    """Return cells of one kind as they are, and any others as text, which loses nothing."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds in ({dict}, {list}) and depth < _MOST_DEPTH:
        missing = pa.array([cell is None for cell in cells])
        if kinds == {list}:
            offsets = np.cumsum([0, *(len(cell or ()) for cell in cells)])
            items = as_column([item for cell in cells for item in cell or ()], depth + 1)
            return pa.ListArray.from_arrays(offsets, items, mask=missing)
        if fields := _fields([cell or {} for cell in cells], depth):
            return pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=missing)
    elif kinds <= {int, float} or kinds in ({bool}, {str}):
        try:
            return pa.array(cells, pa.large_string() if kinds == {str} else None)
        except (OverflowError, ValueError):
            pass  # Whole numbers that Arrow would round, or half of a Unicode pair.
    return _text_column(cells)


def _text_column(cells: Iterable[Any]) -> pa.Array:
    """Return cells as `string`, which `Table.says_text` tells from the file's own text."""
    return pa.array([None if cell is None else _as_text(cell) for cell in cells], pa.string())


def number_as_text(number: float) -> str:
    """Return a number so that its point is never taken to group thousands, as 1.234 might be."""
    text = repr(number)
    return f"{text}0" if _LOOKS_GROUPED.fullmatch(text) else text


def _as_text(cell: Any) -> str:
    if isinstance(cell, float):
        return number_as_text(cell)
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()

"""A folder of Parquet files: our own shards, or one long table of which any stretch can be read.

Arrow, and so `pyarrow.dataset`, can start only where a row group does. A thread that stops within a
group therefore keeps its reader, or each part of one huge group would decode all the parts before it.
"""

import bisect
import contextlib
import dataclasses
import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import unquote

import pyarrow as pa

from opegym_core.data.columns import plain_name
from opegym_core.data.joining import can_join, join_tables
from opegym_core.errors import OpegymError, listing
from opegym_core.files import folders, storage
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.types import from_records

T = TypeVar("T")
ABSENT_COLUMN = "A file lacks a column that the log uses"
_BATCH_ROWS, _BATCH_CELLS = 2**16, 2**20
_THIS_THREAD = threading.local()


class Shards(NamedTuple, Generic[T]):
    shards: dict[Path, T]
    notes: tuple[str, ...]


class _Footer(NamedTuple):
    schema: pa.Schema
    rows: int


def contents(path: Path, skip_damaged: bool, shard: Callable[[Path], T]) -> "Shards[T] | Stretch":
    """Return `shard` of each of our own files, or else anybody's Parquet files as one table."""
    folder = path if path.is_dir() else path.parent
    if (path / "_delta_log").is_dir():
        raise OpegymError(
            f"{path} is a Delta table, whose files may hold rows that were since deleted. "
            "Read it with a Delta reader, and pass the data frame."
        )

    def opened(file: Path) -> Any:
        with folders.opened(file) as parquet:
            footer = _Footer(parquet.schema_arrow, parquet.metadata.num_rows)
            # A partition may keep a saved log's metadata, but need not hold whole episodes.
            if file.parent == folder and storage.stored_info(footer.schema):
                return shard(file)
            for batch in parquet.iter_batches() if skip_damaged else ():
                batch.validate(full=True)  # Damage inside a file shows only when it is read.
        return footer

    found, notes = (
        folders.readable(path, opened, skip_damaged)
        if path.is_dir()
        else ({path: opened(path)}, ())
    )
    others = {file: each for file, each in found.items() if isinstance(each, _Footer)}
    if others and (ours := found.keys() - others.keys()):
        raise OpegymError(
            f"The files in {folder} do not have the same columns: {min(ours).name} is a log that "
            f"opegym saved, and {min(others).relative_to(folder)} is not."
        )
    return _stretch(folder, others, notes) if others else Shards(found, notes)


@dataclass(frozen=True)
class _Span:
    """Rows `start` to `stop` of a file of `rows` rows.

    `keys` has the values of its partition's keys, and `names` the folder's name for each column.
    """

    path: Path
    rows: int
    start: int
    stop: int
    keys: Mapping[str, pa.Array]
    names: Mapping[str, str]

    def __len__(self) -> int:
        return self.stop - self.start

    def table(self, names: Collection[str], size: int) -> pa.Table:
        """Return those of the named columns that the file has, decoding `size` rows at a time."""
        own = [name for name, shared in self.names.items() if shared in names]
        with folders.naming(self.path):
            data = pa.Table.from_batches(self._read(own or list(self.names)[:1], size))
            data.validate(full=True)
        data = data.rename_columns([self.names[name] for name in data.column_names])
        for name, key in self.keys.items():
            data = data.append_column(name, pa.repeat(key[0], len(data)))
        return data

    def _read(self, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
        status = self.path.stat()
        source = (self.path, status.st_mtime_ns, status.st_size, names, size)
        paused, (batch, row, end), rest = vars(_THIS_THREAD).pop(
            "reader", (None, (None, 0, 0), None)
        )
        if paused != source or not row <= self.start < end:
            batch, row, end = next(rest := self._to_the_end(names, size))
        while row + len(batch) < self.stop:
            yield batch[max(self.start - row, 0) :]
            batch, row, end = next(rest)
        yield batch[max(self.start - row, 0) : self.stop - row]
        if self.stop < end:
            _THIS_THREAD.reader = source, (batch, row, end), rest

    def _to_the_end(self, names: list[str], size: int) -> Iterator[tuple[pa.RecordBatch, int, int]]:
        """Yield the batches from the first row's group on, each with its first row and its group's end."""
        with folders.opened(self.path) as file:
            if file.metadata.num_rows != self.rows:
                raise OpegymError(f"{self.path} has changed. Call scan_log again.")
            end = 0
            for group in range(file.num_row_groups):
                row, end = end, end + file.metadata.row_group(group).num_rows
                for batch in (
                    file.iter_batches(size, [group], names, False)
                    if end > max(self.start, row)
                    else ()
                ):
                    yield batch, row, end
                    row += len(batch)
        raise OpegymError(f"Cannot read {self.path}: it has fewer rows than its footer says.")


@dataclass(frozen=True)
class Stretch:
    """Neighbouring rows from `first_row` on. `blank` is a table without rows, with all the columns."""

    spans: Sequence[_Span]
    blank: Table
    first_row: int = 0
    batch_rows: int = 64

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(map(len, self.spans))]

    @property
    def paths(self) -> list[Path]:
        return [span.path for span in self.spans]

    def cut(self, start: int, stop: int) -> "Stretch":
        """Return the rows from `start` to `stop`."""
        spans = []
        first, last = (
            bisect.bisect_right(self._starts, start) - 1,
            bisect.bisect_left(self._starts, stop),
        )
        for span, before in zip(self.spans[first:last], self._starts[first:last], strict=False):
            low, high = max(start - before, 0), min(stop - before, len(span))
            spans.append(dataclasses.replace(span, start=span.start + low, stop=span.start + high))
        return dataclasses.replace(self, spans=spans, first_row=self.first_row + start)

    def where(self, row: int) -> str:
        """Return a row's file and its number there, for a message."""
        (span,) = self.cut(row, row + 1).spans
        return f"row {span.start} (from 0) of {span.path}"

    def cells(self) -> int:
        """Return about how many numbers a row amounts to."""
        first = self.cut(0, 64).table().data
        return int(max(first.num_columns, first.nbytes // (8 * len(first) or 1)))

    def table(self, names: Collection[str] | None = None) -> Table:
        """Return the rows, with the columns that hold the named ones, or else with all."""
        data = self.blank.data
        if names is not None:  # A name may be that of a field, such as out.reward.
            holders = (self.blank.find(x) or self.blank.find(x.partition(".")[0]) for x in names)
            data = data.select(list(dict.fromkeys(holders)))
        found = [span.table(data.column_names, self.batch_rows) for span in self.spans]
        data = join_tables([data, *found]).select(data.column_names)
        changes: dict[str, Any] = {
            "where": self.where,
            "first_row": self.first_row,
            "notes": list(self.blank.notes),
        }
        return dataclasses.replace(self.blank, data=data, **changes)


def _stretch(folder: Path, files: Mapping[Path, _Footer], notes: Sequence[str]) -> Stretch:
    """Return all rows of the files, whose columns may differ in name, type and number."""
    spelling = _spellings([schema for schema, _ in files.values()])
    kinds: dict[str, dict[pa.DataType, Path]] = defaultdict(dict)
    headers, absent = [], dict[str, str]()
    for path, (schema, rows) in files.items():
        headers.append(pa.schema([x.with_name(spelling[x.name]) for x in schema], schema.metadata))
        for column in headers[-1]:
            kinds[column.name].setdefault(column.type, path.relative_to(folder))
        for name in set(spelling.values()).difference(headers[-1].names) if rows else ():
            absent.setdefault(
                name, f"{ABSENT_COLUMN}: {name!r} is not in {path.relative_to(folder)}."
            )
    try:
        blank = Table(
            join_tables([pa.Table.from_batches([], x) for x in headers]),
            notes=list(notes),
            absent=absent,
        )
    except (pa.ArrowException, KeyError) as error:
        raise OpegymError(f"The files in {folder} do not have the same columns: {error}") from error
    for name in (name for name in kinds if not can_join(kinds[name])):
        found = ", ".join(f"{kind} in {path}" for kind, path in kinds[name].items())
        blank.unlike[name] = (
            f"Column {name!r} must hold one type of value in every file; found {found}."
        )
    keys = from_records([_partition(path.relative_to(folder)) for path in files]) or {}
    if keys:
        blank.notes.append(
            f"The folder is partitioned by {listing(keys)}, so its rows are in that order."
        )
    keys = {
        name: key for name, key in keys.items() if name not in kinds
    }  # Some writers keep them there too.
    for name, key in keys.items():
        blank.data = blank.data.append_column(name, key[:0])
    spans = [
        _Span(
            path,
            rows,
            0,
            rows,
            {x: key.take([n]) for x, key in keys.items()},
            {x: spelling[x] for x in schema.names},
        )
        for n, (path, (schema, rows)) in enumerate(files.items())
    ]
    rough = Stretch([span for span in spans if span.rows], blank)
    return dataclasses.replace(
        rough, batch_rows=max(1, min(_BATCH_ROWS, _BATCH_CELLS // rough.cells()))
    )


def _spellings(schemas: Sequence[pa.Schema]) -> dict[str, str]:
    """Return each name's first spelling, unless some file has two columns that differ only so."""
    headers = dict.fromkeys(tuple(schema.names) for schema in schemas)
    spellings = defaultdict(list)
    for name in dict.fromkeys(name for header in headers for name in header):
        spellings[plain_name(name)].append(name)
    found: dict[str, str] = {}
    for names in spellings.values():
        are_distinct = names[1:] and any(len(set(names).intersection(x)) > 1 for x in headers)
        found |= {name: name if are_distinct else names[0] for name in names}
    return found


def _partition(path: Path) -> dict[str, object]:
    """Return a file's keys. A number or flag must be spelt as writers spell one, so that 007 stays text."""
    keys: dict[str, object] = {}
    for name, _, text in (map(unquote, part.partition("=")) for part in path.parent.parts):
        keys[name] = None if text == "__HIVE_DEFAULT_PARTITION__" else text
        with contextlib.suppress(ValueError):
            if isinstance(value := json.loads(text), int | float) and json.dumps(value) == text:
                keys[name] = value
    return keys

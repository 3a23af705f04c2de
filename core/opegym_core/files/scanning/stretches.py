"""Parquet files as one long table, of which any stretch of rows can be read by itself.

Arrow, and so `pyarrow.dataset`, can start only where a row group does. A thread that stops within a
group therefore keeps its reader, or each part of one huge group would decode all the parts before it.
"""

import dataclasses
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from opegym_core.errors import OpegymError
from opegym_core.files.folders import naming, opened
from opegym_core.files.reading import parts
from opegym_core.files.reading.layout import Layout, respelled
from opegym_core.files.reading.table import Table

_BATCH_ROWS, _BATCH_CELLS = 2**16, 2**20
_THIS_THREAD = threading.local()


class _Batch(NamedTuple):
    """Some rows, where they start in the file, and where their row group ends."""

    data: pa.RecordBatch
    start: int
    group_stop: int


@dataclass(frozen=True)
class Span:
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
        own = frozenset(name for name, shared in self.names.items() if shared in names)
        with naming(self.path):
            data = pa.Table.from_batches(self._read(own, size))
            data.validate(full=True)
        data = respelled(data, self.names)
        for name in filter(names.__contains__, self.keys):
            data = data.append_column(name, pa.repeat(self.keys[name][0], len(data)))
        return data

    def _read(self, names: frozenset[str], size: int) -> Iterator[pa.RecordBatch]:
        status = self.path.stat()
        source = (self.path, status.st_mtime_ns, status.st_size, names, size)
        paused, batch, rest = vars(_THIS_THREAD).pop("reader", (None, None, None))
        if paused != source or not batch.start <= self.start < batch.group_stop:
            batch = next(rest := self._to_the_end(names, size))
        while True:
            low, high = max(self.start - batch.start, 0), self.stop - batch.start
            if low < len(batch.data):
                yield batch.data.slice(low, high - low)
            if high <= len(batch.data):
                break
            batch = next(rest)
        if self.stop < batch.group_stop:
            _THIS_THREAD.reader = source, batch, rest

    def _to_the_end(self, names: Collection[str], size: int) -> Iterator[_Batch]:
        """Yield the rest of the file, from the row group that holds the first row."""
        with opened(self.path) as file:
            if file.metadata.num_rows != self.rows:
                raise OpegymError(f"{self.path} has changed. Call scan_log again.")
            own = file.schema_arrow.names
            wanted = [name for name in own if name in names] or own[:1]  # One counts the rows.
            stop = 0
            for group in range(file.num_row_groups):
                row, stop = stop, stop + file.metadata.row_group(group).num_rows
                if stop > max(self.start, row):
                    for data in file.iter_batches(size, [group], wanted, use_threads=False):
                        yield _Batch(data, row, stop)
                        row += len(data)
        raise OpegymError(f"Cannot read {self.path}: it has fewer rows than its footer says.")


@dataclass(frozen=True)
class Stretch:
    """Neighbouring rows. `schema` has the columns of all files, with types that hold them all."""

    spans: Sequence[Span]
    schema: pa.Schema
    layout: Layout
    batch_rows: int = 64

    @classmethod
    def of(cls, folder: Path, files: Mapping[Path, tuple[pa.Schema, int]]) -> "Stretch":
        """Return all rows of the files, given each one's schema and number of rows."""
        layout = Layout.of(folder, files)
        headers = [respelled(x.empty_table(), layout.names[path]) for path, (x, _) in files.items()]
        schema = parts.joined_files(folder, headers).schema
        keys = parts.partition_columns(folder, files, schema.names)
        for name, column in keys.items():
            schema = schema.append(pa.field(name, column.type))
        spans = []
        for number, (path, (_, rows)) in enumerate(files.items()):
            if rows:
                own_keys = {name: column.take([number]) for name, column in keys.items()}
                spans.append(Span(path, rows, 0, rows, own_keys, layout.names[path]))
        # Each part is sent to a worker, and needs no names but those of its own spans.
        return cls(spans, schema, dataclasses.replace(layout, names={}))

    def __len__(self) -> int:
        return sum(map(len, self.spans))

    @property
    def paths(self) -> list[Path]:
        return [span.path for span in self.spans]

    def sized(self, most_rows: int, most_bytes: int) -> tuple["Stretch", int]:
        """Return this with batches that suit its width, and the number of rows in a part."""
        first = self.cut(0, self.batch_rows).table().data
        cells = max(first.num_columns, first.nbytes // (8 * len(first)))
        most = max(1, min(most_rows, most_bytes // (8 * cells)))
        size = max(1, min(_BATCH_ROWS, _BATCH_CELLS // cells))
        return dataclasses.replace(self, batch_rows=size), most

    def cut(self, start: int, stop: int) -> "Stretch":
        """Return the rows from `start` to `stop`."""
        spans = []
        for span in self.spans:
            if start < len(span) and stop > 0:
                low, high = span.start + max(start, 0), span.start + min(stop, len(span))
                spans.append(dataclasses.replace(span, start=low, stop=high))
            start, stop = start - len(span), stop - len(span)
        return dataclasses.replace(self, spans=spans)

    def where(self, row: int) -> str:
        """Return a row's file and its number there, for a message."""
        (span,) = self.cut(row, row + 1).spans
        return f"row {span.start} (from 0) of {span.path}"

    def holders(self, names: Sequence[str]) -> list[str]:
        """Return the columns that hold the named ones, which may be fields such as out.reward."""
        known, outer = self.schema.names, Table(self.schema.empty_table())
        return [x if x in known else str(outer.find(x.partition(".")[0])) for x in names]

    def table(self, names: Collection[str] | None = None) -> Table:
        """Return the rows, with the named columns or else with all."""
        names = self.schema.names if names is None else names
        found = [span.table(names, self.batch_rows) for span in self.spans]
        kept = [name for name in self.schema.names if name in names]
        empty = self.schema.empty_table().select(kept)
        data = parts.joined_files(self.spans[0].path.parent, [empty, *found]).select(kept)
        return Table(data, origin=self.where, layout=self.layout)

    def blocks(self, names: Sequence[str], size: int) -> Iterator[pa.Table]:
        """Yield the columns that hold the named ones, by file and at most `size` rows at a time."""
        columns = self.holders(names)
        for span in self.spans:
            file = dataclasses.replace(self, spans=[span])
            for start in range(0, len(span), size):
                yield file.cut(start, start + size).table(columns).data

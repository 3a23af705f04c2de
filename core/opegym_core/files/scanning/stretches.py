"""Parquet files as one long table, of which any stretch of rows can be read by itself."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from opegym_core.errors import OpegymError
from opegym_core.files.reading import parts
from opegym_core.files.reading.table import Table

_BATCH_ROWS, _BATCH_CELLS, _BUFFER_BYTES = 2**16, 2**20, 2**16


@contextlib.contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a file to be read page by page, since one row group may be larger than memory."""
    try:
        with pq.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise OpegymError(f"Cannot read {path}: {error}") from error


@dataclass(frozen=True)
class Span:
    """Rows `start` to `stop` of a file of `rows` rows, and the values of its partition's keys."""

    path: Path
    rows: int
    start: int
    stop: int
    keys: Mapping[str, pa.Array]

    def __len__(self) -> int:
        return self.stop - self.start

    def batches(self, names: Collection[str], size: int) -> Iterator[pa.Table]:
        """Yield those of the named columns that the file has, in at most `size` rows at a time."""
        with opened(self.path) as file:
            if file.metadata.num_rows != self.rows:
                raise OpegymError(f"{self.path} has changed. Call scan_log again.")
            sizes = [file.metadata.row_group(x).num_rows for x in range(file.num_row_groups)]
            edges = np.cumsum([0, *sizes])
            own = file.schema_arrow.names
            wanted = [name for name in own if name in names] or own[:1]  # One counts the rows.
            for group in np.flatnonzero((edges[1:] > self.start) & (edges[:-1] < self.stop)):
                row = int(edges[group])
                for batch in file.iter_batches(size, [group], wanted, use_threads=False):
                    low, high = max(self.start - row, 0), min(self.stop - row, len(batch))
                    if low < high:
                        batch.validate(full=True)
                        yield self._with_keys(pa.table(batch.slice(low, high - low)), names)
                    if (row := row + len(batch)) >= self.stop:
                        break

    def _with_keys(self, data: pa.Table, names: Collection[str]) -> pa.Table:
        for name, value in self.keys.items():
            if name in names:
                data = data.append_column(name, value.take(np.zeros(len(data), dtype=np.int64)))
        return data


@dataclass(frozen=True)
class Stretch:
    """Neighbouring rows. `schema` has the columns of all files, with types that hold them all."""

    spans: Sequence[Span]
    schema: pa.Schema
    batch_rows: int = 64

    @classmethod
    def of(cls, folder: Path, files: Mapping[Path, tuple[pa.Schema, int]]) -> "Stretch":
        """Return all rows of the files, given each one's schema and number of rows."""
        schema = parts.joined_files(folder, [x.empty_table() for x, _ in files.values()]).schema
        keys = parts.partition_columns(folder, files, schema.names)
        for name, column in keys.items():
            schema = schema.append(pa.field(name, column.type))
        spans = [
            Span(path, rows, 0, rows, {name: x.take([place]) for name, x in keys.items()})
            for place, (path, (_, rows)) in enumerate(files.items())
            if rows
        ]
        return cls(spans, schema)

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
        spans = []
        for span in self.spans:
            if start < len(span) and stop > 0:
                low, high = span.start + max(start, 0), span.start + min(stop, len(span))
                spans.append(dataclasses.replace(span, start=low, stop=high))
            start, stop = start - len(span), stop - len(span)
        return dataclasses.replace(self, spans=spans)

    def where(self, row: int) -> str:
        (span,) = self.cut(row, row + 1).spans
        return f"row {span.start} (from 0) of {span.path}"

    def table(self, names: Collection[str] | None = None) -> Table:
        """Return the rows, with the named columns or else with all."""
        names = self.schema.names if names is None else names
        found = [batch for span in self.spans for batch in span.batches(names, self.batch_rows)]
        return Table(self._joined(found, names), origin=self.where)

    def blocks(self, names: Collection[str], size: int) -> Iterator[pa.Table]:
        """Yield the named columns of each file, in blocks of `size` rows if it has more."""
        for span in self.spans:
            held: list[pa.Table] = []
            rows = 0
            for batch in span.batches(names, self.batch_rows):
                held.append(batch)
                rows += len(batch)
                while rows >= size:
                    data = pa.concat_tables(held)
                    yield self._joined([data.slice(0, size)], names)
                    held, rows = [data.slice(size)], rows - size
            if rows:
                yield self._joined(held, names)

    def _joined(self, batches: Sequence[pa.Table], names: Collection[str]) -> pa.Table:
        kept = [name for name in self.schema.names if name in names]
        empty = self.schema.empty_table().select(kept)
        return parts.joined_files(self.spans[0].path.parent, [empty, *batches]).select(kept)

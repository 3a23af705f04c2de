"""Parquet files as one long table, of which any stretch of rows can be read by itself."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from opegym_core.files.reading import parts
from opegym_core.files.reading.layout import Layout, respelled
from opegym_core.files.reading.table import Table
from opegym_core.files.scanning.readers import Readers

_BATCH_ROWS, _BATCH_CELLS = 2**16, 2**20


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
    readers: Readers

    def __len__(self) -> int:
        return self.stop - self.start

    def batches(self, names: Collection[str], size: int) -> Iterator[pa.Table]:
        """Yield those of the named columns that the file has, in at most `size` rows at a time."""
        own = {name for name, shared in self.names.items() if shared in names}
        for data in self.readers.read(self.path, self.rows, own, size, self.start, self.stop):
            data = respelled(data, self.names)
            for name in filter(names.__contains__, self.keys):
                data = data.append_column(name, pa.repeat(self.keys[name][0], len(data)))
            yield data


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
        readers = Readers()
        spans = []
        for number, (path, (_, rows)) in enumerate(files.items()):
            if rows:
                own_keys = {name: column.take([number]) for name, column in keys.items()}
                spans.append(Span(path, rows, 0, rows, own_keys, layout.names[path], readers))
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
        found = [batch for span in self.spans for batch in span.batches(names, self.batch_rows)]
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

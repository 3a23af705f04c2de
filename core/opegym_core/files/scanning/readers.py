"""Reading a range of a Parquet file's rows.

Arrow can start only where a row group does. So a reader that stops within a group is kept for the
next range, or else each part of one huge group would read through all the parts before it.
"""

import threading
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from opegym_core.errors import OpegymError
from opegym_core.files.folders import naming, opened


class _Batch(NamedTuple):
    """Some rows, where they start in the file, and where their row group ends."""

    data: pa.RecordBatch
    start: int
    group_stop: int


def _batches(
    path: Path, rows: int, names: Collection[str], size: int, start: int
) -> Iterator[_Batch]:
    """Yield the rest of a file, from the row group that holds the row `start`."""
    with opened(path) as file:
        if file.metadata.num_rows != rows:
            raise OpegymError(f"{path} has changed. Call scan_log again.")
        own = file.schema_arrow.names
        wanted = [name for name in own if name in names] or own[:1]  # One counts the rows.
        group_stop = 0
        for group in range(file.num_row_groups):
            row, group_stop = group_stop, group_stop + file.metadata.row_group(group).num_rows
            if group_stop > max(start, row):
                for data in file.iter_batches(size, [group], wanted, use_threads=False):
                    yield _Batch(data, row, group_stop)
                    row += len(data)
    raise OpegymError(f"Cannot read {path}: it has fewer rows than its footer says.")


class _Paused(NamedTuple):
    source: Hashable
    latest: _Batch
    rest: Iterator[_Batch]


class Readers:
    """Keeps no more files open than were ever read at once, and closes them when it is freed."""

    def __init__(self) -> None:
        self._paused: list[_Paused] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Return the readers of whichever process unpickles this, since open files cannot be sent."""
        return _of_this_process, ()

    def read(
        self, path: Path, rows: int, names: Collection[str], size: int, start: int, stop: int
    ) -> Iterator[pa.Table]:
        """Yield the rows from `start` to `stop` of a file of `rows`, at most `size` at a time."""
        with naming(path):
            status = path.stat()
            source = (path, status.st_mtime_ns, status.st_size, frozenset(names), size)
            if (paused := self._resume(source, start)) is None:
                rest = _batches(path, rows, names, size, start)
                batch = next(rest)
            else:
                _, batch, rest = paused
            while True:
                low, high = max(start - batch.start, 0), min(stop - batch.start, len(batch.data))
                if low < high:
                    batch.data.validate(full=True)
                    yield pa.table(batch.data.slice(low, high - low))
                if batch.start + len(batch.data) >= stop:
                    break
                batch = next(rest)
        if stop < batch.group_stop:
            with self._lock:
                self._paused.append(_Paused(source, batch, rest))

    def _resume(self, source: Hashable, start: int) -> _Paused | None:
        """Return the nearest reader before a row in its group. Without one, let the oldest go."""
        with self._lock:
            usable = [
                (paused.latest.start, index)
                for index, paused in enumerate(self._paused)
                if paused.source == source
                and paused.latest.start <= start < paused.latest.group_stop
            ]
            if usable:
                return self._paused.pop(max(usable)[1])
            del self._paused[:1]
            return None


def _of_this_process() -> Readers:
    return _OF_THIS_PROCESS


_OF_THIS_PROCESS = Readers()

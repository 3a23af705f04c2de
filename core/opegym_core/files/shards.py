"""A log that stays on disk, in parts of whole episodes: our own shards, or anybody's Parquet."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from opegym_core import limits
from opegym_core.data.log import Log, LogInfo, concatenate
from opegym_core.errors import OpegymError, flag
from opegym_core.files import storage
from opegym_core.files.folders import common_info, header, naming, opened, readable
from opegym_core.files.formats import file_format
from opegym_core.files.reading import parts
from opegym_core.files.reading.read import check_keywords, read
from opegym_core.files.reading.table import Table
from opegym_core.files.scanning.stretches import Stretch
from opegym_core.files.scanning.survey import Scan, Scanned, scan_shards, scan_table

ROWS_IN_PART = 500_000
_BYTES_IN_PART = 32 * 2**20
_Footers = Mapping[Path, tuple[pa.Schema, int]]


def read_shard(path: Path) -> Log:
    """Return one of our own shards as a log."""
    with naming(path):
        return read(path)


@dataclass(frozen=True)
class _Shards:
    """Neighbouring shards of our own, with the metadata of their whole folder."""

    paths: Sequence[Path]
    info: LogInfo
    text_units: bool

    def read(self) -> Log:
        log = concatenate([read_shard(path) for path in self.paths])
        # If any shard has text for ids, the number 7 in another is the same unit as "7".
        unit = log.unit.astype(str) if self.text_units and log.unit is not None else log.unit
        return dataclasses.replace(log, info=self.info, unit=unit)

    def table(self, names: Collection[str] | None = None) -> Table:
        return Table(storage.to_stored(self.read()))


@dataclass(frozen=True)
class Part:
    """Whole episodes that fit in memory together. Spaces and ids mean the same in every part."""

    folder: Path
    info: LogInfo
    read: Callable[[], Log]
    steps: int
    first_episode: int
    first_row: int

    def load(self) -> Log:
        """Return the episodes, with their rows numbered as a slice of the whole log has them."""
        log = self.read()
        if log.steps != self.steps:
            raise OpegymError(
                f"A shard in {self.folder} has changed, as when a run resumes. Call scan_log again."
            )
        in_table = log.table_row
        if (
            in_table is not None and in_table.max() < self.steps
        ):  # They count from the part's start.
            in_table = in_table + self.first_row
        in_log = self.first_row + np.arange(self.steps)
        return dataclasses.replace(log, info=self.info, table_row=in_table, source_row=in_log)


class ShardedLog:
    """The files that a folder held when it was scanned. Their rows stay on disk until needed.

    It comes from `scan_log`, and `len(log)` counts its episodes.

    Attributes
    ----------
    info : LogInfo
        The spaces, horizon, reward range and environment, and notes on how the files were understood.
    steps : int
        The number of steps in all episodes.
    path : pathlib.Path
        The folder or file that was scanned.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        skip_damaged: bool = False,
        rows_in_part: int = ROWS_IN_PART,
        **columns: Any,
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        if not self.path.exists():
            raise OpegymError(f"There is no folder {self.path}.")
        check_keywords(columns)
        keywords = {name: given for name, given in columns.items() if given is not None}
        for name, given in keywords.items():
            if isinstance(given, Iterator):  # Every part reads it again.
                keywords[name] = list(itertools.islice(given, limits.LABELS + 1))
        folder = self.path if self.path.is_dir() else self.path.parent
        files, skipped = _footers(self.path, flag("skip_damaged", skip_damaged))
        ours = [file for file, (schema, _) in files.items() if _is_shard(folder, file, schema)]
        parts.refuse_mixed(folder, ours, files)
        if ours:
            self.info, found = _own_shards(files, rows_in_part, keywords)
        else:
            self.info, found = _table(folder, files, rows_in_part, keywords)
        self.info = dataclasses.replace(self.info, notes=(*self.info.notes, *skipped))
        self.has_masks = bool(found) and all(part.has_masks for part in found)
        self.parts: list[Part] = []
        self.steps = self._episodes = 0
        for load, episodes, steps, _ in found:
            self.parts.append(Part(folder, self.info, load, steps, self._episodes, self.steps))
            self.steps, self._episodes = self.steps + steps, self._episodes + episodes

    def __len__(self) -> int:
        return self._episodes

    def __repr__(self) -> str:
        return f"<ShardedLog of {len(self):,} episodes, {self.steps:,} steps in {self.path}>"


def _is_shard(folder: Path, file: Path, schema: pa.Schema) -> bool:
    """Return whether we wrote the file. A partition may have our metadata, but split episodes."""
    return file.parent == folder and storage.METADATA_KEY in (schema.metadata or {})


def _footers(path: Path, skip_damaged: bool) -> tuple[_Footers, tuple[str, ...]]:
    """Return each file's schema and number of rows, and a note if any was skipped."""

    def footer(file: Path) -> tuple[pa.Schema, int]:
        with opened(file) as parquet:
            schema, rows = parquet.schema_arrow, parquet.metadata.num_rows
            # Damage inside a file shows only when it is read.
            if skip_damaged and _is_shard(path, file, schema):
                read_shard(file)
                header(file)
            elif skip_damaged:
                for batch in parquet.iter_batches():
                    batch.validate(full=True)
        return schema, rows

    if path.is_dir():
        parts.refuse_delta(path)
        return readable(path, footer, skip_damaged, parts.parquet_files)
    if file_format(path) != "parquet":
        raise OpegymError(f"Only Parquet can be scanned. Open {path} with read_log, or convert it.")
    return {path: footer(path)}, ()


def _table(folder: Path, files: _Footers, rows_in_part: int, keywords: Mapping[str, Any]) -> Scan:
    rows = Stretch.of(folder, files)
    if not len(rows):
        raise OpegymError("The table has a header but no rows.")
    rows, most = rows.sized(rows_in_part, _BYTES_IN_PART)
    return scan_table(rows, most, keywords, parts.partition_notes(folder, files))


def _own_shards(files: _Footers, rows_in_part: int, keywords: Mapping[str, Any]) -> Scan:
    headers = {file: header(file) for file in files}
    info = common_info({file: found[0] for file, found in headers.items()})
    most = min(rows_in_part, _BYTES_IN_PART // (8 * info.observation_space.width or 1))
    schemas = {file: schema for file, (schema, steps) in files.items() if steps}
    text_units = any(
        storage.UNIT in schema.names and not pa.types.is_integer(schema.field(storage.UNIT).type)
        for schema in schemas.values()
    )
    has_masks = all("action_mask" in schema.names for schema in schemas.values())
    shards: list[_Shards] = []
    found: list[Scanned] = []
    for file in schemas:
        paths, (_, steps, episodes) = [file], headers[file]
        if found and found[-1].steps + steps <= most:  # The file joins the part before it.
            paths, before = [*shards.pop().paths, file], found.pop()
            steps, episodes = before.steps + steps, before.episodes + episodes
        shards.append(_Shards(paths, info, text_units))
        found.append(Scanned(shards[-1].read, episodes, steps, has_masks))
    return scan_shards(shards, keywords, info) if keywords and shards else (info, found)

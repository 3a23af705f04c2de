"""A log that stays on disk, in parts of whole episodes: our own shards, or anybody's Parquet."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from opegym_core import limits
from opegym_core.data.log import Log, LogInfo, concatenate
from opegym_core.errors import NotApplicableError, OpegymError, flag
from opegym_core.files import storage
from opegym_core.files.folders import common_info, header, readable
from opegym_core.files.formats import file_format
from opegym_core.files.reading import parts
from opegym_core.files.reading.read import check_keywords, read
from opegym_core.files.reading.table import Table
from opegym_core.files.scanning.readers import opened
from opegym_core.files.scanning.stretches import Stretch
from opegym_core.files.scanning.survey import Reading, survey_shards, survey_table

ROWS_IN_PART = 500_000
_BYTES_IN_PART = 32 * 2**20
_Footers = Mapping[Path, tuple[pa.Schema, int]]
#: How to read each part, and its numbers of episodes and steps.
_Found = Sequence[tuple["Shards | Reading", int, int]]


def read_shard(path: Path) -> Log:
    try:
        return read(path)
    except OpegymError as error:
        if str(path) in str(error):
            raise
        raise OpegymError(f"Cannot read {path}: {error}") from None


@dataclass(frozen=True)
class Shards:
    """Neighbouring shards of our own, with the metadata of their whole folder."""

    paths: Sequence[Path]
    info: LogInfo
    text_units: bool

    def __call__(self) -> Log:
        log = concatenate([read_shard(path) for path in self.paths])
        # If any shard has text for ids, the number 7 in another is the same unit as "7".
        unit = log.unit.astype(str) if self.text_units and log.unit is not None else log.unit
        return dataclasses.replace(log, info=self.info, unit=unit)

    def table(self) -> Table:
        return Table(storage.to_stored(self()))


@dataclass(frozen=True)
class Part:
    """Whole episodes that fit in memory together. Spaces and ids mean the same in every part."""

    paths: Sequence[Path]
    first_episode: int
    info: LogInfo
    steps: int
    read: Callable[[], Log]

    def load(self) -> Log:
        log = self.read()
        if log.steps != self.steps:
            raise OpegymError(
                f"A shard in {self.paths[0].parent} has changed, as when a run resumes. "
                "Call scan_log again."
            )
        return dataclasses.replace(log, info=self.info)


class ShardedLog:
    """The files that a folder held when it was scanned. Their rows stay on disk until needed."""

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
        files = _footers(self.path, flag("skip_damaged", skip_damaged))
        ours = [file for file, (schema, _) in files.items() if _is_shard(folder, file, schema)]
        parts.refuse_mixed(folder, ours, files)
        if ours:
            self.info, found = _own_shards(files, rows_in_part, keywords)
        else:
            self.info, found = _table(folder, files, rows_in_part, keywords)
        self.parts: list[Part] = []
        self.steps = self._episodes = 0
        for reading, episodes, steps in found:
            self.parts.append(Part(reading.paths, self._episodes, self.info, steps, reading))
            self.steps, self._episodes = self.steps + steps, self._episodes + episodes

    def __len__(self) -> int:
        return self._episodes

    def needs_memory(self) -> NotApplicableError:
        size = self.steps * 8 * (self.info.observation_space.width + 20) / 2**30
        return NotApplicableError(
            f"This needs the whole log in memory (about {size:.2g} GB): open it with read_log, or "
            "--in-memory on the command line. Shard by shard, the weighted methods work on any log, "
            "and 'model', 'adaptive' and the proxy methods on discrete ones."
        )

    def __repr__(self) -> str:
        return f"<ShardedLog of {len(self):,} episodes, {self.steps:,} steps in {self.path}>"


def _is_shard(folder: Path, file: Path, schema: pa.Schema) -> bool:
    """A partition may keep a saved log's metadata, but need not hold whole episodes."""
    return file.parent == folder and storage.METADATA_KEY in (schema.metadata or {})


def _footers(path: Path, skip_damaged: bool) -> _Footers:
    """Return the schema and number of rows of a file, or of each file in a folder."""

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
    return {path: footer(path)}


def _table(
    folder: Path, files: _Footers, rows_in_part: int, keywords: Mapping[str, Any]
) -> tuple[LogInfo, _Found]:
    rows = Stretch.of(folder, files)
    if not len(rows):
        raise OpegymError("The table has a header but no rows.")
    rows, most = rows.sized(rows_in_part, _BYTES_IN_PART)
    return survey_table(rows, most, keywords, parts.partition_notes(folder, files))


def _own_shards(
    files: _Footers, rows_in_part: int, keywords: Mapping[str, Any]
) -> tuple[LogInfo, _Found]:
    headers = {file: header(file) for file in files}
    info = common_info({file: found[0] for file, found in headers.items()})
    most = min(rows_in_part, _BYTES_IN_PART // (8 * info.observation_space.width or 1))
    groups: list[list[Path]] = []
    rows = 0
    for file, (_, steps, _) in headers.items():
        if steps and (not groups or rows + steps > most):
            groups.append([])
            rows = 0
        if steps:
            groups[-1].append(file)
        rows += steps
    text_units = any(
        storage.UNIT in schema.names and not pa.types.is_integer(schema.field(storage.UNIT).type)
        for schema, steps in files.values()
        if steps
    )
    shards = [Shards(group, info, text_units) for group in groups]
    if keywords and shards:
        return survey_shards(shards, keywords, info)
    return info, [
        (x, sum(headers[file][2] for file in x.paths), sum(headers[file][1] for file in x.paths))
        for x in shards
    ]

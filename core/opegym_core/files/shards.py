"""A log that stays on disk, in parts of whole episodes: our own shards, or anybody's Parquet."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opegym_core.data.log import Log, LogInfo, concatenate
from opegym_core.errors import OpegymError
from opegym_core.files import storage
from opegym_core.files.cuts import cut
from opegym_core.files.folders import Header, common_info, header, naming
from opegym_core.files.formats import file_format
from opegym_core.files.reading import masks
from opegym_core.files.reading.assembly import assemble, checked_logs
from opegym_core.files.reading.copies import Counted
from opegym_core.files.reading.declarations import Declarations
from opegym_core.files.reading.plan import Plan
from opegym_core.files.reading.read import read_as_counted, read_shard
from opegym_core.files.reading.sources import with_fields
from opegym_core.files.reading.stretches import Stretch, contents
from opegym_core.files.reading.survey import survey
from opegym_core.files.reading.table import Table
from opegym_core.progress import progress

ROWS_IN_PART = 500_000
_BYTES_IN_PART = 32 * 2**20
_FIRST_ROWS = 1000  # Fewer would not show whether text is labels or measurements.


@dataclass(frozen=True)
class Part:
    """Whole episodes that fit in memory together. Spaces and ids mean the same in every part."""

    folder: Path
    info: LogInfo
    read: Callable[[], Log]
    steps: int
    first_episode: int
    first_row: int
    text_units: bool

    def load(self) -> Log:
        """Return the episodes, with their rows numbered as a slice of the whole log has them."""
        log = self.read()
        if log.steps != self.steps:
            raise OpegymError(
                f"A shard in {self.folder} has changed, as when a run resumes. Call scan_log again."
            )
        rows, in_table = self.first_row + np.arange(self.steps), log.table_row
        if in_table is not None and in_table.max() < self.steps and not self.info.counted_rows:
            in_table = rows[in_table]  # They counted from the part's start.
        # If any part has text for ids, the number 7 in another is the same unit as "7".
        unit = log.unit.astype(str) if self.text_units and log.unit is not None else log.unit
        return dataclasses.replace(
            log, info=self.info, table_row=in_table, source_row=rows, unit=unit
        )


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
        find_parts = _counted_parts if columns.get("count") else _file_parts
        self.info, scanned = find_parts(self.path, skip_damaged, rows_in_part, columns)
        self.has_masks = bool(scanned) and all(each.header.has_masks for each in scanned)
        text_units = any(each.header.text_units for each in scanned)
        self.parts: list[Part] = []
        self.steps = self._episodes = 0
        for read, own in scanned:
            self.parts.append(
                Part(self.path, self.info, read, own.steps, self._episodes, self.steps, text_units)
            )
            self.steps, self._episodes = self.steps + own.steps, self._episodes + own.episodes

    def __len__(self) -> int:
        return self._episodes

    def __repr__(self) -> str:
        return f"<ShardedLog of {len(self):,} episodes, {self.steps:,} steps in {self.path}>"


class _Scanned(NamedTuple):
    """How to read one part, and what it holds."""

    read: Any
    header: Header


def _file_parts(
    path: Path, skip_damaged: bool, rows_in_part: int, columns: Mapping[str, Any]
) -> tuple[LogInfo, list[_Scanned]]:
    """Return the metadata and the parts of our own shards, or of anybody's Parquet."""
    if path.is_file() and file_format(path) != "parquet":
        raise OpegymError(f"Only Parquet can be scanned. Open {path} with read_log, or convert it.")
    declared = Declarations.of({**columns, "skip_damaged": skip_damaged})
    found = contents(path, skip_damaged, _intact_header if skip_damaged else header)
    if isinstance(found, Stretch):
        most = _most_rows(rows_in_part, found.cells())
        plan = _plan(found.cut(0, max(most, _FIRST_ROWS)), declared, len(found) <= most)
        scanned = _scan(cut(found, most, plan.rules), plan)
    else:
        info = common_info({file: each.info for file, each in found.shards.items()})
        info = dataclasses.replace(info, notes=(*info.notes, *found.notes))
        scanned = _grouped(found.shards, info, rows_in_part)
        if scanned and any(given is not None for given in columns.values()):
            groups = [each.read for each in scanned]
            scanned = _scan(groups, _plan(groups[0], declared, False))
    return scanned[-1].header.info if scanned else info, scanned


def _counted_parts(
    path: Path, skip_damaged: bool, rows_in_part: int, columns: Mapping[str, Any]
) -> tuple[LogInfo, list[_Scanned]]:
    """Return those of a counted table, which is read whole. Each part has a share of every row."""
    table = read_as_counted(path, skip_damaged=skip_damaged, **columns)
    if not isinstance(table, Counted):
        return _file_parts(path, skip_damaged, rows_in_part, columns)
    parts = math.ceil(table.steps / _most_rows(rows_in_part, table.width))
    whole, scanned = Header.of(table.log), []
    for part in range(parts):
        if (own := table.share(part, parts)).steps:
            holds = whole._replace(steps=own.steps, episodes=int(own.counts.sum()))
            scanned.append(_Scanned(partial(table.copies, part, parts), holds))
    return whole.info, scanned


def _most_rows(rows_in_part: int, numbers_in_row: int) -> int:
    return max(1, min(rows_in_part, _BYTES_IN_PART // (8 * numbers_in_row or 1)))


@dataclass(frozen=True)
class _Shards:
    """Neighbouring shards of our own, with the metadata of their whole folder."""

    paths: Sequence[Path]
    info: LogInfo
    first_episode: int

    def __call__(self) -> Log:
        return dataclasses.replace(concatenate(list(map(read_shard, self.paths))), info=self.info)

    def table(self) -> Table:
        data = storage.to_stored(log := self())
        return Table(data.set_column(0, "episode", [log.episode + self.first_episode]))


def _intact_header(path: Path) -> Header:
    read_shard(path)  # Damage inside a file shows only when it is read.
    return header(path)


def _grouped(headers: Mapping[Path, Header], info: LogInfo, rows_in_part: int) -> list[_Scanned]:
    """Return our own shards in parts. A small file joins the part before it."""
    most = _most_rows(rows_in_part, info.observation_space.width)
    found: list[_Scanned] = []
    for path, own in ((path, own) for path, own in headers.items() if own.steps):
        paths = [path]
        if found and found[-1].header.steps + own.steps <= most:
            shards, before = found.pop()
            paths, own = [*shards.paths, path], before.plus(own)
        first = found[-1].read.first_episode + found[-1].header.episodes if found else 0
        found.append(_Scanned(_Shards(paths, info, first), own._replace(info=info)))
    return found


def _table(rows: Stretch | _Shards, declared: Declarations) -> Table:
    return with_fields(rows.table(), declared.header)


def _plan(first: Stretch | _Shards, declared: Declarations, is_whole: bool) -> Plan:
    with naming(first.paths):
        return Plan(_table(first, declared), declared, is_whole)


def _read(rows: Stretch | _Shards, plan: Plan) -> Log:
    with naming(rows.paths):
        return assemble(_table(rows, plan.declared), plan)


def _scan(parts: Sequence[Stretch | _Shards], plan: Plan) -> list[_Scanned]:
    """Return the parts, after one pass for what the whole decides and another that checks every row."""

    def tables(description: str) -> Iterator[Table]:
        for rows in progress(parts, description):
            current[:] = rows.paths
            yield _table(rows, plan.declared)

    current: list[Path] = []
    with naming(current):
        survey(tables("Scanning files"), plan)
        headers = [Header.of(log) for log in checked_logs(tables("Checking files"), plan)]
    if all(any(note.endswith(x) for note in plan.notes) for x in (masks.AS_FLAGS, masks.AS_LABELS)):
        raise OpegymError(
            "The masks look like flags in some rows, and like lists of actions in others. Give each "
            "action a column of flags, or load the table whole with read_log."
        )
    return [_Scanned(partial(_read, rows, plan), x) for rows, x in zip(parts, headers, strict=True)]

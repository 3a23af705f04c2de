"""A log as a folder of Parquet shards, each holding whole episodes."""

import dataclasses
import os
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from opegym_core import storage
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.log import Log, LogInfo, concatenate

T = TypeVar("T")
ROWS_IN_PART = 500_000
_BYTES_IN_PART = 32 * 2**20


def new_shard(folder: Path) -> Path:
    """Names sort by time, and never collide between processes."""
    return folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:12]}.parquet"


def shard_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.parquet") if not path.name.startswith("."))


def header(path: Path) -> tuple[LogInfo, int, int]:
    """Return a shard's metadata, steps and episodes, from its footer and one small column."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            info, steps = storage.stored_info(file.schema_arrow), file.metadata.num_rows
            # The column's statistics would be quicker, but damaged ones crash Arrow.
            episodes = pc.count_distinct(file.read(["episode"])["episode"]).as_py() if info else 0
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise OpegymError(f"Cannot read {path}: {error}") from error
    if info is None:
        raise OpegymError(f"{path} was not written by opegym. Read it with read_log, and save it.")
    return info, steps, episodes


def check_fits(info: LogInfo, path: Path, other: LogInfo) -> None:
    """Refuse to mix episodes of different problems in one log."""
    for name in (
        "observation_space",
        "action_space",
        "horizon",
        "reward_range",
        "environment",
        "environment_keywords",
    ):
        if getattr(info, name) != getattr(other, name):
            raise OpegymError(
                f"{path} has the {name.replace('_', ' ')} {getattr(other, name)}, where "
                f"{getattr(info, name)} is expected. Keep each problem in a folder of its own."
            )


def readable(folder: Path, read: Callable[[Path], T], skip_damaged: bool) -> dict[Path, T]:
    """Return `read` of each shard that the folder has now."""
    found = {}
    for path in shard_files(folder):
        try:
            found[path] = read(path)
        except OpegymError as error:
            if not skip_damaged:
                raise OpegymError(
                    f"{error} Move that file away, or pass skip_damaged=True, to read the rest."
                ) from error
            warnings.warn(f"Skipped a damaged shard. {error}", stacklevel=4)
    if not found:
        raise OpegymError(f"{folder} holds no readable .parquet file yet.")
    return found


def read_shard(path: Path) -> Log:
    from opegym_core.reading.read import read

    try:
        return read(path)
    except OpegymError as error:
        raise (
            error if str(path) in str(error) else OpegymError(f"Cannot read {path}: {error}")
        ) from None


def joined(logs: dict[Path, Log]) -> Log:
    first = next(iter(logs.values()))
    for path, log in logs.items():
        check_fits(first.info, path, log.info)
    return concatenate(list(logs.values()))


@dataclass(frozen=True)
class Part:
    """Neighbouring shards that fit in memory together."""

    paths: Sequence[Path]
    first_episode: int
    info: LogInfo

    def load(self) -> Log:
        return dataclasses.replace(
            concatenate([read_shard(path) for path in self.paths]), info=self.info
        )


class ShardedLog:
    """The shards that a folder held when it was scanned. Their rows stay on disk until needed."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        skip_damaged: bool = False,
        rows_in_part: int = ROWS_IN_PART,
    ) -> None:
        self.path = folder = Path(path).expanduser().absolute()
        if not folder.exists():
            raise OpegymError(f"There is no folder {folder}.")
        # Damage inside a shard shows only when it is read.
        look = (lambda shard: (read_shard(shard), header(shard))[1]) if skip_damaged else header
        headers = (
            readable(folder, look, skip_damaged) if folder.is_dir() else {folder: header(folder)}
        )
        self.info = next(iter(headers.values()))[0]
        most = min(rows_in_part, _BYTES_IN_PART // (8 * self.info.observation_space.width or 1))
        self.parts: list[Part] = []
        self.steps = self._episodes = rows = 0
        for shard, (info, steps, episodes) in headers.items():
            check_fits(self.info, shard, info)
            if steps and (not self.parts or rows + steps > most):
                self.parts.append(Part([], self._episodes, self.info))
                rows = 0
            if steps:
                self.parts[-1] = dataclasses.replace(
                    self.parts[-1], paths=[*self.parts[-1].paths, shard]
                )
            rows, self.steps, self._episodes = (
                rows + steps,
                self.steps + steps,
                self._episodes + episodes,
            )

    def __len__(self) -> int:
        return self._episodes

    def needs_memory(self) -> NotApplicableError:
        size = self.steps * 8 * (self.info.observation_space.width + 20) / 2**30
        return NotApplicableError(
            f"This needs the whole log in memory (about {size:.2g} GB): open it with read_log, or "
            "--in-memory on the command line. Shard by shard, the weighted methods, 'model', 'adaptive' "
            "and the proxy methods work on discrete logs, and 'is' to 'wpdis' on any with propensities."
        )

    def __repr__(self) -> str:
        return f"<ShardedLog of {len(self):,} episodes, {self.steps:,} steps in {self.path}>"

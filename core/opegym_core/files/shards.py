"""A log as a folder of Parquet shards, each holding whole episodes."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opegym_core.data.log import Log, LogInfo, concatenate
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.files.folders import common_info, header, readable
from opegym_core.files.reading.read import read

ROWS_IN_PART = 500_000
_BYTES_IN_PART = 32 * 2**20


def read_shard(path: Path) -> Log:
    try:
        return read(path)
    except OpegymError as error:
        if str(path) in str(error):
            raise
        raise OpegymError(f"Cannot read {path}: {error}") from None


@dataclass(frozen=True)
class Part:
    """Neighbouring shards that fit in memory together."""

    paths: Sequence[Path]
    first_episode: int
    info: LogInfo
    steps: int = 0

    def load(self) -> Log:
        log = concatenate([read_shard(path) for path in self.paths])
        if log.steps != self.steps:
            raise OpegymError(
                f"A shard in {self.paths[0].parent} has changed, as when a run resumes. "
                "Call scan_log again."
            )
        return dataclasses.replace(log, info=self.info)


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
        self.info = common_info({shard: found[0] for shard, found in headers.items()})
        most = min(rows_in_part, _BYTES_IN_PART // (8 * self.info.observation_space.width or 1))
        self.parts: list[Part] = []
        self.steps = self._episodes = rows = 0
        for shard, (_, steps, episodes) in headers.items():
            if steps and (not self.parts or rows + steps > most):
                self.parts.append(Part([], self._episodes, self.info))
                rows = 0
            if steps:
                self.parts[-1] = dataclasses.replace(
                    self.parts[-1], paths=[*self.parts[-1].paths, shard], steps=rows + steps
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

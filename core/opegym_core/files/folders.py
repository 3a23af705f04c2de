"""The files of a folder of shards: their names and headers, and whether they belong together."""

import contextlib
import dataclasses
import re
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from opegym_core.data.log import Log, LogInfo, concatenate
from opegym_core.errors import OpegymError
from opegym_core.files import storage
from opegym_core.files.atomic import writing
from opegym_core.files.formats import FORMATS, file_format
from opegym_core.files.recorded import damaged_notes, merged_notes, wait_for_workers

T = TypeVar("T")
_BUFFER_BYTES = 2**16
_OUR_NAME = re.compile(r"\d{20}-[0-9a-f]{12}\.parquet")
# Only a partition's value, as in dose=-0.5, has a sign or a fraction. part-1.2 has neither.
_NUMBER = re.compile(r"((?<==)-?\d+(?:\.\d+)?|\d+)")


def new_shard(folder: Path) -> Path:
    """Return a new shard's path. Names sort by time, and never collide between processes."""
    return folder / f"{time.time_ns():020d}-{uuid.uuid4().hex[:12]}.parquet"


def is_our_shard(path: Path) -> bool:
    return _OUR_NAME.fullmatch(path.name) is not None


def shard_files(folder: Path) -> list[Path]:
    """Return the folder's own Parquet files in order, without hidden ones and writers' markers."""
    return in_numeric_order(filter(_is_parquet, folder.glob("[!._]*")))


def _parquet_files(folder: Path) -> list[Path]:
    """Return those, and then the files of its partitions, such as day=2."""
    files = shard_files(folder)
    # A folder such as seed=1 beside a recording is another recording.
    partitions = () if any(map(is_our_shard, files)) else folder.glob("[!.]*=*")
    return files + [file for each in in_numeric_order(partitions) for file in _parquet_files(each)]


def _is_parquet(path: Path) -> bool:
    if not path.suffix and path.is_file():  # Hive and Athena give their parts no suffix.
        return file_format(path) == "parquet"
    return FORMATS.get(path.suffix.lower()) == "parquet"


def in_numeric_order(paths: Iterable[Path]) -> list[Path]:
    """Return the paths by name, with part.2 before part.10."""

    def key(path: Path) -> tuple[list[str | Decimal], str]:
        # After the time, our own names are random, and their digits are no numbers.
        fields = _NUMBER.split(path.name, maxsplit=1 if is_our_shard(path) else 0)
        return [Decimal(x) if i % 2 else x for i, x in enumerate(fields)], path.name

    return sorted(paths, key=key)


def reserve_run(folder: Path) -> int:
    """Return a number that no earlier or concurrent run on this folder has, from 0.

    An empty hidden file holds it. Counting on from the shards serves where those files were lost.
    """
    run = len(shard_files(folder))
    with writing(f"to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                (folder / f".run-{run}").touch(exist_ok=False)
                return run
            run += 1


@contextlib.contextmanager
def naming(files: Path | Sequence[Path]) -> Iterator[None]:
    """Turn damage or bad input in these files into an error that names them, unless it does."""
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, ValueError, KeyError) as error:
        paths = [files] if isinstance(files, Path) else files
        if isinstance(error, OpegymError) and any(str(path) in str(error) for path in paths):
            raise
        others = f" to {paths[-1].name}" if paths[1:] else ""
        raise OpegymError(f"Cannot read {paths[0]}{others}: {error}") from error


@contextlib.contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    """Yield a file to be read page by page, since one row group may be larger than memory."""
    with (
        naming(path),
        pq.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file,
    ):
        yield file


class Header(NamedTuple):
    """What a shard holds. It has `text_units` if their ids are not numbers."""

    info: LogInfo
    steps: int
    episodes: int
    has_masks: bool
    text_units: bool

    @classmethod
    def of(cls, log: Log) -> "Header":
        text_units = log.unit is not None and log.unit.dtype.kind == "U"
        return cls(log.info, log.steps, len(log), log.action_mask is not None, text_units)

    def plus(self, other: "Header") -> "Header":
        steps, episodes = self.steps + other.steps, self.episodes + other.episodes
        has_masks, text_units = (
            self.has_masks and other.has_masks,
            self.text_units or other.text_units,
        )
        return Header(self.info, steps, episodes, has_masks, text_units)


def header(path: Path) -> Header:
    """Return what a shard holds, from its footer and one small column."""
    with opened(path) as file:
        schema = file.schema_arrow
        if (info := storage.stored_info(schema)) is None:
            raise OpegymError(
                f"{path} was not written by opegym. Read it with read_log, and save it."
            )
        # The column's statistics would be quicker, but damaged ones crash Arrow.
        episodes = pc.count_distinct(file.read(["episode"])["episode"]).as_py()
        text_units = storage.UNIT in schema.names and schema.field(storage.UNIT).type != pa.int64()
        return Header(
            info, file.metadata.num_rows, episodes, "action_mask" in schema.names, text_units
        )


def check_fits(info: LogInfo, path: Path, other: LogInfo) -> None:
    """Refuse to mix episodes of different problems in one log."""
    for name in (
        "observation_space",
        "action_space",
        "action_features",
        "horizon",
        "reward_range",
        "environment",
        "environment_keywords",
    ):
        # A recorder may learn only as it runs that the declared horizon does not hold.
        unknown = name == "horizon" and None in (info.horizon, other.horizon)
        if getattr(info, name) != getattr(other, name) and not unknown:
            raise OpegymError(
                f"{path} has the {name.replace('_', ' ')} {getattr(other, name)}, where "
                f"{getattr(info, name)} is expected. Keep each problem in a folder of its own."
            )
    if _declared(info) != _declared(other):
        raise OpegymError(
            f"{path} declares {_declared(other)}, where {_declared(info)} is expected. "
            "Read every file of a folder with the same unit= and weight= before you save it."
        )


def _declared(info: LogInfo) -> str:
    unit = "a unit" if info.unit_name else "independent episodes" if info.independent else "no unit"
    return f"{unit} and {'a' if info.weight_name else 'no'} weight"


def readable(
    folder: Path, read: Callable[[Path], T], skip_damaged: bool
) -> tuple[dict[Path, T], tuple[str, ...]]:
    """Return `read` of each file that the folder has now, and a note if any was skipped."""
    wait_for_workers(folder)
    found, paths = {}, _parquet_files(folder)
    for path in paths:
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
    return found, damaged_notes(len(paths) - len(found), len(paths))


def joined(logs: dict[Path, Log]) -> Log:
    """Return a folder's shards as one log."""
    info = common_info({path: log.info for path, log in logs.items()})
    # A shard may hold nothing but a note, and then lacks the others' optional columns.
    parts = [log for log in logs.values() if len(log)] or list(logs.values())
    return dataclasses.replace(concatenate(parts), info=info)


def common_info(infos: dict[Path, LogInfo]) -> LogInfo:
    """Return the first shard's metadata if the others fit it, with a horizon only if all have one."""
    first = next(iter(infos.values()))
    horizons = [info.horizon for info in infos.values()]
    expected = dataclasses.replace(first, horizon=next(filter(None, horizons), None))
    for path, info in infos.items():
        check_fits(expected, path, info)
    # The rows of two counted tables cannot be told from copies of one another.
    is_one_table = all(x.roles == first.roles and not x.counted_rows for x in [*infos.values()][1:])
    # Files of version 1 know neither where they came from nor their outcome's name.
    outcomes = {info.outcome for info in infos.values()} - {"reward"}
    return dataclasses.replace(
        first,
        horizon=None if None in horizons else first.horizon,
        notes=merged_notes(info.notes for info in infos.values()),
        roles=first.roles if is_one_table else (),
        counted_rows=first.counted_rows if is_one_table else None,
        from_table=all(info.from_table for info in infos.values()),
        outcome=outcomes.pop() if len(outcomes) == 1 else "reward",
    )

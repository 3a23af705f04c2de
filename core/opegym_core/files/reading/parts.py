"""A folder of Parquet files as one source: our shards, or the parts and partitions of a table."""

import contextlib
import json
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from opegym_core.data.joining import join_tables
from opegym_core.data.log import Log, with_notes
from opegym_core.errors import OpegymError, listing
from opegym_core.files import folders, storage
from opegym_core.files.reading.layout import Layout, respelled
from opegym_core.files.reading.records import as_column
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def open_folder(
    folder: Path, skip_damaged: bool, read_shard: Callable[[pa.Table], Log]
) -> Log | Table:
    """Return our own shards as a log, and anybody else's Parquet files as one table."""
    refuse_delta(folder)

    def shard_or_table(path: Path) -> Any:
        table = open_table(path, (), TextFormat()).data
        try:
            # A partition may keep a saved log's metadata, but need not hold whole episodes.
            is_shard = path.parent == folder and storage.stored_info(table.schema) is not None
            return read_shard(table) if is_shard else table
        except OpegymError as error:
            raise OpegymError(f"Cannot read {path}: {error}") from error

    found, skipped = folders.readable(folder, shard_or_table, skip_damaged, parquet_files)
    shards = [path for path, part in found.items() if isinstance(part, Log)]
    if len(shards) == len(found):
        return with_notes(folders.joined(found), *skipped)
    refuse_mixed(folder, shards, found)
    layout = Layout.of(folder, {path: (part.schema, len(part)) for path, part in found.items()})
    table = joined_files(folder, [respelled(x, layout.names[path]) for path, x in found.items()])
    keys = partition_columns(folder, found, table.column_names)
    file_of_row = np.repeat(np.arange(len(found)), [len(part) for part in found.values()])
    for name, column in keys.items():
        table = table.append_column(name, column.take(file_of_row))
    paths = list(found)

    def origin(row: int) -> str:
        first_row = np.searchsorted(file_of_row, file_of_row[row])
        return f"row {row - first_row} (from 0) of {paths[file_of_row[row]]}"

    notes = [*partition_notes(folder, found), *skipped]
    return Table(table, notes=notes, origin=origin, layout=layout)


def refuse_delta(folder: Path) -> None:
    if (folder / "_delta_log").is_dir():
        raise OpegymError(
            f"{folder} is a Delta table, whose files may hold rows that were since deleted. "
            "Read it with a Delta reader, and pass the data frame."
        )


def refuse_mixed(folder: Path, shards: Sequence[Path], files: Collection[Path]) -> None:
    """Refuse a folder in which only some of the files are our own shards."""
    if 0 < len(shards) < len(files):
        other = next(path for path in files if path not in shards)
        raise OpegymError(
            f"The files in {folder} do not have the same columns: {shards[0].name} is a log that "
            f"opegym saved, and {other.relative_to(folder)} is not."
        )


def joined_files(folder: Path, tables: Sequence[pa.Table]) -> pa.Table:
    try:
        return join_tables(tables)
    except (pa.ArrowException, KeyError) as error:
        raise OpegymError(f"The files in {folder} do not have the same columns: {error}") from error


def partition_columns(
    folder: Path, files: Collection[Path], present: Collection[str] = ()
) -> dict[str, pa.Array]:
    """Return each file's value of each key. Some writers keep a key `present` in the files too."""
    keys = [_partition(path.relative_to(folder)) for path in files]
    names = dict.fromkeys(name for key in keys for name in key if name not in present)
    return {name: as_column([key.get(name) for key in keys]) for name in names}


def partition_notes(folder: Path, files: Collection[Path]) -> list[str]:
    names = list(partition_columns(folder, files))
    note = f"The folder is partitioned by {listing(names)}, so its rows are in that order."
    return [note] if names else []


def parquet_files(folder: Path) -> list[Path]:
    """Return the folder's Parquet files, then those of its partitions, such as day=2."""
    files = folders.shard_files(folder)
    if any(map(folders.is_our_shard, files)):
        return files  # A folder such as seed=1 beside a recording is another recording.
    for partition in folders.in_numeric_order(folder.glob("[!.]*=*")):
        files += parquet_files(partition)
    return files


def _partition(path: Path) -> dict[str, object]:
    pairs = (name.partition("=") for name in path.parent.parts)
    return {unquote(name): _value(unquote(text)) for name, _, text in pairs}


def _value(text: str) -> object:
    """Return a number or flag if it is spelt as writers spell one, so that 007 stays text."""
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), int | float) and json.dumps(value) == text:
            return value
    return None if text == _NO_VALUE else text

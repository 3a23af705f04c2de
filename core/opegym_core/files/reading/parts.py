"""A folder of Parquet files as one source: our shards, or the parts and partitions of a table."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, listing
from opegym_core.files import folders, storage
from opegym_core.files.reading.records import as_column
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def open_folder(
    folder: Path, skip_damaged: bool, read_shard: Callable[[pa.Table], Log]
) -> Log | Table:
    """Return our own shards as a log, and anybody else's Parquet files as one table."""
    if (folder / "_delta_log").is_dir():
        raise OpegymError(
            f"{folder} is a Delta table, whose files may hold rows that were since deleted. "
            "Read it with a Delta reader, and pass the data frame."
        )

    def shard_or_table(path: Path) -> Any:
        table = open_table(path, (), TextFormat()).data
        try:
            # A partition may keep a saved log's metadata, but need not hold whole episodes.
            is_shard = path.parent == folder and storage.stored_info(table.schema) is not None
            return read_shard(table) if is_shard else table
        except OpegymError as error:
            raise OpegymError(f"Cannot read {path}: {error}") from error

    found = folders.readable(folder, shard_or_table, skip_damaged, _files)
    shards = [path for path, part in found.items() if isinstance(part, Log)]
    if len(shards) == len(found):
        return folders.joined(found)
    if shards:
        other = next(path for path in found if path not in shards)
        raise OpegymError(
            f"The files in {folder} do not have the same columns: {shards[0].name} is a log that "
            f"opegym saved, and {other.relative_to(folder)} is not."
        )
    try:
        table = _joined(list(found.values()))
    except (pa.ArrowException, KeyError) as error:
        raise OpegymError(f"The files in {folder} do not have the same columns: {error}") from error
    keys = [_partition(path.relative_to(folder)) for path in found]
    names = list(dict.fromkeys(name for key in keys for name in key))
    file_of_row = np.repeat(np.arange(len(found)), [len(part) for part in found.values()])
    for name in names:
        if name not in table.column_names:  # Some writers keep the key in the files too.
            column = as_column([key.get(name) for key in keys])
            table = table.append_column(name, column.take(file_of_row))
    note = f"The folder is partitioned by {listing(names)}, so its rows are in that order."
    return Table(table, notes=[note] if names else [])


def _files(folder: Path) -> list[Path]:
    """Return the folder's Parquet files, then those of its partitions, such as day=2."""
    files = folders.shard_files(folder)
    if any(map(folders.is_our_shard, files)):
        return files  # A folder such as seed=1 beside a recording is another recording.
    for partition in folders.in_numeric_order(folder.glob("[!.]*=*")):
        files += _files(partition)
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


def _joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Join the parts. A column that has numbers in one and words in another becomes text."""
    kinds = defaultdict(set)
    for table in tables:
        for field in table.schema:
            kinds[field.name].add(field.type)
    clashing = {name for name, found in kinds.items() if not _can_join(found)}

    def with_text(table: pa.Table) -> pa.Table:
        for name in clashing.intersection(table.column_names):
            place = table.column_names.index(name)
            table = table.set_column(place, name, table[name].cast(pa.large_string()))
        return table

    return pa.concat_tables(map(with_text, tables), promote_options="permissive")


def _can_join(kinds: set[pa.DataType]) -> bool:
    try:
        pa.unify_schemas([pa.schema({"x": kind}) for kind in kinds], promote_options="permissive")
    except pa.ArrowException:
        return False
    return True

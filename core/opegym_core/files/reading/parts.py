"""A folder of Parquet files as one source."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.files import folders, storage
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.text import TextFormat


def open_folder(
    folder: Path, skip_damaged: bool, read_shard: Callable[[pa.Table], Log]
) -> Log | pa.Table:
    """Return our own shards as a log, and anybody else's Parquet files as one table."""

    def shard_or_table(path: Path) -> Any:
        table = open_table(path, (), TextFormat()).data
        try:
            return table if storage.stored_info(table.schema) is None else read_shard(table)
        except OpegymError as error:
            raise OpegymError(f"Cannot read {path}: {error}") from error

    tables = folders.readable(folder, shard_or_table, skip_damaged)
    if all(isinstance(found, Log) for found in tables.values()):
        return folders.joined(tables)
    try:
        return pa.concat_tables(tables.values(), promote_options="permissive")
    except (pa.ArrowException, TypeError) as error:
        raise OpegymError(f"The files in {folder} do not have the same columns: {error}") from error

"""`read_log`: opening a source, and making a log of it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from opegym_core.data.log import Log, with_notes
from opegym_core.files import folders, storage
from opegym_core.files.reading import episodes
from opegym_core.files.reading.assembly import checked_logs
from opegym_core.files.reading.copies import Counted, counts_of
from opegym_core.files.reading.declarations import Declarations
from opegym_core.files.reading.plan import Plan
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.stretches import Stretch, contents
from opegym_core.files.reading.survey import survey
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat
from opegym_core.files.reading.tools import Adapted, adapt


def read(source: object, **keywords: Any) -> Log:
    """Return the source as a log. `opegym.read_log` describes the keywords."""
    found = read_as_counted(source, **keywords)
    return found.copies() if isinstance(found, Counted) else found


def read_as_counted(source: object, **keywords: Any) -> Log | Counted:
    """Return the source as a log, or with a count for each episode if it has that column."""
    keywords, notes = {name: x for name, x in keywords.items() if x is not None}, list[str]()
    if (adapted := source if isinstance(source, Adapted) else adapt(source)) is not None:
        source, defaults, notes = adapted
        displaced = {
            "actions": keywords.get("doses"),
            "observation": "observation_except" in keywords,
        }
        keywords = {name: x for name, x in defaults.items() if not displaced.get(name)} | keywords
    declared = Declarations.of(keywords)
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_dir():
        source = contents(path, declared.skip_damaged, read_shard)
        if isinstance(source, Stretch):
            source = source.table()
        else:
            source = with_notes(folders.joined(source.shards), *source.notes)
            if not keywords.keys() - {"skip_damaged"}:
                return source
    if isinstance(source, Log):
        source = storage.to_stored(source)
    table = open_table(source, declared.header, TextFormat(declared.encoding, declared.decimal))
    table.notes += notes
    plan = Plan(table, declared)
    if plan.surplus is not None:
        table = table.take(np.flatnonzero(~plan.surplus))
        table.notes.append(
            f"{plan.surplus.sum():,} rows at the time limit are left out, since the table has them "
            "only for episodes that ended there."
        )
        plan = Plan(table, declared)
    if "count" not in plan.roles:
        return _log(table, plan)
    counts = counts_of(table, plan)
    places = np.arange(len(counts))
    if plan.stored and storage.TABLE_ROW in table.data.column_names:
        places = np.argsort(np.argsort(table.data[storage.TABLE_ROW]))
    if len(rows := np.flatnonzero(counts)) < len(counts):  # Their labels never occurred either.
        plan = Plan(table := table.take(rows), declared)
    log, order = _log(table, plan), rows[episodes.arrange(table, plan.rules).order]
    info = dataclasses.replace(log.info, counted_rows=len(counts))
    log = dataclasses.replace(log, info=info, table_row=places[order])
    return Counted(log, counts[order[log.first_rows]])


def _log(table: Table, plan: Plan) -> Log:
    survey([table], plan)
    (log,) = checked_logs([table], plan)
    return log


def read_shard(path: Path) -> Log:
    """Return one of our own shards as a log."""
    with folders.naming(path):
        return read(path)

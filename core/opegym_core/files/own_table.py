"""A log as the flat table that its user had, from which `read_log` would make it again."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from opegym_core.data.columns import to_frame
from opegym_core.data.log import Log
from opegym_core.files import storage
from opegym_core.policies.replay import table_rows
from opegym_core.policies.rules import as_in_table, labelled, other_columns


def to_table(log: Log) -> pd.DataFrame:
    """Return the frame that `Log.to_table` describes."""
    info, named = log.info, defaultdict(list)
    for role, name in info.roles:
        named[role].append(name)
    columns: dict[str, Any] = {}
    if info.counted_rows:
        rows = table_rows(log)[log.first_rows]
        _, firsts, counts = np.unique(rows, return_index=True, return_counts=True)
        log = log[firsts]
        columns = dict.fromkeys(named.pop("count", ["count"]), counts[log.episode])
    stored = storage.to_arrow(log)
    for role in named or storage.COLUMNS:
        for name, column in _of_role(log, stored, role, named.get(role, [])).items():
            columns.setdefault(name, column)
    for name, column in other_columns(log).items():
        own = name.removeprefix("other_")  # Reading renames a column that has a role's name.
        is_renamed = own not in columns and own in info.columns and name not in info.columns
        columns.setdefault(own if is_renamed else name, column)
    for role in ("unit", "weight"):
        if (values := getattr(log, role)) is not None:
            columns.setdefault(getattr(info, f"{role}_name") or role, values[log.episode])
    order = info.columns if info.roles else ()
    frame = pd.DataFrame({name: columns[name] for name in (*order, *columns) if name in columns})
    return frame.set_axis(table_rows(log)).sort_index(kind="stable")


def _of_role(log: Log, stored: pa.Table, role: str, names: list[str]) -> Any:
    """Return a role's columns, under the user's names if there are any."""
    names = [log.info.outcome] if role == "reward" else names
    if names and (kept := log.columns_of(role)).keys() >= set(names):
        return to_frame(pa.table({name: kept[name] for name in names}))
    held = role if role != "propensity" or log.slot_propensity is None else storage.SLOT_PROPENSITY
    if held not in stored.column_names:
        return {}
    found = _flat(log, stored, role, held)
    if names and len(names) != found.shape[1]:  # One column held vectors or records.
        found = to_frame(stored.select([held]))
    if names and len(names) == found.shape[1]:
        found = found.set_axis(names, axis=1)
    return as_in_table(found, log, np.arange(log.steps))


def _flat(log: Log, stored: pa.Table, role: str, held: str) -> Any:
    """Return a column for each label or number of what the log holds."""
    info = log.info
    if role == "observation":
        return labelled(info.observation_space, log.observation, info.observation_name)
    if role == "action":
        return labelled(info.action_space, log.action, info.action_name)
    if role == "next_observation":
        found = labelled(info.observation_space, log.next_observation, info.observation_name)
        known = np.delete(np.arange(log.steps), log.last_rows[~log.final_known])
        return found.add_prefix("next_").iloc[known].reindex(found.index)
    if pa.types.is_large_list(stored[held].type):
        return pd.DataFrame(stored[held].to_pylist()).add_prefix(f"{role}_")
    return to_frame(stored.select([held]))

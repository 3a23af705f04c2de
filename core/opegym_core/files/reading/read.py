"""`read_log`: which column plays which part, and the `Log` that they make."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, IntArray, outside
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Label, Space
from opegym_core.errors import OpegymError, flag, listing, number_range, unknown, whole_number
from opegym_core.files import folders, storage
from opegym_core.files.reading import episodes, values
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.table import Table, is_missing
from opegym_core.files.reading.text import TextFormat

ROLES = (*storage.COLUMNS, "done")
_OTHER_NAMES = {
    "episode": ("episode_id",),
    "step": ("timestep",),
    "observation": ("obs", "state"),
    "next_observation": ("next_obs", "next_state"),
}
_SEVERAL_COLUMNS = ("observation", "next_observation", "action")
Roles = dict[str, list[str]]


def read(
    source: object,
    *,
    horizon: int | None = None,
    actions: int | Sequence[Label] | None = None,
    observations: int | Sequence[Label] | None = None,
    reward_range: tuple[float, float] | None = None,
    ordered: bool | None = None,
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
    skip_damaged: bool = False,
    **columns: str | Sequence[str] | bool | None,
) -> Log:
    """Return the source as a log. `opegym.read_log` describes the keywords."""
    for role in columns:
        if role not in ROLES:
            declarations = ("horizon", "actions", "observations", "reward_range", "ordered")
            raise unknown("keyword", role, (*ROLES, *declarations, "encoding", "decimal"))
    if isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        source = _folder(folder, skip_damaged)
        declared = (horizon, actions, observations, reward_range, ordered)
        if isinstance(source, Log) and not columns and all(value is None for value in declared):
            return source
    if isinstance(source, Log):
        source = source.to_arrow()
    header = [name for role in ROLES for name in _names(columns.get(role) or role)]
    table = open_table(source, header, TextFormat(encoding, decimal))
    stored = storage.stored_info(table.data.schema)
    roles = _assign(table, columns)
    if not len(table.data) and stored is None:
        raise OpegymError("The table has a header but no rows.")

    renamed = {role for role, given in columns.items() if given not in (None, role)}
    known = (
        stored.observation_space
        if stored and observations is None and "observation" not in renamed
        else None
    )
    observation_space, observation, following = _observations(
        table, roles, known, _labels("observations", observations)
    )
    if stored is not None and actions is None and "action" not in renamed:
        action_space, action = (
            stored.action_space,
            _stored_rows(table, "action", stored.action_space),
        )
    else:
        action_space, action = _actions(table, roles["action"], _labels("actions", actions))

    changes: dict[str, Any] = {"observation_space": observation_space, "action_space": action_space}
    if known is None:
        changes["observations_declared"] = observations is not None or "observation" not in roles
    if horizon is not None:
        changes["horizon"] = whole_number("horizon", horizon, 1, limits.HORIZON)
    if reward_range is not None:
        changes["reward_range"] = number_range("reward_range", reward_range)
    if ordered is not None:
        changes["ordered"] = flag("ordered", ordered)
    if stored is None:
        changes |= {"from_table": True, "outcome": roles["reward"][0]}
    info = LogInfo(**changes) if stored is None else dataclasses.replace(stored, **changes)
    return _assemble(table, roles, info, observation, following, action)


def _folder(folder: Path, skip_damaged: bool) -> Log | pa.Table:
    """Return our own shards as a log, and anybody else's Parquet files as one table."""
    tables = folders.readable(folder, _shard_or_table, flag("skip_damaged", skip_damaged))
    if all(isinstance(found, Log) for found in tables.values()):
        return folders.joined(tables)
    try:
        return pa.concat_tables(tables.values(), promote_options="permissive")
    except (pa.ArrowException, TypeError) as error:
        raise OpegymError(f"The files in {folder} do not have the same columns: {error}") from error


def _shard_or_table(path: Path) -> Any:
    table = open_table(path, (), TextFormat()).data
    try:
        return table if storage.stored_info(table.schema) is None else read(table)
    except OpegymError as error:
        raise OpegymError(f"Cannot read {path}: {error}") from error


def _names(given: object) -> list[str]:
    return [str(name) for name in given] if isinstance(given, list | tuple) else [str(given)]


def _assign(table: Table, columns: Mapping[str, object]) -> Roles:
    """Return the table's columns for each role that has any."""
    roles: Roles = {}
    for role, given in columns.items():
        for name in _names(given) if given not in (None, False) else ():
            if (found := table.find(name)) is None:
                raise unknown(f"{role} column", name, table.data.column_names)
            roles.setdefault(role, []).append(found)
        if len(roles.get(role, ())) > 1 and role not in _SEVERAL_COLUMNS:
            raise OpegymError(f"{role} must name one column; found {given!r}.")
    taken = {name for names in roles.values() for name in names}
    for role in ROLES:
        own_observation = role == "next_observation" and columns.get("observation") is not None
        if columns.get(role) is not None or (own_observation and "observation" not in taken):
            continue
        for name in (role, *_OTHER_NAMES.get(role, ())):
            if (found := table.find(name)) is not None and found not in taken:
                roles.setdefault(role, [found])
    for role in ("action", "reward"):
        if role not in roles:
            raise OpegymError(
                f"There is no {role} column. Name yours with {role}= (--{role} on the command "
                f"line). The columns are {listing(table.data.column_names, 20)}."
            )
    named = [f"{role} is {listing(names)}" for role, names in roles.items() if names != [role]]
    if named:
        table.notes.append(f"Columns: {'; '.join(named)}.")
    return roles


def _labels(name: str, declared: int | Sequence[Label] | None) -> Sequence[Label] | None:
    if declared is None:
        return None
    if isinstance(declared, str) or not isinstance(declared, Iterable):
        return range(whole_number(f"{name} (a count or a list)", declared, 1, limits.TABLE_ENTRIES))
    labels = [label.item() if isinstance(label, np.generic) else label for label in declared]
    if len({isinstance(label, str) for label in labels}) != 1 or len(set(labels)) < len(labels):
        raise OpegymError(
            f"{name} must be distinct labels, all text or all numbers; found {labels}."
        )
    return labels


def _stored_rows(table: Table, name: str, space: Space, rows: BoolArray | None = None) -> Array:
    column = table.column(name)
    if rows is None:
        table.refuse(name, is_missing(column), "Every row needs one.")
    try:
        return storage.from_column(space, column if rows is None else column.filter(rows))
    except (ValueError, TypeError) as error:
        raise OpegymError(f"Column {name!r} does not match the log's metadata: {error}") from error


def _actions(
    table: Table, names: list[str], declared: Sequence[Label] | None
) -> tuple[Space, Array]:
    for name in names:
        table.refuse(name, is_missing(table.column(name)), "Every row needs an action.")
    space, rows = values.infer_space(table, names, (), declared)
    if space.counts is None and isinstance(space, spaces.Product):
        rows = np.column_stack([values.floats(table, name) for name in names])
        return spaces.Box((len(names),)), rows
    return space, rows


def _observations(
    table: Table, roles: Roles, space: Space | None, declared: Sequence[Label] | None
) -> tuple[Space, Array, tuple[Array, BoolArray] | None]:
    """Return the space, its rows, and the next observations with which of them are known."""
    count, names, later = (
        len(table.data),
        roles.get("observation"),
        roles.get("next_observation", []),
    )
    if names is None:
        table.notes.append("There is no observation column: every step looks the same.")
        constant = np.zeros(count, dtype=np.int64)
        return spaces.CONSTANT, constant, (constant, np.ones(count, dtype=bool))
    if later and len(later) != len(names):
        raise OpegymError(f"next_observation must name {len(names)} columns; found {len(later)}.")
    known = values.known_rows(table, later) if later else np.zeros(count, dtype=bool)
    if space is None:
        space, rows = values.infer_space(table, names, later if known.any() else (), declared)
        now, after = rows[:count], rows[count:]
    else:
        now = _stored_rows(table, names[0], space)
        after = _stored_rows(table, later[0], space, known) if known.any() else now[:0]
    following = now.copy()
    following[known] = after
    return space, now, (following, known) if later else None


def _assemble(
    table: Table,
    roles: Roles,
    info: LogInfo,
    observation: Array,
    following: tuple[Array, BoolArray] | None,
    action: Array,
) -> Log:
    name = {role: names[0] for role, names in roles.items()}
    reward = values.floats(table, name["reward"])
    table.refuse(name["reward"], ~np.isfinite(reward), "Every step needs a finite reward.")
    if info.reward_range is not None:
        beyond = outside(reward, *info.reward_range)
        table.refuse(name["reward"], beyond, f"The declared range is {info.reward_range}.")
    ends: dict[str, BoolArray] = {
        r: values.flags(table, name[r]) for r in ("terminated", "truncated", "done") if r in name
    }
    any_end = np.logical_or.reduce(list(ends.values())) if ends else None
    order, lengths = episodes.arrange(
        table, name.get("episode"), name.get("step"), any_end, name.get("env_index")
    )
    if info.horizon is not None and lengths.max(initial=0) > info.horizon:
        raise OpegymError(
            f"The horizon is {info.horizon}, but an episode has {lengths.max()} steps."
        )
    last = order[np.cumsum(lengths) - 1]
    inner = np.ones(len(order), dtype=bool)
    inner[last] = False
    for role, flagged in ends.items():
        table.refuse(
            name[role],
            flagged & inner,
            "That ends an episode, yet later rows belong to it. Are episode ids reused, or are "
            "rows out of order with no step column?",
        )
    terminated, truncated = _endings(table, {r: f[last] for r, f in ends.items()}, lengths, info)

    final, final_known = observation[last], np.zeros(len(last), dtype=bool)
    if following is not None:
        final, final_known = following[0][last], following[1][last]
        if "next_observation" in name:
            _check_chain(table, name["next_observation"], observation, following, order, inner)

    arrays: dict[str, Any] = {}
    if "propensity" in name:
        found = values.propensities(table, name["propensity"], info.action_space.counts is None)
        arrays["propensity"] = None if found is None else found[order]
    for role in ("policy_version", "hidden_state", "action_mask"):
        if role in name:
            arrays[role] = values.codes(table, name[role], role != "policy_version")[order]
    for role in ("env_index", "prior_observation"):
        if role in name:
            arrays[role] = _by_episode(table, name[role], order[np.cumsum(lengths) - lengths])
    return Log(
        info=dataclasses.replace(info, notes=tuple(dict.fromkeys((*info.notes, *table.notes)))),
        observation=observation[order],
        action=action[order],
        reward=reward[order],
        lengths=lengths,
        terminated=terminated,
        truncated=truncated,
        final_observation=final,
        final_known=final_known,
        extras=_extras(table, roles, order),
        **arrays,
    )


def _endings(
    table: Table, ends: dict[str, BoolArray], lengths: IntArray, info: LogInfo
) -> tuple[BoolArray, BoolArray]:
    nowhere = np.zeros(len(lengths), dtype=bool)
    truncated = ends.get("truncated", nowhere)
    if "terminated" not in ends and "done" not in ends:
        return ~truncated, truncated
    terminated = ends["terminated"] if "terminated" in ends else ends["done"] & ~truncated
    truncated = truncated | ends.get("done", nowhere) & ~terminated
    at_limit = ~terminated & ~truncated & (lengths == (info.horizon or lengths.max(initial=0)))
    if at_limit.any() and (info.horizon or ("truncated" not in ends and at_limit.sum() > 1)):
        table.notes.append(
            f"{at_limit.sum():,} episodes end without a flag after {lengths.max()} steps, "
            "which is taken for the time limit."
        )
        truncated = truncated | at_limit
    return terminated, truncated


def _check_chain(
    table: Table,
    name: str,
    observation: Array,
    following: tuple[Array, BoolArray],
    order: IntArray,
    inner: BoolArray,
) -> None:
    """Refuse a next observation that differs from the next row's, since a step is then missing."""
    rows = order[:-1]
    given, found = following[0][rows], observation[order[1:]]
    same = given == found if given.dtype.kind != "f" else np.isclose(given, found, equal_nan=True)
    differs = ~same if same.ndim == 1 else ~same.all(axis=1)
    table.refuse(
        name,
        differs & inner[rows] & following[1][rows],
        "The episode's next row observes something else. Is a row missing, or out of order?",
        rows,
    )


def _by_episode(table: Table, name: str, first_rows: IntArray) -> IntArray:
    firsts = Table(table.data.select([name]).take(first_rows))
    found = values.codes(firsts, name, vectors=True)
    if found.dtype.kind == "i" and found.ndim == 1 and found.min(initial=0) >= 0:
        return found
    return np.unique(found, axis=0, return_inverse=True)[1].ravel()


def _extras(table: Table, roles: Roles, order: IntArray) -> pa.Table | None:
    used = {name for names in roles.values() for name in names}
    kept: dict[str, Any] = {}
    for place, name in enumerate(table.data.column_names):
        if name not in used:
            column = Table(table.data.select([place])).column(name)
            while name in ROLES or name in kept:
                name = f"other_{name}"
            kept[name] = column.take(order)
    return pa.table(kept) if kept else None

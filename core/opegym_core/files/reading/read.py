"""`read_log`: the `Log` that a table's columns make."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, IntArray, outside
from opegym_core.data import spaces
from opegym_core.data.columns import find_column
from opegym_core.data.log import (
    NO_END_FLAGS,
    NO_OBSERVATION,
    NO_TIME_LIMIT,
    NOTHING_OBSERVED,
    OBSERVATION_GUESSED,
    Log,
    LogInfo,
)
from opegym_core.data.spaces import Label, Space
from opegym_core.errors import OpegymError, flag, listing, number_range, unknown, whole_number
from opegym_core.files import storage
from opegym_core.files.reading import clocks, declarations, episodes, labels, masks, totals, values
from opegym_core.files.reading.declarations import Declarations
from opegym_core.files.reading.parts import open_folder
from opegym_core.files.reading.roles import FLAGS, ROLES, Roles, assign, header_names
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.table import Table, is_missing, is_text
from opegym_core.files.reading.text import TextFormat
from opegym_core.files.reading.tools import adapt
from opegym_core.files.reading.whole import recoded
from opegym_core.files.recorded import UNUSED_IDS


def read(
    source: object,
    *,
    unit: str | bool | None = None,
    weight: str | bool | None = None,
    pending: str | bool | None = None,
    horizon: int | None = None,
    actions: int | Sequence[Label] | None = None,
    observations: int | Sequence[Label] | None = None,
    reward_range: tuple[float, float] | None = None,
    ordered: bool | None = None,
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
    skip_damaged: bool = False,
    **columns: str | Sequence[str] | Mapping[Any, str] | bool | None,
) -> Log:
    """Return the source as a log. `opegym.read_log` describes the keywords."""
    check_keywords(columns)
    if (adapted := adapt(source)) is not None:
        data, defaults, notes = adapted
        source = Table(data, notes=notes)
        told = {"actions": actions, "observations": observations, "ordered": ordered, **columns}
        merged: dict[str, Any] = defaults
        merged |= {name: value for name, value in told.items() if value is not None}
        actions, observations, ordered = (merged.pop(name, None) for name in list(told)[:3])
        columns = merged
    by_dates = columns.get("step") is not False
    declared = Declarations(
        unit, weight, pending, declarations.ending(columns), by_dates, by_dates and ordered is None
    )
    if isinstance(source, str | os.PathLike) and (folder := Path(source).expanduser()).is_dir():
        source = open_folder(folder, flag("skip_damaged", skip_damaged), read)
        given = (unit, weight, pending, horizon, actions, observations, reward_range, ordered)
        if isinstance(source, Log) and not columns and all(value is None for value in given):
            return source
    if isinstance(source, Log):
        source = storage.to_stored(source)
    header = header_names(columns)
    table = open_table(source, header + declared.names, TextFormat(encoding, decimal))
    stored = storage.stored_info(table.data.schema)
    if stored is not None and _is_outcome(table, stored, columns.get("reward")):
        del columns["reward"]
    roles = roles_in(table, columns) if table.whole is None else dict(table.whole.roles)
    if not len(table.data) and stored is None:
        raise OpegymError("The table has a header but no rows.")
    table.measured = [
        name for role in ("reward", "propensity", "observation") for name in roles.get(role, ())
    ]

    renamed = {role for role, given in columns.items() if given not in (None, role)}
    known = (
        stored.observation_space
        if stored and observations is None and "observation" not in renamed
        else None
    )
    observation_space, observation, following = _observations(
        table, roles, known, _labels("observations", observations)
    )
    is_declared = columns.get("observation") is not None
    if "observation" not in roles:
        table.notes.append(NOTHING_OBSERVED if is_declared else NO_OBSERVATION)
    elif stored is None and not is_declared:
        table.notes.append(OBSERVATION_GUESSED)
    if table.whole is not None:
        own, observation_space = (
            observation_space,
            table.whole.share("observation", observation_space),
        )
        observation = recoded(observation, own, observation_space)
        if following is not None:
            following = recoded(following[0], own, observation_space), following[1]
    kept = stored.action_space if stored and actions is None and "action" not in renamed else None
    action_space, action = read_actions(table, roles["action"], kept, actions)

    mask, given_mask = None, columns.get("action_mask")
    if given_mask is None and action_space.counts is None:
        roles.pop("action_mask", None)
    if stored is not None and roles.get("action_mask") == ["action_mask"]:
        # An environment's masks may be mere advice, so a saved one is taken as it is.
        mask = values.codes(table, "action_mask", vectors=True)
        if roles["action"] == ["action"]:
            mask = masks.rearranged(mask, stored.action_space, action_space)
    elif "action_mask" in roles:
        action_space, action, mask = masks.read_mask(
            table, roles["action_mask"], given_mask, action_space, action, actions is not None
        )
    has_slots = storage.SLOT_PROPENSITY in table.data.column_names
    if has_slots and columns.get("propensity") in (None, "propensity"):
        table.data = table.data.drop_columns(roles.get("propensity", []))
        roles["propensity"] = [storage.SLOT_PROPENSITY]

    changes: dict[str, Any] = {"observation_space": observation_space, "action_space": action_space}
    for role in ("observation", "action"):
        names = roles.get(role, [])
        if names != [role]:  # Under the standard name, a saved log keeps the one it remembers.
            changes[f"{role}_name"] = names[0] if len(names) == 1 else role
    if known is None:
        changes["observations_declared"] = observations is not None or "observation" not in roles
    if horizon is not None:
        changes["horizon"] = whole_number("horizon", horizon, 1, limits.HORIZON)
    if reward_range is not None:
        changes["reward_range"] = number_range("reward_range", reward_range)
    if ordered is not None:
        changes["ordered"] = flag("ordered", ordered)
    if declared.ending == "truncated":
        changes["from_table"] = True
    if stored is None:
        changes |= {"from_table": True, "outcome": roles["reward"][0]}
    elif roles["reward"] != ["reward"]:
        changes = _other_outcome(table, roles, stored) | changes
    if stored is not None and is_declared:
        changes["notes"] = tuple(note for note in stored.notes if note != OBSERVATION_GUESSED)
    info = LogInfo(**changes) if stored is None else dataclasses.replace(stored, **changes)
    return _assemble(table, roles, declared, info, observation, following, action, mask)


def check_keywords(keywords: Iterable[str]) -> None:
    known = (*ROLES, *(read.__kwdefaults__ or ()))
    for keyword in keywords:
        if keyword not in known:
            raise unknown("keyword", keyword, known)


def roles_in(table: Table, columns: Mapping[str, object]) -> Roles:
    """Return the table's columns for each role, given `read`'s column keywords."""
    stored = storage.stored_info(table.data.schema)
    if stored is not None and _is_outcome(table, stored, columns.get("reward")):
        columns = {role: given for role, given in columns.items() if role != "reward"}
    return assign(table, columns, plurals=stored is None)


def read_actions(
    table: Table, names: list[str], saved: Space | None, declared: int | Sequence[Label] | None
) -> tuple[Space, Array]:
    """Return the space of the actions that were taken, and its rows."""
    if saved is not None:
        space, rows = saved, _stored_rows(table, "action", saved)
    else:
        space, rows = _actions(table, names, _labels("actions", declared))
    if table.whole is None:
        return space, rows
    shared = table.whole.share("action", space)
    return shared, recoded(rows, space, shared)


def _is_outcome(table: Table, stored: LogInfo, name: object) -> bool:
    """Return whether `name` is the user's own name for a saved log's rewards."""
    if not isinstance(name, str) or table.find(name) is not None:
        return False
    return find_column([stored.outcome], name) is not None


def _other_outcome(table: Table, roles: Roles, stored: LogInfo) -> dict[str, Any]:
    """Return the changes to a saved log's info when another column becomes its outcome.

    The displaced rewards get their own name back in the table, so that they stay at hand.
    """
    names, old, (new,) = table.data.column_names, stored.outcome, roles["reward"]
    if old not in names and not any("reward" in used for used in roles.values()):
        table.data = table.data.rename_columns([old if x == "reward" else x for x in names])
    if stored.reward_range and outside(values.floats(table, new), *stored.reward_range).any():
        table.notes.append(f"The reward range of {old!r} does not hold for {new!r}.")
        return {"outcome": new, "reward_range": None}
    return {"outcome": new}


def _labels(name: str, declared: int | Sequence[Label] | None) -> Sequence[Label] | None:
    if declared is None:
        return None
    if isinstance(declared, str) or not isinstance(declared, Iterable):
        return range(whole_number(f"{name} (a count or a list)", declared, 1, limits.LABELS))
    first = itertools.islice(declared, limits.LABELS + 1)
    given = [label.item() if isinstance(label, np.generic) else label for label in first]
    if len(given) > limits.LABELS:
        raise OpegymError(f"{name} lists more labels than the limit of {limits.LABELS:,}.")
    if len({isinstance(label, str) for label in given}) != 1 or len(set(given)) < len(given):
        raise OpegymError(
            f"{name} must be distinct labels, all text or all numbers; found [{listing(given)}]."
        )
    return given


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
    if declared is not None and pa.types.is_struct(table.data[names[0]].type) and not names[1:]:
        table.refuse(names[0], is_missing(table.column(names[0])), "Every row needs an action.")
        table = dataclasses.replace(table, data=pa.Table.from_struct_array(table.column(names[0])))
        names, is_slate = table.data.column_names, True
    else:
        is_slate = declared is not None and len(names) > 1
    columns = values.typed_columns(table, names, "action", declared)
    for name, column in zip(names, columns, strict=True):
        table.refuse(name, is_missing(column), "Every row needs an action.")
    if is_slate:  # Every slot may hold any of the items.
        slots = [
            values.infer_space(table, [name], [column], declared)
            for name, column in zip(names, columns, strict=True)
        ]
        slate = spaces.Product(tuple(part for part, _ in slots), "dict", tuple(names))
        return slate, np.column_stack([rows for _, rows in slots])
    space, rows = values.infer_space(table, names, columns, declared)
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
        constant = np.zeros(count, dtype=np.int64)
        return spaces.CONSTANT, constant, (constant, np.ones(count, dtype=bool))
    if later and len(later) != len(names):
        raise OpegymError(f"next_observation must name {len(names)} columns; found {len(later)}.")
    if space is None:
        columns, known = values.with_following(table, names, later, declared)
        space, rows = values.infer_space(table, names, columns, declared)
        now, after = rows[:count], rows[count:]
    else:
        known = ~is_missing(table.column(later[0])) if later else np.zeros(count, dtype=bool)
        now = _stored_rows(table, names[0], space)
        after = _stored_rows(table, later[0], space, known) if known.any() else now[:0]
    if not later:
        return space, now, None
    following = now.copy()
    following[known] = after
    return space, now, (following, known)


def _assemble(
    table: Table,
    roles: Roles,
    declared: Declarations,
    info: LogInfo,
    observation: Array,
    following: tuple[Array, BoolArray] | None,
    action: Array,
    mask: BoolArray | None,
) -> Log:
    name = {role: names[0] for role, names in roles.items()}
    reward = values.floats(table, name["reward"])
    saved = storage.METADATA_KEY in (table.data.schema.metadata or {})
    if info.from_table and not saved and table.whole is None:  # A part has no total of its own.
        totals.refuse_totals(table, name["reward"], np.where(np.isfinite(reward), reward, 0))
    ends = {role: values.flags(table, name[role]) for role in FLAGS if role in name}
    dates = clocks.unused(table, roles) if declared.dates_order_steps and not saved else []
    episode, step, stream = map(name.get, ("episode", "step", "env_index"))
    order, lengths = episodes.arrange(table, episode, step, ends, stream, info.horizon, dates)
    if dates and declared.dates_order_episodes:
        order, lengths = episodes.by_date(table, dates, order, lengths)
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
    flags = {role: flagged[last] for role, flagged in ends.items()}
    is_told = declared.ending is not None or any(name[role] != role for role in ends)
    if is_told and NO_END_FLAGS in info.notes:  # A saved log's own flags were only filled in.
        flags = {role: flagged for role, flagged in flags.items() if name[role] != role}
    terminated, truncated = _endings(table, flags, declared.ending, lengths, info)

    final, final_known = observation[last], np.zeros(len(last), dtype=bool)
    if following is not None:
        final, final_known = following[0][last], following[1][last]
        if "next_observation" in name:
            _check_chain(table, name["next_observation"], observation, following, order, inner)

    info, by_episode = declarations.units_and_weights(table, declared, info, order, lengths)
    by_row: dict[str, Any] = {"action_mask": mask}
    by_row |= _propensities(table, roles.get("propensity", []), info.action_space)
    # What was made from text needs no copy, but a data frame's arrays are still its owner's.
    rows = slice(None) if table.untyped and _is_sorted(order) else order
    arrays: dict[str, Any] = {role: x[rows] for role, x in by_row.items() if x is not None}
    arrays |= by_episode
    for role in ("policy_version", "hidden_state"):
        if role in name:
            arrays[role] = values.codes(table, name[role], role != "policy_version")[order]
    for role in ("env_index", "prior_observation"):
        if role in name:
            arrays[role] = _by_episode(table, name[role], order[np.cumsum(lengths) - lengths])
    notes = dict.fromkeys((*info.notes, *table.notes))
    if info.horizon is not None:
        notes.pop(NO_TIME_LIMIT, None)
    if declared.weight is not None:  # The user has said how the episodes were sampled.
        notes = {note: None for note in notes if not UNUSED_IDS.fullmatch(note)}
    if (extras := _extras(table, roles, order, info.action_space)) is None:
        notes.pop(OBSERVATION_GUESSED, None)
    if NOTHING_OBSERVED in notes:
        notes.pop(NO_OBSERVATION, None)
    if is_told:
        notes.pop(NO_END_FLAGS, None)
    elif not ends and max(lengths.max(initial=0), info.horizon or 0) > 1:
        notes[NO_END_FLAGS] = None
    log = Log(
        info=dataclasses.replace(info, notes=tuple(notes)),
        observation=observation[rows],
        action=action[rows],
        reward=reward[rows],
        lengths=lengths,
        terminated=terminated,
        truncated=truncated,
        final_observation=final,
        final_known=final_known,
        table_row=_table_rows(table, order),
        extras=extras,
        role_columns=_role_columns(table, roles, order, saved, info.action_space),
        **arrays,
    )
    return declarations.with_rewards(log, table, name["reward"], order, declared.pending)


def _is_sorted(order: IntArray) -> bool:
    return bool((order[1:] > order[:-1]).all())


def _propensities(table: Table, names: list[str], space: Space) -> dict[str, Any]:
    if len(names) > 1 or names == [storage.SLOT_PROPENSITY]:
        return {"slot_propensity": declarations.slot_propensities(table, names, space)}
    densities = space.counts is None
    return {"propensity": values.propensities(table, names[0], densities)} if names else {}


def _table_rows(table: Table, order: IntArray) -> IntArray | None:
    """Return each step's row in the user's table, which a saved log remembers, unless in order."""
    saved = storage.METADATA_KEY in (table.data.schema.metadata or {})
    if saved and storage.TABLE_ROW in table.data.column_names:
        order = values.codes(table, storage.TABLE_ROW).astype(np.int64)[order]
    return None if (order == np.arange(len(order))).all() else order


def _endings(
    table: Table, ends: dict[str, BoolArray], ending: str | None, lengths: IntArray, info: LogInfo
) -> tuple[BoolArray, BoolArray]:
    """Return which episodes are terminated and truncated, by their flags and the declared `ending`."""
    nowhere = np.zeros(len(lengths), dtype=bool)
    if ending == "terminated":
        return ~nowhere, nowhere
    if ending == "truncated":  # Those that stop short of the limit are left unfinished.
        ended = ends.get("done", nowhere) & ~ends.get("truncated", nowhere)
        ends = {"terminated": ends.get("terminated", ended)}
    truncated = ends.get("truncated", nowhere)
    if "terminated" not in ends and "done" not in ends:
        return ~truncated, truncated
    terminated = ends["terminated"] if "terminated" in ends else ends["done"] & ~truncated
    truncated = truncated | ends.get("done", nowhere) & ~terminated
    unflagged = ~terminated & ~truncated
    if table.whole is not None:
        limit = table.whole.time_limit
    else:
        limit = info.horizon or int(lengths.max(initial=0))
        count = int((unflagged & (lengths == limit)).sum())
        limit = time_limit(limit, count, info, "truncated" in ends, table.notes)
    return terminated, truncated | unflagged & (lengths == limit)


def time_limit(length: int, count: int, info: LogInfo, has_flag: bool, notes: list[str]) -> int:
    """Return the longest `length` if it is a time limit, and else 0.

    `count` episodes stop there without a flag. `has_flag` says that a column marks time limits.
    """
    if not (count and (info.horizon or (not has_flag and count > 1))):
        return 0
    notes.append(
        f"{count:,} episodes end without a flag after {length} steps, "
        "which is taken for the time limit."
    )
    return length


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
    lines = None if table.lines is None else table.lines[first_rows]
    firsts = dataclasses.replace(
        table, data=table.data.select([name]).take(first_rows), lines=lines
    )
    if (origin := table.origin) is not None:
        firsts.origin = lambda row: origin(int(first_rows[row]))
    found = values.codes(firsts, name, vectors=True)
    if table.whole is None and _are_places(found):
        return found
    distinct, rows = np.unique(found, axis=0, return_inverse=True)
    if table.whole is None:
        return rows.ravel()
    places = table.whole.places(key := f"{name} by episode", distinct)
    return found if _are_places(table.whole.values[key]) else places[rows.ravel()]


def _are_places(found: Array) -> bool:
    return found.dtype.kind == "i" and found.ndim == 1 and bool(found.min(initial=0) >= 0)


def _holds_actions(cells: pa.Array, actions: Space) -> bool:
    known = actions.labels if isinstance(actions, spaces.Finite) else ()
    if not isinstance(known, tuple) or cells[0].as_py() not in known:
        return False
    return set(cells.unique().to_pylist()) <= set(known)


def _extra(table: Table, name: str, actions: Space) -> pa.Array:
    """Return an unused column, as text wherever numbers would lose something."""
    column = labels.typed(table, name, "extra")
    if not table.untyped:
        return column
    cells = table.column(name)
    is_respelled = pa.types.is_floating(column.type) or column.null_count > cells.null_count
    if is_text(cells) and is_respelled and _holds_actions(cells, actions):
        column = cells  # Its "none" or "1.10" names an action.
    elif pa.types.is_integer(column.type) and column.null_count:
        # pandas makes floats of whole numbers with gaps, and long ids would merge.
        ends = pc.min_max(column).values()
        if max(abs(end.as_py() or 0) for end in ends) >= labels.EXACT_IN_FLOAT:
            return column.cast(pa.large_string())
    return column.cast(pa.large_string()) if is_text(column) else column


def _role_columns(
    table: Table, roles: Roles, order: IntArray, saved: bool, actions: Space
) -> pa.Table | None:
    """Return the user's own columns for the step and the mask, which a target may read."""
    kept, quiet = {}, dataclasses.replace(table, notes=[])
    if saved and storage.ROLE_COLUMNS in table.data.column_names:
        stored = table.column(storage.ROLE_COLUMNS)
        kept = {x.name: column for x, column in zip(stored.type, stored.flatten(), strict=True)}
    for role in ("step", "action_mask"):
        names = [name for name in roles.get(role, ()) if not saved or name != role]
        kept |= {f"{role}/{name}": _extra(quiet, name, actions) for name in names}
    return pa.table(kept).take(order) if kept else None


def _extras(table: Table, roles: Roles, order: IntArray, actions: Space) -> pa.Table | None:
    used = {name for names in roles.values() for name in names} | set(storage.RESERVED)
    kept: dict[str, Any] = {}
    in_order = _is_sorted(order)
    names = table.data.column_names
    measured = [place for place, name in enumerate(names) if name in table.measured]
    for place, name in enumerate(names):
        if name not in used:
            # Two unused columns may share a name.
            beside = [other for other in measured if names[other] != name]
            own = dataclasses.replace(table, data=table.data.select([place, *beside]))
            column = _extra(own, name, actions)
            while name in ROLES or name in kept:
                name = f"other_{name}"
            kept[name] = column if in_order else column.take(order)
    return pa.table(kept) if kept else None

"""The `Log` that a table's rows make, by the plan for the whole table."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from opegym_core.arrays import Array, FloatArray, IntArray, outside
from opegym_core.data import log as logs
from opegym_core.data.labels import spelling
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Finite, Product, Space
from opegym_core.errors import OpegymError, listing, unknown
from opegym_core.files import storage
from opegym_core.files.reading import episodes, features, labels, masks, types, values
from opegym_core.files.reading.declarations import FLAGS, ROLES
from opegym_core.files.reading.episodes import Episodes
from opegym_core.files.reading.plan import BY_EPISODE, BY_STEP, UNORDERED, Plan
from opegym_core.files.reading.table import Table
from opegym_core.files.recorded import UNUSED_IDS

_NEEDS_REWARD = "Every step needs a finite reward."


def checked_logs(tables: Iterable[Table], plan: Plan) -> Iterator[Log]:
    """Yield each part's log. The last one's `info` holds for all of them."""
    has_weight = has_reward = False
    for table in tables:
        log = assemble(table, plan)
        has_weight |= log.weight is None or bool(log.weight.any())
        paying = log.last_rows if plan.is_final else slice(None)
        has_reward |= log.pending is None or not log.pending[paying].all()
        plan.spaces["action"] = log.info.action_space
        plan.notes += table.notes
        yield dataclasses.replace(log, info=_with_notes(log, plan))
    if plan.declared.weight and not has_weight:
        raise OpegymError(
            f"Column {plan.declared.weight!r} has the weight 0 in every row, so nothing counts."
        )
    if plan.declared.pending and not has_reward:
        raise OpegymError(
            f"Every reward in column {plan.names['reward']!r} is pending, so nothing is known yet."
        )


def _with_notes(log: Log, plan: Plan) -> LogInfo:
    """Return the log's metadata with the notes that still hold, of a saved log's and the new ones."""
    info, declared = log.info, plan.declared
    is_named, is_seen = "observation" in declared.columns, "observation" in plan.roles
    is_unordered = not plan.ordered and declared.ordered is not False
    new = {
        logs.NOTHING_OBSERVED: is_named and not is_seen,
        logs.NO_OBSERVATION: not is_seen,
        logs.OBSERVATION_GUESSED: is_seen and plan.stored is None,
        logs.NO_END_FLAGS: not plan.rules.names.keys() & FLAGS
        and max(plan.longest, info.horizon or 0) > 1,
        UNORDERED: is_unordered,
    }
    notes = dict.fromkeys((*info.notes, *plan.notes, *(note for note in new if new[note])))
    void = {
        logs.NO_OBSERVATION: logs.NOTHING_OBSERVED in notes,
        logs.OBSERVATION_GUESSED: is_named or log.extras is None,
        logs.NO_END_FLAGS: plan.is_told,
        logs.NO_TIME_LIMIT: info.horizon is not None,
    }
    # With weight=, the user has said how the episodes were sampled.
    void |= {note: declared.weight is not None for note in notes if UNUSED_IDS.fullmatch(note)}
    kept = tuple(note for note in notes if not void.get(note))
    return dataclasses.replace(info, notes=kept, ordered=info.ordered and not is_unordered)


def assemble(table: Table, plan: Plan) -> Log:
    """Return the log of a table, or of one of its parts."""
    space, action, mask = _actions(table, plan)
    info = dataclasses.replace(plan.info(), action_space=space)
    found = episodes.arrange(table, plan.rules)
    order, last = found.order, found.last_rows
    observation, following, known = plan.observations(table)
    _check_episodes(table, plan, found, info.horizon)
    by_row = {"observation": observation, "action": action, "action_mask": mask}
    by_row |= {
        "reward": values.floats(table, plan.names["reward"]),
        **_propensities(table, plan, space),
    }
    # What was made from text needs no copy, but a data frame's arrays are still its owner's.
    rows = slice(None) if table.untyped and _is_sorted(order) else order
    arrays: dict[str, Any] = {role: x[rows] for role, x in by_row.items() if x is not None}
    for role in plan.roles.keys() & {*BY_STEP, *BY_EPISODE}:
        arrays[role] = plan.coded(table, role, order if role in BY_STEP else found.first_rows)
    info, by_episode = _units_and_weights(table, plan, info, found)
    terminated, truncated = plan.endings(table, found)
    in_table = order
    if plan.stored and storage.TABLE_ROW in table.data.column_names:
        in_table = values.floats(table, storage.TABLE_ROW).astype(np.int64)[order]
    log = Log(
        info=info,
        lengths=found.lengths,
        terminated=terminated,
        truncated=truncated,
        final_observation=following[last],
        final_known=known[last],
        table_row=None if (in_table == np.arange(len(order))).all() else in_table,
        extras=_extras(table, plan, order),
        role_columns=_role_columns(table, plan, order),
        **arrays,
        **by_episode,
    )
    return _with_rewards(log, table, plan, order)


def _is_sorted(order: IntArray) -> bool:
    return bool((order[1:] > order[:-1]).all())


def _actions(table: Table, plan: Plan) -> tuple[Space, Array, Array | None]:
    """Return the action space with all that the masks allow, the actions' rows in it, and the masks."""
    space, names = plan.spaces["action"], plan.roles.get("action_mask")
    action = features.rows_in(space, table, plan.roles["action"], "action")
    given = plan.declared.columns.get("action_mask")
    if names is None:
        return space, action, None
    if plan.stored and names == ["action_mask"]:
        # An environment's masks may be mere advice, so a saved one is taken as it is.
        mask = features.array_of(table, "action_mask")
        is_same = (
            plan.roles["action"] == ["action"] and mask.shape[1:] == plan.stored.action_space.counts
        )
        return (
            space,
            action,
            masks.rearranged(mask, plan.stored.action_space, space) if is_same else mask,
        )
    closed = plan.declared.actions is not None
    wider, mask = masks.allowed_actions(table, names, given, space, action, closed)
    return wider, masks.renumbered(action, space, wider), mask


def _check_episodes(table: Table, plan: Plan, found: Episodes, horizon: int | None) -> None:
    """Refuse episodes that are too long, go on past a flag, or jump between observations."""
    if horizon is not None and (longest := found.lengths.max(initial=0)) > horizon:
        raise OpegymError(f"The horizon is {horizon}, but an episode has {longest} steps.")
    inner = np.ones(len(found.order), dtype=bool)
    inner[found.last_rows] = False
    for role, flagged in plan.rules.ends(table).items():
        table.refuse(
            plan.names[role],
            flagged & inner,
            "That ends an episode, yet later rows belong to it. Are episode ids reused, or are "
            "rows out of order with no step column?",
        )
    if "next_observation" in plan.names and len(rows := found.order[:-1]):
        table.refuse(
            plan.names["next_observation"],
            plan.jumps(table, found.order)[1:] & inner[rows],
            "The episode's next row observes something else. Is a row missing or out of order? "
            "If a time limit ended the episode there, add a column of episodes, and keep or drop "
            "the limit's own rows alike in all of them.",
            rows,
        )


def _propensities(table: Table, plan: Plan, space: Space) -> dict[str, Any]:
    """Return the propensities by row, or for a slate by (row, slot)."""
    names, slots = plan.roles.get("propensity", []), 0
    if isinstance(space, Product) and space.counts is not None:
        slots = space.width
    if names == [storage.SLOT_PROPENSITY] or (names and types.is_list(table.column(names[0]))):
        table = features.entries(table, names[0], slots)
        names = table.data.column_names
    elif len(names) < 2:
        found = values.propensities(table, names[0], space.counts is None) if names else np.nan
        return {"propensity": None if np.isnan(found).all() else found}
    if len(names) != slots or not slots:
        slate = f"the slate has {slots} slots" if slots else "the action is not a slate of items"
        raise OpegymError(
            f"propensity must name one column, or one for each slot of a slate; "
            f"found {listing(names)}, and {slate}."
        )
    for name in names:
        problem = "Every slot needs a propensity. That of an empty one is its chance to be empty."
        table.refuse(name, np.isnan(values.floats(table, name)), problem)
    return {
        "slot_propensity": np.column_stack([values.propensities(table, x, False) for x in names])
    }


def _units_and_weights(
    table: Table, plan: Plan, info: LogInfo, found: Episodes
) -> tuple[LogInfo, dict[str, Any]]:
    """Return the info with these declarations, and each episode's unit and weight if it has one."""
    changes: dict[str, Any] = {}
    arrays = {}
    for role, stored, convert in (
        ("unit", storage.UNIT, _units),
        ("weight", storage.WEIGHT, _weights),
    ):
        given, remembered = getattr(plan.declared, role), getattr(info, f"{role}_name")
        changes[f"{role}_name"] = None
        if given == remembered and table.find(given) is None:
            given = None  # The column had another part too, so only the saved copy is left.
        if (located := _locate(table, role, given, stored)) is not None:
            source, name = located
            by_row = convert(source, name)
            arrays[role] = by_row[found.first_rows]
            expected = np.repeat(arrays[role], found.lengths)
            differs = by_row[found.order] != expected
            problem = f"Its episode began with {listing(expected[differs][:1].tolist())}, and has one {role}."
            source.refuse(name, differs, problem, found.order)
            changes[f"{role}_name"] = (remembered or role) if name == stored else name
    if plan.declared.unit is not None or "unit" in arrays:
        changes["independent"] = plan.declared.unit is False
    return dataclasses.replace(info, **changes), arrays


def _locate(table: Table, role: str, given: object, stored: str) -> tuple[Table, str] | None:
    """Return the table that holds a declared column, and the column's name there."""
    if given is None or given is False:
        return (table, stored) if given is None and stored in table.data.column_names else None
    sources = [table]
    if "observation" in table.data.column_names and pa.types.is_struct(
        table.column("observation").type
    ):
        sources.append(
            table.fields("observation")
        )  # A saved log keeps some columns inside that one.
    for source in sources:
        if (found := source.find(given)) is not None:
            return source, found
    raise unknown(f"{role} column", given, table.data.column_names)


def _units(table: Table, name: str) -> Array:
    """Return the user's own ids, as int64 if they are whole numbers and else as text."""
    column = labels.ids(table, name, "a unit")
    if types.is_number(column) and (whole := types.cast(column, pa.int64())) is not None:
        return types.to_numpy(whole)
    encoded = (
        column.cast(pa.large_string()) if types.is_number(column) else column
    ).dictionary_encode()
    ids, first = [str(x) for x in encoded.dictionary.to_pylist()], dict[str, str]()
    for text in ids if table.untyped else ():
        # It may be a typing slip, but is no error, since some ids do differ only in case.
        if (twin := first.setdefault(spelling(text), text)) != text:
            table.notes.append(f"Column {name!r} has {twin!r} and {text!r}, taken for two units.")
            break
    return np.asarray(np.array(ids, dtype=str)[encoded.indices])


def _weights(table: Table, name: str) -> FloatArray:
    weights = values.floats(table, name)
    table.refuse(name, np.isnan(weights), "Every row needs a weight.")
    table.refuse(name, np.isinf(weights) | (weights < 0), "A weight is finite and not negative.")
    return weights


def _with_rewards(log: Log, table: Table, plan: Plan, order: IntArray) -> Log:
    """Return the log with 0 for each reward that is pending, or is blank before a final outcome."""
    name, pending, span = plan.names["reward"], plan.declared.pending, log.info.reward_range
    blank = np.isnan(log.reward)
    waiting = blank & (pending is True)
    if pending is not True and (located := _locate(table, "pending", pending, storage.PENDING)):
        waiting = values.flags(*located)[order]
    unpaid = blank & ~log.concludes if plan.is_final else np.zeros(log.steps, dtype=bool)
    known, waiting = ~waiting & ~unpaid, waiting & ~unpaid
    needed = "Every episode needs a final outcome." if plan.is_final else _NEEDS_REWARD
    hint = (
        f"Column {pending!r} does not mark it as pending, as pending=True would."
        if isinstance(pending, str)
        else "If an empty one has yet to arrive, pass pending=True (--pending on the command line)."
    )
    hint += " If its episode dropped out, pass truncated=True." * plan.is_final
    table.refuse(name, blank & known, f"{needed} {hint}", order)
    table.refuse(name, np.isinf(log.reward) & known, _NEEDS_REWARD, order)
    if span is not None:
        table.refuse(
            name, outside(log.reward, *span) & known, f"The declared range is {span}.", order
        )
    if plan.is_final:
        span = span and (min(span[0], 0.0), max(span[1], 0.0))
        table.notes.append(
            f"Column {name!r} is blank before each episode's last row, so it is read as a final "
            "outcome, and the earlier steps pay 0."
        )
    return dataclasses.replace(
        log,
        info=dataclasses.replace(log.info, reward_range=span),
        reward=log.reward if known.all() else np.where(known, log.reward, 0.0),
        pending=waiting if waiting.any() else None,
    )


def _unused(table: Table, place: int, actions: Space) -> pa.Array:
    """Return an unused column, as text wherever numbers would lose something."""
    own = dataclasses.replace(table, data=table.data.select([place]), notes=[])
    (name,) = own.data.column_names
    cells, column = own.column(name), labels.unused(own, name)
    known = actions.labels if isinstance(actions, Finite) else ()
    is_respelled = pa.types.is_floating(column.type) or column.null_count > cells.null_count
    may_be_actions = types.is_text(cells) and is_respelled and isinstance(known, tuple)
    if (
        may_be_actions
        and cells[0].as_py() in known
        and set(cells.unique().to_pylist()) <= set(known)
    ):
        column = cells  # Its "none" or "1.10" names an action.
    return column.cast(pa.large_string()) if table.untyped and types.is_text(column) else column


def _role_columns(table: Table, plan: Plan, order: IntArray) -> pa.Table | None:
    """Return the user's own columns for the step and the mask, which a target may read."""
    kept, names = {}, table.data.column_names
    if plan.stored and storage.ROLE_COLUMNS in names:
        saved = table.fields(storage.ROLE_COLUMNS).data
        kept = dict(zip(saved.column_names, saved.columns, strict=True))
    for role in ("step", "action_mask"):
        for name in plan.roles.get(role, ()):
            if not (plan.stored and name == role):
                kept[f"{role}/{name}"] = _unused(table, names.index(name), plan.spaces["action"])
    return pa.table(kept).take(order) if kept else None


def _extras(table: Table, plan: Plan, order: IntArray) -> pa.Table | None:
    kept: dict[str, Any] = {}
    names = table.data.column_names
    for place, name in enumerate(names):
        if name not in plan.used and name not in storage.RESERVED:
            if name == "reward" and plan.stored and plan.stored.outcome not in names:
                name = plan.stored.outcome  # Another column has taken the place of these rewards.
            while name in ROLES or name in kept:  # Two unused columns may share a name.
                name = f"other_{name}"
            kept[name] = _unused(table, place, plan.spaces["action"])
    return (pa.table(kept) if _is_sorted(order) else pa.table(kept).take(order)) if kept else None

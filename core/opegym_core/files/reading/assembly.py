"""The `Log` that a table's rows make, by the plan for the whole table."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data import log as logs
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Finite, Product, Space
from opegym_core.errors import OpegymError, listing
from opegym_core.files import storage
from opegym_core.files.reading import (
    counting,
    episodes,
    extras,
    features,
    masks,
    types,
    values,
)
from opegym_core.files.reading.action_features import refuse_undescribed
from opegym_core.files.reading.declarations import FLAGS
from opegym_core.files.reading.encoding import BY_EPISODE, BY_STEP
from opegym_core.files.reading.episodes import Episodes
from opegym_core.files.reading.plan import Plan
from opegym_core.files.reading.resets import jumps
from opegym_core.files.reading.survey import UNORDERED
from opegym_core.files.reading.table import Table
from opegym_core.files.recorded import UNUSED_IDS

_JUMPS = (
    "The episode's next row observes something else. Is a row missing or out of order? If a time "
    "limit ended the episode there, add a column of episodes, and keep or drop the limit's own rows "
    "alike in all of them."
)


def checked_logs(tables: Iterable[Table], plan: Plan) -> Iterator[Log]:
    """Yield each part's log. The last one's `info` holds for all of them."""
    has_weight = has_reward = False
    for table in tables:
        log = assemble(table, plan)
        has_weight |= log.weight is None or bool(log.weight.any())
        paying = log.last_rows if plan.is_final else slice(None)
        has_reward |= log.pending is None or not log.pending[paying].all()
        plan.encoding.spaces["action"] = log.info.action_space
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
    is_unordered = not plan.is_ordered and declared.ordered is not False
    needs_flags = max(plan.longest, info.horizon or 0) > 1
    new = {
        logs.NOTHING_OBSERVED: is_named and not is_seen,
        logs.NO_OBSERVATION: not is_seen,
        logs.OBSERVATION_GUESSED: is_seen and plan.stored is None,
        logs.NO_END_FLAGS: needs_flags and not plan.roles.keys() & FLAGS,
        UNORDERED: is_unordered,
        logs.COUNTED: "count" in plan.roles,
    }
    notes = dict.fromkeys((*info.notes, *plan.notes, *(note for note in new if new[note])))
    void = {
        logs.NO_OBSERVATION: logs.NOTHING_OBSERVED in notes,
        logs.OBSERVATION_GUESSED: is_named or log.extras is None,
        logs.NO_END_FLAGS: plan.is_told,
        logs.NO_TIME_LIMIT: info.horizon is not None,
    }
    # With weight= or count=, the user has said what each episode stands for.
    is_explained = declared.weight is not None or "count" in plan.roles
    void |= {note: is_explained for note in notes if UNUSED_IDS.fullmatch(note)}
    kept = tuple(note for note in notes if not void.get(note))
    return dataclasses.replace(info, notes=kept, ordered=info.ordered and not is_unordered)


def assemble(table: Table, plan: Plan) -> Log:
    """Return the log of a table, or of one of its parts."""
    space, action, mask = _actions(table, plan)
    info = dataclasses.replace(plan.info(), action_space=space)
    found = episodes.arrange(table, plan.rules)
    order, last = found.order, found.last_rows
    observation, following, known = plan.encoding.observations(table)
    _check_episodes(table, plan, found, info.horizon)
    if "next_observation" in plan.names and len(order):
        jumped = jumps(observation[order], following[order], known[order])
        jumped[np.cumsum(found.lengths)[:-1]] = False
        table.refuse(plan.names["next_observation"], jumped[1:], _JUMPS, order[:-1])
    by_row = {"observation": observation, "action": action, "action_mask": mask}
    by_row |= {
        "reward": values.floats(table, plan.names["reward"]),
        **_propensities(table, plan, space),
    }
    # What was made from text needs no copy, but a data frame's arrays are still its owner's.
    rows = slice(None) if table.untyped and (order[1:] > order[:-1]).all() else order
    arrays: dict[str, Any] = {role: x[rows] for role, x in by_row.items() if x is not None}
    for role in plan.roles.keys() & {*BY_STEP, *BY_EPISODE}:
        arrays[role] = plan.encoding.codes(
            table, role, order if role in BY_STEP else found.first_rows
        )
    info, by_episode = counting.units_and_weights(table, plan, info, found)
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
        extras=extras.others(table, plan, order),
        role_columns=extras.role_columns(table, plan, order),
        **arrays,
        **by_episode,
    )
    return counting.with_rewards(log, table, plan, order)


def _actions(table: Table, plan: Plan) -> tuple[Space, Array, Array | None]:
    """Return the action space with all that the masks allow, the actions' rows in it, and the masks."""
    space, names = plan.encoding.spaces["action"], plan.roles.get("action_mask")
    action = features.rows_in(space, table, plan.roles["action"], "action")
    given = plan.declared.columns.get("action_mask")
    if names is None:
        return space, action, None
    if plan.stored and names == ["action_mask"]:
        # An environment's masks may be mere advice, so a saved one is taken as it is.
        mask = features.array_of(table, "action_mask")
        old = plan.stored.action_space
        if plan.roles["action"] == ["action"] and mask.shape[1:] == old.counts:
            mask = masks.rearranged(mask, old, space)
        return space, action, mask
    closed = plan.declared.actions is not None
    wider, mask = masks.allowed_actions(table, names, given, space, action, closed)
    if plan.action_features and isinstance(wider, Finite):
        refuse_undescribed(wider, ~np.isin(wider.labels, getattr(space, "labels", ())))
    return wider, masks.renumbered(action, space, wider), mask


def _check_episodes(table: Table, plan: Plan, found: Episodes, horizon: int | None) -> None:
    """Refuse episodes that are too long, or go on past a flag."""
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

"""The columns that a log keeps beside its own, for targets, groups and other outcomes to read."""

import dataclasses
from typing import Any

import pyarrow as pa

from opegym_core.arrays import IntArray
from opegym_core.data.spaces import Finite, Space
from opegym_core.files import storage
from opegym_core.files.reading import labels, types, values
from opegym_core.files.reading.declarations import FLAGS, ROLES
from opegym_core.files.reading.plan import Plan
from opegym_core.files.reading.table import Table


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


def role_columns(table: Table, plan: Plan, order: IntArray) -> pa.Table | None:
    """Return the user's own columns where the log holds them otherwise, for rules and `to_table`."""
    kept, names = storage.role_columns(table.data), table.data.column_names
    held = (
        "observation",
        "next_observation",
        "action",
        "propensity",
        "count",
        *["reward"] * (not plan.is_final),
    )
    for role in (role for role in plan.roles if role not in held):
        for name in plan.roles[role]:
            if not (plan.stored and name == role):
                kept[f"{role}/{name}"] = _of_role(table, plan, role, name)
    observed = plan.roles.get("observation", []) if "observation" in plan.encoding.inferred else []
    for place, name in enumerate(names):
        column = table.data.column(place)
        if name in observed and _is_converted(table, plan, name):
            kept.setdefault(f"given/{name}", table.column(name))
        if (
            _has_a_type_of_its_own(column.type)
            and (name in (*observed, *plan.roles["action"]) or name not in plan.used)
            and not name.startswith(storage.ROLE_COLUMNS)
        ):
            kept[f"given/{name}"] = types.as_pandas_had_it(column)
    return pa.table(kept).take(order) if kept else None


def _of_role(table: Table, plan: Plan, role: str, name: str) -> pa.Array:
    if role == "episode":
        return labels.typed(table, name, "id")
    if role in FLAGS and table.untyped:
        return pa.array(values.flags(table, name))
    return _unused(table, table.data.column_names.index(name), plan.encoding.spaces["action"])


def _is_converted(table: Table, plan: Plan, name: str) -> bool:
    """Return whether the log has other dates, times or text for an observed column than the table had."""
    given, held = table.column(name), plan.encoding.cells(table, "observation", name)
    if types.is_text(given):
        return not types.is_number(held) and not types.is_list(held) and not held.equals(given)
    return bool(
        getattr(given.type, "tz", None)
        or pa.types.is_date(given.type)
        or pa.types.is_time(given.type)
    )


def _has_a_type_of_its_own(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) or getattr(kind, "extension_name", "").startswith("pandas.")


def others(table: Table, plan: Plan, order: IntArray) -> pa.Table | None:
    """Return the columns that have no role."""
    kept: dict[str, Any] = {}
    names = table.data.column_names
    for place, name in enumerate(names):
        if name not in plan.used and name.partition("/")[0] not in storage.RESERVED:
            if name == "reward" and plan.stored and plan.stored.outcome not in names:
                name = plan.stored.outcome  # Another column has taken the place of these rewards.
            while name in ROLES or name in kept:  # Two unused columns may share a name.
                name = f"other_{name}"
            kept[name] = _unused(table, place, plan.encoding.spaces["action"])
    if not kept:
        return None
    return pa.table(kept) if (order[1:] > order[:-1]).all() else pa.table(kept).take(order)

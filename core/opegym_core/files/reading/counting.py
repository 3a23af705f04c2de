"""How a table's rows count: by unit and weight, and only once their rewards are known."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from opegym_core.arrays import Array, FloatArray, IntArray, outside
from opegym_core.data.labels import spelling
from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import listing, unknown
from opegym_core.files import storage
from opegym_core.files.reading import labels, types, values
from opegym_core.files.reading.episodes import Episodes
from opegym_core.files.reading.plan import Plan
from opegym_core.files.reading.table import Table

_NEEDS_REWARD = "Every step needs a finite reward."


def units_and_weights(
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
            arrays[role] = by_episode(source, name, convert(source, name), found, role)
            changes[f"{role}_name"] = (remembered or role) if name == stored else name
    if plan.declared.unit is not None or "unit" in arrays:
        changes["independent"] = plan.declared.unit is False
    return dataclasses.replace(info, **changes), arrays


def by_episode(table: Table, name: str, by_row: Array, found: Episodes, role: str) -> Array:
    """Return each episode's value of a column, which all its rows must share."""
    firsts = by_row[found.first_rows]
    expected = np.repeat(firsts, found.lengths)
    differs = by_row[found.order] != expected
    problem = (
        f"Its episode began with {listing(expected[differs][:1].tolist())}, and has one {role}."
    )
    table.refuse(name, differs, problem, found.order)
    return firsts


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


def with_rewards(log: Log, table: Table, plan: Plan, order: IntArray) -> Log:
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

"""What only the user can say about a table: its units, weights, pending outcomes and slots."""

import dataclasses
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, outside
from opegym_core.data.labels import spelling
from opegym_core.data.log import Log, LogInfo, is_blank_before_the_end
from opegym_core.data.spaces import Product, Space
from opegym_core.errors import OpegymError, listing, unknown
from opegym_core.files import storage
from opegym_core.files.reading import labels, values
from opegym_core.files.reading.table import Table, is_text

NO_WEIGHT = "Column {!r} has the weight 0 in every row, so nothing counts."
ALL_PENDING = "Every reward in column {!r} is pending, so nothing is known yet."
FINAL_OUTCOME = (
    "Column {!r} is blank before each episode's last row, so it is read as a final outcome, and "
    "the earlier steps pay 0."
)
_NEEDS_REWARD = "Every step needs a finite reward."


@dataclass(frozen=True)
class Declarations:
    """`read_log`'s keywords as given. None leaves in force what a saved log remembers."""

    unit: str | bool | None = None
    weight: str | bool | None = None
    pending: str | bool | None = None
    #: "terminated" or "truncated", if that keyword is True and so speaks for all episodes.
    ending: str | None = None
    #: Whether unused dates may order each episode's rows, and then the episodes.
    dates_order_steps: bool = True
    dates_order_episodes: bool = True

    @property
    def _columns(self) -> dict[str, Any]:
        return {"unit": self.unit, "weight": self.weight, "pending": self.pending}

    def __post_init__(self) -> None:
        for name, given in self._columns.items():
            several = isinstance(given, list | tuple | dict) or np.ndim(given) > 0
            if several or (given is True and name != "pending"):
                found = f"a {type(given).__name__}" if several else given
                raise OpegymError(f"{name} must be the name of one column; found {found}.")

    @property
    def names(self) -> list[str]:
        """The columns that are named."""
        return [str(x) for x in self._columns.values() if not isinstance(x, bool | None)]


def ending(columns: Mapping[str, object]) -> str | None:
    """Return which of the keywords `terminated` and `truncated` is True, if either is."""
    said = [role for role in ("terminated", "truncated") if columns.get(role) is True]
    if len(said) > 1:
        raise OpegymError(
            "Give terminated=True or truncated=True, not both. If some episodes ended and others "
            "dropped out, flag their last rows in a column."
        )
    return said[0] if said else None


def units_and_weights(
    table: Table, declared: Declarations, info: LogInfo, order: IntArray, lengths: IntArray
) -> tuple[LogInfo, dict[str, Array]]:
    """Return the info with the declarations, and each episode's unit and weight if it has one."""
    changes: dict[str, Any] = {}
    arrays = {}
    for role, given, stored, convert in (
        ("unit", declared.unit, storage.UNIT, _ids),
        ("weight", declared.weight, storage.WEIGHT, _weights),
    ):
        remembered, changes[f"{role}_name"] = getattr(info, f"{role}_name"), None
        if given == remembered and table.find(given) is None:
            given = None  # The column had another part too, so only the saved copy is left.
        if (located := _locate(table, role, given, stored)) is not None:
            source, name = located
            arrays[role] = _by_episode(source, name, role, convert(source, name), order, lengths)
            changes[f"{role}_name"] = (remembered or role) if name == stored else name
    if declared.unit is not None or "unit" in arrays:
        changes["independent"] = declared.unit is False
    return dataclasses.replace(info, **changes), arrays


def _locate(table: Table, role: str, given: object, stored: str) -> tuple[Table, str] | None:
    """Return the table that holds a declared column, and the column's name there."""
    if given is False:
        return None
    if given is None:
        return (table, stored) if stored in table.data.column_names else None
    if (found := table.find(given)) is not None:
        return table, found
    # A saved log keeps the columns of its observation inside one column.
    if "observation" in table.data.column_names:
        observation = table.column("observation")
        if pa.types.is_struct(observation.type):
            parts = Table(pa.Table.from_struct_array(observation), table.lines)
            parts.whole, parts.origin = table.whole, table.origin
            if (found := parts.find(given)) is not None:
                return parts, found
    raise unknown(f"{role} column", given, table.data.column_names)


def _ids(table: Table, name: str) -> Array:
    """Return the user's own ids, as int64 if they are whole numbers and else as text."""
    column = labels.ids(table, name, "a unit")
    if pa.types.is_nested(column.type):
        raise OpegymError(f"Column {name!r} must hold the units' ids; found {column.type}.")
    may_be_numbers = table.whole is None or not table.whole.text_units
    if may_be_numbers and pa.types.is_floating(column.type):
        numbers = storage.to_numpy(column)
        if (numbers == np.round(numbers)).all():
            return numbers.astype(np.int64)
    elif may_be_numbers and pa.types.is_integer(column.type):
        whole = storage.to_numpy(column)
        if int(whole.max(initial=0)) < 2**63:
            return whole.astype(np.int64)
    rows, distinct = pd.factorize(column.to_pandas())
    ids = np.array([unicodedata.normalize("NFC", str(value)) for value in distinct], dtype=str)
    if is_text(column):
        table.refuse(name, (np.char.strip(ids) == "")[rows], "Every row needs a unit.")
        if table.lines is not None:
            _note_near_twins(table, name, ids.tolist())
    return np.asarray(ids[rows])


def _note_near_twins(table: Table, name: str, ids: list[str]) -> None:
    """Point out what may be a typing slip. It is no error, since some ids do differ only in case."""
    first: dict[str, str] = {}
    for text in ids:
        if (twin := first.setdefault(spelling(text), text)) != text:
            table.notes.append(f"Column {name!r} has {twin!r} and {text!r}, taken for two units.")
            return


def _weights(table: Table, name: str) -> FloatArray:
    weights = values.floats(table, name)
    table.refuse(name, np.isnan(weights), "Every row needs a weight.")
    table.refuse(name, np.isinf(weights), "A weight must be finite.")
    table.refuse(name, weights < 0, "A weight cannot be negative.")
    # One shard or part of a log may hold only weights of 0.
    if name != storage.WEIGHT and table.whole is None and not weights.any():
        raise OpegymError(NO_WEIGHT.format(name))
    return weights


def _by_episode(
    table: Table, name: str, role: str, by_row: Array, order: IntArray, lengths: IntArray
) -> Array:
    ordered = by_row[order]
    firsts = ordered[np.cumsum(lengths) - lengths]
    expected = np.repeat(firsts, lengths)
    if (differs := ordered != expected).any():
        problem = f"Its episode began with {expected[differs][0].item()!r}, and has one {role}."
        table.refuse(name, differs, problem, order)
    return np.asarray(firsts)


def with_rewards(
    log: Log, table: Table, name: str, order: IntArray, pending: str | bool | None
) -> Log:
    """Return the log with 0 for each reward that is pending, or is blank before a final outcome."""
    reward, span = log.reward, log.info.reward_range
    blank = np.isnan(reward)
    waiting = blank & (pending is True)
    if pending is not True and (located := _locate(table, "pending", pending, storage.PENDING)):
        waiting = values.flags(*located)[order]
    # One shard or part of a log may hold only pending rewards.
    if pending is not None and table.whole is None and len(log) and waiting.all():
        raise OpegymError(ALL_PENDING.format(name))
    # A saved log has told its zeros from its pending rewards.
    is_final = storage.METADATA_KEY not in (table.data.schema.metadata or {})
    is_final = is_final and is_blank_before_the_end(blank, log)
    if table.whole is not None:
        table.whole.pays_early |= not is_final and len(log) < log.steps
        is_final &= not table.whole.pays_early
    unpaid = blank & ~log.concludes if is_final else np.zeros(log.steps, dtype=bool)
    waiting = waiting & ~unpaid
    hint = (
        "If an empty one has yet to arrive, pass pending=True (--pending on the command line)."
        if isinstance(pending, bool | None)
        else f"Column {pending!r} does not mark it as pending, as pending=True would."
    )
    hint += " If its episode dropped out, pass truncated=True." * is_final
    known = ~waiting & ~unpaid
    needed = "Every episode needs a final outcome." if is_final else _NEEDS_REWARD
    _refuse(table, name, blank & known, order, f"{needed} {hint}")
    _refuse(table, name, np.isinf(reward) & known, order, _NEEDS_REWARD)
    if span is not None:
        _refuse(
            table, name, outside(reward, *span) & known, order, f"The declared range is {span}."
        )
    if is_final:
        span = span and (min(span[0], 0.0), max(span[1], 0.0))
        notes = (*log.info.notes, FINAL_OUTCOME.format(name))
        log = dataclasses.replace(
            log, info=dataclasses.replace(log.info, reward_range=span, notes=notes)
        )
    if known.all():
        return log
    return dataclasses.replace(
        log, reward=np.where(known, reward, 0.0), pending=waiting if waiting.any() else None
    )


def _refuse(table: Table, name: str, wrong: BoolArray, order: IntArray, problem: str) -> None:
    """Raise for the first of the log's wrong rows in the table's own order."""
    if wrong.any():
        table.refuse(name, np.bincount(order[wrong]) > 0, problem)


def slot_propensities(table: Table, names: list[str], space: Space) -> FloatArray:
    """Return the propensities by (row, slot), from one column for each slot or from a saved log."""
    slots = space.width if isinstance(space, Product) and space.counts is not None else 0
    if names == [storage.SLOT_PROPENSITY]:
        if not len(table.data):
            return np.empty((0, slots))
        saved = values.codes(table, names[0], vectors=True).reshape(len(table.data), -1)
        names = [f"{names[0]}[{slot}]" for slot in range(saved.shape[1])]
        table = Table(pa.table(list(saved.T), names), table.lines)
    if len(names) != slots:
        slate = f"the slate has {slots} slots" if slots else "the action is not a slate of items"
        raise OpegymError(
            f"propensity must name one column, or one for each slot of a slate; "
            f"found {listing(names)}, and {slate}."
        )
    for name in names:
        table.refuse(name, np.isnan(values.floats(table, name)), "Every slot needs a propensity.")
        values.propensities(table, name, densities=False)
    return np.column_stack([values.floats(table, name) for name in names])

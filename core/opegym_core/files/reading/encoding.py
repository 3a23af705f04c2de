"""The spaces of a table's observations, actions and other labels, which all its parts share."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa

from opegym_core.arrays import Array, BoolArray, IntArray, row_keys
from opegym_core.data.log import LogInfo
from opegym_core.data.spaces import CONSTANT, Box, Product, Space
from opegym_core.errors import OpegymError
from opegym_core.files.reading import features, labels, numerals, types
from opegym_core.files.reading.declarations import Declarations, Roles
from opegym_core.files.reading.table import Table, once

BY_STEP, BY_EPISODE = ("policy_version", "hidden_state"), ("env_index", "prior_observation")


class Encoding:
    """The `spaces` by role. Those that a saved log does not give are `inferred` from the rows."""

    def __init__(self, roles: Roles, declared: Declarations, stored: LogInfo | None) -> None:
        self._roles, self._declared, self._is_saved = roles, declared, stored is not None
        self.spaces: dict[str, Space] = {}
        if "observation" not in roles:
            self.spaces["observation"] = CONSTANT
        elif stored and not (declared.observations or declared.renames("observation")):
            self.spaces["observation"] = stored.observation_space
        if stored and not (declared.actions or declared.doses or declared.renames("action")):
            self.spaces["action"] = stored.action_space
        self.inferred = {"observation", "action"} - self.spaces.keys()
        self._codes: dict[str, Array] = {}

    def cells(self, table: Table, role: str, name: str) -> pa.Array:
        """Return a column of observations or actions, with its text typed unless its labels are known."""
        if role not in self.inferred or getattr(self._declared, f"{role}s"):
            return table.column(name)
        return labels.typed(table, name, "action" if role == "action" else "feature")

    def widen(self, table: Table) -> None:
        """Let the spaces hold a part's observations and actions."""
        for role, space in _spaces_in(table, self):
            known = self.spaces.get(role, space)
            self.spaces[role] = features.joined(self._roles[role][0], known, space)

    def observations(self, table: Table) -> tuple[Array, Array, BoolArray]:
        """Return the rows of the observations and of the next ones, and which of those are known."""
        if "observation" not in self._roles:
            constant = np.zeros(len(table.data), dtype=np.int64)
            return constant, constant, constant == 0
        space, (after, rows) = self.spaces["observation"], _following(table, self)
        now = later = features.rows_in(space, table, self._roles["observation"], "feature")
        known = np.zeros(len(now), dtype=bool)
        if len(rows):
            later, known[rows] = now.copy(), True
            later[rows] = features.rows_in(space, after, self._roles["next_observation"], "feature")
        return now, later, known

    def add_codes(self, table: Table, first_rows: IntArray) -> None:
        """Add a part's values of the other roles, if they may have to be numbered."""
        for role in self._roles.keys() & {*BY_STEP, *BY_EPISODE}:
            given = _values(table, self._roles[role][0], first_rows if role in BY_EPISODE else None)
            if role in BY_EPISODE or given.dtype == object:
                distinct = pd.unique(_keys(given))
                self._codes[role] = np.union1d(self._codes.get(role, distinct), distinct)

    def codes(self, table: Table, role: str, rows: IntArray) -> Array:
        """Return a role's numbers as they are. Labels, and what cannot be an index, become their places."""
        given, known = _values(table, self._roles[role][0], rows), self._codes.get(role)
        if known is None or (known.dtype.kind == "i" and known.min(initial=0) >= 0):
            return given
        return np.asarray(pd.Index(known).get_indexer(pd.Index(_keys(given))))


@once
def _spaces_in(table: Table, encoding: Encoding) -> list[tuple[str, Space]]:
    """Return the spaces that a part's actions, observations and next observations show."""
    roles, declared, found = encoding._roles, encoding._declared, list[tuple[str, Space]]()
    gaps = types.is_missing(encoding.cells(table, "action", roles["action"][0]))
    table.refuse(roles["action"][0], gaps, "Every row needs an action.")
    if "action" in encoding.inferred:
        space = features.space_of(table, roles["action"], "action", declared.actions)
        if declared.doses and space.counts:
            space = Box((space.width,) if isinstance(space, Product) else ())
        found.append(("action", space))
    if "observation" in encoding.inferred:
        names, (after, rows) = roles["observation"], _following(table, encoding)
        found.append(
            ("observation", features.space_of(table, names, "feature", declared.observations))
        )
        if len(rows):
            space = features.space_of(
                after, roles["next_observation"], "feature", declared.observations
            )
            if isinstance(space, Product) and names[1:]:
                space = dataclasses.replace(space, names=tuple(names))
            found.append(("observation", space))
    return found


@once
def _following(table: Table, encoding: Encoding) -> tuple[Table, IntArray]:
    """Return the next observations that are known, and their rows."""
    names, later = encoding._roles["observation"], encoding._roles.get("next_observation", [])
    if later and len(later) != len(names):
        raise OpegymError(f"next_observation must name {len(names)} columns; found {len(later)}.")
    known = np.zeros(len(table.data), dtype=bool)
    for name, after in zip(names, later, strict=False):
        column = table.column(after)
        if types.is_text(column) and not types.is_text(encoding.cells(table, "observation", name)):
            # The word None often follows the last step.
            known |= ~numerals.among(column, numerals.NO_NUMBER)
        else:
            # A saved log tells a feature's gap from an unknown observation.
            known |= ~np.asarray(column.is_null(nan_is_null=not encoding._is_saved))
    rows = np.flatnonzero(known)
    if later and not known.all():
        return table.some(later, rows), rows
    return dataclasses.replace(table), rows  # A table that remembered itself would not be freed.


def _values(table: Table, name: str, rows: IntArray | None) -> Array:
    """Return some rows of a column of numbers, vectors or labels."""
    table = table if rows is None else table.some([name], rows)
    column = labels.typed(table, name, "action")
    table.refuse(name, types.is_missing(column), "Every row needs one.")
    if pa.types.is_nested(column.type):
        return features.array_of(table, name)
    if not types.is_number(column):
        return np.asarray(column.to_pandas(), dtype=object)
    table.refuse(name, np.isinf(types.to_numpy(column)), "Expected a finite number.")
    return types.to_numpy(column)


def _keys(values: Array) -> Array:
    return row_keys(values.reshape(len(values), -1)) if values.ndim > 1 else values

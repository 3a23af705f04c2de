"""Which columns of a policy's table hold the observations, and which say what to do.

Columns are matched by name. Any others are known by the labels that they hold, if that is clear.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from opegym_core.arrays import SUM_TOLERANCE, FloatArray
from opegym_core.data import spaces
from opegym_core.data.labels import UNSEEN, Matcher
from opegym_core.data.spaces import Finite, Product, Space
from opegym_core.errors import OpegymError, listing
from opegym_core.files.reading import values
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.types import is_missing

STANDARD_NAMES = ("observation", "action")
_CHANCE_NAMES = ("probability", "prob", "p", "chance", "propensity")
# What a row index is called after pandas has saved it, with or without reading it back.
_INDEX = re.compile(r"column_\d+|Unnamed: \d+|index|__index_level_\d+__")


class Labels:
    """The labels of a space, by the ways in which a file may spell them."""

    def __init__(self, space: Space) -> None:
        self._labels = space.labels if isinstance(space, Finite) else ()
        self.exact: dict[object, object] = {label: label for label in self._labels}
        self._matcher = Matcher(self._labels)

    def typed(self, cell: object) -> object:
        """Return the label that a cell stands for, or else its text."""
        place = self._matcher.index(cell)
        return str(cell) if place == UNSEEN else self._labels[place]

    def column(self, table: Table, name: str) -> list[object]:
        return [self.typed(cell) for cell in table.column(name).to_pylist()]

    def found(self, table: Table, name: str) -> list[bool]:
        """Return which cells of a column are labels."""
        return [cell in self.exact for cell in self.column(table, name)]


def from_table(table: Table, observations: Space, actions: Space, names: tuple[str, str]) -> object:
    """Read observation columns, with either a column for each action or one column of actions."""
    if not len(table.data):
        raise OpegymError("The policy's table has a header but no rows.")
    labels = Labels(actions)
    columns = [str(table.find(name)) for name in table.data.column_names]  # Refuses twins.
    columns = [name for name in columns if not is_missing(table.column(name)).all()]
    by_action = [name for name in columns if labels.typed(name) in labels.exact]
    if len({labels.typed(name) for name in by_action}) < len(by_action):
        raise OpegymError(f"The policy's table has two columns for one action: {by_action}.")
    chosen = _named(table, names[1], "action")
    if by_action == ["0"] and chosen is None and _is_series(table, labels):
        chosen = "0"
    if chosen is not None and len(by_action) < 2:
        return _by_action_column(table, observations, labels, names[0], [chosen], columns)
    if not by_action:
        holding = [name for name in columns if _holds_actions(table, name, observations, labels)]
        return _by_action_column(table, observations, labels, names[0], holding, columns)

    others = [name for name in columns if name not in (*by_action, chosen)]
    rows = _probabilities(table, by_action, labels, others)
    if len(rows) == 1 and (not others or observations == spaces.CONSTANT):
        return rows[0]
    if not others:
        in_order = [[row.get(label, 0.0) for label in labels.exact] for row in rows]
        return _by_position(table, np.array(in_order), observations)
    return _keyed(table, _key_columns(table, observations, names[0], others), observations, rows)


def bare_numbers(table: Table, columns: Sequence[str], observations: Space) -> FloatArray:
    """Return a table with no labels, whose rows and columns are in sorted order."""
    numbers = np.column_stack([values.floats(table, name) for name in columns])
    return _by_position(table, numbers, observations)


def _by_position(table: Table, numbers: FloatArray, observations: Space) -> FloatArray:
    if len(numbers) == 1:
        return numbers.ravel()
    has_words = any(
        isinstance(part, Finite) and isinstance(part.labels[0], str)
        for part in _parts(observations)
    )
    if has_words and table.untyped:
        raise OpegymError(
            "The policy's rows do not say which observation each is for. Add a first "
            f"column with the observations, which are {observations}."
        )
    fits = len(numbers) == spaces.size(observations)
    return numbers.reshape(*spaces.table_shape(observations), -1) if fits else numbers


def _named(table: Table, *names: str) -> str | None:
    return next(filter(None, map(table.find, names)), None)


def _parts(observations: Space) -> Sequence[Space]:
    return observations.parts if isinstance(observations, Product) else [observations]


def _is_series(table: Table, actions: Labels) -> bool:
    """pandas heads a Series' values with 0, which may also head the chances of the action 0."""
    if not all(actions.found(table, "0")):
        return False
    if set(actions.column(table, "0")) == {1}:
        raise OpegymError(
            "The policy's column '0' holds only ones, which may be the action 1 or the "
            "probability of the action 0. Name it 'action', or add a column for each action."
        )
    return True


def _holds_actions(table: Table, name: str, observations: Space, actions: Labels) -> bool:
    """A misspelt action must not hand the role to another column, so some actions are enough."""
    found = actions.found(table, name)
    if _INDEX.fullmatch(name) or not any(found):
        return False
    return all(found) or not any(any(Labels(x).found(table, name)) for x in _parts(observations))


def _probabilities(
    table: Table, columns: Sequence[str], actions: Labels, others: Sequence[str]
) -> list[dict[object, float]]:
    chances = np.column_stack([values.floats(table, name) for name in columns])
    chances[np.isnan(chances)] = 0
    if (wrong := ~(np.abs(chances.sum(axis=1) - 1) <= SUM_TOLERANCE)).any():
        first = int(wrong.argmax())
        rest = f" The other columns name no action: {listing(others)}." if others else ""
        raise OpegymError(
            f"The policy's probabilities in {table.where(first)} sum to "
            f"{chances[first].sum():.6g}, and must sum to 1. A blank counts as 0.{rest}"
        )
    labels = [actions.typed(name) for name in columns]
    return [dict(zip(labels, row, strict=True)) for row in chances]


def _by_action_column(
    table: Table,
    observations: Space,
    actions: Labels,
    observation_name: str,
    candidates: Sequence[str],
    columns: Sequence[str],
) -> object:
    """Take each candidate for the column of actions, and return the policy if only one results."""
    named_keys = _named_keys(table, observations, observation_name)
    if (chance := _named(table, *_CHANCE_NAMES)) is not None and chance not in named_keys:
        advice = (
            "A column of actions takes each for certain. For chances, give each action a column."
        )
        table.refuse(chance, values.floats(table, chance) != 1, advice)
    policies: dict[str, Any] = {}
    problem = OpegymError(
        f"A policy's table needs a column for each action ({listing(actions.exact)}), or one "
        f"column that holds only those; found {listing(columns)}."
    )
    # The last column is the likeliest, so its problem is the one that is told.
    for chosen in (name for name in candidates if name not in named_keys):
        rows = [{action: 1.0} for action in actions.column(table, chosen)]
        others = [name for name in columns if name != chosen]
        try:
            table.refuse(chosen, is_missing(table.column(chosen)), "Every row needs an action.")
            if len(rows) == 1 and observations == spaces.CONSTANT:
                policies[chosen] = rows[0]
            else:
                keys = _key_columns(table, observations, observation_name, others)
                policies[chosen] = _keyed(table, keys, observations, rows)
        except _UnclearError:
            raise
        except OpegymError as error:
            problem = error
    if not policies:
        raise problem
    first, *rest = policies.values()
    if any(policy != first for policy in rest):
        raise _unclear("actions", list(policies), "action")
    return first


class _UnclearError(OpegymError):
    """Several columns fit one role."""


def _named_keys(table: Table, observations: Space, name: str) -> list[str | None]:
    """Return the column that is named for each part of the observation, where there is one."""
    if not isinstance(observations, Product):
        return [_named(table, name, "observation", "obs", "state")]
    names = observations.names or [f"{name}_{n}" for n in range(len(observations.parts))]
    return [table.find(part) for part in names]


def _key_columns(table: Table, observations: Space, name: str, others: Sequence[str]) -> list[str]:
    """Return the column of each part of the observation. Parts without a name go in order."""
    keys = _named_keys(table, observations, name)
    unnamed = [Labels(p) for p, key in zip(_parts(observations), keys, strict=True) if key is None]
    holding = [
        column
        for column in others
        if column not in keys and any(any(labels.found(table, column)) for labels in unnamed)
    ]
    if len(holding) > len(unnamed):
        holding = [column for column in holding if not _INDEX.fullmatch(column)] or holding
    if len(holding) > len(unnamed):
        raise _unclear("observations", holding, name)
    if len(holding) < len(unnamed):
        if observations == spaces.CONSTANT:
            raise OpegymError(
                "The policy depends on the observation, but the log has no observation column. "
                "Name yours with observation= (--observation on the command line)."
            )
        raise OpegymError(
            f"A policy's table needs {len(keys)} column(s) with the observations, which are "
            f"{observations}; found {listing(table.data.column_names)}."
        )
    return [key or holding.pop(0) for key in keys]


def _unclear(what: str, columns: Sequence[str], name: str) -> _UnclearError:
    return _UnclearError(
        f"Each of the policy's columns {listing(columns)} could hold the {what}. "
        f"Name the right one {name!r}, or as in the log."
        + " Columns of probabilities are named after their actions."
        * (what == "actions")
    )


def _keyed(
    table: Table, keys: Sequence[str], observations: Space, rows: Sequence[object]
) -> dict[Any, object]:
    columns = [
        Labels(part).column(table, name)
        for name, part in zip(keys, _parts(observations), strict=True)
    ]
    found = zip(*columns, strict=True) if isinstance(observations, Product) else columns[0]
    policy: dict[Any, object] = {}
    for place, (key, row) in enumerate(zip(found, rows, strict=True)):
        if policy.setdefault(key, row) != row:
            raise OpegymError(
                f"The policy's table has two different rows for {key!r}; the second is "
                f"{table.where(place)}."
            )
    return policy

"""Targets that users already have in their data, as columns of the log."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, distributions, numbers
from opegym_core.data import spaces
from opegym_core.data.columns import find_column
from opegym_core.data.log import Log
from opegym_core.data.spaces import Box, Finite
from opegym_core.errors import NotApplicableError, OpegymError, listing, unknown
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, Situations
from opegym_core.policies.tables import TablePolicy

_ONLY_ON_ROWS = (
    "A target given as columns is known only on the log's rows. Use 'dr', 'wdr' or 'fqe'."
)


class ColumnPolicy(Policy):
    """One column of actions, or a column of probabilities for each action that `columns` keys."""

    uses_step = False

    def __init__(self, columns: str | Mapping[Any, str]) -> None:
        self._columns = columns

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        raise NotApplicableError(_ONLY_ON_ROWS)

    def probability_rows(self, situations: Situations) -> FloatArray:
        return self.on_rows(*_logged(situations))

    def on_rows(self, log: Log, rows: IntArray) -> FloatArray:
        actions, count = log.info.action_space, spaces.size(log.info.action_space)
        limits.check_table("The target's probabilities", len(rows) * count, "Give a function.")
        chances = np.zeros((len(rows), count))
        try:
            if isinstance(self._columns, str):
                chosen = actions.encode(_column(log, self._columns, rows))
                chances[np.arange(len(rows)), spaces.to_index(actions, chosen)] = 1
            else:
                places = actions.encode(list(self._columns))
                chances[:, places] = _numbers(log, list(self._columns.values()), rows)
        except OpegymError as error:
            raise OpegymError(f"In the target's columns {self._columns!r}: {error}") from error
        return distributions(f"The target's columns {self._columns!r}", chances)


class ColumnActions(ContinuousPolicy):
    """Columns with the continuous action that the target would take."""

    deterministic = True

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        raise NotApplicableError(_ONLY_ON_ROWS)

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        log, rows = _logged(situations)
        return _numbers(log, self._columns, rows)


def _logged(situations: Situations) -> tuple[Log, IntArray]:
    if situations.logged is None:
        raise NotApplicableError(_ONLY_ON_ROWS)
    return situations.logged


def from_columns(given: object, log: Log) -> BasePolicy | None:
    """Return the policy for a column's name, a list of names, or a dict from action to name."""
    names: Any = [given] if isinstance(given, str) else given
    if isinstance(given, Mapping):
        names = list(given.values())
    all_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not all_text or not names:
        return None
    if not isinstance(given, list | tuple) and any(_find(log, name) is None for name in names):
        return None
    actions = log.info.action_space
    expected = actions.width if isinstance(actions, Box) else spaces.size(actions)
    if len(names) != expected and (isinstance(actions, Box) or isinstance(given, list | tuple)):
        raise OpegymError(
            f"Expected {expected} columns, for actions of {actions}; found {listing(names)}."
        )
    if isinstance(actions, Box):
        return ColumnActions(names)
    if not isinstance(actions, Finite):
        raise OpegymError("A target in columns needs a single column of actions.")
    policy = ColumnPolicy(
        given if isinstance(given, str | Mapping) else dict(zip(actions.labels, names, strict=True))
    )
    chosen: Policy = _as_table(policy.on_rows(log, np.arange(log.steps)), log) or policy
    if isinstance(given, str) and given in ("uniform", *map(str, actions.labels)):
        chosen.description = f"The target {given!r} is read as the log's column of that name."
    return chosen


def _as_table(chances: FloatArray, log: Log) -> TablePolicy | None:
    """Return the rows as a table if each observation always has the same, so that models apply."""
    space = log.info.observation_space
    if not spaces.is_finite(space) or spaces.size(space) > max(log.steps, 10_000):
        return None
    actions, index = chances.shape[1], spaces.to_index(space, log.observation)
    table = np.full((spaces.size(space), actions), 1 / actions)
    table[index] = chances
    if not np.allclose(table[index], chances):
        return None
    return TablePolicy(table.reshape(*spaces.table_shape(space), -1), space, actions)


def _find(log: Log, name: str) -> str | None:
    return None if log.extras is None else find_column(log.extras.column_names, name)


def _column(log: Log, name: str, rows: IntArray) -> Array:
    if log.extras is None or (found := _find(log, name)) is None:
        raise unknown("column", name, () if log.extras is None else log.extras.column_names)
    return np.asarray(log.extras[found].take(rows).to_numpy())


def _numbers(log: Log, names: Sequence[str], rows: IntArray) -> FloatArray:
    columns = [numbers(f"Column {name!r}", _column(log, name, rows)) for name in names]
    return np.column_stack(columns)

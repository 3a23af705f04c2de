"""Which columns of a policy's table hold the observations, and which say what to do.

Columns are matched by name. Any others are known by the labels that they hold, if that is clear.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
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
from opegym_core.policies.forms import NO_OBSERVATION_COLUMN
from opegym_core.policies.readings import Reading, only_reading, two_readings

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
    """Return the policy in observation columns, and a column for each action or one of actions."""
    if not len(table.data):
        raise OpegymError("The policy's table has a header but no rows.")
    labels = Labels(actions)
    columns = [str(table.find(name)) for name in table.data.column_names]  # Refuses twins.
    columns = [name for name in columns if not is_missing(table.column(name)).all()]
    by_action = [name for name in columns if labels.typed(name) in labels.exact]
    if len({labels.typed(name) for name in by_action}) < len(by_action):
        raise OpegymError(f"The policy's table has two columns for one action: {by_action}.")
    keys, named = _named_keys(table, observations, names[0]), _named(table, names[1], "action")
    columns = [name for name in columns if name not in keys and name != named]

    def read(used: list[str], entries: Callable[[], list[dict[object, float]]]) -> object:
        others = [name for name in columns if name not in used]
        return _by_observation(table, entries(), observations, labels, keys, others)

    readings = []
    if len(by_action) > 1 or (by_action and named is None):
        chances = partial(_probabilities, table, by_action, labels, columns)
        meaning, spelling = f"probabilities in {listing(by_action)}", "give each action a column"
        readings.append(Reading(meaning, spelling, partial(read, by_action, chances)))
    if len(by_action) < 2:
        for name in [named] if named else _holding_actions(table, columns, observations, labels):
            chosen = partial(read, [name], partial(_actions, table, name, labels, columns))
            readings.append(Reading(f"actions in {name!r}", "name that column 'action'", chosen))
    if not readings:
        raise OpegymError(
            f"A policy's table needs a column for each action ({listing(labels.exact)}), or one "
            f"column that holds only those; found {listing(table.data.column_names)}."
        )
    return only_reading(readings, np.array_equal)


def bare_numbers(table: Table, columns: Sequence[str], observations: Space) -> FloatArray:
    """Return a bare table, whose rows and columns are in the order of the log's labels."""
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


def _holding_actions(
    table: Table, columns: Sequence[str], observations: Space, actions: Labels
) -> Iterator[str]:
    """Yield the columns with some actions, since a misspelt one must not hand on the role."""
    for name in columns:
        found = actions.found(table, name)
        may_be_key = any(any(Labels(part).found(table, name)) for part in _parts(observations))
        if not _INDEX.fullmatch(name) and (all(found) or (any(found) and not may_be_key)):
            yield name


def _probabilities(
    table: Table, used: Sequence[str], actions: Labels, columns: Sequence[str]
) -> list[dict[object, float]]:
    chances = np.column_stack([values.floats(table, name) for name in used])
    chances[np.isnan(chances)] = 0
    if (wrong := ~(np.abs(chances.sum(axis=1) - 1) <= SUM_TOLERANCE)).any():
        first, others = int(wrong.argmax()), [name for name in columns if name not in used]
        rest = f" The other columns name no action: {listing(others)}." if others else ""
        raise OpegymError(
            f"The policy's probabilities in {table.where(first)} sum to "
            f"{chances[first].sum():.6g}, and must sum to 1. A blank counts as 0.{rest}"
        )
    labels = [actions.typed(name) for name in used]
    return [dict(zip(labels, row, strict=True)) for row in chances]


def _actions(
    table: Table, name: str, actions: Labels, columns: Sequence[str]
) -> list[dict[object, float]]:
    if (chance := _named(table, *_CHANCE_NAMES)) is not None and chance in columns:
        advice = (
            "A column of actions takes each for certain. For chances, give each action a column."
        )
        table.refuse(chance, values.floats(table, chance) != 1, advice)
    table.refuse(name, is_missing(table.column(name)), "Every row needs an action.")
    return [{action: 1.0} for action in actions.column(table, name)]


def _named_keys(table: Table, observations: Space, name: str) -> list[str | None]:
    """Return the column that is named for each part of the observation, where there is one."""
    if not isinstance(observations, Product):
        return [_named(table, name, "observation", "obs", "state")]
    names = observations.names or [f"{name}_{n}" for n in range(len(observations.parts))]
    return [table.find(part) for part in names]


def _by_observation(
    table: Table,
    entries: list[dict[object, float]],
    observations: Space,
    actions: Labels,
    keys: list[str | None],
    others: Sequence[str],
) -> object:
    """Return the rows' entries by their observations, or by their places if no column has those."""
    has_no_keys = not others and not any(keys)
    if len(entries) == 1 and (has_no_keys or observations == spaces.CONSTANT):
        return entries[0]
    if has_no_keys and len(entries[0]) > 1:
        rows = [[entry.get(label, 0.0) for label in actions.exact] for entry in entries]
        return _by_position(table, np.array(rows), observations)
    pairs = zip(_key_columns(table, observations, keys, others), _parts(observations), strict=True)
    columns = [Labels(part).column(table, name) for name, part in pairs]
    found = zip(*columns, strict=True) if isinstance(observations, Product) else columns[0]
    policy: dict[Any, object] = {}
    for place, (key, entry) in enumerate(zip(found, entries, strict=True)):
        if policy.setdefault(key, entry) != entry:
            raise OpegymError(
                f"The policy's table has two different rows for {key!r}; the second is "
                f"{table.where(place)}."
            )
    return policy


def _key_columns(
    table: Table, observations: Space, keys: list[str | None], others: Sequence[str]
) -> list[str]:
    """Return the column of each part of the observation. Parts without a name go in order."""
    unnamed = [Labels(p) for p, key in zip(_parts(observations), keys, strict=True) if key is None]
    holding = [x for x in others if any(any(labels.found(table, x)) for labels in unnamed)]
    if len(holding) > len(unnamed):
        holding = [column for column in holding if not _INDEX.fullmatch(column)] or holding
    if len(holding) > len(unnamed):
        spelling = "name that column as the log does"
        raise two_readings(*((f"observations in {name!r}", spelling) for name in holding))
    if len(holding) < len(unnamed) and observations == spaces.CONSTANT:
        raise OpegymError(NO_OBSERVATION_COLUMN)
    if len(holding) < len(unnamed):
        raise OpegymError(
            f"A policy's table needs {len(keys)} column(s) with the observations, which are "
            f"{observations}; found {listing(table.data.column_names)}."
        )
    names = getattr(observations, "names", ())
    if names and len(holding) > 1 and not all(map(_INDEX.fullmatch, holding)):
        raise OpegymError(
            f"The policy's columns {listing(holding)} do not say which part of the observation each "
            f"holds. Name them as the log does: {listing(names)}."
        )
    return [key or holding.pop(0) for key in keys]

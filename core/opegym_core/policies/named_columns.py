"""Targets that users already have in their data, given by the names of the log's columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data import spaces
from opegym_core.data.columns import find_column
from opegym_core.data.log import Log
from opegym_core.data.spaces import Box, Finite
from opegym_core.errors import OpegymError, listing, unknown
from opegym_core.policies.actions import is_slate, number_in
from opegym_core.policies.base import BasePolicy, described
from opegym_core.policies.columns import by_row, from_named, from_values, is_logged_probability


def from_columns(given: object, log: Log) -> BasePolicy | None:
    """Return the policy for a column's name, a list of names, or a dict of names."""
    given = _pairs_in(given, log) or given
    names: Any = [given] if isinstance(given, str) else given
    if isinstance(given, Mapping):
        names = list(given.values())
    all_text = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not all_text or not names or not _means_columns(given, names, log):
        return None
    source = f"the column{'s' * (len(names) > 1)} {listing(names)}"
    try:
        policy = _read(given, names, log, source)
    except OpegymError as error:
        raise OpegymError(f"In the target's columns {given!r}: {error}") from error
    if (rows := by_row(policy)) is not None:
        rows.columns = tuple({_find(log, name) or name for name in names})
    labels = getattr(log.info.action_space, "labels", ())
    if isinstance(given, str) and given in ("uniform", *map(str, labels)):
        return described(policy, f"The target {given!r} is read as the log's column of that name.")
    return policy


def _means_columns(given: object, names: Sequence[str], log: Log) -> bool:
    """Return whether the text names columns, or cannot be actions and so misnames some."""
    if all(_find(log, name) is not None for name in set(names)):
        return True
    if isinstance(given, Mapping):
        return is_logged_probability(given, log)
    if isinstance(given, str):
        return False
    actions = log.info.action_space
    parts = actions.parts if is_slate(actions) else [actions]
    labels = {str(label) for part in parts for label in getattr(part, "labels", ())}
    if is_slate(actions) or len(names) == log.steps:
        return not any(name in labels for name in names)
    return not all(name in labels or number_in(name) is not None for name in names)


def _read(given: object, names: Sequence[str], log: Log, source: str) -> BasePolicy:
    actions = log.info.action_space
    if isinstance(given, str):
        return from_values(_column(log, given), log, source)
    if isinstance(given, Mapping):
        return from_named({key: _column(log, name) for key, name in given.items()}, log, source)
    by_part = isinstance(actions, Box) or is_slate(actions)
    expected = actions.width if by_part else spaces.size(actions)
    if len(names) != expected:
        raise OpegymError(
            f"Expected {expected} columns, for actions of {actions}; found {listing(names)}."
        )
    columns = [_column(log, name) for name in names]
    if isinstance(actions, Finite):
        return from_named(dict(zip(actions.labels, columns, strict=True)), log, source)
    # Slots may hold different kinds of label, which one array of text would confuse.
    mixed = len({column.dtype for column in columns}) > 1
    columns = [column.astype(object) if mixed else column for column in columns]
    return from_values(np.column_stack(columns), log, source)


def _pairs_in(given: object, log: Log) -> dict[Any, str] | None:
    """Return the dict that the command line spells as KEY:COLUMN,KEY:COLUMN."""
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not all(isinstance(x, str) and ":" in x for x in texts):
        return None
    labels = {str(label): label for label in getattr(log.info.action_space, "labels", ())}
    if any(text in labels or _find(log, text) is not None for text in texts):
        return None
    pairs = [text.partition(":")[::2] for text in texts]
    return {labels.get(key, key): name for key, name in pairs}


def column_names(log: Log) -> list[str]:
    """Return the columns that may hold a target: the unused ones, and those of the mask."""
    return [
        *(() if log.extras is None else log.extras.column_names),
        *log.columns_of("action_mask"),
    ]


def _find(log: Log, name: str) -> str | None:
    return find_column(column_names(log), name)


def _column(log: Log, name: str) -> Array:
    if (found := _find(log, name)) is None:
        raise unknown("column", name, column_names(log))
    masks = log.columns_of("action_mask")
    return np.asarray((masks if log.extras is None or found in masks else log.extras)[found])

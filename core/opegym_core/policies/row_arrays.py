"""Arrays, Series and data frames with an entry for each row of the user's table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import Array, is_distribution
from opegym_core.data import spaces
from opegym_core.data.columns import plain_name
from opegym_core.data.log import Log, source_rows
from opegym_core.data.spaces import Box, Finite, Product, Space
from opegym_core.errors import OpegymError, warn
from opegym_core.policies.actions import AS_A_DOSE, is_slate, slate_in
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.choices import DosePolicy
from opegym_core.policies.columns import LOGGED_KEYS, ByRow, from_named, from_values
from opegym_core.policies.densities import Density, is_frozen
from opegym_core.policies.replay import table_ranks, table_rows


def from_row_arrays(given: Any, log: Log) -> BasePolicy | None:
    """Return the policy for values by row, unless they can also be read by observation or action."""
    if not _is_by_row(given, log):
        if _is_miscounted(given, log):
            raise OpegymError(
                f"The target has {len(given):,} values for {log.steps:,} rows. Give one for each "
                "row, or a Series whose index lists the observations."
            )
        return None
    if any(len(np.unique(rows)) < log.steps for rows in (table_rows(log), source_rows(log))):
        raise OpegymError(
            "This log repeats rows or joins several tables, so values by row cannot be matched to "
            "it. Add them to the table as a column, and give that column's name."
        )
    policy = in_table_order(given, log, "the values given, in the order of the table's rows")
    if _is_out_of_order(given):
        warn(
            "The target's index is out of order, but its values are matched to the table's rows by "
            "position. If the table was in this order when it was read, confirm it with .to_numpy(), "
            "or with .reset_index(drop=True) to keep a frame's column names. If not, restore the "
            "order with .sort_index()."
        )
    return policy


def _is_out_of_order(given: Any) -> bool:
    if is_frozen(given):
        parameters = (*getattr(given, "args", ()), *getattr(given, "kwds", {}).values())
        return any(map(_is_out_of_order, parameters))
    if isinstance(given, Mapping):
        return any(map(_is_out_of_order, given.values()))
    return hasattr(given, "sort_index") and not given.index.is_monotonic_increasing


def _is_miscounted(given: Any, log: Log) -> bool:
    """Return whether a Series' index can only number rows, and not actions or observations."""
    if not hasattr(given, "sort_index") or given.ndim != 1 or given.index.dtype.kind not in "iu":
        return False
    index, observations = given.index, log.info.observation_space
    if _are_labels(index, log.info.action_space) or _is_keyed(given, log):
        return False
    if not isinstance(observations, Finite) or observations == spaces.CONSTANT:
        return True
    # A table by observation may also list some that the log never shows.
    return not {observations.labels[i] for i in np.unique(log.observation)} <= set(index)


def in_table_order(given: Any, log: Log, source: str, sees_action: bool = True) -> BasePolicy:
    """Return the policy for a column, matrix, frame, dict of columns or distribution by row."""
    ranks, actions = table_ranks(log), log.info.action_space

    def in_log_order(values: Any) -> Array:
        array = _as_array(values)
        if array.shape[:1] != (log.steps,):
            found = f"shape {array.shape}" if array.ndim else repr(values)
            raise OpegymError(f"Expected values for each of {log.steps:,} rows; found {found}.")
        return array[ranks]

    if is_frozen(given):
        if not isinstance(actions, Box):
            raise OpegymError(f"A density needs continuous actions; found {actions}. {AS_A_DOSE}")
        density = Density.of(given, log.steps, actions).take(ranks)
        words = f"The target draws each row's action from a distribution, read from {source}."
        return DosePolicy(ByRow(density, log), actions, words)
    named = given if isinstance(given, Mapping) else _named_columns(given, actions)
    if not named:
        return from_values(in_log_order(given), log, source, sees_action)
    return from_named({key: in_log_order(column) for key, column in named.items()}, log, source)


def _as_array(values: Any) -> Array:
    if isinstance(values, list | tuple) and values and isinstance(values[0], list | tuple):
        return np.array(values, dtype=object)  # A slate may mix text and numbers.
    return np.asarray(values)


def _named_columns(given: Any, actions: Space) -> dict[Any, Any] | None:
    """Return a frame's columns by action or by slot, if that is what they are named for."""
    names = _column_names(given)
    keys = actions.names if isinstance(actions, Product) else getattr(actions, "labels", ())
    known = {plain_name(key): key for key in keys} if names else {}
    exact = {str(key): key for key in keys} if names else {}
    found = [exact.get(str(name), known.get(plain_name(name))) for name in names]
    if not names or None in found or len(set(found)) < len(found):
        return None
    # pandas calls a lone column 0, which does not make it the chance of action 0.
    if names == [0]:
        return None
    return {key: given[name] for key, name in zip(found, names, strict=True)}


def _column_names(given: Any) -> list[Any]:
    if hasattr(given, "to_frame"):  # A Series would look these up among its keys.
        return []
    return list(getattr(given, "column_names", getattr(given, "columns", ())))


def _is_by_row(given: Any, log: Log) -> bool:
    actions = log.info.action_space
    if is_frozen(given):
        if not isinstance(actions, Box):
            return False
        return not Density.of(given, log.steps, actions).is_shared
    if isinstance(given, Mapping):
        return bool(given) and all(_is_named_column(*pair, log) for pair in given.items())
    if not _has_each_row(given, log):
        return False
    if names := _column_names(given):
        positional = len(names) == 1 or names == list(range(len(names)))
        by_part = isinstance(actions, Box) or _named_columns(given, actions) is not None
        return (positional or by_part) and not _is_keyed(given, log)
    if hasattr(given, "to_frame"):
        return not _is_keyed(given, log)
    return not _is_another_form(given, log)


def _has_each_row(given: Any, log: Log) -> bool:
    is_array = isinstance(given, list | tuple) or hasattr(given, "__array__")
    return is_array and getattr(given, "ndim", 1) in (1, 2) and len(given) == log.steps


def _is_named_column(key: object, values: Any, log: Log) -> bool:
    """Return whether this is a column by action. In a tiny log a row of a table looks alike."""
    actions = log.info.action_space
    if not _has_each_row(values, log) or (
        actions.counts == (log.steps,) and is_distribution(values)
    ):
        return False
    names = actions.names if isinstance(actions, Product) else getattr(actions, "labels", ())
    return key in LOGGED_KEYS or key in names or slate_in(key, actions) is not None


def _is_keyed(given: Any, log: Log) -> bool:
    """Return whether a pandas index holds observations, or actions beside their probabilities."""
    index, observations = getattr(given, "index", None), log.info.observation_space
    if index is None:
        return observations.counts == (log.steps,) and len(_column_names(given)) > 1
    if isinstance(observations, Product):
        return (
            index.nlevels == len(observations.parts) > 1
            and index.is_unique
            and all(
                _are_labels(index.get_level_values(level), part)
                for level, part in enumerate(observations.parts)
            )
        )
    if _are_labels(index, log.info.action_space) and is_distribution(given):
        return True
    return bool(index.is_unique) and _are_labels(index, observations)


def _are_labels(values: Any, space: Space) -> bool:
    return isinstance(space, Finite) and set(values) <= set(space.labels)


def _is_another_form(given: Any, log: Log) -> bool:
    observations, actions = log.info.observation_space, log.info.action_space
    try:
        shape = np.shape(given)
    except ValueError:  # Ragged rows, which the other forms refuse in their own words.
        return True
    if isinstance(actions, Box):
        return shape in ((actions.width,), observations.counts)
    if is_slate(actions) and slate_in(given, actions) is not None:
        return True
    count = spaces.size(actions) if spaces.is_finite(actions) else None
    if shape == (count,) and is_distribution(given):
        return True
    return shape in (observations.counts, (*(observations.counts or [None]), count))

"""The forms of a target that give a value for each row: the log's columns, arrays and frames."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opegym_core.arrays import SUM_TOLERANCE, Array, IntArray, numbers
from opegym_core.data.columns import as_frame, find_column, plain_name
from opegym_core.data.lazy import pd
from opegym_core.data.log import Log, source_rows
from opegym_core.data.spaces import Box, Finite, Space
from opegym_core.errors import OpegymError, listing, unknown
from opegym_core.policies.actions import (
    are_values,
    by_slot,
    encode_actions,
    keys_of,
    may_be_action,
    spelt,
)
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.choices import Choices, OfLoggedAction
from opegym_core.policies.columns import ByRow, row_policy
from opegym_core.policies.densities import is_frozen
from opegym_core.policies.entries import as_array, from_array, from_frozen
from opegym_core.policies.readings import Reading, two_readings
from opegym_core.policies.replay import first_in_table, table_ranks, table_rows

# The keys that mark values as the target's probability of the logged action.
_LOGGED_KEYS = ("probability", "density")


def column_readings(given: Any, log: Log) -> list[Reading]:
    """Return the readings of a name, a list or a dict of names, or {"column": those}, as columns."""
    actions, given = log.info.action_space, _pairs_in(given, log) or given
    if is_marked := isinstance(given, Mapping) and list(given) == ["column"]:
        given = given["column"]
    names: Any = list(given.values()) if isinstance(given, Mapping) else given
    names = [names] if isinstance(names, str) else names
    if (
        not isinstance(names, list | tuple)
        or not names
        or not all(isinstance(x, str) for x in names)
    ):
        return []
    found = [_find(log, name) is not None for name in set(names)]
    # Text that cannot be actions may be misspelt columns, and their error is the one that helps.
    is_few = not isinstance(given, str) and len(names) != log.steps
    may_be_misspelt = is_few and not all(may_be_action(name, actions) for name in set(names))
    if not (is_marked or any(found) or may_be_misspelt):
        return []
    stands = all(found) and (not isinstance(given, Mapping) or set(given) <= set(keys_of(actions)))
    meaning, read = f"the log's column{'s' * (len(names) > 1)}", partial(_read, given, names, log)
    return [Reading(meaning, f"give { {'column': given} }", read, stands or is_marked)]


def _pairs_in(given: object, log: Log) -> dict[Any, str] | None:
    """Return the dict that the command line spells as KEY:COLUMN,KEY:COLUMN."""
    texts, actions = [given] if isinstance(given, str) else given, log.info.action_space
    if not isinstance(texts, list) or not all(isinstance(x, str) and ":" in x for x in texts):
        return None
    if any(text in keys_of(actions) or _find(log, text) is not None for text in texts):
        return None
    return {spelt(key, actions): name for key, _, name in (text.partition(":") for text in texts)}


def _read(given: Any, names: Sequence[str], log: Log) -> BasePolicy:
    columns = [_column(log, name) for name in names]
    if isinstance(given, Mapping):
        values: Any = dict(zip(given, columns, strict=True))
    else:
        _refuse_other_order(names, log.info.action_space)
        values = _side_by_side(columns)
    source = f"the column{'s' * (len(names) > 1)} {listing(names)}"
    try:
        each, words = _distributions(values, log, source)
    except OpegymError as error:
        raise type(error)(f"In the target's columns {given!r}: {error}") from error
    return row_policy(ByRow(each, log, tuple({_find(log, x) or x for x in names})), log, words)


def _refuse_other_order(names: Sequence[Any], actions: Space) -> None:
    """Raise if the columns' names hold the actions' labels, but not in the labels' order."""
    if not isinstance(actions, Finite) or len(names) != len(actions.labels):
        return
    labels, by_name = {plain_name(label): label for label in actions.labels}, {}
    for name in names:
        words = re.findall(r"[^\W_]+", plain_name(name))
        phrases = {"_".join(words[i:j]) for j in range(len(words) + 1) for i in range(j)}
        if held := phrases & labels.keys():
            by_name[labels[max(sorted(held), key=len)]] = name
    in_order = dict(zip(actions.labels, names, strict=True))
    if len(by_name) == len(names) and by_name != in_order:
        raise two_readings(
            ("columns by the actions in their names", f"give {by_name}"),
            ("columns in the order of the log's labels", f"give {in_order}"),
        )


def _column_names(log: Log) -> list[str]:
    """Return the columns that may hold a target: the unused ones, and those of the mask."""
    extras = () if log.extras is None else log.extras.column_names
    return [*extras, *log.columns_of("action_mask")]


def _find(log: Log, name: str) -> str | None:
    return find_column(_column_names(log), name)


def _column(log: Log, name: str) -> Array:
    if (found := _find(log, name)) is None:
        raise unknown("column", name, _column_names(log))
    masks = log.columns_of("action_mask")
    return np.asarray((masks if log.extras is None or found in masks else log.extras)[found])


def has_each_row(given: Any, steps: int) -> bool:
    """Return whether this is an array with an entry for each row, or has one among its parts."""
    if is_frozen(given):
        given = {**dict(enumerate(getattr(given, "args", ()))), **getattr(given, "kwds", {})}
    if isinstance(given, Mapping):
        return any(has_each_row(values, steps) for values in given.values())
    is_array = isinstance(given, list | tuple) or hasattr(given, "__array__")
    return is_array and getattr(given, "ndim", 1) > 0 and len(given) == steps


def rows_expected(given: Any, log: Log) -> int:
    """Return the length of values by row. For counted rows it is the table's, or `to_table`'s."""
    if (whole := log.info.counted_rows) is None:
        return log.steps
    return whole if has_each_row(given, whole) else len(pd.unique(table_rows(log)))


def row_readings(given: Any, log: Log) -> list[Reading]:
    """Return the readings of an array, a frame, a dict of arrays or a distribution as one by row."""
    is_numbered = _is_pandas(given) and given.ndim == 1 and given.index.dtype.kind in "iu"
    rows = rows_expected(given, log)
    if not (has_each_row(given, rows) or is_numbered or is_frozen(given)):
        return []
    names, actions = _frame_columns(given), log.info.action_space
    if is_frozen(given) and from_frozen(given, rows, actions).is_shared:
        return []
    is_matrix = len(names) <= 1 or names == list(range(len(names))) or isinstance(actions, Box)
    if not is_matrix and not _named_columns(given, actions):
        return []
    read, spelling = partial(_from_given, log=log), "make them a column, and give its name"
    if (ordered := _sorted_by_index(given)) is given or not has_each_row(given, rows):
        return [Reading("values for each row", spelling, partial(read, given))]
    by_position = "use .to_numpy(), or .reset_index(drop=True) to keep a frame's column names"
    return [
        Reading("values for the table's rows as they stand", by_position, partial(read, given)),
        Reading("values in the order of their index", "use .sort_index()", partial(read, ordered)),
    ]


def _is_pandas(given: object) -> bool:
    return hasattr(given, "sort_index")


def _sorted_by_index(given: Any) -> Any:
    """Return the values with every Series or frame in them sorted, or `given` itself if all are."""
    if is_frozen(given) and hasattr(given, "dist"):
        positional = dict(enumerate(given.args))
        args, keywords = _sorted_by_index(positional), _sorted_by_index(given.kwds)
        is_sorted = args is positional and keywords is given.kwds
        return given if is_sorted else given.dist(*args.values(), **keywords)
    if isinstance(given, Mapping):
        parts = {key: _sorted_by_index(part) for key, part in given.items()}
        return given if all(parts[key] is part for key, part in given.items()) else parts
    is_unsorted = _is_pandas(given) and not given.index.is_monotonic_increasing
    return given.sort_index(kind="stable") if is_unsorted else given


def _from_given(given: Any, log: Log) -> BasePolicy:
    numberings = () if log.info.counted_rows else (table_rows(log), source_rows(log))
    if any(np.bincount(rows).max() > 1 for rows in numberings):
        raise OpegymError(
            "This log repeats rows or joins several tables, so values by row cannot be matched to "
            "it. Add them to the table as a column, and give that column's name."
        )
    source = "the values given, in the order of the table's rows"
    return in_table_order(given, log, source, rows=rows_expected(given, log))


def in_table_order(
    given: Any, log: Log, source: str, reads_step: bool = False, rows: int | None = None
) -> BasePolicy:
    """Return the policy for a column, matrix, frame, dict of columns or distribution by row.

    It has an entry for each step, or else for each of so many `rows`, which copies share.
    """
    actions, ranks = log.info.action_space, table_ranks(log)
    if rows and (whole := log.info.counted_rows):
        in_table = table_rows(log)
        ranks = in_table if rows == whole else np.unique(in_table, return_inverse=True)[1]
    rows = rows or log.steps
    if is_frozen(given):
        each: Any = from_frozen(given, rows, actions).take(ranks)
        words = f"The target draws each row's action from a distribution, read from {source}."
    elif named := given if isinstance(given, Mapping) else _named_columns(given, actions):
        columns = {key: _in_log_order(column, rows, ranks, log) for key, column in named.items()}
        each, words = _distributions(columns, log, source)
    else:
        _refuse_other_order(_frame_columns(given), actions)
        each, words = _distributions(_in_log_order(given, rows, ranks, log), log, source)
    return row_policy(ByRow(each, log, reads_step=reads_step), log, words)


def _in_log_order(values: Any, rows: int, ranks: IntArray, log: Log) -> Array:
    array = as_array(values)
    if array.shape[:1] != (rows,):
        found = f"{len(array):,} values" if array.ndim else f"only {values!r}"
        raise OpegymError(f"The target has {found} for {rows:,} rows. Give one for each row.")
    if array.ndim != 3 or isinstance(log.info.action_space, Box):
        return array[ranks]
    return array[ranks, :, positions(log, array.shape[2])]


def positions(log: Log, count: int) -> IntArray:
    """Return each row's place on the last axis of a target by (row, action, position)."""
    if count == 1:
        return np.zeros(log.steps, dtype=np.int64)
    if _find(log, "position") is not None:
        found = _column(log, "position")
    else:
        seen = as_frame(log.info.observation_space, log.observation, log.info.observation_name)
        found = np.asarray(seen.get("position", np.nan))
    if not np.isin(found, np.arange(count)).all():
        raise OpegymError(
            f"A target of shape (rows, actions, {count} positions) needs a column 'position' in the "
            f"log, with a whole number from 0 to {count - 1} in every row."
        )
    return found.astype(np.int64)


def _frame_columns(given: Any) -> list[Any]:
    if hasattr(given, "to_frame"):  # A Series would look these up among its keys.
        return []
    return list(getattr(given, "column_names", getattr(given, "columns", ())))


def _named_columns(given: Any, actions: Space) -> dict[Any, Any]:
    """Return a frame's columns by action or by slot, if that is what they are all named for."""
    names = _frame_columns(given)
    # pandas calls a lone column 0, which does not make it the chance of action 0.
    if not names or names == [0]:
        return {}
    known = {spell(key): key for spell in (plain_name, str) for key in keys_of(actions)}
    found = {known.get(str(name), known.get(plain_name(name))): given[name] for name in names}
    return found if None not in found and len(found) == len(names) else {}


def _side_by_side(columns: Sequence[Array]) -> Array:
    if len(columns) == 1:
        return columns[0]
    # Slots may hold different kinds of label, which one array of text would confuse.
    kinds = {column.dtype.kind for column in columns}
    is_mixed = len(kinds) > 1 and not kinds <= set("biuf")
    return np.column_stack([column.astype(object) if is_mixed else column for column in columns])


def _distributions(values: Any, log: Log, source: str) -> tuple[Any, str]:
    """Return those for an array or a dict of columns in the log's order, and how they were read."""
    actions = log.info.action_space
    for column in values.values() if isinstance(values, Mapping) else [values]:
        missing = np.asarray(np.any(pd.isna(column), axis=tuple(range(1, column.ndim))))
        if missing.any():
            others = f" (and {missing.sum() - 1:,} more)" if missing.sum() > 1 else ""
            where = first_in_table(log, missing)[1]
            raise OpegymError(f"The target has no value in {where}{others}. Every row needs one.")
    if isinstance(values, Mapping):
        key = next(iter(values), None)
        if len(values) == 1 and key in _LOGGED_KEYS:
            if are_values(actions, [key]):
                raise two_readings(
                    (f"the chance of the action {key!r}", "give a column for each action"),
                    ("the chance of the logged action", f"use the other key of {_LOGGED_KEYS}"),
                )
            words = f"The target's {key} of the logged action on each row is read from {source}."
            return _of_logged_action(values[key], log), words
        if not isinstance(actions, Box) and not by_slot(values, actions):
            return _chances(list(values), _side_by_side(list(values.values())), log, source)
        values = _side_by_side(by_slot(values, actions) or list(values.values()))
    if isinstance(actions, Finite) and values.shape[1:] == actions.counts != (1,):
        return _chances(list(actions.labels), values, log, source)
    try:
        each = from_array(values, actions)
    except OpegymError as error:
        if values.size != log.steps or values.dtype.kind != "f" or abs(values - 0.5).max() > 0.5:
            raise
        raise _unclear_chances(actions, error) from error
    return each, f"What the target does on each row is read from {source}."


def _unclear_chances(actions: Space, error: OpegymError) -> OpegymError:
    advice = "For probabilities, give a column for each action."
    if isinstance(actions, Finite) and len(actions.labels) == 2:
        last = actions.labels[-1]
        advice = f"If they are the chance of {last!r}, give {{{last!r}: column}}."
    return OpegymError(
        "These numbers from 0 to 1 are not actions, and do not say which action they are the "
        f"probability of. {advice} If they are the chance of the logged action, give "
        f"{{'probability': column}}. As actions: {error}"
    )


def _chances(keys: list[Any], columns: Array, log: Log, source: str) -> tuple[Choices, str]:
    """Return the choices for the probabilities of some actions. Of two, one is enough."""
    actions = log.info.action_space
    chosen = encode_actions(as_array(keys), actions)
    given = numbers("The target's probabilities", columns).reshape(log.steps, -1)
    if given.shape[1] != len(keys):
        raise OpegymError(f"Expected one column for each of {listing(keys)}; found {given.shape}.")
    words = f"The target's probabilities of {listing(keys, 6)} on each row are read from {source}."
    if actions.counts == (2,) and len(keys) == 1:
        words += " The other action takes the rest."
        chosen, given = np.concatenate([chosen, 1 - chosen]), np.hstack([given, 1 - given])
    sums = given.sum(axis=1)
    if (wrong := (given.min(axis=1) < -SUM_TOLERANCE) | (abs(sums - 1) > SUM_TOLERANCE)).any():
        row, where = first_in_table(log, wrong)
        raise OpegymError(
            f"The target's probabilities must be from 0 to 1, and must sum to 1 in each row; "
            f"{where} has {listing(given[row].tolist(), 6)}, which sums to {sums[row]:.6g}."
        )
    np.maximum(given, 0, out=given)
    given /= given.sum(axis=1, keepdims=True)
    order = np.lexsort(chosen.reshape(len(chosen), -1).T[::-1])
    if (np.diff(order) < 0).any():
        given = given[:, order]
    return Choices.among(chosen[order], given), words


def _of_logged_action(values: Array, log: Log) -> OfLoggedAction:
    continuous = isinstance(log.info.action_space, Box)
    what = "density" if continuous else "probability"
    given = numbers(f"The target's {what} of the logged action", values)
    if given.shape != (log.steps,):
        raise OpegymError(f"Expected one {what} for each row; found shape {given.shape}.")
    if (wrong := (given < 0) | (given > (np.inf if continuous else 1 + SUM_TOLERANCE))).any():
        row, where = first_in_table(log, wrong)
        raise OpegymError(f"Expected a {what}; found {given[row]:g} in {where}.")
    return OfLoggedAction(log.action, given)

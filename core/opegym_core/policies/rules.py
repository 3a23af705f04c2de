"""A user's function as a target: one of a single observation, or else a rule over the whole table."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame
from opegym_core.data.lazy import pd
from opegym_core.data.log import Log
from opegym_core.data.spaces import Box, Product
from opegym_core.errors import OpegymError, warn
from opegym_core.policies.base import BasePolicy, Situations
from opegym_core.policies.columns import by_row
from opegym_core.policies.densities import is_frozen
from opegym_core.policies.functions import CALLS_COMPARED, RandomFunctionError, function_policy
from opegym_core.policies.replay import table_ranks
from opegym_core.policies.row_arrays import in_table_order

Function = Callable[[Any], Any]

# Enough rows to reach most of a function's branches, and few enough to cost nothing.
_ROWS_TRIED = 16
# Distributions are slow to freeze, and their parameters show a difference on almost any row.
_DISTRIBUTIONS_COMPARED = 4
_TWO_READINGS = (
    "The policy function works both on one observation and on the whole table, and the answers "
    "differ, as they do if it takes a column's mean."
)


def from_function(function: Function, log: Log) -> tuple[BasePolicy, bool]:
    """Return the policy, and whether the function is a rule over the table. That is tried second."""
    observations, actions = log.info.observation_space, log.info.action_space
    rows = np.unique(np.linspace(0, log.steps - 1, _ROWS_TRIED).astype(np.int64))
    seen = observations.decode(log.observation[rows])
    # A user's function may fail in any way on input that it was not written for.
    try:
        with np.errstate(all="ignore"):  # A rule may divide by one number's spread.
            example = function(observations.unstack(seen)[0])
            policy = function_policy(function, observations, actions, example)
            situations = Situations(seen, log.step[rows], policy.initial_memory(len(rows)), actions)
            policy.draw_actions(situations, np.random.default_rng(0))  # Only a failure matters.
    except RandomFunctionError:
        raise
    except Exception as error:
        return _as_a_rule(function, log, error), True
    if (alone := _answers_if_comparing(function, log)) is None:
        return policy, False
    if _same(alone, alone[:1]).all():
        problem = OpegymError("It gives every observation the same answer")
        return _as_a_rule(function, log, problem), True
    # Functions for probabilities and doses were released as those of one observation, and stay so.
    is_row = isinstance(example, Mapping) or np.shape(example) == (math.prod(actions.counts or ()),)
    if not isinstance(actions, Box) and not is_row:
        raise OpegymError(
            f"{_TWO_READINGS} For the whole table, give its result, function(df). For one row at a "
            "time, give df.apply(function, axis=1)."
        )
    warn(
        f"{_TWO_READINGS} It is read as a function of one observation. For the whole table, give "
        "its result, function(df)."
    )
    return policy, False


def _as_a_rule(function: Function, log: Log, alone: Exception) -> BasePolicy:
    try:
        return from_rule(function, log)
    except Exception as error:
        raise OpegymError(
            "The policy function works neither on one observation nor on the whole table. "
            f"On one observation: {_in_words(alone)} On a data frame of the observation and the "
            f"other columns, without the action and the reward: {_in_words(error)}"
        ) from alone


def _in_words(error: Exception) -> str:
    words = str(error) if isinstance(error, OpegymError) else f"{type(error).__name__}: {error}"
    return f"{words.rstrip('.')}."


def from_rule(rule: Function, log: Log) -> BasePolicy:
    """Return the policy for the result of a call on the log's data frame."""
    result, reads_step = _called(rule, log)
    if isinstance(result, Mapping):
        result = {key: _in_frame_order(column) for key, column in result.items()}
    source = "the result of the rule, which was called once on the whole table"
    policy = in_table_order(_in_frame_order(result), log, source, sees_action=False)
    if (rows := by_row(policy)) is not None:
        rows.reads_step = reads_step
    return policy


def _called(rule: Function, log: Log) -> tuple[Any, bool]:
    """Return the rule's result, and whether it needed the step.

    It gets the masks and the step only if it fails without them, since it may read every column.
    """
    columns = _visible_columns(log)
    with suppress(Exception):
        return rule(_in_table_order(columns, log)), False
    for role, rows in (("action_mask", log.action_mask), ("step", log.step)):
        given = {name: x.to_pandas() for name, x in log.columns_of(role).items()}
        if rows is not None:
            given.setdefault(role, rows if rows.ndim == 1 else list(rows))
        columns = columns.assign(**{name: x for name, x in given.items() if name not in columns})
        if given and role != "step":
            with suppress(Exception):
                return rule(_in_table_order(columns, log)), False
    return rule(_in_table_order(columns, log)), True


def _in_frame_order(result: Any) -> Any:
    """Return the rows by their index, since a rule that sorts or groups changes their order."""
    if not hasattr(result, "sort_index"):
        return result
    ordered = result.set_axis(result.index.get_level_values(-1)).sort_index()
    return ordered if np.array_equal(ordered.index, np.arange(len(ordered))) else result


def _visible_columns(log: Log) -> Any:
    """Return what a target may know: the observation and the other columns."""
    space, frames = log.info.observation_space, [pd.DataFrame(index=range(log.steps))]
    name = log.info.observation_name
    if space != spaces.CONSTANT or name != "observation":
        frames.append(as_frame(space, log.observation, name))
    if log.extras is not None:
        frames.append(log.extras.to_pandas(ignore_metadata=True))
    return pd.concat(frames, axis=1)


def _in_table_order(frame: Any, log: Log) -> Any:
    return frame.iloc[np.argsort(table_ranks(log))].reset_index(drop=True)


def _answers_if_comparing(function: Function, log: Log) -> Array | None:
    """Return its answers for single observations, if in a frame they depend on the other rows.

    A NumPy number has a mean, so `df["x"] > df["x"].mean()` runs on one row and is never true.
    """
    space = log.info.observation_space
    has_columns = isinstance(space, Product) and space.form == "dict"
    # The mean of a vector means something, so a function of one is taken at its word.
    if not has_columns and (space.width > 1 or log.info.environment is not None):
        return None
    rows = np.unique(np.linspace(0, log.steps - 1, CALLS_COMPARED).astype(np.int64))
    observation = log.observation[rows]
    frame = as_frame(space, observation, log.info.observation_name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _compared(function, frame, space.unstack(space.decode(observation)))
    except Exception:  # Most functions of one observation fail on a frame, in any way.
        return None


def _compared(function: Function, frame: Any, values: list[Any]) -> Array | None:
    first, second = function(frame.copy()), function(frame.copy())
    together, again = _by_row(first, len(frame)), _by_row(second, len(frame))
    if together is None or again is None or not _same(together, again).all():
        return None  # A random function differs from itself too.
    if is_frozen(first):
        together, values = together[:_DISTRIBUTIONS_COMPARED], values[:_DISTRIBUTIONS_COMPARED]
    alone = np.array([_flat(function(value)) for value in values])
    if alone.shape != together.shape or (agree := _same(alone, together).all(axis=1)).all():
        return None
    # Python and pandas also differ on a single row, as in True + True.
    row = int(agree.argmin())
    if _same(_flat(function(frame.iloc[[row]])), together[row]).all():
        return None
    return alone


def _parts(result: Any) -> list[Array]:
    if is_frozen(result):
        return [np.asarray(part) for part in (*result.args, *result.kwds.values())]
    if isinstance(result, Mapping | tuple):
        parts = result.values() if isinstance(result, Mapping) else result
        return [np.asarray(part) for part in parts]
    return [np.asarray(result)]


def _flat(result: Any) -> Array:
    return np.concatenate([part.ravel() for part in _parts(result)])


def _by_row(result: Any, rows: int) -> Array | None:
    """Return a rule's result by (row, entry), or None if no part of it has a value for each row."""
    parts = _parts(result)
    if not any(part.shape[:1] == (rows,) for part in parts):
        return None
    return np.hstack(
        [
            part.reshape(rows, -1)
            if part.shape[:1] == (rows,)
            else np.tile(part.ravel(), (rows, 1))
            for part in parts
        ]
    )


def _same(a: Array, b: Array) -> Array:
    """Return which entries are equal as numbers, or else as text."""
    try:
        return np.asarray(np.isclose(a.astype(np.float64), b.astype(np.float64), equal_nan=True))
    except (TypeError, ValueError):
        return np.asarray(a.astype(str) == b.astype(str))

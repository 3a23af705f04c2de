"""A user's function as a target: one of a single observation, or else a rule over the whole table."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame, find_column, named_columns, to_frame
from opegym_core.data.lazy import pa, pd
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Box, Product
from opegym_core.errors import OpegymError
from opegym_core.policies.base import BasePolicy, Situations, described
from opegym_core.policies.choices import ChoicePolicy, FixedDosePolicy
from opegym_core.policies.classifier import as_given, flag_reader, restored, text_labels
from opegym_core.policies.densities import is_frozen
from opegym_core.policies.entries import from_array
from opegym_core.policies.expressions import Expression
from opegym_core.policies.functions import CALLS_COMPARED, RandomFunctionError, function_policy
from opegym_core.policies.readings import two_readings
from opegym_core.policies.replay import table_ranks
from opegym_core.policies.row_forms import in_table_order
from opegym_core.policies.shift import Shift

Function = Callable[[Any], Any]

_RULE = "The target is the rule {!r}."
# Enough rows to reach most of a function's branches, and few enough to cost nothing.
_ROWS_TRIED = 16
# Distributions are slow to freeze, and their parameters show a difference on almost any row.
_DISTRIBUTIONS_COMPARED = 4


def from_function(function: Function, log: Log) -> BasePolicy:
    """Return the policy for a function of one observation, or else for a rule over the table."""
    if isinstance(function, Expression):
        return _from_expression(function, log)
    observations, actions = log.info.observation_space, log.info.action_space
    function = partial(_composed, function, flag_reader(observations))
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
        return _as_a_rule(function, log, error)
    if (alone := _answers_if_differing(function, log)) is None:
        return policy
    if _same(alone, alone[:1]).all():
        return _as_a_rule(function, log, OpegymError("It gives every observation the same answer"))
    raise two_readings(
        ("a rule over the whole table", "give its result, function(df)"),
        (
            "a function of one observation",
            "give df.apply(function, axis=1), or let it take float() of a number that it reads",
        ),
    )


def _composed(outer: Function, inner: Function, given: Any) -> Any:
    return outer(inner(given))


def _from_expression(rule: Expression, log: Log) -> BasePolicy:
    """Return the policy for a rule's text. One that reads only the observation has an answer for any."""
    space, name, actions = (
        log.info.observation_space,
        log.info.observation_name,
        log.info.action_space,
    )
    policy = from_rule(partial(rule, is_whole=True), log)
    seen = [x for x, _ in named_columns(space, name) if x not in log.columns_of("given")]
    if all(find_column(seen, column) for column in rule.names):
        return of_observation(rule, space, actions, name)
    return described(policy, _RULE.format(rule.text))


def of_observation(
    rule: Expression, space: spaces.Space, actions: spaces.Space, name: str
) -> BasePolicy:
    """Return the policy that applies a rule's text to the observation's columns alone."""

    def choices(situations: Situations) -> Any:
        return from_array(
            rule(labelled(space, space.encode(situations.observation), name)), actions
        )

    kind = FixedDosePolicy if isinstance(actions, Box) else ChoicePolicy
    return kind(choices, actions, _RULE.format(rule.text))


def as_shift(rule: Expression, info: LogInfo) -> Shift:
    """Return the shift for a rule's text that names the logged action, and the observation."""
    space, actions = info.observation_space, info.action_space

    def columns(seen: Array, taken: Array) -> Any:
        frame = labelled(space, seen, info.observation_name)
        return frame.join(labelled(actions, taken, info.action_name), lsuffix=" observed")

    def change(action: Any, observation: Any) -> Any:
        if is_one := np.ndim(action) == len(getattr(actions, "shape", ())):
            action, observation = actions.stack([action]), space.stack([observation])
        new = rule(columns(space.encode(observation), actions.encode(action)))
        new = new.reshape(np.shape(action))
        return new[0] if is_one else new

    # Rows that show every text label find a misspelt one.
    labels = [
        getattr(x, "labels", ()) for each in (space, actions) for _, x in named_columns(each, "")
    ]
    counts = [len(x) if isinstance(x, tuple) and x else 1 for x in labels]
    rows = np.arange(max(counts))[:, None] % counts
    rule(columns(rows[:, :-1], rows[:, -1:]), is_whole=True)
    return Shift(change)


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
    source = "the result of the rule, which was called once on the whole table"
    return in_table_order(_in_frame_order(result), log, source, reads_step)


def _called(rule: Function, log: Log) -> tuple[Any, bool]:
    """Return the rule's result, and whether it needed the step.

    It gets the masks and the step only if it fails without them, since it may read every column.
    """
    order, columns = np.argsort(table_ranks(log)), pd.DataFrame(index=range(log.steps))
    if log.info.observation_space != spaces.CONSTANT or log.info.observation_name != "observation":
        columns = _observations(log, np.arange(log.steps))
    columns = pd.concat([columns, other_columns(log)], axis=1)
    with suppress(Exception):
        return rule(columns.iloc[order].reset_index(drop=True)), False
    for role, rows in (("action_mask", log.action_mask), ("step", log.step)):
        given = dict(to_frame(pa.table(log.columns_of(role))))
        if rows is not None:
            given.setdefault(role, rows if rows.ndim == 1 else list(rows))
        columns = columns.assign(**{name: x for name, x in given.items() if name not in columns})
        if given and role != "step":
            with suppress(Exception):
                return rule(columns.iloc[order].reset_index(drop=True)), False
    return rule(columns.iloc[order].reset_index(drop=True)), True


def _observations(log: Log, rows: Array) -> Any:
    """Return some rows' observations as the columns of the user's table."""
    space, name = log.info.observation_space, log.info.observation_name
    return as_in_table(labelled(space, log.observation[rows], name), log, rows)


def other_columns(log: Log) -> Any:
    """Return the columns that have no role, as the user's table had them."""
    if log.extras is None:
        return pd.DataFrame(index=range(log.steps))
    return as_in_table(to_frame(log.extras), log, np.arange(log.steps))


def labelled(space: spaces.Space, rows: Array, name: str) -> Any:
    """Return rows as a column for each label or number, with a table's own gaps and flags."""
    given = {column: as_given(labels) for column, labels in text_labels(space, name).items()}
    return restored(as_frame(space, rows, name), given).infer_objects()


def as_in_table(frame: Any, log: Log, rows: Array) -> Any:
    """Return a frame of some rows with the user's own types, such as ordered categories."""
    own = {name: column for name, column in log.columns_of("given").items() if name in frame}
    for name, column in to_frame(pa.table(own).take(rows)).items() if own else ():
        # Of logs that were joined, only some may have needed to keep the column.
        is_absent = column.isna() & frame[name].notna()
        frame[name] = (
            column.astype(object).mask(is_absent, frame[name]) if is_absent.any() else column
        )
    return frame


def _in_frame_order(result: Any) -> Any:
    """Return the rows by their index, since a rule that sorts or groups changes their order."""
    if isinstance(result, Mapping):
        return {key: _in_frame_order(column) for key, column in result.items()}
    if not hasattr(result, "sort_index"):
        return result
    ordered = result.set_axis(result.index.get_level_values(-1)).sort_index()
    return ordered if np.array_equal(ordered.index, np.arange(len(ordered))) else result


def _answers_if_differing(function: Function, log: Log) -> Array | None:
    """Return its answers for single observations, if it also works on a frame and differs there.

    A NumPy number has a mean, so `df["x"] > df["x"].mean()` runs on one row and is never true.
    """
    space = log.info.observation_space
    has_columns = isinstance(space, Product) and space.form == "dict"
    # The mean of a vector means something, so a function of one is taken at its word.
    if not has_columns and (space.width > 1 or log.info.environment is not None):
        return None
    rows = np.unique(np.linspace(0, log.steps - 1, CALLS_COMPARED).astype(np.int64))
    try:
        with warnings.catch_warnings(action="ignore"):
            return _compared(function, log, rows)
    except Exception:  # Most functions of one observation fail on a frame, in any way.
        return None


def _compared(function: Function, log: Log, rows: Array) -> Array | None:
    space = log.info.observation_space
    first, second = function(_observations(log, rows)), function(_observations(log, rows))
    if not any(part.shape[:1] == (len(rows),) for part in _parts(first)):
        return None
    together = _by_row(first, len(rows))
    if not _same(together, _by_row(second, len(rows))).all():
        return None  # A random function differs from itself too.
    is_constant = _same(together, together[:1]).all()
    if is_frozen(first):
        together, rows = together[:_DISTRIBUTIONS_COMPARED], rows[:_DISTRIBUTIONS_COMPARED]
    alone = np.vstack(
        [_by_row(function(x), 1) for x in space.unstack(space.decode(log.observation[rows]))]
    )
    if alone.shape != together.shape or (agree := _same(alone, together).all(axis=1)).all():
        return None
    if is_constant and not _same(alone, alone[:1]).all():
        return None  # It looks for a label, such as "(missing)", that a frame does not show.
    # Python and pandas also differ on a single row, as in True + True.
    row = int(agree.argmin())
    single = as_frame(space, log.observation[rows[[row]]], log.info.observation_name)
    single = as_in_table(single, log, rows[[row]])
    return None if _same(_by_row(function(single), 1), together[row]).all() else alone


def _parts(result: Any) -> list[Array]:
    if is_frozen(result):
        return [np.asarray(part) for part in (*result.args, *result.kwds.values())]
    if isinstance(result, Mapping | tuple):
        parts = result.values() if isinstance(result, Mapping) else result
        return [np.asarray(part) for part in parts]
    return [np.asarray(result)]


def _by_row(result: Any, rows: int) -> Array:
    """Return a result by (row, entry). A part without a value for each row is repeated."""
    parts = (x if x.shape[:1] == (rows,) else np.tile(x.ravel(), rows) for x in _parts(result))
    return np.hstack([part.reshape(rows, -1) for part in parts])


def _same(a: Array, b: Array) -> Array:
    """Return which entries are equal as numbers, or else as text."""
    try:
        return np.asarray(np.isclose(a.astype(np.float64), b.astype(np.float64), equal_nan=True))
    except (TypeError, ValueError):
        return np.asarray(a.astype(str) == b.astype(str))

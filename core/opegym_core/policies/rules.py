"""A user's function as a target: one of a single observation, or else a rule over the whole table."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opegym_core.data import spaces
from opegym_core.data.columns import as_frame
from opegym_core.data.log import Log
from opegym_core.data.spaces import Box
from opegym_core.errors import OpegymError, warn
from opegym_core.policies.across_rows import compares_rows
from opegym_core.policies.base import BasePolicy, Situations
from opegym_core.policies.continuous import continuous_form
from opegym_core.policies.densities import is_frozen
from opegym_core.policies.dose_functions import DistributionFunction
from opegym_core.policies.functions import FunctionPolicy
from opegym_core.policies.row_arrays import in_table_order
from opegym_core.policies.row_order import table_ranks

# Enough rows to reach most of a function's branches, and few enough to cost nothing.
_ROWS_TRIED = 16
_TWO_READINGS = (
    "The policy function works both on one observation and on the whole table, and the answers "
    "differ, as they do if it takes a column's mean."
)


class Function(NamedTuple):
    """How a user's function was read."""

    policy: BasePolicy
    is_rule_of_the_table: bool


def from_function(given: object, log: Log) -> BasePolicy | None:
    """Return the policy for a plain function."""
    function = read_function(given, log)
    return None if function is None else function.policy


def read_function(given: object, log: Log) -> Function | None:
    """Try a plain function on single observations first, and then on the table."""
    is_model = hasattr(given, "fit") and hasattr(given, "predict")
    if not callable(given) or isinstance(given, type | BasePolicy) or is_model or is_frozen(given):
        return None
    if not log.steps:
        return None
    # A user's function may fail in any way on input that it was not written for.
    try:
        with np.errstate(all="ignore"):  # A rule may divide by one number's spread.
            policy = _of_one_observation(given, log)
    except Exception as error:
        return _as_a_rule(given, log, error)
    if (alone := compares_rows(given, log)) is None:
        return Function(policy, is_rule_of_the_table=False)
    if alone.always_the_same:
        return _as_a_rule(given, log, OpegymError("It gives every observation the same answer"))
    if _is_label(alone.example, log):
        raise OpegymError(
            f"{_TWO_READINGS} For the whole table, give its result, function(df). For one row at a "
            "time, give df.apply(function, axis=1)."
        )
    warn(
        f"{_TWO_READINGS} It is read as a function of one observation. For the whole table, give "
        "its result, function(df)."
    )
    return Function(policy, is_rule_of_the_table=False)


def _is_label(result: Any, log: Log) -> bool:
    """Functions for probabilities and doses were released as those of one observation, and stay so."""
    actions = log.info.action_space
    if isinstance(actions, Box) or isinstance(result, Mapping):
        return False
    return bool(np.shape(result) != (math.prod(actions.counts or ()),))


def _as_a_rule(rule: Callable[[Any], Any], log: Log, alone: Exception) -> Function:
    try:
        return Function(of_the_table(rule, log), is_rule_of_the_table=True)
    except Exception as error:
        raise OpegymError(
            "The policy function works neither on one observation nor on the whole table. "
            f"On one observation: {_in_words(alone)} On a data frame of the observation and the "
            f"other columns, without the action and the reward: {_in_words(error)}"
        ) from alone


def _in_words(error: Exception) -> str:
    words = str(error) if isinstance(error, OpegymError) else f"{type(error).__name__}: {error}"
    return f"{words.rstrip('.')}."


def _of_one_observation(function: Callable[[Any], Any], log: Log) -> BasePolicy:
    observations, actions = log.info.observation_space, log.info.action_space
    rows = np.unique(np.linspace(0, log.steps - 1, _ROWS_TRIED).astype(np.int64))
    seen = observations.decode(log.observation[rows])
    policy: BasePolicy
    if not isinstance(actions, Box):
        policy = FunctionPolicy(function, observations, actions)
    elif is_frozen(function(observations.unstack(seen)[0])):
        policy = DistributionFunction(function, observations, actions)
    else:
        policy = continuous_form(function, observations, actions)
    situations = Situations(seen, log.step[rows], policy.initial_memory(len(rows)), actions)
    policy.draw_actions(situations, np.random.default_rng(0))  # Only a failure matters.
    return policy


def of_the_table(rule: Callable[[Any], Any], log: Log) -> BasePolicy:
    result = rule(_visible_columns(log))
    if isinstance(result, Mapping):
        result = {key: _in_frame_order(column) for key, column in result.items()}
    source = "the result of the rule, which was called once on the whole table"
    return in_table_order(_in_frame_order(result), log, source, sees_action=False)


def _in_frame_order(result: Any) -> Any:
    """A rule that sorts or groups returns its rows in another order, but with their index."""
    if not hasattr(result, "sort_index"):
        return result
    ordered = result.set_axis(result.index.get_level_values(-1)).sort_index()
    return ordered if np.array_equal(ordered.index, np.arange(len(ordered))) else result


def _visible_columns(log: Log) -> Any:
    """Return what a target may know, in the order of the user's table."""
    import pandas as pd

    space, frames = log.info.observation_space, [pd.DataFrame(index=range(log.steps))]
    name = log.info.observation_name
    if space != spaces.CONSTANT or name != "observation":
        frames.append(as_frame(space, log.observation, name))
    if log.extras is not None:
        frames.append(log.extras.to_pandas(ignore_metadata=True))
    return pd.concat(frames, axis=1).iloc[np.argsort(table_ranks(log))].reset_index(drop=True)

"""Whatever a user gives as a policy. A data frame is read as a policy's file would be."""

import math
from functools import partial
from typing import Any

import numpy as np

from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import are_values
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.columns import by_row
from opegym_core.policies.entries import as_array
from opegym_core.policies.forms import from_form, text_readings
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.readings import Reading, act_alike, only_reading
from opegym_core.policies.replay import replay
from opegym_core.policies.row_forms import column_readings, row_readings, rows_expected


def as_policy(
    given: Any,
    observations: Space,
    actions: Space,
    names: tuple[str, str] = ("observation", "action"),
) -> BasePolicy:
    """Return the policy for a data frame, a Series, or for any of the forms that `from_form` takes.

    `names` are the log's own names for its observation and its action.
    """
    if isinstance(given, LearnedPolicy):
        return given._used_on(Schema(observations, actions, *names))
    if isinstance(given, type):
        raise OpegymError(f"Expected a policy; found the class {given.__name__}. Call it first.")
    if hasattr(given, "to_frame"):  # Only pandas' Series has an index.
        given = dict(given.items()) if hasattr(given, "items") else list(given)
    elif hasattr(given, "__arrow_c_stream__") and spaces.is_finite(actions):
        from opegym_core.files.reading.policies import from_frame  # Loads pandas.

        given = from_frame(given, observations, actions, names)
    return from_form(given, observations, actions, names[0])


def from_columns(given: object, log: Log) -> BasePolicy | None:
    """Return the policy for names of the log's columns, or None if the input is another form."""
    if not (readings := column_readings(given, log)):
        return None
    readings += row_readings(given, log) + _by_label(given, log)
    policy = _only_on(log, readings)
    return policy if (rows := by_row(policy)) and rows.columns else None


def from_row_arrays(given: Any, log: Log) -> BasePolicy | None:
    """Return the policy for values by row, or None if the input is another form."""
    if not (readings := row_readings(given, log)):
        return None
    if _may_be_by_label(given, log):
        readings += _by_label(given, log)
    policy = _only_on(log, readings)
    return policy if by_row(policy) else None


def _may_be_by_label(given: Any, log: Log) -> bool:
    """Return False where a shape rules out a table, so that it need not be read as one."""
    observations, actions = log.info.observation_space, log.info.action_space
    rows = rows_expected(given, log)
    has_keys = hasattr(given, "sort_index") and given.index.is_unique
    if has_keys and (len(given) != rows or are_values(observations, given.index)):
        return True
    counts = observations.counts or ()
    sizes = (*counts, math.prod(counts), math.prod(actions.counts or ()), actions.width)
    is_by_step = isinstance(given, list | tuple | np.ndarray) and as_array(given[:1]).ndim > 2
    return rows in sizes or is_by_step


def _by_label(given: object, log: Log) -> list[Reading]:
    """Return the readings as the forms that need no log."""
    if isinstance(given, str):
        return text_readings(given, log.info.action_space)
    spelling = "give {action: probability}, or {observation: {action: probability}, ...}"
    return [Reading("what to do by label", spelling, partial(_covering, given, log))]


def _covering(given: object, log: Log) -> BasePolicy:
    """Return the policy by label, or raise if it has no answer on some row."""
    info = log.info
    names = (info.observation_name, info.action_name)
    policy = as_policy(given, info.observation_space, info.action_space, names)
    for rows, situations in replay(policy, log):
        policy.action_probability(situations, log.action[rows])
    return policy


def _only_on(log: Log, readings: list[Reading]) -> BasePolicy:
    def agree(one: BasePolicy, other: BasePolicy) -> bool:
        return act_alike(one, other, (seen for _, seen in replay(one, log, dense=True)))

    policy: BasePolicy = only_reading(readings, agree)
    return policy

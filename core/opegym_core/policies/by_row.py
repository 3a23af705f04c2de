"""A target's actions or probabilities for each row of a log, however they were obtained.

Values come in the log's order. `source` names them in descriptions, as in "the column 'advice'".
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import SUM_TOLERANCE, Array, FloatArray, numbers
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.data.spaces import Box, Finite, Product
from opegym_core.errors import OpegymError, listing
from opegym_core.policies.actions import (
    AS_A_DOSE,
    encode_actions,
    encode_slots,
    is_distribution,
    is_slate,
    miscounted,
    refuse_short_slate,
)
from opegym_core.policies.base import BasePolicy, Policy, described
from opegym_core.policies.choices import Choices
from opegym_core.policies.columns import ColumnActions, ColumnChoices, LoggedProbability
from opegym_core.policies.row_order import first_in_table
from opegym_core.policies.tables import by_observation

#: The keys that mark values as the target's probability of the logged action.
LOGGED_KEYS = ("probability", "density")


def from_values(values: Array, log: Log, source: str, sees_action: bool = True) -> BasePolicy:
    """Read a column of actions, or a matrix with a column for each action or each slot.

    Values that were made without the logged action (not `sees_action`) are not its probability.
    """
    _refuse_missing(values, log)
    actions = log.info.action_space
    if isinstance(actions, Box):
        return _doses(values, log, source)
    if values.ndim == 2 and is_slate(actions) and values.shape[1] == actions.width:
        return _certain(encode_slots(list(values.T), actions), log, source)
    if values.ndim == 2 and values.shape[1] == spaces.size(actions):
        every = spaces.from_index(actions, np.arange(values.shape[1]))
        return _by_chance(every, numbers("The target's probabilities", values), log, source)
    if values.size != log.steps:
        if is_distribution(values[0]):
            raise miscounted(values.shape[1], actions)
        raise OpegymError(
            "Expected one action for each row, or a column for each action or slot "
            f"({actions}); found shape {values.shape}."
        )
    column = values.reshape(log.steps)
    try:
        return _certain(encode_actions(column, actions), log, source)
    except OpegymError:
        if column.dtype.kind != "f" or not ((column >= 0) & (column <= 1)).all():
            raise
    if sees_action and actions.counts != (2,):
        return _logged_probability(column, log, source)
    raise _unclear_probabilities(log, sees_action)


def from_named(columns: Mapping[Any, Array], log: Log, source: str) -> BasePolicy:
    """Read columns by slot, or probabilities by action. Of two actions, one may be left out."""
    actions = log.info.action_space
    refuse_short_slate(columns, actions)
    for column in columns.values():
        _refuse_missing(column, log)
    if is_slate(actions) and actions.names and set(columns) == set(actions.names):
        slots = [columns[name] for name in actions.names]
        return _certain(encode_slots(slots, actions), log, source)
    if is_logged_probability(columns, log):
        return _logged_probability(next(iter(columns.values())), log, source)
    if isinstance(actions, Box):
        return _doses(np.column_stack(list(columns.values())), log, source)
    chosen = encode_actions(list(columns), actions)
    chances = np.column_stack(
        [numbers(f"The probabilities of {key!r}", column) for key, column in columns.items()]
    )
    if isinstance(actions, Finite) and len(actions.labels) == 2 and len(columns) == 1:
        source += f" for {actions.labels[chosen[0]]!r}, and the other action takes the rest"
        chosen, chances = np.append(chosen, 1 - chosen), np.hstack([chances, 1 - chances])
    order = np.lexsort(chosen.reshape(len(chosen), -1).T[::-1])
    return _by_chance(chosen[order], chances[:, order], log, source)


def is_logged_probability(given: Mapping[Any, Any], log: Log) -> bool:
    """Return whether this is {"probability": ...}, and no action has that name."""
    labels = getattr(log.info.action_space, "labels", ())
    return len(given) == 1 and all(key in LOGGED_KEYS and key not in labels for key in given)


def _refuse_missing(values: Array, log: Log) -> None:
    import pandas as pd

    missing = np.asarray(pd.isna(values).any(axis=tuple(range(1, values.ndim))))
    if missing.any():
        others = f" (and {missing.sum() - 1:,} more)" if missing.sum() > 1 else ""
        where = first_in_table(log, missing)[1]
        raise OpegymError(f"The target has no value in {where}{others}. Every row needs one.")


def _unclear_probabilities(log: Log, sees_action: bool) -> OpegymError:
    actions = log.info.action_space
    last = getattr(actions, "labels", ["action"])[-1]
    if actions.counts != (2,):
        advice = "For probabilities, give a column for each action."
    else:
        advice = f"If they are the chance of {last!r}, give {{{last!r}: column}}."
    if sees_action:
        advice += " If they are the chance of the logged action, give {'probability': column}."
    if isinstance(actions, Finite) and type(last) is int and len(actions.labels) > 2:
        advice += f" {AS_A_DOSE}"
    return OpegymError(
        f"These numbers from 0 to 1 are not actions ({actions}), and do not say which action they "
        f"are the probability of. {advice}"
    )


def _doses(values: Array, log: Log, source: str) -> BasePolicy:
    doses = numbers("The target's actions", values.tolist() if values.dtype == object else values)
    actions = log.info.action_space
    if doses.size != log.steps * actions.width:
        raise OpegymError(f"Expected {actions} for each row; found shape {doses.shape}.")
    policy = ColumnActions(doses.reshape(log.steps, -1), log)
    return described(policy, f"The target's action on each row is read from {source}.")


def _logged_probability(values: Array, log: Log, source: str) -> BasePolicy:
    continuous = isinstance(log.info.action_space, Box)
    what = "density" if continuous else "probability"
    chances = numbers(f"The target's {what} of the logged action", values)
    if chances.shape != (log.steps,):
        raise OpegymError(f"Expected one {what} for each row; found shape {chances.shape}.")
    if (wrong := (chances < 0) | (chances > (np.inf if continuous else 1 + SUM_TOLERANCE))).any():
        row, where = first_in_table(log, wrong)
        raise OpegymError(f"Expected a {what}; found {chances[row]:g} in {where}.")
    words = f"The target's {what} of the logged action on each row is read from {source}."
    return described(LoggedProbability(chances, log), words)


def _certain(chosen: Array, log: Log, source: str) -> Policy:
    words = f"The target's action on each row is read from {source}."
    return described(_policy(Choices.certain(chosen), log), words)


def _by_chance(actions: Array, chances: FloatArray, log: Log, source: str) -> Policy:
    sums = chances.sum(axis=1)
    if (wrong := (chances.min(axis=1) < -SUM_TOLERANCE) | (abs(sums - 1) > SUM_TOLERANCE)).any():
        row, where = first_in_table(log, wrong)
        raise OpegymError(
            f"The target's probabilities must be from 0 to 1, and must sum to 1 in each row; "
            f"{where} has {listing(chances[row].tolist(), 6)}, which sums to {sums[row]:.6g}."
        )
    np.maximum(chances, 0, out=chances)
    chances /= chances.sum(axis=1, keepdims=True)
    words = f"The target's probabilities on each row are read from {source}."
    return described(_policy(Choices.among(actions, chances), log), words)


def _policy(choices: Choices, log: Log) -> Policy:
    return _as_table(choices, log) or ColumnChoices(choices, log)


def _as_table(choices: Choices, log: Log) -> Policy | None:
    """Return the rows as a table if each observation always has the same, so that models apply."""
    space, actions = log.info.observation_space, log.info.action_space
    if not spaces.is_finite(space) or spaces.size(space) > max(log.steps, 10_000):
        return None
    if isinstance(actions, Product) and not spaces.is_finite(actions):
        return None
    index = spaces.to_index(space, log.observation)
    example = np.full(spaces.size(space), -1)
    example[index] = np.arange(log.steps)
    # In pieces, since a user's matrix may be large, and the first piece usually settles it.
    for rows in np.array_split(np.arange(log.steps), 1 + choices.chances.size // 1_000_000):
        own, shared = choices.take(rows), choices.take(example[index[rows]])
        if (own.actions != shared.actions).any() or not np.allclose(own.chances, shared.chances):
            return None
    return by_observation(choices.take(example), space, actions, known=example >= 0)

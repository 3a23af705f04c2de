"""The forms in which users give a policy, and the `Policy` that each stands for."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from opegym_core.arrays import SUM_TOLERANCE, Array, IntArray, distributions, numbers
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import NotApplicableError, OpegymError, unknown
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy
from opegym_core.policies.classifier import ClassifierPolicy
from opegym_core.policies.continuous import continuous_form
from opegym_core.policies.tables import (
    ConstantPolicy,
    FunctionPolicy,
    StatePolicy,
    TablePolicy,
    by_label,
    place_of,
)

_FORMS = (
    "A policy may be an action to always take, a probability for each action, an action for each "
    "observation, a table of probabilities by observation and action, a dict, a function, a Policy, "
    "a classifier, a Stable-Baselines3 model or a name."
)


def from_form(given: object, observations: Space, actions: Space) -> BasePolicy:
    """Return the policy for an action, an array, a dict, a function, "uniform" or a `Policy`."""
    if isinstance(given, StatePolicy):
        raise OpegymError(
            "This policy acts on the hidden state, which a log does not show, so it cannot be "
            "a target. Give a policy that acts on observations."
        )
    if isinstance(given, type):
        raise OpegymError(f"Expected a policy; found the class {given.__name__}. Call it first.")
    if isinstance(given, str) and given != "uniform":
        labels = {str(label): label for label in getattr(actions, "labels", ())}
        if given not in labels:
            raise unknown("policy", given, ["uniform", *labels])
        return ConstantPolicy(by_label({labels[given]: 1}, actions))
    if isinstance(actions, Box):
        return continuous_form(given, observations, actions)
    if isinstance(given, ContinuousPolicy):
        raise OpegymError(f"The policy takes continuous actions, but the actions are {actions}.")
    if isinstance(given, TablePolicy) and given.observation_space.width != observations.width:
        raise OpegymError(
            f"The policy's observations are {given.observation_space}, but here they are "
            f"{observations}. Has a wrapper changed them?"
        )
    if isinstance(given, BasePolicy):
        return given
    if isinstance(given, str):
        return _uniform(actions)
    if hasattr(given, "fit") and hasattr(given, "predict"):
        return ClassifierPolicy(given, observations, actions)
    if isinstance(given, Mapping):
        return _keyed(given, observations, actions)
    if callable(given):
        return FunctionPolicy(given, observations, actions)
    if not hasattr(given, "__len__"):
        return _always(given, actions)
    try:
        return _array(given, observations, actions)
    except NotApplicableError:
        raise
    except OpegymError as error:
        raise OpegymError(f"{error} {_FORMS}") from error


def _described(policy: Policy, description: str) -> Policy:
    policy.description = description
    return policy


def _uniform(actions: Space) -> Policy:
    count = spaces.size(actions)
    policy = ConstantPolicy(np.full(count, 1 / count))
    if place_of("uniform", actions) is None:
        return policy
    return _described(
        policy,
        "The target 'uniform' is read as equal probabilities. For the action of that name, give "
        "{'uniform': 1}.",
    )


def _always(action: object, actions: Space) -> Policy:
    if place_of(action, actions) is None:
        raise OpegymError(f"{_FORMS} Found {action!r}, and the actions are {actions}.")
    return ConstantPolicy(by_label({action: 1}, actions))


def _array(given: Any, observations: Space, actions: Space) -> Policy:
    """Read numbers as probabilities if they can be, and otherwise as one action an observation."""
    table, count = numbers("The policy's table", given), spaces.size(actions)
    chosen = _actions_by_observation(table, observations, actions)
    if table.shape == (count,) and (chosen is None or _is_distribution(table)):
        policy = ConstantPolicy(distributions("The policy's probabilities", table))
        if chosen is None or count == 1:
            return policy
        return _described(
            policy,
            "The target is read as a probability for each action, whatever is observed. For one "
            "action for each observation, give a dict or a table of probabilities.",
        )
    if chosen is None:
        return TablePolicy(table, observations, count)
    certain = chosen[..., None] == np.arange(count)
    return _described(
        TablePolicy(certain, observations, count),
        "The target is read as one action for each observation.",
    )


def _actions_by_observation(table: Array, observations: Space, actions: Space) -> IntArray | None:
    """Return the actions' places, if the table has an action for each observation."""
    if table.shape != observations.counts or not isinstance(actions, spaces.Finite):
        return None
    try:
        return actions.encode(table).reshape(table.shape)
    except OpegymError:
        return None


def _is_distribution(values: Array) -> bool:
    return bool(len(values) and values.min() >= 0 and abs(values.sum() - 1) <= SUM_TOLERANCE)


def _keyed(table: Mapping[Any, Any], observations: Space, actions: Space) -> Policy:
    """Read {observation: {action: p}} or {observation: action}, or {action: p} where that is clear."""
    if not all(isinstance(value, Real) for value in table.values()):
        return _by_observation(table, observations, actions)
    text_actions = isinstance(actions, spaces.Finite) and isinstance(actions.labels[0], str)
    if text_actions or observations == spaces.CONSTANT or observations.counts is None:
        return ConstantPolicy(by_label(table, actions))
    keys_are_actions = _are_actions(table, actions)
    if not keys_are_actions or not _is_distribution(np.array(list(table.values()))):
        return _by_observation(table, observations, actions)
    if not _are_actions(table.values(), actions):
        return ConstantPolicy(by_label(table, actions))
    return _described(
        _by_observation(table, observations, actions),
        "The target is read as {observation: action}. For probabilities of actions, give a list.",
    )


def _are_actions(values: Iterable[object], actions: Space) -> bool:
    return all(place_of(value, actions) is not None for value in values)


def _by_observation(table: Mapping[Any, Any], observations: Space, actions: Space) -> Policy:
    def row(observation: Any) -> Any:
        parts = observation.values() if isinstance(observation, dict) else observation
        key = tuple(parts) if isinstance(observations, spaces.Product) else observation
        if key not in table and observations == spaces.CONSTANT:
            raise OpegymError(
                "The policy depends on the observation, but the log has no observation column. "
                "Name yours with observation= (--observation on the command line)."
            )
        if key not in table:
            raise OpegymError(f"The policy has no entry for the observation {key!r}.")
        return (
            table[key]
            if np.ndim(table[key]) or isinstance(table[key], Mapping)
            else {table[key]: 1}
        )

    spaces.table_shape(observations)
    return FunctionPolicy(row, observations, actions)

"""The forms in which users give a policy, and the `Policy` that each stands for."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, distributions, numbers
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import OpegymError, unknown
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy
from opegym_core.policies.classifier import ClassifierPolicy
from opegym_core.policies.tables import (
    ConstantPolicy,
    FunctionPolicy,
    StatePolicy,
    TablePolicy,
    by_label,
)


def from_form(given: object, observations: Space, actions: Space) -> BasePolicy:
    """Return the policy for a table, a dict by label, a function, "uniform" or a `Policy`."""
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
        return _continuous(given, observations, actions)
    if isinstance(given, ContinuousPolicy):
        raise OpegymError(f"The policy takes continuous actions, but the actions are {actions}.")
    if isinstance(given, BasePolicy):
        return given
    count = spaces.size(actions)
    if isinstance(given, str):
        return ConstantPolicy(np.full(count, 1 / count))
    if hasattr(given, "fit") and hasattr(given, "predict"):
        return ClassifierPolicy(given, observations, actions)
    if isinstance(given, Mapping):
        return _keyed(given, observations, actions)
    if callable(given):
        return FunctionPolicy(given, observations, actions)
    if not hasattr(given, "__len__"):
        raise OpegymError(
            "A policy must be a table, a dict, a function, a Policy, a Stable-Baselines3 model "
            f"or a name; found {given!r}."
        )
    table = numbers("The policy's table", given)
    if table.shape == (count,):
        return ConstantPolicy(distributions("The policy's probabilities", table))
    return TablePolicy(table, observations, count)


def _keyed(table: Mapping[Any, Any], observations: Space, actions: Space) -> Policy:
    """Read {observation: {action: p}} or {observation: action}, or {action: p} where that is clear."""
    chances = all(isinstance(value, Real) for value in table.values())
    text_actions = isinstance(actions, spaces.Finite) and isinstance(actions.labels[0], str)
    if chances and (text_actions or observations == spaces.CONSTANT or observations.counts is None):
        return ConstantPolicy(by_label(table, actions))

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


def _continuous(given: object, observations: Space, actions: Box) -> ContinuousPolicy:
    if isinstance(given, ContinuousPolicy):
        return given
    if isinstance(given, str):
        return _UniformOnBox(actions)
    if callable(given):
        return _ActionFunction(given, observations, actions)
    raise OpegymError(
        f"The actions are continuous ({actions}), so the policy must be a Stable-Baselines3 "
        f"model, a function that returns the action, or 'uniform'; found {type(given).__name__}."
    )


class _ActionFunction(ContinuousPolicy):
    deterministic = True

    def __init__(self, function: Callable[[Any], Any], observations: Space, actions: Box) -> None:
        self._function, self._observations, self._actions = function, observations, actions

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        chosen = [self._function(value) for value in self._observations.unstack(observation)]
        return np.asarray(
            self._actions.decode(self._actions.encode(numbers("The policy's actions", chosen)))
        )


class _UniformOnBox(ContinuousPolicy):
    def __init__(self, actions: Box) -> None:
        if (
            actions.low is None
            or actions.high is None
            or np.isinf(actions.low + actions.high).any()
        ):
            raise OpegymError("A uniform policy needs actions with finite bounds.")
        self._actions = actions
        self._low, self._high = np.array(actions.low), np.array(actions.high)

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        shape = (len(memory), self._actions.width)
        return np.asarray(self._actions.decode(rng.uniform(self._low, self._high, shape)))

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        return np.full(len(action), 1 / np.prod(self._high - self._low))

"""The forms in which users give a policy over continuous actions."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, numbers
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import OpegymError
from opegym_core.policies.base import ContinuousPolicy


def continuous_form(given: object, observations: Space, actions: Box) -> ContinuousPolicy:
    """Return the policy for an action, a function, "uniform" or a `ContinuousPolicy`."""
    if isinstance(given, ContinuousPolicy):
        return given
    if isinstance(given, str):
        return _UniformOnBox(actions)
    if callable(given):
        return _ActionFunction(given, observations, actions)
    if isinstance(given, Real | list | tuple | np.ndarray):
        action = numbers("The policy's action", given)
        if action.size == actions.width:
            return _ConstantAction(action.ravel(), actions)
    raise OpegymError(
        f"The actions are continuous ({actions}), so the policy must be a Stable-Baselines3 "
        "model, an action to always take, a function that returns the action, or 'uniform'; "
        f"found {type(given).__name__}."
    )


class _ConstantAction(ContinuousPolicy):
    deterministic = True

    def __init__(self, action: FloatArray, actions: Box) -> None:
        self._row, self._actions = actions.encode(action[None]), actions
        low, high = actions.low or -np.inf, actions.high or np.inf
        if (self._row < low).any() or (self._row > high).any():
            raise OpegymError(f"The action must be from {low} to {high}; found {action.tolist()}.")

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        return np.asarray(self._actions.decode(self._row.repeat(len(memory), axis=0)))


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

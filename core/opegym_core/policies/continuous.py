"""The forms in which users give a policy over continuous actions."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, numbers
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import OpegymError
from opegym_core.policies.base import ContinuousPolicy, described
from opegym_core.policies.densities import Distribution, is_frozen
from opegym_core.policies.keyed import entry_for

_BY_OBSERVATION = "The target is read as one action for each observation."


def continuous_form(given: object, observations: Space, actions: Box) -> ContinuousPolicy:
    """Return the policy for an action, a distribution, a function, a dict or "uniform"."""
    if isinstance(given, ContinuousPolicy):
        return given
    if isinstance(given, str):
        return _UniformOnBox(actions)
    if is_frozen(given):
        return _SameDistribution(Distribution.of(given, 1, actions.width), actions)
    if isinstance(given, Mapping) and spaces.is_finite(observations):
        by_key = _ActionFunction(partial(entry_for, given, observations), observations, actions)
        return described(by_key, _BY_OBSERVATION)
    if callable(given):
        return _ActionFunction(given, observations, actions)
    if isinstance(given, Real | list | tuple | np.ndarray):
        action = numbers("The policy's action", given)
        if action.size == actions.width:
            return _ConstantAction(action.ravel(), actions)
        if action.shape == observations.counts and actions.width == 1:
            chosen = partial(_action_at, action.ravel(), observations)
            return described(_ActionFunction(chosen, observations, actions), _BY_OBSERVATION)
    raise OpegymError(
        f"The actions are continuous ({actions}), so the policy must be a Stable-Baselines3 "
        "model, an action to always take, an action for each row, a frozen scipy.stats "
        "distribution, a function that returns the action, or 'uniform'; "
        f"found {type(given).__name__}."
    )


def _action_at(chosen: FloatArray, observations: Space, value: Any) -> Any:
    return chosen[
        spaces.to_index(observations, observations.encode(observations.stack([value])))[0]
    ]


class _ConstantAction(ContinuousPolicy):
    deterministic = True

    def __init__(self, action: FloatArray, actions: Box) -> None:
        self._row, self._actions = actions.encode(action[None]), actions
        low, high = actions.low or -np.inf, actions.high or np.inf
        if (self._row < low).any() or (self._row > high).any():
            raise OpegymError(f"The action must be from {low} to {high}; found {action.tolist()}.")
        shown = ", ".join(f"{part:g}" for part in action)
        self.description = f"The target always takes the action {shown}."

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        return np.asarray(self._actions.decode(self._row.repeat(len(memory), axis=0)))


class _SameDistribution(ContinuousPolicy):
    description = "The target draws its action from one distribution, whatever is observed."

    def __init__(self, distribution: Distribution, actions: Box) -> None:
        self._distribution, self._actions = distribution, actions

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        drawn = self._distribution.draw((len(memory), self._actions.width), rng)
        return np.asarray(self._actions.decode(drawn))

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        return self._distribution.density(self._actions.encode(action))


class _ActionFunction(ContinuousPolicy):
    deterministic = True
    description = "The target takes the action that the function returns for each observation."

    def __init__(self, function: Callable[[Any], Any], observations: Space, actions: Box) -> None:
        self._function, self._observations, self._actions = function, observations, actions

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        chosen = [self._function(value) for value in self._observations.unstack(observation)]
        if chosen and is_frozen(chosen[0]):
            raise OpegymError(
                "A function that returns a distribution must do so for every observation, and can "
                "only be the target for a log in memory."
            )
        return np.asarray(
            self._actions.decode(self._actions.encode(numbers("The policy's actions", chosen)))
        )


class _UniformOnBox(ContinuousPolicy):
    description = "The target draws its action uniformly between the actions' bounds."

    def __init__(self, actions: Box) -> None:
        if (
            actions.low is None
            or actions.high is None
            or np.isinf(actions.low + actions.high).any()
        ):
            raise OpegymError(
                "A uniform policy needs actions with finite bounds. For a dose from low to high, "
                "give scipy.stats.uniform(low, high - low)."
            )
        self._actions = actions
        self._low, self._high = np.array(actions.low), np.array(actions.high)

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        shape = (len(memory), self._actions.width)
        return np.asarray(self._actions.decode(rng.uniform(self._low, self._high, shape)))

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        return np.full(len(action), 1 / np.prod(self._high - self._low))

"""`DelayAction`: let each action take effect some steps after it is chosen."""

import copy
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers.utils import create_zero_array

from opegym_core import limits
from opegym_core.arrays import BoolArray
from opegym_core.errors import OpegymError, whole_number
from opegym_envs.wrappers.base import TwoFormWrapper, VectorForm


def _first_actions(space: gym.Space[Any], steps: int, fill: Any) -> list[Any]:
    """Return the actions that are on their way when an episode begins."""
    if fill is None:
        fill = create_zero_array(space)
    elif isinstance(space, gym.spaces.Box):
        fill = np.asarray(fill, space.dtype)
    if fill not in space:
        raise OpegymError(f"fill must be an action in {space}; found {fill!r}.")
    return [fill] * whole_number("steps", steps, 0, limits.HORIZON)


class VectorDelayAction(VectorForm):
    """`DelayAction` over a vector environment."""

    def __init__(self, envs: VectorEnv[Any, Any, Any], steps: int = 1, *, fill: Any = None) -> None:
        super().__init__(envs)
        self._first = _first_actions(envs.single_action_space, steps, fill)
        self._queues = [deque(self._first) for _ in range(self.num_envs)]

    def begin(self, copies: BoolArray) -> None:
        for index in np.flatnonzero(copies):
            self._queues[index] = deque(self._first)

    def step(self, actions: Any) -> Any:
        chosen, space = iterate(self.action_space, copy.deepcopy(actions)), self.single_action_space
        for queue, action in zip(self._queues, chosen, strict=True):
            queue.append(action)
        due = [queue.popleft() for queue in self._queues]
        batch: Any = create_empty_array(space, self.num_envs)
        return super().step(concatenate(space, due, batch))


class DelayAction(TwoFormWrapper):
    """A wrapper under which each action takes effect some steps later.

    The actions on their way are hidden state. A log holds each action at the step of its choice.

    Parameters
    ----------
    env : gymnasium.Env or gymnasium.vector.VectorEnv
        The environment.
    steps : int, default 1
        The delay.
    fill : action, optional
        What is done until the first action arrives. By default it is the action nearest to 0.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = opegym.DelayAction(gym.make("Maintenance-POMDP-v0", broken_cost=0), steps=2)
    >>> opegym.collect(env, "always-fix", 1).reward[:4].tolist()
    [0.0, 0.0, -1.0, -1.0]
    """

    vector_form = VectorDelayAction

    def __init__(self, env: Any, steps: int = 1, *, fill: Any = None) -> None:
        super().__init__(env, steps=steps, fill=fill)
        self._first = _first_actions(env.action_space, steps, fill)
        self._queue = deque(self._first)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._queue = deque(self._first)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        self._queue.append(copy.deepcopy(action))
        return self.env.step(self._queue.popleft())

"""Reading what an agent's observations leave out, through any wrappers and vectors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from opegym_core.data.spaces import Space
from opegym_core.policies.base import BasePolicy
from opegym_envs.describe import AnyEnv, layers
from opegym_envs.vector import SimulatedVectorEnv
from opegym_envs.wrappers.hiding import VectorHideState


class StateView(NamedTuple):
    """The space of a hidden state, and what returns its present value in each copy, as a batch."""

    space: Space
    read: Callable[[], Any]


class Insider(NamedTuple):
    """A policy that is given a hidden state in place of the observation."""

    policy: BasePolicy
    view: StateView

    @property
    def obeys_masks(self) -> bool:
        return getattr(self.policy, "obeys_masks", False)


def whole_observation(env: AnyEnv) -> StateView | None:
    """Return the view of what `HideState` is given, if it wraps the environment."""
    for layer in layers(env):
        if isinstance(layer, VectorHideState):
            return StateView(layer.whole_space, lambda: layer.whole_observation)  # noqa: B023
    return _by_attributes(env, "whole_space", "whole_observation")


def own_state(env: AnyEnv) -> StateView | None:
    """Return the view of the state of one of our environments."""
    inner = layers(env)[-1]
    if isinstance(inner, SimulatedVectorEnv) and hasattr(inner.single, "hidden_space"):
        return StateView(inner.single.hidden_space, lambda: inner.state)
    return _by_attributes(env, "hidden_space", "state")


def _by_attributes(env: AnyEnv, space_name: str, name: str) -> StateView | None:
    inner = layers(env)[-1]
    if isinstance(env, gym.Env) and env.has_wrapper_attr(space_name):
        owner = next(layer for layer in layers(env) if hasattr(layer, space_name))
        space = getattr(owner, space_name)
        return StateView(space, lambda: space.stack([getattr(owner, name)]))
    has_copies = isinstance(inner, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    if has_copies and all(inner.call("has_wrapper_attr", space_name)):
        space = inner.get_attr(space_name)[0]
        return StateView(space, lambda: space.stack(inner.get_attr(name)))
    return None

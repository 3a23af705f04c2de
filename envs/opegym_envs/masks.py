"""Which actions an environment allows, by the conventions of sb3-contrib and of Gymnasium."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from opegym_core.arrays import Array
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_envs.base import NoTablesError


class MaskReader:
    """Reads an environment's method `action_masks`, or else `info["action_mask"]`."""

    def __init__(self, env: gym.Env[Any, Any], actions: Space) -> None:
        self._actions = actions
        self._method = env.get_wrapper_attr("action_masks") if has_mask_method(env) else None

    def allowed(self, info: Mapping[str, Any]) -> Array | None:
        """Return a flag for each action, or None if the environment offers none."""
        given = self._method() if self._method else info.get("action_mask")
        if given is None:
            return None
        # Gymnasium masks an action of several parts with a tuple of one array for each.
        flags = np.hstack(given) if isinstance(given, tuple) else given
        if np.size(flags) != (expected := sum(spaces.table_shape(self._actions))):
            raise OpegymError(f"Expected an action mask of {expected} flags; found {given!r}.")
        return spaces.joint_mask(flags, self._actions)


def has_mask_method(env: Any) -> bool:
    return isinstance(env, gym.Env) and env.has_wrapper_attr("action_masks")


def masks_by_state(env: Any, states: int) -> Array | None:
    """Return every state's allowed actions, for an environment that can tell them as Taxi does."""
    if callable(getattr(env, "action_mask", None)):
        return np.array([env.action_mask(state) for state in range(states)], dtype=bool)
    if has_mask_method(env):
        raise NoTablesError("This environment gives its action masks only while it runs.")
    warn_of_no_masks()
    return None


def warn_of_no_masks() -> None:
    warnings.warn(
        "The policy obeys action masks, but this environment gives none, so every action is "
        "allowed. If it was trained with masks, add the wrapper that supplied them.",
        stacklevel=2,
    )

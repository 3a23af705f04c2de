"""Giving a frozen model the observations that it was trained on, from those at hand."""

import copy

import numpy as np

from opegym_agents.sb3 import scaling
from opegym_agents.sb3.frozen import Frozen
from opegym_agents.sb3.stacks import VectorStack, stack_in_env
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.views import Converted, seen_through
from opegym_envs.describe import core_space


def fitted(policy: Frozen, observations: Space, actions: Space, log: Log | None) -> BasePolicy:
    """Return the policy for these observations, or refuse a model that was built for others."""
    adapted = _for_observations(policy, observations, log)
    expected = core_space(policy.network.model.action_space)
    if not _fits(expected, actions) or expected.counts != actions.counts:
        raise _mismatch("actions", expected, actions)
    if isinstance(actions, spaces.Box) and np.dtype(actions.dtype).kind != "f":
        raise OpegymError(
            f"The model gives fractions, which actions of the type {actions.dtype} cannot hold. "
            "Declare the action space as a Box of floats, or as Discrete."
        )
    return adapted


def _for_observations(policy: Frozen, observations: Space, log: Log | None) -> BasePolicy:
    model = policy.network.model
    expected = core_space(model.observation_space)
    if policy.scaled_stack is not None:
        return _scaling_each_frame(policy, policy.scaled_stack, expected, observations)
    if _fits(expected, observations):
        return policy if log is None else _checked_against(log, policy)
    stack = stack_in_env(model, observations)
    if (
        stack is None
        or not _fits(stack.frame, observations)
        or not _has_labels(expected, stack.frame)
    ):
        raise _other_observations(expected, observations)
    return seen_through(
        stack, policy, f"It sees the last {stack.count} observations, as in training."
    )


def _scaling_each_frame(
    policy: Frozen, stack: VectorStack, stacked: Space, observations: Space
) -> BasePolicy:
    """Return the policy on frames stacked afresh, since the stack's padding was never scaled."""
    assert policy.normalizer is not None
    note = f"It sees the last {stack.count} observations, each normalised, as in training."
    on_frames = seen_through(
        Converted(policy.normalizer.normalize_obs), seen_through(stack, policy, note)
    )
    if _fits(stack.frame, observations):
        return on_frames
    if _fits(stacked, observations):
        return seen_through(Converted(stack.newest), on_frames)
    raise _other_observations(stack.frame, observations)


def _checked_against(log: Log, policy: Frozen) -> Frozen:
    unsettled = policy.may_lack_statistics and not policy.doubts
    if unsettled and scaling.log_shows_scaling(policy.network.model, log):
        policy = copy.copy(policy)
        policy.doubts = (scaling.MISSING_STATISTICS,)
    return policy


def _fits(expected: Space, found: Space) -> bool:
    if isinstance(expected, spaces.Finite):
        return isinstance(found, spaces.Finite) and all(x in expected.labels for x in found.labels)
    if isinstance(expected, spaces.Product) and isinstance(found, spaces.Product):
        alike = (expected.names, len(expected.parts)) == (found.names, len(found.parts))
        return alike and all(map(_fits, expected.parts, found.parts))
    return isinstance(found, spaces.Box) and expected.width == found.width


def _has_labels(stacked: Space, frame: Space) -> bool:
    if not isinstance(frame, spaces.Finite):
        return True
    return _fits(stacked, spaces.Product((frame,) * stacked.width, "vector"))


def _other_observations(expected: Space, found: Space) -> OpegymError:
    error = _mismatch("observations", expected, found)
    if expected.width <= found.width or expected.width % found.width:
        return error
    return OpegymError(
        f"{error} If it was trained on stacked frames, load it with its environment, as in "
        "PPO.load(path, env=...), so that the stack can be read from there."
    )


def _mismatch(name: str, expected: Space, found: Space) -> OpegymError:
    return OpegymError(f"The model's {name} are {expected}, but here they are {found}.")

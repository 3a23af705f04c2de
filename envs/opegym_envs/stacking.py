"""Seeing past Gymnasium's frame stack, which changes what an agent sees and nothing else."""

from typing import Any

from gymnasium.wrappers import FrameStackObservation

from opegym_core.data.spaces import Space
from opegym_core.policies.frames import FrameStack
from opegym_envs import describe


def beneath_stack(env: describe.AnyEnv) -> tuple[describe.AnyEnv, FrameStack | None]:
    """Return the environment under a frame stack and that stack, if no other wrapper changes it."""
    if describe.changing_wrappers(env) != [FrameStackObservation.__name__]:
        return env, None
    wrapper = next(x for x in describe.layers(env) if isinstance(x, FrameStackObservation))
    frame = describe.core_space(wrapper.env.observation_space)
    return wrapper.env, frame_stack(
        frame, wrapper.stack_size, wrapper.padding_type, wrapper.padding_value
    )


def frame_stack(frame: Space, count: int, padding_type: str, padding_value: Any) -> FrameStack:
    """Return the stack that a `FrameStackObservation` with these attributes makes."""
    if padding_type == "reset":
        return FrameStack(frame, count, None)
    return FrameStack(frame, count, frame.encode(frame.stack([padding_value])).ravel())

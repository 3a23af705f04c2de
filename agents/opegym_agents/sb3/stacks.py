"""The frame stacks that a model was trained above."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, unwrap_vec_wrapper
from stable_baselines3.common.vec_env.stacked_observations import StackedObservations

from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_core.policies.frames import FrameStack
from opegym_envs.describe import core_space, frame_stack


class VectorStack(FrameStack):
    """What `VecFrameStack` does: frames side by side on one axis, after zeros at the start."""

    def __init__(self, layout: StackedObservations[Any]) -> None:
        frame = core_space(layout.observation_space)
        super().__init__(frame, layout.n_stack, np.zeros(frame.width), partial(_joined, layout))
        self._layout = layout

    def newest(self, stacked: Any) -> Any:
        return _newest(self._layout, stacked)


def _joined(layout: Any, frames: Sequence[Any]) -> Any:
    if isinstance(frames[0], dict):
        parts = layout.sub_stacked_observations.items()
        return {key: _joined(part, [frame[key] for frame in frames]) for key, part in parts}
    return np.concatenate(frames, axis=layout.stack_dimension)


def _newest(layout: Any, stacked: Any) -> Any:
    if isinstance(stacked, dict):
        parts = layout.sub_stacked_observations.items()
        return {key: _newest(part, stacked[key]) for key, part in parts}
    batch = np.reshape(stacked, (len(stacked), *layout.stacked_shape))
    return np.split(batch, layout.n_stack, axis=layout.stack_dimension)[-1]


def stack_above(model: Any, normalizer: VecNormalize) -> VectorStack | None:
    """Return the stack between the statistics and the model, which their sizes give away."""
    frame, stacked = (core_space(x.observation_space) for x in (normalizer, model))
    if frame.width == stacked.width:
        return None
    if (found := _vector_stack(model)) is not None and found.frame.width == frame.width:
        return found
    count, remainder = divmod(stacked.width, frame.width)
    if remainder or type(frame) is not type(stacked):
        raise OpegymError(
            f"The statistics are for observations that are {frame}, but the model's are {stacked}."
        )
    space: Any = normalizer.observation_space
    order = _channels_order(space, model.observation_space)
    return VectorStack(StackedObservations(1, count, space, order))


def _channels_order(frame: Any, stacked: Any) -> Any:
    """Return "first" where frames are joined on their first axis, or else None for SB3's default."""
    if isinstance(frame, gym.spaces.Dict):
        return {key: _channels_order(part, stacked[key]) for key, part in frame.items()}
    return "first" if frame.shape[1:] == stacked.shape[1:] else None


def stack_in_env(model: Any, frame: Space) -> FrameStack | None:
    """Return the stack that the model's own environment would make of such frames, if any."""
    if (found := _vector_stack(model)) is not None:
        return found
    envs = model.get_env()
    if envs is None or getattr(envs.unwrapped, "closed", False) or not envs.has_attr("obs_queue"):
        return None
    count, padding_type, padding_value = (
        envs.get_attr(name, 0)[0] for name in ("stack_size", "padding_type", "padding_value")
    )
    if core_space(model.observation_space).width != count * frame.width:
        return None
    stack = frame_stack(frame, count, padding_type, padding_value)
    if shape := model.observation_space.shape:  # A later wrapper may have flattened the stack.
        stack.join = lambda frames: np.stack(frames, axis=1).reshape(-1, *shape)
    return stack


def _vector_stack(model: Any) -> VectorStack | None:
    wrapper = unwrap_vec_wrapper(model.get_env(), VecFrameStack)
    return None if wrapper is None else VectorStack(wrapper.stacked_obs)

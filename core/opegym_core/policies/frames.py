"""Stacks of the last few observations, which are called frames."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data.spaces import Box, Finite, Product, Space
from opegym_core.policies.views import View


def on_new_axis(frames: Sequence[Any]) -> Any:
    """Return batches of frames joined as Gymnasium's `FrameStackObservation` joins them."""
    first = frames[0]
    if isinstance(first, dict):
        return {key: on_new_axis([frame[key] for frame in frames]) for key in first}
    if isinstance(first, tuple):
        return tuple(on_new_axis(parts) for parts in zip(*frames, strict=True))
    return np.stack(frames, axis=1)


def newest_frame(stacked: Any) -> Any:
    """Return the last frame of those that `on_new_axis` joined."""
    if isinstance(stacked, dict):
        return {key: newest_frame(part) for key, part in stacked.items()}
    if isinstance(stacked, tuple):
        return tuple(map(newest_frame, stacked))
    return np.asarray(stacked)[:, -1]


def is_stack_of(frame: Space, stacked: Space) -> bool:
    """Return whether `on_new_axis` makes values of one space from values of the other."""
    if isinstance(frame, Finite):
        return stacked == Product((frame,) * stacked.width, "vector")
    if isinstance(frame, Box) or frame.form == "vector":
        shape = frame.shape if isinstance(frame, Box) else (frame.width,)
        return isinstance(stacked, Box) and bool(stacked.shape) and stacked.shape[1:] == shape
    if not isinstance(stacked, Product) or (stacked.form, stacked.keys) != (frame.form, frame.keys):
        return False
    return all(map(is_stack_of, frame.parts, stacked.parts))


class FrameStack(View):
    """The last `count` frames, which `join` puts together from the oldest on.

    `padding` is the row that stands for frames from before the episode. None repeats the first.
    """

    def __init__(
        self,
        frame: Space,
        count: int,
        padding: Array | None,
        join: Callable[[Sequence[Any]], Any] = on_new_axis,
    ) -> None:
        self.frame, self.count, self.padding, self.join = frame, count, padding, join
        # A flag says that the episode has begun, and the earlier frames follow it.
        self.width = 1 + (count - 1) * frame.width

    def show(self, observation: Any, kept: Array) -> Any:
        return self.join([self.frame.decode(rows) for rows in self._frames(observation, kept)])

    def keep(self, observation: Any, kept: Array) -> Array:
        return np.hstack([np.ones((len(kept), 1)), *self._frames(observation, kept)[1:]])

    def _frames(self, observation: Any, kept: Array) -> list[Array]:
        width = self.frame.width
        present = self.frame.encode(observation).reshape(len(kept), width)
        padding = present if self.padding is None else self.padding
        begun = kept[:, :1] == 1
        earlier = [kept[:, start : start + width] for start in range(1, self.width, width)]
        return [*(np.where(begun, rows, padding) for rows in earlier), present]

"""What one call of `collect` shares among its ways of collecting, and how much it may gather."""

import numpy as np

from opegym_core import limits
from opegym_core.data.log import LogInfo
from opegym_core.data.spaces import Box, Product, Space
from opegym_core.errors import OpegymError

_INSTEAD = (
    "Collect fewer episodes at a time and save each log in one folder for scan_log, or give "
    "RecordTrajectories a folder."
)
_STEP_BYTES = 16  # The reward and the propensity.
_EPISODE_BYTES = 19  # The length, the prior observation and three flags.
_EPISODES_TO_PREDICT = 100


class Run:
    """The log's `info`, the `rng`, whether to `keep_state`, and a count of the steps so far.

    It refuses as soon as the log is sure to be too large. Collecting holds the log `copies` times
    at its peak. If episodes are `alike`, the first ones show how long the others will be. One
    that reaches `longest` steps counts as endless.
    """

    def __init__(
        self,
        info: LogInfo,
        rng: np.random.Generator,
        keep_state: bool,
        episodes: int,
        copies: int,
        alike: bool,
        longest: int,
    ) -> None:
        self.info, self.rng, self.keep_state, self.longest = info, rng, keep_state, longest
        observation, action = _row_bytes(info.observation_space), _row_bytes(info.action_space)
        self._step_bytes = copies * (observation + action + _STEP_BYTES + 8 * keep_state)
        self._fixed_bytes = copies * episodes * (observation + _EPISODE_BYTES)
        self._episodes, self._alike = episodes, alike
        self._steps = self._begun = 0
        self._most_steps = (limits.RUN_BYTES - self._fixed_bytes) // self._step_bytes

    def begin(self, episodes: int) -> None:
        """Count episodes that are about to start."""
        if self._alike and self._begun >= _EPISODES_TO_PREDICT:
            # Half of the prediction, so that chance does not refuse a log that would fit.
            self.check_size(self._steps * self._episodes // self._begun // 2)
        self._begun += episodes

    def spend(self, steps: int) -> None:
        """Count steps that are about to be taken."""
        self._steps += steps
        self.check_size(self._steps)

    def endless(self) -> OpegymError:
        """Return the error for an episode that does not end."""
        return OpegymError(
            f"An episode is still running after {self.longest:,} steps. "
            "Give the environment a time limit: gym.make(id, max_episode_steps=...)."
        )

    def check_size(self, steps: int) -> None:
        """Raise if a log of so many steps is too large."""
        if steps > self._most_steps:
            what = f"Collecting {self._episodes:,} episodes, with {steps:,} steps or more,"
            limits.check_run(what, self._fixed_bytes + steps * self._step_bytes, _INSTEAD)


def _row_bytes(space: Space) -> int:
    """Return a row's size. Its columns share one array, and so take the widest type."""
    return space.width * _number_bytes(space)


def _number_bytes(space: Space) -> int:
    if isinstance(space, Product):
        return max(map(_number_bytes, space.parts))
    return np.dtype(space.dtype).itemsize if isinstance(space, Box) else 8

"""What all our environments share: keywords, rendering, named policies and batched dynamics."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.errors import OpegymError, unknown
from opegym_core.policies.base import Policy
from opegym_core.policies.tables import StatePolicy
from opegym_envs.rendering import Scene

NEEDS_RESET = "No episode is running: call reset() before step()."
#: The key of `metadata` which says that an episode truncated before its horizon has dropped out.
DROPS_OUT = "opegym_drops_out"


class NoTablesError(OpegymError):
    """A value cannot be computed, and must be simulated."""


@dataclass(frozen=True)
class Outcome:
    """One step of many episodes. Where the observation is the state, they may be one array."""

    state: Array
    observation: Array
    reward: FloatArray
    terminated: BoolArray
    info: dict[str, Array]
    truncated: BoolArray | bool = False


class SimulatedEnv(gym.Env[Any, Any], ABC):
    """An environment whose dynamics also run on whole arrays of episodes."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}  # type: ignore[misc]
    #: The named policies, which `collect`, `true_value` and `evaluate` accept.
    policies: Mapping[str, Policy | StatePolicy]
    horizon: int | None
    reward_range: tuple[float, float] | None
    #: What `step_many` and its caller hold at their peak for each running episode.
    bytes_an_episode = 200
    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        env = super().__new__(cls)
        env._given = arguments, keywords
        return env

    def __init__(self, render_mode: str | None, unexpected: Mapping[str, object]) -> None:
        for keyword in unexpected:
            parameters = inspect.signature(type(self)).parameters.values()
            known = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD]
            raise unknown("keyword", keyword, known)
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise unknown("render mode", render_mode, self.metadata["render_modes"])
        self.render_mode = render_mode

    def change(self, **changes: Any) -> None:
        """Become the environment with these other keywords, but keep the random stream."""
        arguments, keywords = self._given
        changed = type(self)(*arguments, **keywords | changes)
        changed.spec, changed._np_random = self.spec, self.np_random
        changed._np_random_seed = self._np_random_seed
        self.__dict__ = changed.__dict__

    @abstractmethod
    def start_many(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Return the states, observations and infos of new episodes."""

    @abstractmethod
    def step_many(
        self, state: Array, step: IntArray, action: IntArray, rng: np.random.Generator
    ) -> Outcome:
        """Return the outcome of one step in each of many episodes."""

    @abstractmethod
    def scene(self, state: Any, step: int, observation: Any) -> Scene:
        """Return what to draw of one episode's present."""

    def invalid_action(self, action: object) -> OpegymError:
        return OpegymError(f"The action must be in {self.action_space}; found {action!r}.")

    def checked_action(self, action: object) -> int:
        """Return a single action as an int, whether it came as one or in an array."""
        found = np.asarray(action)
        if (
            found.size != 1
            or found.dtype.kind not in "iub"
            or int(found.item()) not in self.action_space
        ):
            raise self.invalid_action(action)
        return int(found.item())


class Draws(list[Any]):
    """Random values drawn in blocks, which costs far less than one call for each."""

    _LARGEST_BLOCK = 2048

    def __init__(self) -> None:
        super().__init__()
        self._block = 16

    def refill(self, draw: Callable[[int], list[Any]]) -> Any:
        """Return one value of a newly drawn block. Blocks grow, so a seeded reset stays cheap."""
        self.extend(draw(self._block))
        self._block = min(2 * self._block, self._LARGEST_BLOCK)
        return self.pop()

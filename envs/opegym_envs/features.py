"""One simulator for every environment whose state is a few real numbers."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.errors import OpegymError, whole_number
from opegym_core.policies.base import Policy, on_likeliest
from opegym_envs.base import NEEDS_RESET, Outcome, SimulatedEnv
from opegym_envs.rendering import Gauge, Scene

#: A float for each column in one episode, or an array for each column in many.
Columns = Sequence[Any]
# No state comes near this, and Gymnasium's checker objects to infinite bounds.
_BOUND = 1e6
_FIRST_BLOCK, _LARGEST_BLOCK = 16, 2048


class LinearRule(Policy):
    """Takes the action whose number is nearest to `intercept + observation @ slopes`.

    With a `sharpness`, an action's log-odds instead fall by so much for each unit of distance.
    """

    uses_step = False

    def __init__(
        self, actions: int, intercept: float, slopes: Sequence[float], sharpness: float = math.inf
    ) -> None:
        self._actions, self._intercept, self._sharpness = actions, intercept, sharpness
        self._slopes = np.array(slopes, dtype=np.float64)

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        if np.shape(observation)[1:] != self._slopes.shape:
            raise OpegymError(
                f"This policy acts on {len(self._slopes)} features, but the observations have "
                f"shape {np.shape(observation)[1:]}. Give its name alone on the plain environment, "
                "and StatePolicy(name) only under HideState."
            )
        wanted = np.clip(self._intercept + observation @ self._slopes, 0, self._actions - 1)
        distance = np.abs(wanted[:, None] - np.arange(self._actions))
        if self._sharpness == math.inf:
            return on_likeliest(-distance)
        odds = np.exp(-self._sharpness * distance)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


class FeatureEnv(SimulatedEnv):
    """An environment whose state has a column for each of its `gauges`, and shows the first ones.

    All chance is drawn ahead by `luck`, so that `advance` is plain arithmetic. It then runs on
    floats for one episode, where NumPy's overhead would dominate, and on arrays for many.
    """

    horizon: int
    reward_range = None

    def __init__(
        self,
        gauges: Sequence[Gauge],
        shown: int,
        actions: int,
        horizon: int,
        render_mode: str | None,
        unexpected: Mapping[str, object],
    ) -> None:
        super().__init__(render_mode, unexpected)
        self.gauges, self.shown = tuple(gauges), shown
        self.horizon = whole_number("horizon", horizon, 1, limits.HORIZON)
        self.observation_space = gym.spaces.Box(-_BOUND, _BOUND, (shown,), np.float64)
        self.action_space = gym.spaces.Discrete(actions)
        self.hidden_space = spaces.Box((len(gauges),))
        self.bytes_an_episode += 32 * len(gauges)
        self.state: Columns = (0.0,) * len(gauges)
        self._step = 0
        self._actions = {action: float(action) for action in range(actions)}
        self._open: dict[Any, float] = {}  # The actions, while an episode runs.
        self._forget_draws()

    def _forget_draws(self) -> None:
        self._block = _FIRST_BLOCK
        self._starts: Iterator[Any] = iter(())
        self._luck: Iterator[Any] = iter(())

    @abstractmethod
    def start(self, count: int, rng: np.random.Generator) -> Columns:
        """Return the states of new episodes."""

    @abstractmethod
    def luck(self, count: int, rng: np.random.Generator) -> Columns:
        """Return the random numbers for so many steps."""

    @abstractmethod
    def advance(
        self, state: Columns, action: Any, luck: Columns, observation: Array, xp: ModuleType
    ) -> tuple[Columns, Any, Any, Any]:
        """Return the next state, the reward, and whether the episode ends or else drops out.

        It also fills the columns of `observation`. `xp` is `math` for floats and `numpy` for arrays.
        """

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[FloatArray, dict[str, Any]]:
        if seed is not None:
            super().reset(seed=seed)
            self._forget_draws()
        self.state, observation = next(self._starts, None) or self._draw_starts()
        self._step, self._open = 0, self._actions
        return observation, {}

    def step(self, action: Any) -> tuple[FloatArray, float, bool, bool, dict[str, Any]]:
        try:
            action = self._open[action]
        except (KeyError, TypeError):
            if not self._open:
                raise OpegymError(NEEDS_RESET) from None
            action = self._open[self.checked_action(action)]
        luck, observation = next(self._luck, None) or self._draw_luck()
        self.state, reward, ends, leaves = self.advance(self.state, action, luck, observation, math)
        self._step += 1
        if self._step == self.horizon:
            ends = True
        if ends or leaves:
            self._open, leaves = {}, not ends
        return observation, reward, ends, leaves, {}

    def _draw_starts(self) -> Any:
        """Return the first state and observation in a new block of starts."""
        states, observations, _ = self.start_many(self._block // 4, self.np_random)
        rows = zip(*states.T.tolist(), strict=True)
        self._starts = zip(rows, np.ascontiguousarray(observations), strict=True)
        return next(self._starts)

    def _draw_luck(self) -> Any:
        """Return the first step's luck in a new block, with a blank observation to fill.

        Filling one costs half as much as making one. Blocks grow, so a seeded reset stays cheap.
        """
        count, self._block = self._block, min(2 * self._block, _LARGEST_BLOCK)
        luck = zip(*(x.tolist() for x in self.luck(count, self.np_random)), strict=True)
        self._luck = zip(luck, np.empty((count, self.shown)), strict=True)
        return next(self._luck)

    def start_many(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Array, Array, dict[str, Array]]:
        state = np.column_stack(self.start(count, rng))
        return state, state[:, : self.shown], {}

    def step_many(
        self, state: Array, step: IntArray, action: IntArray, rng: np.random.Generator
    ) -> Outcome:
        luck, observation = self.luck(len(state), rng), np.empty((self.shown, len(state)))
        columns, reward, ends, leaves = self.advance(tuple(state.T), action, luck, observation, np)
        ends = ends | (step + 1 == self.horizon)
        return Outcome(np.array(columns).T, observation.T, reward, ends, {}, leaves & ~ends)

    def scene(self, state: Any, step: int, observation: Any) -> Scene:
        title = f"Step {step} of {self.horizon}"
        return Scene(title, bars=tuple(state), visible_bars=self.shown, gauges=self.gauges)

    def render(self) -> Any:
        return self.scene(self.state, self._step, None).render(self.render_mode)

"""A learned simulator as a Gymnasium environment."""

from typing import Any

import gymnasium as gym
import numpy as np

from opegym.gym_spaces import gym_space, numbered
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.simulator.coding import as_matrix
from opegym_evaluators.nuisance.simulator.fit import SimulatorFit
from opegym_evaluators.nuisance.simulator.forecasts import MEMBERS


class Simulator(SimulatorFit, gym.Env[Any, Any]):
    """Each episode takes a logged start and one member of the ensemble. See `fit_simulator`."""

    def __init__(self, data: Batch, pool: bool | None, seed: int, device: str) -> None:
        super().__init__(data, pool, seed, device)
        self._observations = numbered(data.info.observation_space)
        self._actions = numbered(data.info.action_space)
        self.observation_space = gym_space(self._observations)
        self.action_space = gym_space(self._actions)
        self.horizon = data.horizon or data.summary.longest
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        start = self.np_random.choice(self.data.log.first_rows)
        self._observation = self.transitions.observation[[start]]
        self._member = int(self.np_random.integers(MEMBERS))
        self._step, self._running = 0, True
        return self._observed(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise OpegymError("No episode is running. Call reset() first.")
        taken = as_matrix(self._actions.encode(self._actions.stack([action])))
        noise = self.np_random.standard_normal((1, self.dynamics.noise_width))
        outcome = self.dynamics.advance(
            self._member, self._observation, taken, np.array([self._step]), noise
        )
        terminated = bool(self.np_random.random() < outcome.end_chance[0])
        reward = (outcome.end_reward if terminated else outcome.usual_reward)[0]
        self._observation, self._step = outcome.following, self._step + 1
        truncated = self._step == self.horizon
        self._running = not (terminated or truncated)
        return self._observed(), float(reward), terminated, truncated, {}

    def _observed(self) -> Any:
        rows = self.dynamics.as_seen(self._observation)
        return self._observations.unstack(self._observations.decode(rows))[0]

    def __str__(self) -> str:
        return f"<Simulator learned from {self.data.log!r}>"

    __repr__ = __str__

"""Learning a simulator from a log, as a Gymnasium environment."""

from typing import Any

import gymnasium as gym
import numpy as np

from opegym.api import dataset
from opegym.gym_spaces import gym_space, numbered
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.files.shards import ShardedLog
from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.simulator.fit import SimulatorFit
from opegym_evaluators.nuisance.simulator.training import MEMBERS
from opegym_evaluators.nuisance.simulator.transitions import as_matrix
from opegym_evaluators.options import Options, checked_options


class Simulator(SimulatorFit, gym.Env[Any, Any]):
    """A simulator learned by `fit_simulator`, as a Gymnasium environment.

    Each episode takes a logged start and one member of the ensemble. If the log has action masks,
    `info["action_mask"]` holds the allowed actions.
    """

    __no_type_check__ = True  # `get_type_hints` fails on the attributes of Gymnasium's base class.

    def __init__(self, data: Batch, options: Options) -> None:
        super().__init__(data, options)
        self._observations = numbered(data.info.observation_space)
        self._actions = numbered(data.info.action_space)
        self.observation_space = gym_space(self._observations)
        self.action_space = gym_space(self._actions)
        self.horizon = data.horizon or data.longest
        self._running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        weights = self.data.weights
        chances = weights / weights.sum() if np.ptp(weights) else None
        start = self.np_random.choice(self.data.log.first_rows, p=chances)
        self._state = self.transitions.state[[start]]
        self._member = int(self.np_random.integers(MEMBERS))
        self._step, self._running = 0, True
        return self._observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise OpegymError("No episode is running. Call reset() first.")
        taken = as_matrix(self._actions.encode(self._actions.stack([action])))
        noise = self.np_random.standard_normal((1, self.dynamics.noise_width))
        outcome = self.dynamics.advance(
            self._member, self._state, taken, np.array([self._step]), noise
        )
        terminated = bool(self.np_random.random() < outcome.end_chance[0])
        reward = float(outcome.reward(np.array(terminated))[0])
        self._state, self._step = outcome.following, self._step + 1
        truncated = self._step == self.horizon
        self._running = not (terminated or truncated)
        observation, info = self._observe()
        return observation, reward, terminated, truncated, info

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        """Return the current observation and info."""
        rows, allowed = self.transitions.observe(self._state)
        (observation,) = self._observations.unstack(self._observations.decode(rows))
        return observation, {} if allowed is None else {"action_mask": allowed[0].astype(np.int8)}

    def __str__(self) -> str:
        return f"<Simulator learned from {self.data.log!r}>"

    __repr__ = __str__


def fit_simulator(
    log: Log | ShardedLog, *, pool: bool | None = None, seed: int = 0, device: str = "auto"
) -> Simulator:
    """Return the simulator that the method "simulator" learns, to reuse or to act in.

    This needs the `neural` extra. It takes from seconds to a few minutes.

    Parameters
    ----------
    log : Log or ShardedLog
        At least five episodes, or units if it declares them. The observations must not be images.
        Of a log in shards, it learns from the subsample.
    pool : bool, optional
        Whether the dynamics are the same at every step. By default the log decides.
    seed : int, default 0
        The seed of the networks' weights and batches.
    device : str, default "auto"
        Where PyTorch runs, such as "cpu" or "cuda:1". By default that is a CUDA GPU if there is one.

    Returns
    -------
    Simulator
        A Gymnasium environment. Pass it to `evaluate`, `compare` or `report` as `fit=`, with the
        same log. Its steps pay the expected reward, and text labels are numbered in their order.
        Stepping it makes no checks, so it may be far off where the log is thin.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("CartPole-v1"), "uniform", 100, seed=0)
    >>> simulator = opegym.fit_simulator(log)
    >>> observation, _ = simulator.reset(seed=0)
    >>> simulator.step(1)[1]
    1.0
    >>> round(opegym.evaluate(log, [1, 0], fit=simulator).value)
    9
    """
    options = checked_options({"pool": pool, "seed": seed, "device": device})
    return Simulator(dataset(log).subsample, options)

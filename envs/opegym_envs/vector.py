"""The native vector version of any of our environments, for `gym.make_vec`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray
from opegym_core.errors import OpegymError, whole_number
from opegym_envs.autoreset import AutoresetMode
from opegym_envs.base import NEEDS_RESET, SimulatedEnv


class SimulatedVectorEnv(VectorEnv[Any, Any, Array]):
    """Many copies of `single` in arrays. A finished copy resets on the next step."""

    def __init__(self, single: SimulatedEnv, num_envs: int) -> None:
        self.single = single
        self.num_envs = whole_number("num_envs", num_envs)
        size = self.num_envs * single.bytes_an_episode
        limits.check_run(f"num_envs={self.num_envs:,}", size, "Run fewer at once.")
        self.metadata = {**single.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = single.render_mode
        self.single_observation_space = single.observation_space
        self.single_action_space = single.action_space
        self.observation_space = batch_space(single.observation_space, num_envs)
        self.action_space = batch_space(single.action_space, num_envs)
        self.policies = single.policies
        self._actions = int(single.action_space.n)  # type: ignore[attr-defined]
        self.state: Array | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        mask = (options or {}).get("reset_mask")
        if mask is not None and self.state is not None:
            info = self._restart(self.state, mask)
        else:
            self.state, self._observation, found = self.single.start_many(
                self.num_envs, self.np_random
            )
            self._step = np.zeros(self.num_envs, dtype=np.int64)
            self._ended = np.zeros(self.num_envs, dtype=bool)
            info = _with_masks(found, ~self._ended)
        return np.copy(self._observation), info

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        if self.state is None:
            raise OpegymError(NEEDS_RESET)
        action = np.asarray(actions)
        if action.shape != (self.num_envs,) or action.dtype.kind not in "iub":
            raise OpegymError(
                f"Expected {self.num_envs} whole-number actions; "
                f"found {action.dtype} of shape {action.shape}."
            )
        action = action.astype(np.int64, copy=False)
        if action.view(np.uint64).max() >= self._actions:  # Negative ones wrap to huge.
            raise self.single.invalid_action(int(action[action.view(np.uint64).argmax()]))
        restarting = self._ended
        restarts = np.count_nonzero(restarting)
        if restarts == self.num_envs:
            observation, info = self.reset()
            return observation, np.zeros(self.num_envs), ~restarting, ~restarting, info
        if restarts:
            self._step[restarting] = 0  # Their outcome is discarded, but must be within the tables.
        outcome = self.single.step_many(self.state, self._step, action, self.np_random)
        self.state, self._observation = outcome.state, outcome.observation
        self._step += 1
        self._ended = outcome.terminated | outcome.truncated
        info = _with_masks(outcome.info, ~restarting) if outcome.info else {}
        if restarts:
            outcome.reward[restarting] = 0
            info |= self._restart(self.state, restarting)
        terminated, truncated = self._ended & outcome.terminated, self._ended & ~outcome.terminated
        return np.copy(self._observation), outcome.reward, terminated, truncated, info

    def _restart(self, state: Array, mask: BoolArray) -> dict[str, Array]:
        copies = np.flatnonzero(mask)
        state[copies], self._observation[copies], found = self.single.start_many(
            len(copies), self.np_random
        )
        self._step[copies], self._ended[copies] = 0, False
        info = {key: np.zeros(self.num_envs, values.dtype) for key, values in found.items()}
        for key, values in found.items():
            info[key][copies] = values
        return _with_masks(info, mask)

    def render(self) -> Any:
        if self.state is None:
            raise OpegymError(NEEDS_RESET)
        presents = zip(self.state, self._step.tolist(), self._observation, strict=True)
        return tuple(self.single.scene(*present).render(self.render_mode) for present in presents)


def vector_maker(env_class: Callable[..., SimulatedEnv]) -> Callable[..., SimulatedVectorEnv]:
    """Return the `vector_entry_point` for an environment."""
    return lambda num_envs=1, **keywords: SimulatedVectorEnv(env_class(**keywords), num_envs)


def _with_masks(info: dict[str, Array], mask: BoolArray) -> dict[str, Array]:
    return info | {f"_{key}": mask.copy() for key in info}

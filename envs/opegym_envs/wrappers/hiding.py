"""`HideState`: show an agent only some of the observation."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiDiscrete, Tuple
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from gymnasium.wrappers.utils import create_zero_array

from opegym_core.errors import OpegymError, number, unknown
from opegym_envs.describe import core_space
from opegym_envs.wrappers.base import TwoFormWrapper, VectorForm

Show = Sequence[int | str] | Callable[[Any], Any] | None
_NOISE_KEY = 0x41DE  # It keeps the noise apart from the environment's own draws.


class _Screen:
    """Turns an observation, or a batch of them, into what is shown. That lies in `space`."""

    def __init__(self, whole: gym.Space[Any], show: Show, noise: float, space: Any) -> None:
        self._whole, self._show = whole, show
        self.noise, self._rng = number("noise", noise, 0), np.random.default_rng()
        self.space: Any = self._shown_space() if space is None else space
        if noise:
            if not isinstance(self.space, Box) or self.space.dtype.kind != "f":
                raise OpegymError(f"noise needs a Box of real numbers; found {self.space}.")
            self.space = Box(-np.inf, np.inf, self.space.shape, self.space.dtype)

    def _shown_space(self) -> Any:
        whole: Any = self._whole
        if self._show is None:
            return whole
        if callable(self._show):
            with np.errstate(all="ignore"):
                example = np.atleast_1d(self._show(create_zero_array(whole)))
            if example.dtype.kind not in "biuf":
                raise OpegymError("Unless show returns numbers, give their observation_space.")
            return Box(-np.inf, np.inf, example.shape, np.float32)
        is_vector = isinstance(whole, Box | MultiDiscrete) and len(whole.shape) == 1
        is_list = isinstance(self._show, list | tuple | range | np.ndarray) and len(self._show)
        if not (is_list and (is_vector or isinstance(whole, Dict | Tuple))):
            raise OpegymError(
                "show must be a function, or list some indices of a vector or Tuple, or keys of a "
                f"Dict; found {self._show!r} for {whole}."
            )
        self._show = keys = list(self._show)
        size = whole.shape[0] if is_vector else len(whole)
        known = list(whole if isinstance(whole, Dict) else range(size))
        for key in keys:
            if key not in known or isinstance(key, bool | np.bool_ | float):
                raise unknown("part of the observation", key, known)
        if isinstance(whole, Box):
            return Box(whole.low[keys], whole.high[keys], dtype=whole.dtype)  # type: ignore[index]
        if is_vector:
            return MultiDiscrete(whole.nvec[keys], whole.dtype, start=whole.start[keys])
        return (Dict if isinstance(whole, Dict) else Tuple)(self._parts(whole))

    def _parts(self, whole: Any) -> Any:
        keys: Any = self._show
        if isinstance(self._whole, Dict):
            return {key: whole[key] for key in keys}
        if isinstance(self._whole, Tuple):
            return tuple(whole[key] for key in keys)
        return np.asarray(whole)[..., keys]

    def _called(self, show: Callable[[Any], Any], observation: Any) -> Any:
        if not isinstance(self.space, Box):
            return show(observation)
        return np.asarray(show(observation), self.space.dtype).reshape(self.space.shape)

    def seed(self, seed: Any) -> None:
        if seeds := [x for x in (seed if isinstance(seed, Sequence) else [seed]) if x is not None]:
            self._rng = np.random.default_rng(
                np.random.SeedSequence(seeds, spawn_key=(_NOISE_KEY,))
            )

    def __call__(self, observation: Any, batch: gym.Space[Any] | None = None) -> Any:
        if not callable(self._show):
            shown = observation if self._show is None else self._parts(observation)
        elif batch is None:
            shown = self._called(self._show, observation)
        else:
            each = [self._called(self._show, one) for one in iterate(batch, observation)]
            empty: Any = create_empty_array(self.space, len(each))
            shown = concatenate(self.space, each, empty)
        if not self.noise:
            return shown
        return self._rng.normal(shown, self.noise).astype(self.space.dtype)


class VectorHideState(VectorForm):
    """`HideState` over a vector environment."""

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        show: Show = None,
        *,
        noise: float = 0.0,
        observation_space: gym.Space[Any] | None = None,
    ) -> None:
        super().__init__(envs)
        self._screen = _Screen(envs.single_observation_space, show, noise, observation_space)
        self.single_observation_space = self._screen.space
        self.observation_space = batch_space(self._screen.space, self.num_envs)
        self.whole_space = core_space(envs.single_observation_space)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = (options or {}).get("reset_mask")
        self.whole_observation, info = super().reset(seed=seed, options=options)
        self._screen.seed(seed)
        shown = self._screen(self.whole_observation, self.env.observation_space)
        if mask is not None and self._screen.noise:  # The other copies keep their noise.
            shown[~mask] = self._shown[~mask]
        self._shown: Any = shown
        return shown, info

    def step(self, actions: Any) -> Any:
        self.whole_observation, *outcome, info = super().step(actions)
        for copy in np.flatnonzero(info.get("_final_obs", [])):
            info["final_obs"][copy] = self._screen(info["final_obs"][copy])
        self._shown = self._screen(self.whole_observation, self.env.observation_space)
        return self._shown, *outcome, info


class HideState(TwoFormWrapper):
    """A wrapper that shows only some of the observation. A `StatePolicy` sees what it was given.

    Parameters
    ----------
    env : gymnasium.Env or gymnasium.vector.VectorEnv
        The environment.
    show : list or function, optional
        The indices of a vector or `Tuple`, the keys of a `Dict`, or a function of one observation.
        By default everything is shown.
    noise : float, default 0.0
        The deviation of Gaussian noise on what is shown. `reset(seed=)` seeds it.
    observation_space : gymnasium.Space, optional
        The space of a function's results, if they are not to be read as real numbers.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = opegym.HideState(gym.make("CartPole-v1"), show=[0, 2])
    >>> env.reset(seed=0)[0].shape
    (2,)
    """

    vector_form = VectorHideState

    def __init__(
        self,
        env: Any,
        show: Show = None,
        *,
        noise: float = 0.0,
        observation_space: gym.Space[Any] | None = None,
    ) -> None:
        super().__init__(env, show=show, noise=noise, observation_space=observation_space)
        self._screen = _Screen(env.observation_space, show, noise, observation_space)
        self.observation_space = self._screen.space
        self.whole_space = core_space(env.observation_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.whole_observation, info = self.env.reset(seed=seed, options=options)
        self._screen.seed(seed)
        return self._screen(self.whole_observation), info

    def step(self, action: Any) -> Any:
        self.whole_observation, *outcome = self.env.step(action)
        return self._screen(self.whole_observation), *outcome

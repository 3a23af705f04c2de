"""What a vector environment of Stable-Baselines3's is, and what it does, whoever steps it."""

import dataclasses
import operator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from opegym_core.data.log import LogInfo
from opegym_core.data.spaces import Box
from opegym_envs import describe
from opegym_envs.clocks import Clock, clocks_of, least_limit, remote_clocks

_ATTRIBUTE = "_opegym_tap"
_KEEP_REWARDS = (VecCheckNan, VecFrameStack, VecMonitor, VecTransposeImage)


class Tap:
    """The latest outcome of one layer of a vector environment, and a count of its moves.

    It takes over the layer's two methods while any recorder listens. A wrapper would not do, since
    `EvalCallback` demands that the training and evaluation environments have the same wrappers.
    """

    def __init__(self, envs: VecEnv, observation: Any, at_start: list[bool]) -> None:
        self.envs, self.moves = envs, 0
        self.observation, self.at_start = observation, at_start
        self._moves_at_reset = 0 if all(at_start) else None
        self._listeners = 0

    def attach(self) -> None:
        self._listeners += 1
        if self._listeners == 1:
            patches = {"step_wait": self.step_wait, "reset": self.reset, _ATTRIBUTE: self}
            own = vars(self.envs)
            self._replaced = {name: own[name] for name in patches if name in own}
            self._step_wait, self._reset = self.envs.step_wait, self.envs.reset
            own.update(patches)

    def detach(self) -> None:
        self._listeners -= 1
        if not self._listeners:
            for name in ("step_wait", "reset", _ATTRIBUTE):
                del vars(self.envs)[name]
            vars(self.envs).update(self._replaced)
            self._traces = _traces(self.envs)

    @property
    def missed_nothing(self) -> bool:
        """Whether the environment has stood still since `detach`."""
        return all(map(operator.is_, self._traces, _traces(self.envs)))

    def step_wait(self) -> Any:
        self.observation, self.reward, dones, infos = result = self._step_wait()
        self.moves += 1
        self.at_start = dones.tolist()
        if True in self.at_start:  # `VecNormalize` is about to clip these beyond recovery.
            self.final = [info.get("terminal_observation") for info in infos]
        return result

    def reset(self) -> Any:
        self.observation = self._reset()
        self.moves += 1
        self.at_start, self._moves_at_reset = [True] * self.envs.num_envs, self.moves
        return self.observation

    @property
    def was_just_reset(self) -> bool:
        return self.moves == self._moves_at_reset


def _traces(envs: VecEnv) -> list[object]:
    """Return objects of which every reset replaces the first, and every step the second."""
    base = envs.unwrapped
    if isinstance(base, DummyVecEnv):
        return [base._seeds, getattr(base, "actions", None)]
    return [base._seeds, base.reset_infos] if isinstance(base, SubprocVecEnv) else [object()]


def tap_on(model: Any, earlier: Tap | None) -> Tap:
    """Return the tap for a run. It is the `earlier` one if that still knows the environment's state.

    It lies beneath the model's `VecNormalize`, or else beneath SB3's own transposing of images.
    """
    envs, observation = model.env, model._last_obs
    if (normalizer := _innermost_normalizer(envs)) is not None:
        envs, observation = normalizer.venv, normalizer.get_original_obs()
    elif isinstance(envs, VecTransposeImage) and not envs.skip:
        observation = _channels_last(envs, observation)
        envs = envs.venv
    if isinstance(attached := vars(envs).get(_ATTRIBUTE), Tap):
        return attached
    if earlier is not None and earlier.envs is envs and earlier.missed_nothing:
        return earlier
    just_reset = model.num_timesteps == 0
    return Tap(envs, observation, [True] * envs.num_envs if just_reset else _never_stepped(envs))


def _channels_last(transposer: VecTransposeImage, batch: Any) -> Any:
    if isinstance(batch, dict):
        return batch | {key: np.moveaxis(batch[key], 1, -1) for key in transposer.image_space_keys}
    return np.moveaxis(batch, 1, -1)


def _innermost_normalizer(envs: VecEnv) -> VecNormalize | None:
    found = None
    while isinstance(envs, VecEnvWrapper):
        found = envs if isinstance(envs, VecNormalize) else found
        envs = envs.venv
    return found


def _never_stepped(envs: VecEnv) -> list[bool]:
    """Return which have taken no step, by `Monitor`. The model's own flags may be out of date."""
    if not envs.has_attr("get_total_steps"):
        return [False] * envs.num_envs
    return [steps == 0 for steps in envs.env_method("get_total_steps")]


def log_info(envs: VecEnv, seed: int | None) -> LogInfo:
    """Return the metadata for a log. It is read by attribute, since environments may be remote."""
    spec = envs.get_attr("spec", 0)[0]
    actions = describe.core_space(envs.action_space, bounds=True)
    if isinstance(actions, Box) and np.dtype(actions.dtype).kind != "f":
        actions = dataclasses.replace(actions, dtype="float64")  # SB3 sends fractions all the same.
    return LogInfo(
        describe.core_space(envs.observation_space),
        actions,
        horizon=least_limit(clocks(envs)),
        reward_range=envs.get_attr("reward_range", 0)[0] if _pays_as_declared(envs) else None,
        environment=spec and spec.id,
        environment_keywords=spec and describe.plain_keywords(spec.kwargs),
        seed=seed,
        **describe.censoring(envs.get_attr("metadata", 0)[0]),
    )


def _pays_as_declared(envs: VecEnv) -> bool:
    """Return whether these are our environments, with no wrapper that may change a reward."""
    if isinstance(envs, VecEnvWrapper):
        return type(envs) in _KEEP_REWARDS and _pays_as_declared(envs.venv)
    # The wrappers may be in other processes. A spec gives each one's class as an entry point.
    watchers = {f"{kind.__module__}:{kind.__name__}" for kind in describe.watchers()}
    return envs.has_attr("start_many") and all(
        spec and {wrapper.entry_point for wrapper in spec.additional_wrappers} <= watchers
        for spec in envs.get_attr("spec")
    )


def clocks(envs: VecEnv) -> list[Clock]:
    """Return the first environment's clocks."""
    if isinstance(base := envs.unwrapped, DummyVecEnv):
        return clocks_of(base.envs[0])
    spec = envs.get_attr("spec", 0)[0]
    return remote_clocks(envs.has_attr, lambda name: envs.get_attr(name, 0)[0], spec)

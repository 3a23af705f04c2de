"""What a vector environment of Stable-Baselines3's is, and what it does, whoever steps it."""

from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize

from opegym_core.data.log import LogInfo
from opegym_envs import describe
from opegym_envs.clocks import Clock, clocks_of, least_limit, remote_clocks

_ATTRIBUTE = "_opegym_tap"


class Tap:
    """The latest outcome of one layer of a vector environment, and a count of its moves.

    It takes over the layer's two methods and stays for good. A wrapper would not do, since
    `EvalCallback` demands that the training and evaluation environments have the same wrappers.
    """

    def __init__(self, envs: VecEnv, observation: Any, at_start: list[bool]) -> None:
        self.envs, self.moves = envs, 0
        self.observation, self.at_start = observation, at_start
        self._moves_at_reset = 0 if all(at_start) else None
        self._step_wait, self._reset = envs.step_wait, envs.reset
        vars(envs).update({"step_wait": self.step_wait, "reset": self.reset, _ATTRIBUTE: self})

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


def tap_on(model: Any, just_reset: bool) -> Tap:
    """Return the tap beneath the model's `VecNormalize`, or else on its whole environment."""
    normalizer = _innermost_normalizer(model.env)
    envs = model.env if normalizer is None else normalizer.venv
    if isinstance(earlier := vars(envs).get(_ATTRIBUTE), Tap):
        return earlier
    observation = model._last_obs if normalizer is None else normalizer.get_original_obs()
    return Tap(envs, observation, [True] * envs.num_envs if just_reset else _never_stepped(envs))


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
    wrappers = [wrapper.name for wrapper in spec.additional_wrappers] if spec else ["unknown"]
    unchanged = envs.has_attr("start_many") and all(name in describe.WATCHERS for name in wrappers)
    return LogInfo(
        describe.core_space(envs.observation_space),
        describe.core_space(envs.action_space, bounds=True),
        horizon=least_limit(clocks(envs)),
        reward_range=envs.get_attr("reward_range", 0)[0] if unchanged else None,
        environment=spec and spec.id,
        environment_keywords=spec and describe.plain_keywords(spec.kwargs),
        seed=seed,
    )


def clocks(envs: VecEnv) -> list[Clock]:
    """Return the first environment's clocks."""
    if isinstance(base := envs.unwrapped, DummyVecEnv):
        return clocks_of(base.envs[0])
    spec = envs.get_attr("spec", 0)[0]
    return remote_clocks(envs.has_attr, lambda name: envs.get_attr(name, 0)[0], spec)

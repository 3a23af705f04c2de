"""Describing Stable-Baselines3's environments by their attributes, as they may be remote."""

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from opegym_core.data.log import LogInfo
from opegym_envs import describe
from opegym_envs.clocks import Clock, clocks_of, least_limit, remote_clocks


def log_info(envs: VecEnv, seed: int | None) -> LogInfo:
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

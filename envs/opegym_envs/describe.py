"""What any Gymnasium environment can say of itself, in the core's terms."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import vector as vector_wrappers

from opegym_core.data import spaces
from opegym_core.data.log import LogInfo
from opegym_core.errors import OpegymError, unknown
from opegym_core.policies.frames import FrameStack
from opegym_envs.bandit import ConfoundedBanditEnv
from opegym_envs.base import DROPS_OUT, SimulatedEnv
from opegym_envs.clocks import clocks_of, least_limit
from opegym_envs.features import FeatureEnv
from opegym_envs.tabular import TabularEnv
from opegym_envs.vector import SimulatedVectorEnv

AnyEnv = gym.Env[Any, Any] | VectorEnv[Any, Any, Any]
_PASSIVE = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.TimeLimit)


class Watcher:
    """The base of our wrappers that see every step and change none."""


def watchers() -> list[type]:
    """Return the wrappers that change nothing, but must really be stepped."""
    found: list[type] = [wrappers.RecordEpisodeStatistics, *Watcher.__subclasses__()]
    found += [vector_wrappers.RecordEpisodeStatistics, vector_wrappers.DictInfoToList]
    # A monitor can exist only if its library is loaded, so nobody else pays for the import.
    sb3 = sys.modules.get("stable_baselines3.common.monitor")
    return found if sb3 is None else [*found, sb3.Monitor]


def acts_as(env: Any, kinds: Iterable[Any]) -> bool:
    """Return whether it is of one of these classes, and has not replaced their `step` or `reset`."""
    methods = [getattr(method, "__func__", None) for method in (env.step, env.reset)]
    return any(isinstance(env, kind) and methods == [kind.step, kind.reset] for kind in kinds)


def core_space(space: gym.Space[Any], *, bounds: bool = False) -> spaces.Space:
    """Return the core's description of a Gymnasium space."""
    if isinstance(space, gym.spaces.Discrete):
        return spaces.Finite(range(int(space.start), int(space.start + space.n)))
    if isinstance(space, gym.spaces.Box):
        low, high = (tuple(end.ravel().astype(float).tolist()) for end in (space.low, space.high))
        return spaces.Box(space.shape, str(space.dtype), *((low, high) if bounds else ()))
    if isinstance(space, gym.spaces.MultiBinary | gym.spaces.MultiDiscrete):
        if len(space.shape) > 1:
            return spaces.Box(space.shape, str(space.dtype))
        counts = getattr(space, "nvec", np.full(space.shape, 2)).tolist()
        starts = getattr(space, "start", np.zeros(space.shape, dtype=int)).tolist()
        parts = (spaces.Finite(range(s, s + n)) for s, n in zip(starts, counts, strict=True))
        return spaces.Product(tuple(parts), "vector")
    if isinstance(space, gym.spaces.Tuple):
        return spaces.Product(tuple(core_space(part) for part in space.spaces), "tuple")
    if isinstance(space, gym.spaces.Dict):
        return spaces.Product(tuple(map(core_space, space.values())), "dict", tuple(space.keys()))
    raise OpegymError(
        f"A log needs values of a fixed size, and {space} has none. Wrap the environment in "
        "gymnasium.wrappers.TransformObservation to give it one."
    )


def layers(env: AnyEnv) -> list[Any]:
    """Return the wrappers from the outside in, then the environment itself."""
    if not isinstance(env, gym.Env | VectorEnv):
        raise OpegymError(f"Expected a Gymnasium environment, such as gym.make(id); found {env!r}.")
    found: list[Any] = [env]
    while isinstance(found[-1], gym.Wrapper | gym.vector.VectorWrapper):
        found.append(found[-1].env)
    return found


def changing_wrappers(env: AnyEnv) -> list[Any]:
    """Return the wrappers that may change what an agent sees or earns, but for those in `copies`."""
    harmless = [*_PASSIVE, *watchers()]
    return [layer for layer in layers(env)[:-1] if not acts_as(layer, harmless)]


def copies(env: AnyEnv) -> Sequence[AnyEnv]:
    """Return the environments in a vector, each with its own wrappers, if they are within reach."""
    inner = layers(env)[-1]
    is_open = isinstance(inner, gym.vector.SyncVectorEnv) and not changing_wrappers(env)
    return inner.envs if is_open else []


def innermost(env: AnyEnv) -> Any:
    """Return the single environment at the heart of any wrappers and vectors."""
    inner = layers(env)[-1]
    if isinstance(inner, SimulatedVectorEnv):
        return inner.single
    return inner.envs[0].unwrapped if isinstance(inner, gym.vector.SyncVectorEnv) else inner


def batch_simulator(env: AnyEnv) -> SimulatedEnv | None:
    """Return the environment's batched dynamics, if running them is the same as stepping it."""
    *outer, inner = layers(env)
    inner = inner.single if isinstance(inner, SimulatedVectorEnv) else inner
    ours = acts_as(inner, (TabularEnv, ConfoundedBanditEnv, FeatureEnv))
    return inner if ours and all(acts_as(layer, _PASSIVE) for layer in outer) else None


def time_limit(env: AnyEnv) -> int | None:
    """Return the most steps that an episode can have, if that is known.

    Beneath a frame skip this counts frames, which a recorder finds out at its first step.
    """
    return least_limit(clocks_of(env))


def log_info(env: AnyEnv, seed: int | None = None) -> LogInfo:
    """Return the metadata for a log of this environment."""
    if each := copies(env):
        return shared_info([log_info(copy, seed) for copy in each])
    inner = layers(env)[-1]
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    unchanged = not changing_wrappers(env)
    ours = unchanged and isinstance(innermost(env), SimulatedEnv)
    return LogInfo(
        core_space(getattr(env, f"{prefix}observation_space")),
        core_space(getattr(env, f"{prefix}action_space"), bounds=True),
        horizon=time_limit(env),
        reward_range=innermost(env).reward_range if ours else None,
        environment=inner.spec and inner.spec.id,
        environment_keywords=plain_keywords(inner.spec.kwargs) if inner.spec else None,
        seed=seed,
        **censoring(inner.metadata),
    )


def censoring(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `LogInfo` by which drop-outs are read as those of a user's table are."""
    return {"from_table": True, "independent": True} if metadata.get(DROPS_OUT) else {}


def shared_info(infos: Sequence[LogInfo]) -> LogInfo:
    """Return the first one's metadata, without what the others say differently of the environment."""
    differing: dict[str, Any] = {
        name: None
        for name in ("horizon", "reward_range", "environment", "environment_keywords")
        if any(getattr(info, name) != getattr(infos[0], name) for info in infos[1:])
    }
    return dataclasses.replace(infos[0], **differing)


def plain_keywords(keywords: dict[str, Any]) -> dict[str, Any] | None:
    """Return the keywords that remake an environment, or None if they are not plain data."""
    vector_only = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers", "render_mode")
    kept = {name: value for name, value in keywords.items() if name not in vector_only}
    try:
        return dict(json.loads(json.dumps(kept, default=lambda value: value.tolist())))
    except (AttributeError, TypeError, ValueError):
        return None


def named_policy(env: AnyEnv, name: str) -> object:
    """Return one of the environment's named policies."""
    policies = {"uniform": "uniform", **getattr(innermost(env), "policies", {})}
    if name not in policies:
        raise unknown("policy", name, policies)
    return policies[name]


def beneath_stack(env: AnyEnv) -> tuple[AnyEnv, FrameStack | None]:
    """Return the environment under a frame stack and that stack, if no other wrapper changes it."""
    changing = changing_wrappers(env)
    if len(changing) != 1 or not acts_as(wrapper := changing[0], [wrappers.FrameStackObservation]):
        return env, None
    frame = core_space(wrapper.env.observation_space)
    return wrapper.env, frame_stack(
        frame, wrapper.stack_size, wrapper.padding_type, wrapper.padding_value
    )


def frame_stack(
    frame: spaces.Space, count: int, padding_type: str, padding_value: Any
) -> FrameStack:
    """Return the stack that a `FrameStackObservation` with these attributes makes."""
    if padding_type == "reset":
        return FrameStack(frame, count, None)
    return FrameStack(frame, count, frame.encode(frame.stack([padding_value])).ravel())

"""What any Gymnasium environment can say of itself, in the core's terms."""

import json
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv

from opegym_core.data import spaces
from opegym_core.data.log import LogInfo
from opegym_core.errors import OpegymError, unknown
from opegym_core.policies.frames import FrameStack
from opegym_envs.base import SimulatedEnv
from opegym_envs.clocks import clocks_of, least_limit
from opegym_envs.vector import SimulatedVectorEnv

AnyEnv = gym.Env[Any, Any] | VectorEnv[Any, Any, Any]
_PASSIVE = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.TimeLimit)
# These watch every step, so they must really be stepped, but they change nothing.
WATCHERS = ("Monitor", "RecordEpisodeStatistics", "RecordTrajectories", "RecordVectorTrajectories")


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


def changing_wrappers(env: AnyEnv) -> list[str]:
    """Return the names of the wrappers that may change what an agent sees or earns."""
    names = [type(layer).__name__ for layer in layers(env)[:-1] if not isinstance(layer, _PASSIVE)]
    return [name for name in names if name not in WATCHERS]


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
    ours = isinstance(inner, SimulatedEnv) and all(
        method.__module__.startswith("opegym_envs") for method in (inner.step, inner.reset)
    )
    return inner if ours and all(isinstance(layer, _PASSIVE) for layer in outer) else None


def time_limit(env: AnyEnv) -> int | None:
    """Return the most steps that an episode can have, if that is known.

    Beneath a frame skip this counts frames, which a recorder finds out at its first step.
    """
    return least_limit(clocks_of(env))


def log_info(env: AnyEnv, seed: int | None = None) -> LogInfo:
    """Return the metadata for a log of this environment."""
    inner = layers(env)[-1]
    if isinstance(inner, gym.vector.SyncVectorEnv) and not changing_wrappers(env):
        return log_info(inner.envs[0], seed)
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
    )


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
    if changing_wrappers(env) != [wrappers.FrameStackObservation.__name__]:
        return env, None
    wrapper = next(x for x in layers(env) if isinstance(x, wrappers.FrameStackObservation))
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

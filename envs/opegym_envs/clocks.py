"""The counters that end episodes, and whether they count the steps that an agent takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from opegym_envs.base import SimulatedEnv
from opegym_envs.vector import SimulatedVectorEnv


class Clock(NamedTuple):
    """A limit on an episode's steps, and the count so far. That is 0 if it cannot be read."""

    limit: int
    elapsed: int = 0


def clocks_of(env: Any) -> list[Clock]:
    """Return the clocks of an environment, or of the first in a vector."""
    if isinstance(env, gym.wrappers.TimeLimit):
        return [*_clock(env._max_episode_steps, env._elapsed_steps), *clocks_of(env.env)]
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return clocks_of(env.env)
    if isinstance(env, gym.vector.SyncVectorEnv):
        return clocks_of(env.envs[0])
    if isinstance(env, gym.vector.AsyncVectorEnv):
        return remote_clocks(
            lambda name: all(env.call("has_wrapper_attr", name)),
            lambda name: env.get_attr(name)[0],
            env.spec,
        )
    if isinstance(env, SimulatedVectorEnv):
        return [*_specified(env.spec), *_clock(env.single.horizon)]
    if isinstance(env, gym.vector.VectorEnv):
        return _specified(env.spec)
    return _clock(env.horizon, getattr(env, "_step", 0)) if isinstance(env, SimulatedEnv) else []


def remote_clocks(
    has: Callable[[str], bool], get: Callable[[str], Any], spec: EnvSpec | None
) -> list[Clock]:
    """Return the clocks of an environment in another process, from its attributes by name."""

    def attribute(name: str) -> Any:
        return get(name) if has(name) else None

    outermost = _clock(attribute("_max_episode_steps"), attribute("_elapsed_steps"))
    own = _clock(attribute("horizon"), attribute("_step")) if has("start_many") else []
    beneath = [clock for clock in _specified(spec) if clock.limit not in dict(outermost)]
    return [*outermost, *own, *beneath]


def least_limit(clocks: Sequence[Clock]) -> int | None:
    return min((clock.limit for clock in clocks), default=None)


def limit_counts_steps(after: Sequence[Clock], before: Sequence[Clock] = ()) -> bool:
    """Return whether `least_limit` is in an agent's steps, from the clocks after one such step.

    A clock beneath a frame skip runs fast. Without `before`, the step was an episode's first.
    """
    starts = [clock.elapsed for clock in before] or [0] * len(after)
    horizon = least_limit(after) or 0
    return all(
        clock.limit >= horizon * (clock.elapsed - start)
        for clock, start in zip(after, starts, strict=True)
    )


def _clock(limit: int | None, elapsed: int | None = 0) -> list[Clock]:
    return [Clock(int(limit), int(elapsed or 0))] if limit and limit > 0 else []


def _specified(spec: EnvSpec | None) -> list[Clock]:
    """Return the spec's clock. `make_vec` puts a user's limit among the keywords, not in its field."""
    if spec is None:
        return []
    return _clock(spec.kwargs.get("max_episode_steps") or spec.max_episode_steps)

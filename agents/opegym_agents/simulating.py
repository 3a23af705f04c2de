"""Ground truth by simulation, for environments that have no tables."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

from opegym_agents.collecting import COPIES_RECORDED, run_policy
from opegym_agents.resolve import resolve_in
from opegym_agents.run import Run
from opegym_core import limits
from opegym_core.errors import OpegymError
from opegym_envs import describe
from opegym_envs.base import DROPS_OUT, SimulatedEnv
from opegym_envs.describe import AnyEnv
from opegym_envs.truth import TrueValue
from opegym_envs.vector import SimulatedVectorEnv
from opegym_envs.wrappers.delay import DelayAction
from opegym_envs.wrappers.drift import DriftParameters
from opegym_envs.wrappers.hiding import HideState

_COPIES = 256


def simulated_value(
    env: AnyEnv, policy: object, gamma: float, episodes: int, rng: np.random.Generator
) -> TrueValue:
    """Return the mean discounted return of so many episodes, none of which drops out."""
    env = _without_drop_out(_unwatched(_one_of(env)))
    obeys_masks = getattr(resolve_in(env, policy), "obeys_masks", False)
    if isinstance(env, gym.Env) and not obeys_masks and describe.batch_simulator(env) is None:
        env = _vectorised(env, min(episodes, _COPIES)) or env
    info = describe.log_info(env)
    longest = limits.HORIZON if info.horizon else limits.SIMULATED_STEPS
    run = Run(info, rng, False, episodes, COPIES_RECORDED, True, longest)
    log = run_policy(env, resolve_in(env, policy), episodes, run)
    if log.info.notes or log.dropped_out.any():
        cause = (
            " ".join(log.info.notes)
            or "Some dropped out, which cannot be turned off where `dropout` drifts or in an async vector."
        )
        raise OpegymError(f"A true value needs every episode. {cause}")
    returns = log.returns(gamma)
    return TrueValue(returns.mean(), returns.std(ddof=1) / np.sqrt(episodes))


def _one_of(env: AnyEnv) -> AnyEnv:
    """Return the first of a vector's copies, once they are seen to be alike."""
    each = describe.copies(env) or [env]
    kinds = [(describe.log_info(one), list(map(_settings, describe.layers(one)))) for one in each]
    if any(kind != kinds[0] for kind in kinds):
        raise OpegymError("The vector's environments differ. Pass one of them.")
    if len(each) > 1 and any(isinstance(x, DriftParameters) for x in describe.layers(each[0])):
        raise OpegymError(
            "Each of the vector's environments drifts by its own count of episodes. Pass one of "
            "them, with the episodes= that each one runs."
        )
    return each[0]


def _settings(layer: Any) -> tuple[type, dict[str, str]]:
    """Return a wrapper's type and arguments. Each copy may have made its own like functions."""
    given = vars(layer).get("_saved_kwargs", {})
    return type(layer), {name: repr(x) for name, x in given.items() if not callable(x)}


def _unwatched(env: Any) -> Any:
    """Return the environment beneath its recorders and monitors, which are not to see these runs."""
    while describe.acts_as(env, describe.watchers()):
        env = env.env
    if any(isinstance(layer, describe.Watcher) for layer in describe.layers(env)):
        raise OpegymError("The recorder would log the simulation. Pass the environment without it.")
    return env


def _without_drop_out(env: AnyEnv) -> AnyEnv:
    """Return a copy in which nobody drops out, if anybody may."""
    if isinstance(describe.innermost(env), SimulatedEnv) and env.unwrapped.metadata.get(DROPS_OUT):
        env = copy.deepcopy(env)
        for one in getattr(env.unwrapped, "envs", [env]):
            describe.innermost(one).change(dropout=0)
    return env


def _vectorised(env: gym.Env[Any, Any], count: int) -> AnyEnv | None:
    """Return the native vector form under the same wrappers, if it is sure to behave alike."""
    inner, wrappers = env.unwrapped, describe.changing_wrappers(env)
    if any(type(wrapper) not in (HideState, DelayAction) for wrapper in wrappers):
        return None
    limit, spec = describe.time_limit(env), inner.spec
    envs: AnyEnv
    if (ours := describe.batch_simulator(inner)) is not None and limit == ours.horizon:
        envs = SimulatedVectorEnv(ours, count)
    elif spec and spec.vector_entry_point and limit and _is_as_made(inner):
        envs = gym.make_vec(spec, count, "vector_entry_point", max_episode_steps=limit)
    else:
        return None
    for wrapper in reversed(wrappers):
        envs = type(wrapper)(envs, **wrapper._saved_kwargs)
    return envs


def _is_as_made(env: Any) -> bool:
    """Return whether this is Gymnasium's CartPole, with the attributes that its spec gives it."""
    if type(env) is not CartPoleEnv or env.spec is None:
        return False
    fresh = vars(gym.make(env.spec).unwrapped)
    settings = [name for name, value in fresh.items() if isinstance(value, float | int | str)]
    return vars(env).keys() - fresh.keys() <= {"_np_random", "_np_random_seed"} and all(
        fresh[name] == getattr(env, name) for name in settings
    )

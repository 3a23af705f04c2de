"""Turning whatever a user calls a policy into a core policy."""

import dataclasses
import sys
from collections.abc import Callable

from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import OpegymError
from opegym_core.files.given_policy import as_policy
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.frames import is_stack_of, newest_frame
from opegym_core.policies.tables import StatePolicy
from opegym_core.policies.views import Converted, seen_through
from opegym_envs import describe
from opegym_envs.states import Insider, own_state, whole_observation
from opegym_envs.tabular import TabularEnv

Agent = BasePolicy | StatePolicy | Insider


def resolve(given: object, info: LogInfo, rows: Callable[[], Log] | None = None) -> BasePolicy:
    """Return the policy for any of the core's forms or a Stable-Baselines3 model.

    Some `rows` of a log can show that a model was trained on observations of another scale.
    """
    observations, actions = info.observation_space, info.action_space
    # A model can exist only if its library is loaded, so nobody else pays for the import.
    if "stable_baselines3" in sys.modules:
        from opegym_agents.sb3 import fitting, frozen

        if frozen.is_model(given):
            given = frozen.freeze(given)
        if isinstance(given, frozen.Frozen):
            given = fitting.fitted(given, observations, actions, None if rows is None else rows())
    return as_policy(given, observations, actions, (info.observation_name, info.action_name))


def resolve_in(env: describe.AnyEnv, given: object) -> Agent:
    """Return the policy to run in an environment, where names and hidden state are allowed.

    A `StatePolicy` stays one only if it is a table over a tabular environment's states.
    """
    info = describe.log_info(env)
    if isinstance(given, str):
        given = named_for(info, env, given)
    if not isinstance(given, StatePolicy):
        return resolve(given, info)
    if isinstance(given.policy, str) and given.policy in _named(env):
        named = _named(env)[given.policy]
        given = named if isinstance(named, StatePolicy) else StatePolicy(named)
    if given.is_table and plain_tables(env) is not None:
        return given
    # An environment's own loggers are written for its state, whatever wraps it.
    is_own = any(given is policy for policy in _named(env).values())
    whole = None if is_own else whole_observation(env)
    view = whole or own_state(env)
    if view is None:
        raise OpegymError("A StatePolicy needs a hidden state: wrap the environment in HideState.")
    if whole is None and given.needs_observation:
        raise OpegymError(
            "A table by state and observation needs one of our tabular environments, without "
            "wrappers that change it."
        )
    seen = dataclasses.replace(info, observation_space=view.space)
    return Insider(resolve(given.policy, seen), view)


def _named(env: describe.AnyEnv) -> dict[str, object]:
    return dict(getattr(describe.innermost(env), "policies", {}))


def plain_tables(env: describe.AnyEnv) -> TabularEnv | None:
    """Return a tabular environment, if the agent's observations are its own or a stack of them."""
    unstacked, inner = describe.beneath_stack(env)[0], describe.innermost(env)
    wrapped = any(map(describe.changing_wrappers, [unstacked, *describe.copies(unstacked)]))
    return inner if isinstance(inner, TabularEnv) and not wrapped else None


def named_for(info: LogInfo, env: describe.AnyEnv, name: str) -> object:
    """Return an environment's named policy. Of stacked observations it reads the newest."""
    policy = describe.named_policy(env, name)
    if name == "uniform" or not isinstance(policy, BasePolicy):
        return policy
    own = describe.core_space(describe.innermost(env).observation_space)
    if not is_stack_of(own, info.observation_space):
        return policy
    note = f"The observations are read as stacked frames, and {name!r} acts on the newest."
    return seen_through(Converted(newest_frame), policy, note)

"""Turning whatever a user calls a policy into a core policy."""

import sys
from collections.abc import Callable

from opegym_core.data.log import Log, LogInfo
from opegym_core.files.given_policy import as_policy
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.frames import is_stack_of, newest_frame
from opegym_core.policies.tables import StatePolicy
from opegym_core.policies.views import Converted, seen_through
from opegym_envs import describe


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


def resolve_in(env: describe.AnyEnv, given: object) -> BasePolicy | StatePolicy:
    """Return the policy to run in an environment, where names and hidden state are allowed."""
    info = describe.log_info(env)
    if isinstance(given, str):
        given = named_for(info, env, given)
    return given if isinstance(given, StatePolicy) else resolve(given, info)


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

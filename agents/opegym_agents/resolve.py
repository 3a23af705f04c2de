"""Turning whatever a user calls a policy into a core policy."""

import sys

from opegym_core.data.spaces import Space
from opegym_core.files.given_policy import as_policy
from opegym_core.policies.base import BasePolicy
from opegym_core.policies.tables import StatePolicy
from opegym_envs import describe


def resolve(given: object, observations: Space, actions: Space) -> BasePolicy:
    """Return the policy for any of the core's forms or a Stable-Baselines3 model."""
    # A model can exist only if its library is loaded, so nobody else pays for the import.
    if "stable_baselines3" in sys.modules:
        from opegym_agents.sb3 import frozen

        if frozen.is_model(given):
            given = frozen.freeze(given)
        if isinstance(given, BasePolicy):
            frozen.check_spaces(given, observations, actions)
    return as_policy(given, observations, actions)


def resolve_in(env: describe.AnyEnv, given: object) -> BasePolicy | StatePolicy:
    """Return the policy to run in an environment, where names and hidden state are allowed."""
    if isinstance(given, str):
        given = describe.named_policy(env, given)
    if isinstance(given, StatePolicy):
        return given
    info = describe.log_info(env)
    return resolve(given, info.observation_space, info.action_space)

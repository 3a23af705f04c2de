"""`collect`: any agent, any environment, one log."""

import dataclasses

import numpy as np
from gymnasium.vector import VectorEnv

from opegym_agents.acting import Actor
from opegym_agents.batched import collect_batched
from opegym_agents.resolve import resolve_in
from opegym_agents.stepping import collect_stepwise, collect_vectorised
from opegym_core import spaces
from opegym_core.arrays import generator
from opegym_core.errors import OpegymError, flag, whole_number
from opegym_core.log import Log
from opegym_core.policy import StatePolicy
from opegym_envs import describe
from opegym_envs.tabular import TabularEnv


def collect(
    env: describe.AnyEnv,
    agent: object,
    episodes: int,
    *,
    seed: int | np.random.Generator | None = None,
    oracle: bool = False,
) -> Log:
    """Run an agent for a number of whole episodes, and return their log.

    If the agent acts on something hidden, the log is what an onlooker would have: no hidden part
    and no propensities. `oracle=True` adds both.
    """
    episodes, oracle = whole_number("episodes", episodes), flag("oracle", oracle)
    rng = generator(seed)
    info = describe.log_info(env, seed if isinstance(seed, int) else None)
    policy = resolve_in(env, agent)
    inner = None if describe.changing_wrappers(env) else describe.innermost(env)
    actor = Actor(policy, info, inner)
    keep_state = oracle and isinstance(inner, TabularEnv) and inner.model.emissions is not None
    if (simulator := describe.batch_simulator(env)) is not None:
        log = collect_batched(simulator, actor, episodes, info, rng, keep_state)
    elif not isinstance(env, VectorEnv):
        log = collect_stepwise(env, actor, episodes, info, rng, keep_state)
    elif keep_state or isinstance(policy, StatePolicy) or getattr(policy, "obeys_masks", False):
        raise OpegymError(
            "Hidden states and action masks cannot be read through this vector environment. "
            "Pass a single environment."
        )
    else:
        log = collect_vectorised(env, actor, episodes, info, rng)

    if (visible := getattr(policy, "visible", None)) is not None:
        log = _first_features(log, visible)
    if not oracle and (visible is not None or isinstance(policy, StatePolicy)):
        log = dataclasses.replace(log, propensity=None, hidden_state=None)
    return log


def _first_features(log: Log, visible: int) -> Log:
    """Keep the first features as the observation, and move the others to the hidden state."""
    return dataclasses.replace(
        log,
        info=dataclasses.replace(log.info, observation_space=spaces.Box((visible,))),
        observation=log.observation[:, :visible].copy(),
        final_observation=log.final_observation[:, :visible].copy(),
        hidden_state=log.observation[:, visible:].copy(),
    )

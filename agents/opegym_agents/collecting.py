"""`collect`: any agent, any environment, one log."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np
from gymnasium.vector import VectorEnv

from opegym_agents.acting import Actor
from opegym_agents.batched import collect_batched
from opegym_agents.learners.history import History, InTurn
from opegym_agents.learners.tabular import LEARNERS, TabularLearner
from opegym_agents.resolve import Agent, plain_tables, resolve_in
from opegym_agents.run import Run
from opegym_agents.stepping import collect_stepwise, collect_vectorised
from opegym_core import limits
from opegym_core.arrays import generator
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo, concatenate, with_notes
from opegym_core.errors import OpegymError, flag, whole_number
from opegym_core.policies.base import Learner
from opegym_core.policies.tables import StatePolicy
from opegym_envs import describe
from opegym_envs.describe import AnyEnv
from opegym_envs.masks import has_mask_method, warn_of_no_masks
from opegym_envs.states import Insider, StateView, own_state, whole_observation
from opegym_envs.tabular import TabularEnv

_BY_STEP = (
    "The list of tables was read as one table for each step, not as policies that take turns."
)
# How many times collecting holds the log at its peak.
_COPIES_BATCHED, _COPIES_IN_TURNS, COPIES_RECORDED = 2, 3, 6


def collect(
    env: AnyEnv,
    agent: object,
    episodes: int,
    *,
    seed: int | np.random.Generator | None = None,
    oracle: bool = False,
    propensities: bool | None = None,
) -> Log:
    """Return the log of an agent's run of so many whole episodes.

    Parameters
    ----------
    env : gymnasium.Env or gymnasium.vector.VectorEnv
        The environment. A learner needs a single one.
    agent : policy, learner or list of policies
        A policy as for `evaluate`, a `StatePolicy`, a list of policies that take turns, a learner
        such as `UCBVI`, or one of the learners' names "ucb-vi", "greedy", "thompson" and "sarsa".
    episodes : int
        The number of episodes. Their log must fit within the limit in docs/large-logs.md.
    seed : int or numpy.random.Generator, optional
        The seed of both the agent and the environment.
    oracle : bool, default False
        If the agent acts on something hidden, the log is by default what an onlooker would have,
        with no hidden part and no propensities. True adds both.
    propensities : bool, optional
        Whether the log has the agent's true propensities, whatever it acts on and whatever `oracle` is.

    Returns
    -------
    Log
        The episodes, in the order of collection.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> env = gym.make("Maintenance-POMDP-v0")
    >>> opegym.collect(env, "uniform", 100, seed=0)
    <Log of 100 episodes, 1,200 steps from Maintenance-POMDP-v0>

    The expert sees the hidden state, so its propensities are left out.

    >>> opegym.collect(env, "expert", 100, seed=0).propensity is None
    True
    """
    episodes, oracle = whole_number("episodes", episodes), flag("oracle", oracle)
    kept = None if propensities is None else flag("propensities", propensities)
    log = _collected(env, agent, episodes, seed, oracle, oracle or bool(kept))
    return dataclasses.replace(log, propensity=None) if kept is False else log


def _collected(
    env: AnyEnv,
    agent: object,
    episodes: int,
    seed: int | np.random.Generator | None,
    oracle: bool,
    tells: bool,
) -> Log:
    """Return the log. An agent that acts on something hidden `tells` its propensities or not."""
    rng = generator(seed)
    info = describe.log_info(env, seed if isinstance(seed, int) else None)
    named = getattr(describe.innermost(env), "policies", {})
    if isinstance(agent, str) and agent in LEARNERS.keys() - named:
        agent = LEARNERS[agent]()
    run = _new_run(env, agent, episodes, info, rng, oracle)
    if isinstance(agent, Learner):
        return _learning(env, agent, episodes, run)
    if isinstance(agent, History):
        sizes = map(spaces.size, (info.observation_space, info.action_space))
        if not len(agent) or agent.best.shape[1:] != (info.horizon, *sizes):
            raise OpegymError("These policies come from an environment of another size or horizon.")
        return _with_turns(_acting(env, InTurn(agent), episodes, run, tells), len(agent))
    if not _is_list_of_policies(agent, info):
        log = _acting(env, agent, episodes, run, tells)
        return with_notes(log, _BY_STEP) if _is_list_of_tables(agent, info) else log
    turns = [np.arange(first, episodes, len(agent)) for first in range(min(len(agent), episodes))]
    logs = [_acting(env, agent[i], len(turn), run, tells) for i, turn in enumerate(turns)]
    if len({log.info.observation_space for log in logs}) > 1:
        raise OpegymError("Policies that take turns must leave the same features in the log.")
    joined = concatenate(logs)
    logs.clear()  # Reordering makes another copy.
    return _with_turns(joined[np.argsort(np.concatenate(turns))], len(agent))


def _new_run(
    env: AnyEnv, agent: object, episodes: int, info: LogInfo, rng: np.random.Generator, oracle: bool
) -> Run:
    """Return the run for this way of collecting, or refuse if even the least log is too large."""
    simulator, learns = describe.batch_simulator(env), isinstance(agent, Learner)
    in_turns = isinstance(agent, History) or _is_list_of_policies(agent, info)
    compiled = _compiled_simulator(env, agent) is not None
    if simulator is None or (learns and not compiled):
        copies = COPIES_RECORDED
    else:
        copies = _COPIES_IN_TURNS if in_turns else _COPIES_BATCHED
    tables = plain_tables(env)
    keep_state = oracle and (tables is None or tables.model.emissions is not None)
    alike = not (learns or in_turns)
    run = Run(info, rng, keep_state, episodes, copies, alike, limits.HORIZON)
    # The compiled loop allocates episodes of full length.
    full = compiled or (isinstance(simulator, TabularEnv) and not simulator.model.terminal.any())
    run.check_size(episodes * ((info.horizon or 1) if full else 1))
    return run


def _compiled_simulator(env: AnyEnv, agent: object) -> TabularEnv | None:
    """Return the environment in whose tables a learner can run without stepping it."""
    simulator = describe.batch_simulator(env)
    if isinstance(agent, TabularLearner) and isinstance(simulator, TabularEnv):
        return None if simulator.observe_step else simulator
    return None


def _is_list_of_policies(agent: object, info: LogInfo) -> TypeGuard[Sequence[object]]:
    """Return whether this lists policies. As many tables as steps are one by-step policy."""
    if not isinstance(agent, list | tuple) or not agent:
        return False
    if not all(isinstance(item, list | tuple | np.ndarray | numbers.Number) for item in agent):
        return True
    if _is_list_of_tables(agent, info):
        return info.horizon not in (None, len(agent))
    return max(_depths(agent)) > _table_axes(info)


def _is_list_of_tables(agent: object, info: LogInfo) -> bool:
    return isinstance(agent, list | tuple) and _depths(agent) == {_table_axes(info)}


def _depths(items: Sequence[object]) -> set[int]:
    return {np.array(item, dtype=object).ndim for item in items}


def _table_axes(info: LogInfo) -> int:
    return len(info.observation_space.counts or ()) + 1


def _with_turns(log: Log, policies: int) -> Log:
    return dataclasses.replace(log, policy_version=log.episode % policies)


def _learning(env: AnyEnv, learner: Learner, episodes: int, run: Run) -> Log:
    if isinstance(env, VectorEnv):
        raise OpegymError("A learner runs one episode after another: pass a single environment.")
    learner.prepare(run.info, episodes)
    if (simulator := _compiled_simulator(env, learner)) is not None:
        assert isinstance(learner, TabularLearner)
        return learner.run_compiled(simulator, episodes, run.rng, run.keep_state)
    return collect_stepwise(env, learner, episodes, run)


def _acting(env: AnyEnv, agent: object, episodes: int, run: Run, tells: bool) -> Log:
    policy = resolve_in(env, agent)
    log = run_policy(env, policy, episodes, run)
    if (visible := getattr(policy, "visible", None)) is not None:
        log = _first_features(log, visible, run.keep_state)
    if not tells and (visible is not None or isinstance(policy, StatePolicy | Insider)):
        log = dataclasses.replace(log, propensity=None)
    return log


def run_policy(env: AnyEnv, policy: Agent, episodes: int, run: Run) -> Log:
    """Return the log of a fixed policy with its propensities, by the fastest way that is exact."""
    actor = Actor(policy, run.info, plain_tables(env))
    obeys_masks = actor.obeys_masks
    simulator = None if obeys_masks and has_mask_method(env) else describe.batch_simulator(env)
    if simulator is not None:
        log = collect_batched(simulator, actor, episodes, run)
    elif not isinstance(env, VectorEnv):
        log = collect_stepwise(env, actor, episodes, run, _view(env, policy, run))
    elif obeys_masks:
        raise OpegymError(
            "Action masks cannot be read through this vector environment. Pass a single environment."
        )
    else:
        log = collect_vectorised(env, actor, episodes, run, _view(env, policy, run))
    if obeys_masks and log.action_mask is None:
        warn_of_no_masks()
    return log


def _view(env: AnyEnv, policy: Agent, run: Run) -> StateView | None:
    """Return the hidden state that the policy acts on, or else the one that the log is to keep."""
    if isinstance(policy, Insider):
        return policy.view
    if isinstance(policy, StatePolicy):
        return own_state(env)
    return whole_observation(env) or own_state(env) if run.keep_state else None


def _first_features(log: Log, visible: int, keep_state: bool) -> Log:
    """Return the log with the first features as its observation, and the others as hidden state."""
    return dataclasses.replace(
        log,
        info=dataclasses.replace(log.info, observation_space=spaces.Box((visible,))),
        observation=log.observation[:, :visible].copy(),
        final_observation=log.final_observation[:, :visible].copy(),
        hidden_state=log.observation[:, visible:].copy() if keep_state else None,
    )

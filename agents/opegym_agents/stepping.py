"""Collecting from any Gymnasium environment, through `reset` and `step`."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from opegym_agents.acting import Actor
from opegym_agents.run import Run
from opegym_core.arrays import Array
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.policies.base import Learner
from opegym_envs.autoreset import AutoresetMode
from opegym_envs.masks import MaskReader
from opegym_envs.recording.tape import copier
from opegym_envs.recording.wrappers import RecordTrajectories, RecordVectorTrajectories
from opegym_envs.states import StateView


def environment_seed(rng: np.random.Generator) -> int:
    """Return a seed for `reset` whose stream is apart from `rng`'s own."""
    return int(rng.integers(2**31))


def collect_stepwise(
    env: gym.Env[Any, Any],
    agent: Actor | Learner,
    episodes: int,
    run: Run,
    view: StateView | None = None,
) -> Log:
    """Return a log of one environment, run one episode after another.

    A learner must be prepared. It sees each outcome before its next action.
    """
    recorder, keep = RecordTrajectories(env), copier(run.info.observation_space)
    masks, states = MaskReader(env, run.info.action_space), []
    for episode in range(episodes):
        run.begin(1)
        following, details = recorder.reset(seed=None if episode else environment_seed(run.rng))
        for step in range(run.longest):
            run.spend(1)
            if isinstance(agent, Learner):
                observation = keep(following)
                action, propensity = agent.act(observation, step, run.rng)
                recorder.set_propensity(propensity, policy_version=agent.version)
            else:
                mask = masks.allowed(details) if agent.obeys_masks else None
                state = view and view.read()
                if view and run.keep_state:
                    states.append(view.space.encode(state))
                action, propensity = agent.act_once(following, step, run.rng, state, mask)
                recorder.set_propensity(propensity, action_mask=mask)
            following, reward, terminated, truncated, details = recorder.step(action)
            if isinstance(agent, Learner):
                agent.learn(observation, action, float(reward), terminated or truncated)
            if terminated or truncated:
                break
        else:
            raise run.endless()
    return _completed(recorder.log, run, np.concatenate(states) if states else None)


def collect_vectorised(
    envs: VectorEnv[Any, Any, Any], actor: Actor, episodes: int, run: Run, view: StateView | None
) -> Log:
    """Return the first episodes to begin. The first to end would be biased towards short ones."""
    recorder, count = RecordVectorTrajectories(envs), envs.num_envs
    observation, _ = recorder.reset(seed=environment_seed(run.rng))
    memory, step = actor.initial_memory(count), np.zeros(count, dtype=np.int64)
    episode, begun, states, owners = np.arange(count), count, [], []
    wanted = episode < episodes
    waiting = np.zeros(count, dtype=bool)
    run.begin(count)
    while wanted.any() or begun < episodes:
        run.spend(count)
        state = view and view.read()
        if view and run.keep_state:
            states.append(view.space.encode(state)[wanted])
            owners.append(episode[wanted])
        action, propensity, memory = actor.act(observation, step, memory, run.rng, state)
        recorder.set_propensity(propensity)
        observation, _, terminated, truncated, _ = recorder.step(action)
        ended = terminated | truncated
        if recorder.mode is AutoresetMode.DISABLED and ended.any():
            observation, _ = recorder.reset(options={"reset_mask": ended})
        fresh = waiting if recorder.mode is AutoresetMode.NEXT_STEP else ended
        waiting = ended
        step = np.where(ended | fresh, 0, step + 1)
        memory[fresh] = actor.initial_memory(int(fresh.sum()))
        wanted &= ~ended
        episode[fresh] = begun + np.arange(fresh.sum())
        wanted[fresh] = episode[fresh] < episodes
        begun += int(fresh.sum())
        run.begin(int(fresh.sum()))
        if step.max() >= run.longest:
            raise run.endless()
    rows = np.concatenate(states)[np.concatenate(owners).argsort(kind="stable")] if states else None
    return _completed(recorder.log[:episodes], run, rows)


def _completed(log: Log, run: Run, states: Array | None) -> Log:
    """Return the log with the run's seed and any hidden states, which the recorder was never told."""
    if states is not None and log.steps != len(states):
        raise OpegymError(f"oracle=True needs every episode. {' '.join(log.info.notes)}")
    info = dataclasses.replace(log.info, seed=run.info.seed)
    return dataclasses.replace(log, info=info, hidden_state=states)

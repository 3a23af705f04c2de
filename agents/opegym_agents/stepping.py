"""Collecting from any Gymnasium environment, through `reset` and `step`."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from opegym_agents.acting import Actor
from opegym_agents.run import Run
from opegym_core import limits
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.policies.base import Learner
from opegym_envs.autoreset import AutoresetMode
from opegym_envs.masks import MaskReader
from opegym_envs.recording.tape import copier
from opegym_envs.recording.wrappers import RecordTrajectories, RecordVectorTrajectories

ENDLESS = (
    f"An episode is still running after {limits.HORIZON:,} steps. "
    "Give the environment a time limit: gym.make(id, max_episode_steps=...)."
)


def environment_seed(rng: np.random.Generator) -> int:
    """Return a seed for `reset` whose stream is apart from `rng`'s own."""
    return int(rng.integers(2**31))


def collect_stepwise(
    env: gym.Env[Any, Any], agent: Actor | Learner, episodes: int, run: Run
) -> Log:
    """Return a log of one environment, run one episode after another.

    A learner must be prepared. It sees each outcome before its next action.
    """
    recorder, keep = RecordTrajectories(env), copier(run.info.observation_space)
    masks, states = MaskReader(env, run.info.action_space), []
    for episode in range(episodes):
        run.begin(1)
        following, details = recorder.reset(seed=None if episode else environment_seed(run.rng))
        for step in range(limits.HORIZON):
            run.spend(1)
            if isinstance(agent, Learner):
                observation = keep(following)
                action, propensity = agent.act(observation, step, run.rng)
                recorder.set_propensity(propensity, policy_version=agent.version)
            else:
                mask = masks.allowed(details) if agent.obeys_masks else None
                state = getattr(env.unwrapped, "state", None)
                states += [state] * run.keep_state
                action, propensity = agent.act_once(following, step, run.rng, state, mask)
                recorder.set_propensity(propensity, action_mask=mask)
            following, reward, terminated, truncated, details = recorder.step(action)
            if isinstance(agent, Learner):
                agent.learn(observation, action, float(reward), terminated or truncated)
            if terminated or truncated:
                break
        else:
            raise OpegymError(ENDLESS)
    log = _seeded(recorder.log, run)
    if states and log.steps != len(states):
        raise OpegymError(f"oracle=True needs every episode. {' '.join(log.info.notes)}")
    return dataclasses.replace(log, hidden_state=np.array(states) if states else None)


def collect_vectorised(
    envs: VectorEnv[Any, Any, Any], actor: Actor, episodes: int, run: Run
) -> Log:
    """Return the first episodes to begin. The first to end would be biased towards short ones."""
    recorder, count = RecordVectorTrajectories(envs), envs.num_envs
    observation, _ = recorder.reset(seed=environment_seed(run.rng))
    memory, step = actor.initial_memory(count), np.zeros(count, dtype=np.int64)
    wanted, begun = np.arange(count) < episodes, count
    waiting = np.zeros(count, dtype=bool)
    run.begin(count)
    while wanted.any() or begun < episodes:
        run.spend(count)
        action, propensity, memory = actor.act(observation, step, memory, run.rng)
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
        wanted[fresh] = begun + np.arange(fresh.sum()) < episodes
        begun += int(fresh.sum())
        run.begin(int(fresh.sum()))
        if step.max() >= limits.HORIZON:
            raise OpegymError(ENDLESS)
    return _seeded(recorder.log[:episodes], run)


def _seeded(log: Log, run: Run) -> Log:
    """Return the log with the run's seed, which the recorder was never told."""
    return dataclasses.replace(log, info=dataclasses.replace(log.info, seed=run.info.seed))

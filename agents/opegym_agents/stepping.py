"""Collecting from any Gymnasium environment, through `reset` and `step`."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from opegym_agents.acting import Actor
from opegym_agents.allowance import Allowance
from opegym_core import limits
from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import OpegymError
from opegym_core.policies.learner import Learner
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


def _seeded(log: Log, info: LogInfo) -> Log:
    """The recorder knows best whether the horizon held, but it was never told the seed."""
    return dataclasses.replace(log, info=dataclasses.replace(log.info, seed=info.seed))


def collect_stepwise(
    env: gym.Env[Any, Any],
    actor: Actor,
    episodes: int,
    info: LogInfo,
    rng: np.random.Generator,
    keep_state: bool,
    allowance: Allowance,
) -> Log:
    """Return a log of one environment, run one episode after another."""
    recorder, inner = RecordTrajectories(env), env.unwrapped
    obeys_masks = getattr(actor.policy, "obeys_masks", False)
    masks = MaskReader(env, info.action_space)
    states: list[Any] = []
    for episode in range(episodes):
        allowance.begin(1)
        observation, details = recorder.reset(seed=None if episode else environment_seed(rng))
        memory = actor.initial_memory(1)
        for step in range(limits.HORIZON):
            allowance.spend(1)
            mask = masks.allowed(details) if obeys_masks else None
            state = getattr(inner, "state", None)
            batch = info.observation_space.stack([observation])
            action, propensity, memory = actor.act(
                batch, np.array([step]), memory, rng, state, mask
            )
            states += [state] * keep_state
            recorder.set_propensity(float(propensity[0]), action_mask=mask)
            observation, _, terminated, truncated, details = recorder.step(
                info.action_space.unstack(action)[0]
            )
            if terminated or truncated:
                break
        else:
            raise OpegymError(ENDLESS)
    log = _seeded(recorder.log, info)
    if keep_state and log.steps != len(states):
        raise OpegymError(f"oracle=True needs every episode. {' '.join(log.info.notes)}")
    return dataclasses.replace(log, hidden_state=np.array(states) if keep_state else None)


def collect_vectorised(
    envs: VectorEnv[Any, Any, Any],
    actor: Actor,
    episodes: int,
    info: LogInfo,
    rng: np.random.Generator,
    allowance: Allowance,
) -> Log:
    """Return the first episodes to begin. The first to end would be biased towards short ones."""
    recorder, count = RecordVectorTrajectories(envs), envs.num_envs
    observation, _ = recorder.reset(seed=environment_seed(rng))
    memory, step = actor.initial_memory(count), np.zeros(count, dtype=np.int64)
    wanted, begun = np.arange(count) < episodes, count
    waiting = np.zeros(count, dtype=bool)
    allowance.begin(count)
    while wanted.any() or begun < episodes:
        allowance.spend(count)
        action, propensity, memory = actor.act(observation, step, memory, rng)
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
        allowance.begin(int(fresh.sum()))
        if step.max() >= limits.HORIZON:
            raise OpegymError(ENDLESS)
    return _seeded(recorder.log[:episodes], info)


def collect_learning(
    env: gym.Env[Any, Any],
    learner: Learner,
    episodes: int,
    info: LogInfo,
    rng: np.random.Generator,
    allowance: Allowance,
) -> Log:
    """Return the log of a prepared learner, which sees each outcome before its next action."""
    recorder, keep = RecordTrajectories(env), copier(info.observation_space)
    for episode in range(episodes):
        following, _ = recorder.reset(seed=None if episode else environment_seed(rng))
        for step in range(limits.HORIZON):
            allowance.spend(1)
            observation = keep(following)
            action, propensity = learner.act(observation, step, rng)
            recorder.set_propensity(propensity, policy_version=learner.version)
            following, reward, terminated, truncated, _ = recorder.step(action)
            learner.learn(observation, action, float(reward), terminated or truncated)
            if terminated or truncated:
                break
        else:
            raise OpegymError(ENDLESS)
    return _seeded(recorder.log, info)

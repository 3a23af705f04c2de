"""Ground truth: a policy's value from the environment's own tables."""

import copy
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.errors import OpegymError
from opegym_core.models.tabular import TabularModel, exact_value
from opegym_core.policies.base import Policy, checked_probabilities
from opegym_core.policies.tables import StatePolicy
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_core.policies.views import seen_through
from opegym_envs import describe
from opegym_envs.bandit import ConfoundedBanditEnv
from opegym_envs.base import NoTablesError
from opegym_envs.masks import masks_by_state
from opegym_envs.states import Insider
from opegym_envs.tabular import TabularEnv

_BANDIT_BLOCKS, _BANDIT_BLOCK, _BANDIT_SEED = 10, 100_000, 0x7A07


class TrueValue(float):
    """The float that `true_value` returns.

    Attributes
    ----------
    standard_error : float
        That of the simulation, or 0 if the value is exact.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> opegym.true_value(gym.make("FrozenLake-v1"), "uniform").standard_error
    0.0
    """

    standard_error: float

    def __new__(cls, value: float, standard_error: float = 0.0) -> "TrueValue":
        made = super().__new__(cls, value)
        made.standard_error = float(standard_error)
        return made


def policy_value(env: describe.AnyEnv, policy: object, gamma: float) -> TrueValue:
    """Return a policy's expected discounted return, or raise `NoTablesError`."""
    if each := describe.copies(env):
        values = [policy_value(one, policy, gamma) for one in each]
        if not np.allclose(values, values[0]):
            raise OpegymError(
                f"The vector's environments differ: the value is from {min(values):g} to "
                f"{max(values):g}. Pass one of them."
            )
        return values[0]
    horizon = describe.time_limit(env)  # A limit may lie above a frame stack.
    env, stack = describe.beneath_stack(env)
    if stack is not None and isinstance(policy, Policy):
        policy = seen_through(stack, policy)
    if changed := describe.changing_wrappers(env):
        raise NoTablesError(f"The wrapper {type(changed[0]).__name__} may change the environment.")
    inner = describe.innermost(env)
    if isinstance(inner, ConfoundedBanditEnv) and isinstance(policy, Policy):
        return _bandit_value(inner, policy)
    model = tables_of(env)
    model.horizon = horizon
    if isinstance(policy, StatePolicy):
        return TrueValue(exact_value(model, policy, gamma))
    if isinstance(policy, Insider):
        model.emissions, model.observation_space = None, spaces.grid(model.states)
        policy = policy.policy
    elif isinstance(inner, TabularEnv) and inner.observe_step and isinstance(policy, Policy):
        policy = _WithStep(policy, inner)
    assert isinstance(policy, Policy)
    masks = masks_by_state(inner, model.observations) if policy.obeys_masks else None
    actions = spaces.grid(model.actions)
    tables = TabulatedPolicy(policy, model.observation_space, actions, masks=masks)
    return TrueValue(exact_value(model, tables, gamma))


def tables_of(env: describe.AnyEnv) -> TabularModel:
    """Return the tables of one of ours, or of a toy-text environment, under its time limit."""
    inner, horizon = describe.innermost(env), describe.time_limit(env)
    if isinstance(inner, TabularEnv):
        model = copy.copy(inner.model)
        model.horizon = horizon
        return model
    has_tables = hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")
    if not has_tables or getattr(inner, "fickle_passenger", False):
        raise NoTablesError(f"{type(inner).__name__} has no tables.")
    states, actions = len(inner.P), len(inner.P[0])
    transitions, rewards = np.zeros((states, actions, states)), np.zeros((states, actions))
    terminal = set()
    for state, action in np.ndindex(states, actions):
        for chance, following, reward, ended in inner.P[state][action]:
            transitions[state, action, following] += chance
            rewards[state, action] += chance * reward
            terminal |= {int(following)} if ended else set()
    return TabularModel(
        start=inner.initial_state_distrib,
        transitions=transitions,
        rewards=rewards,
        terminal=sorted(terminal),
        horizon=horizon,
    )


def _bandit_value(env: ConfoundedBanditEnv, policy: Policy) -> TrueValue:
    """Return the mean reward over a million fixed contexts."""
    size = _BANDIT_BLOCK * (20 * env.features + 32 * env.arms)
    instead = "Estimate it with collect(env, policy, episodes).returns().mean()."
    limits.check_run("The value of so large a bandit", size, instead)
    rng, means = np.random.default_rng(_BANDIT_SEED), []
    step, memory = np.zeros(_BANDIT_BLOCK, dtype=np.int64), policy.initial_memory(_BANDIT_BLOCK)
    for _ in range(_BANDIT_BLOCKS):
        contexts = env.contexts(_BANDIT_BLOCK, rng)
        chances = checked_probabilities(policy, contexts, step, memory, env.arms)
        means.append((chances * (contexts @ env.weights.T)).sum(axis=1))
    return TrueValue(float(np.mean(means)), np.std(means) / np.sqrt(np.size(means)))


class _WithStep(Policy):
    """A policy over (observation, step), presented as a by-step policy over observations."""

    def __init__(self, policy: Policy, env: TabularEnv) -> None:
        self._policy, self._env = policy, env
        self.obeys_masks, self.takes_likeliest = policy.obeys_masks, policy.takes_likeliest

    def _observe(self, observation: Any, step: IntArray) -> Array:
        return self._env.observe(
            spaces.to_index(self._env.model.observation_space, observation), step
        )

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        self._step = int(step[0])  # Tables are made one step at a time, `remember` second.
        return self._policy._preferences(self._observe(observation, step), step, memory)

    def initial_memory(self, episodes: int) -> Array:
        return self._policy.initial_memory(episodes)

    def remember(self, memory: Array, observation: Any, action: Any) -> Array:
        seen = self._observe(observation, np.full(len(memory), self._step))
        return self._policy.remember(memory, seen, action)

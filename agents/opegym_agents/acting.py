"""Drawing a policy's actions, with the probability of each."""

from typing import Any

import numpy as np

from opegym_agents.resolve import Agent
from opegym_core.arrays import Array, Categorical, FloatArray, IntArray, draw_each
from opegym_core.data import spaces
from opegym_core.data.log import LogInfo
from opegym_core.policies.base import Policy, Situations
from opegym_core.policies.frames import newest_frame
from opegym_core.policies.tables import ConstantPolicy, StatePolicy, TablePolicy
from opegym_envs.describe import core_space
from opegym_envs.states import Insider
from opegym_envs.tabular import TabularEnv


class Actor:
    """A policy acting in batches. `simulator` is needed only by a table over hidden states."""

    def __init__(self, agent: Agent, info: LogInfo, simulator: TabularEnv | None) -> None:
        self._is_insider, self._actions = isinstance(agent, Insider), info.action_space
        self.policy = policy = agent.policy if isinstance(agent, Insider) else agent
        self._observations = (
            agent.view.space if isinstance(agent, Insider) else info.observation_space
        )
        self.obeys_masks: bool = getattr(policy, "obeys_masks", False)
        self._table: FloatArray | None = None
        if isinstance(policy, StatePolicy):
            assert simulator is not None
            model, self._simulator = simulator.model, simulator
            self._stacked = core_space(simulator.observation_space) != self._observations
            self._table = policy.table(model.states, model.observations, model.actions).copy()
        elif isinstance(policy, ConstantPolicy):
            self._table = policy.row
        elif isinstance(policy, TablePolicy) and policy.observation_space == self._observations:
            self._table = policy.table
        if self._table is not None and self._table.shape[-1] != spaces.size(self._actions):
            self._table = None  # The general path reports the mismatch.
        self._sampler = None if self._table is None else Categorical(self._table)

    def initial_memory(self, episodes: int) -> Array:
        if isinstance(self.policy, StatePolicy):
            return np.zeros(episodes)
        return np.array(self.policy.initial_memory(episodes))

    def act(
        self,
        observation: Any,
        step: IntArray,
        memory: Array,
        rng: np.random.Generator,
        state: Any = None,
        mask: Array | None = None,
    ) -> tuple[Any, FloatArray, Array]:
        """Return a batch of actions, their propensities and the next memory."""
        policy, observation = self.policy, state if self._is_insider else observation
        if self._sampler is not None and self._table is not None:
            rows = self._table_rows(observation, step, state)
            index = self._sampler.draw(rows, rng)
            propensity = self._table.take(rows * self._table.shape[-1] + index)
            return spaces.values_at(self._actions, index), propensity, memory
        assert not isinstance(policy, StatePolicy)
        situations = Situations(observation, step, memory, self._actions, mask)
        if isinstance(policy, Policy):  # One pass of a network then serves for both.
            chances = policy.probability_rows(situations)
            index = draw_each(chances, rng)
            drawn = spaces.from_index(self._actions, index)
            propensity = chances[np.arange(len(index)), index]
        else:
            drawn = policy.draw_actions(situations, rng)
            propensity = policy.action_probability(situations, drawn)
            # A density has no mass on a bound, but rounding puts a rare draw there.
            propensity = np.where(propensity == 0, np.finfo(np.float32).eps, propensity)
        action = self._actions.decode(drawn)
        return action, propensity, np.array(policy.remember(memory, observation, action))

    def act_once(
        self, observation: Any, step: int, rng: np.random.Generator, state: Any, mask: Array | None
    ) -> tuple[Any, float]:
        """Return the action and its propensity in a lone episode, whose memory the actor keeps."""
        if step == 0:
            self._memory = self.initial_memory(1)
        batch = None if self._is_insider else self._observations.stack([observation])
        steps = np.array([step])
        action, propensity, self._memory = self.act(batch, steps, self._memory, rng, state, mask)
        return self._actions.unstack(action)[0], float(propensity[0])

    def _table_rows(self, observation: Any, step: IntArray, state: Any) -> IntArray:
        policy = self.policy
        if isinstance(policy, StatePolicy):
            present = newest_frame(observation) if self._stacked else observation
            index = self._simulator.emission_of(present)
            return np.asarray(state * self._simulator.model.observations + index)
        if not isinstance(policy, TablePolicy):
            return np.zeros_like(step)
        index = spaces.to_index(self._observations, self._observations.encode(observation))
        return policy.layer(step) * policy.table.shape[1] + index if policy.uses_step else index

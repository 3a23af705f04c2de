"""One simulator for every finite MDP or POMDP."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from opegym_core.arrays import Array, Categorical, IntArray
from opegym_core.data import spaces
from opegym_core.errors import OpegymError, flag
from opegym_core.files.given_policy import as_policy
from opegym_core.models.tabular import TabularModel
from opegym_core.policies.base import Policy
from opegym_core.policies.tables import StatePolicy, TablePolicy
from opegym_envs.base import NEEDS_RESET, Draws, Outcome, SimulatedEnv
from opegym_envs.rendering import Scene
from opegym_envs.vector import vector_maker

# For each action tried so far: cumulative probabilities, their outcomes, and the noise's scale.
Choices = dict[Any, tuple[list[float], list[tuple[Any, ...]], float]]


class TabularEnv(SimulatedEnv):
    """Runs a `TabularModel`. The horizon ends an episode with `terminated`.

    `policies` names tables, functions or `StatePolicy` objects. `observe_step` appends the step
    to the observation, for agents that have no clock.
    """

    state_names: Sequence[str] | None = None
    observation_names: Sequence[str] | None = None

    def __init__(
        self,
        model: TabularModel | None = None,
        policies: Mapping[str, object] | None = None,
        observe_step: bool = False,
        render_mode: str | None = None,
        **unexpected: object,
    ) -> None:
        super().__init__(render_mode, unexpected)
        if not isinstance(model, TabularModel):
            raise OpegymError(f"model must be an opegym.TabularModel; found {model!r}.")
        self.model, self.horizon, self.reward_range = model, model.horizon, model.reward_range
        self.observe_step = flag("observe_step", observe_step)
        axes = spaces.table_shape(model.observation_space)
        self._emissions = spaces.from_index(model.observation_space, np.arange(model.observations))
        self._emission_rows: list[Array] = (
            list(self._emissions) if len(axes) > 1 and not observe_step else []
        )
        self._plain = len(axes) == 1 and not observe_step
        if observe_step:
            if model.horizon is None:
                raise OpegymError("observe_step needs a horizon.")
            axes = (*axes, model.horizon + 1)
        self._observed = spaces.grid(*axes)
        self.observation_space = (
            gym.spaces.Discrete(axes[0]) if self._plain else gym.spaces.MultiDiscrete(list(axes))
        )
        self.action_space = gym.spaces.Discrete(model.actions)
        self.hidden_space = spaces.grid(model.states)
        named = {"uniform": "uniform", **(policies or {})}
        self.policies = {name: self._named(policy) for name, policy in named.items()}

        self._choices_at: dict[tuple[int, int], Choices] = {}
        self._stopped: Choices = {}
        self._choices = self._stopped
        self._uniforms, self._noises = Draws(), Draws()
        self._starts = Draws()
        self.state = self._step = self._emission = 0

    def _named(self, given: object) -> Policy | StatePolicy:
        model = self.model
        if isinstance(given, StatePolicy):
            if given.is_table:
                given.table(model.states, model.observations, model.actions)
            return given
        policy = as_policy(given, model.observation_space, spaces.grid(model.actions))
        assert isinstance(policy, Policy)
        if not (self.observe_step and isinstance(policy, TablePolicy)):
            return policy
        steps = np.minimum(np.arange(spaces.table_shape(self._observed)[-1]), len(policy.table) - 1)
        table = policy.table[steps].swapaxes(0, 1).reshape(*spaces.table_shape(self._observed), -1)
        return TablePolicy(table, self._observed, model.actions)

    # One episode at a time, in plain Python: NumPy's overhead would dominate a single step.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            super().reset(seed=seed)
            self._uniforms, self._noises, self._starts = Draws(), Draws(), Draws()
        start = self._starts.pop() if self._starts else self._starts.refill(self._draw_starts)
        self._choices, self.state, self._emission, prior = start
        self._step = 0
        observation = self._emission if self._plain else self._compound_observation()
        return observation, {} if prior is None else {"prior_observation": prior}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            edges, outcomes, spread = self._choices[action]
        except (KeyError, TypeError):
            edges, outcomes, spread = self._add_choice(action)
        uniforms = self._uniforms
        uniform = uniforms.pop() if uniforms else uniforms.refill(self._draw_uniforms)
        self._choices, self.state, observation, reward, ended = outcomes[bisect(edges, uniform)]
        self._emission = observation
        if spread:
            noises = self._noises
            reward += spread * (noises.pop() if noises else noises.refill(self._draw_noises))
        self._step += 1
        if self._step == self.horizon:
            self._choices, ended = self._stopped, True
        if self._plain:
            return observation, reward, ended, False, {}
        rows = self._emission_rows  # Used here directly, to save a call.
        observation = rows[observation].copy() if rows else self._compound_observation()
        return observation, reward, ended, False, {}

    def _compound_observation(self) -> Array:
        if self.observe_step:
            return np.append(self._emissions[self._emission], self._step)
        return self._emission_rows[self._emission].copy()

    def _draw_uniforms(self, count: int) -> list[float]:
        return list(self.np_random.random(count).tolist())

    def _draw_noises(self, count: int) -> list[float]:
        return list(self._noise(count, self.np_random).tolist())

    def _draw_starts(self, count: int) -> list[tuple[Any, ...]]:
        state, emission, info = self._start_emissions(count, self.np_random)
        priors = info["prior_observation"].tolist() if info else [None] * count
        choices = {s: self._choices_at.setdefault((0, s), {}) for s in np.unique(state).tolist()}
        states = state.tolist()
        return list(zip(map(choices.get, states), states, emission.tolist(), priors, strict=True))

    def _add_choice(self, given: object) -> tuple[list[float], list[tuple[Any, ...]], float]:
        """Return every joint outcome of an action in the present state, once it is checked."""
        if self._choices is self._stopped:
            raise OpegymError(NEEDS_RESET)
        action, model = self.checked_action(given), self.model
        if action in self._choices:
            return self._choices[action]
        cell = (model.layer(self._step), self.state, action)
        chances, outcomes = [], []
        for state in np.flatnonzero(model.transitions[cell]).tolist():
            ended = bool(model.terminal[state])
            key = (model.layer(self._step + 1), state)
            choices = self._stopped if ended else self._choices_at.setdefault(key, {})
            seen = (
                {state: 1.0} if model.emissions is None else dict(enumerate(model.emissions[state]))
            )
            if model.reward_values is None:
                paid = [(np.broadcast_to(model.rewards[cell], model.states)[state], 1.0)]
            else:
                paid = list(zip(model.reward_values, model.rewards[cell], strict=True))
            for emission, emission_chance in seen.items():
                for reward, reward_chance in paid:
                    chances.append(model.transitions[cell][state] * emission_chance * reward_chance)
                    outcomes.append((choices, state, emission, float(reward), ended))
        edges = np.cumsum(chances)
        spread = float(model.reward_noise[self.state, action])
        self._choices[action] = (edges / edges[-1]).tolist(), outcomes, spread
        return self._choices[action]

    # Many episodes at a time.

    @cached_property
    def _samplers(self) -> dict[str, Categorical]:
        model = self.model
        tables = {
            "start": model.start,
            "next": model.transitions,
            "emission": model.emissions,
            "prior": model.prior_emissions,
            "reward": None if model.reward_values is None else model.rewards,
        }
        return {name: Categorical(table) for name, table in tables.items() if table is not None}

    @cached_property
    def _spreads(self) -> Array | None:
        model = self.model
        spreads = np.broadcast_to(model.reward_noise, model.mean_rewards.shape).ravel()
        return spreads if spreads.any() else None

    def _noise(self, count: int, rng: np.random.Generator) -> Array:
        gaussian = self.model.noise == "gaussian"
        return rng.standard_normal(count) if gaussian else rng.uniform(-1, 1, count)

    def _emit(self, state: IntArray, rng: np.random.Generator) -> IntArray:
        return (
            state if self.model.emissions is None else self._samplers["emission"].draw(state, rng)
        )

    def _start_emissions(
        self, count: int, rng: np.random.Generator
    ) -> tuple[IntArray, IntArray, dict[str, Array]]:
        state = self._samplers["start"].draw(np.zeros(count, dtype=np.int64), rng)
        prior = self._samplers.get("prior")
        info = {} if prior is None else {"prior_observation": prior.draw(state, rng)}
        return state, self._emit(state, rng), info

    def observe(self, emission: IntArray, step: IntArray) -> Array:
        """Return the observations for the model's numbered emissions at the given steps."""
        if self._plain:
            return emission
        parts = self._emissions.take(emission, axis=0)
        return np.column_stack([parts, step]) if self.observe_step else parts

    def emission_of(self, observation: Array) -> IntArray:
        """Return the numbered emissions behind observations, which undoes `observe`."""
        index = spaces.to_index(self._observed, observation)
        return index // spaces.table_shape(self._observed)[-1] if self.observe_step else index

    def start_many(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Array, Array, dict[str, Array]]:
        state, emission, info = self._start_emissions(count, rng)
        return state, self.observe(emission, np.zeros_like(state)), info

    def step_many(
        self, state: Array, step: IntArray, action: IntArray, rng: np.random.Generator
    ) -> Outcome:
        model = self.model
        cell = (step * model.states + state if model.by_step else state) * model.actions + action
        following = self._samplers["next"].draw(cell, rng)
        if model.reward_values is not None:
            reward = model.reward_values.take(self._samplers["reward"].draw(cell, rng))
        elif model.rewards.shape[-1] == 1:
            reward = model.rewards.take(cell)
        else:
            reward = model.rewards.take(cell * model.states + following)
        if self._spreads is not None:
            reward += self._spreads.take(cell) * self._noise(len(cell), rng)
        step = step + 1
        ended = step == (self.horizon or 0)
        if self._can_end_early:
            ended |= model.terminal.take(following)
        return Outcome(following, self.observe(self._emit(following, rng), step), reward, ended, {})

    @cached_property
    def _can_end_early(self) -> bool:
        return bool(self.model.terminal.any())

    def scene(self, state: Any, step: int, observation: Any) -> Scene:
        model = self.model
        states = tuple(self.state_names or map(str, range(model.states)))
        title = f"Step {step}" + (f" of {self.horizon}" if self.horizon else "")
        if model.emissions is None:
            return Scene(title, (("state", states, int(state)),))
        emissions = tuple(self.observation_names or map(str, self._emissions.tolist()))
        emission = int(self.emission_of(np.array([observation]))[0])
        return Scene(
            title, (("hidden state", states, int(state)), ("observation", emissions, emission))
        )

    def render(self) -> Any:
        observation = self._emission if self._plain else self._compound_observation()
        return self.scene(self.state, self._step, observation).render(self.render_mode)


make_vector = vector_maker(TabularEnv)

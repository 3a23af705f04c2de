"""The true value of any policy in a `World`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opegym.studies.generator.asking import observed, probabilities
from opegym.studies.generator.optimum import best_value
from opegym.studies.generator.policies import Logger
from opegym.studies.generator.problem import Setting
from opegym.studies.generator.world import World
from opegym_core.arrays import Array, FloatArray, IntArray, draw_each
from opegym_core.data.log import Log
from opegym_core.data.spaces import Product, grid
from opegym_core.files.given_policy import as_policy
from opegym_core.policies.base import Policy

# A memory that needs a larger table of (memory, state, action) is simulated.
_MOST_CELLS = 2_000_000
# A log has at most 30,000 steps, so the error of so many is under a fifth of any log's.
_SIMULATED_STEPS = 1_000_000


@dataclass(frozen=True)
class WorldOracle:
    """Each of the `loggers` ran an equal share of the log, whose observation has these `columns`."""

    world: World
    loggers: Sequence[Logger]
    log: Log
    columns: Sequence[str]

    @property
    def setting(self) -> Setting:
        if self.world.gauge is not None:
            return "one-step" if self.world.horizon == 1 else "hidden-state, features"
        return "table" if self.world.hidden == 1 else "hidden-state"

    def value(self, policy: Policy) -> float:
        policy = self._for_every_observation(policy)
        exact = self.exact_value(policy) if self.world.gauge is None else None
        return self.simulated_value(policy) if exact is None else exact

    def _for_every_observation(self, policy: Policy) -> Policy:
        """A log knows only the places and readings that it shows, and a policy may meet others."""
        info, space = self.log.info, self.log.info.observation_space
        if not isinstance(space, Product):
            return policy
        whole = {"place": grid(self.world.places), "reading": grid(self.world.readings.shape[1])}
        parts = tuple(map(whole.get, space.names, space.parts))
        widened = as_policy(policy, replace(space, parts=parts), info.action_space)
        assert isinstance(widened, Policy)
        return widened

    def logger_values(self) -> FloatArray:
        world = self.world
        values = [(world.occupancy(x.choices(world)) * world.rewards).sum() for x in self.loggers]
        return np.repeat(values, len(self.log) // len(values))

    def best(self) -> float:
        return best_value(self.world)

    def exact_value(self, policy: Policy) -> float | None:
        """Carry the mass on each (memory, state) forward. Return None if there are too many.

        The policy is asked only about what it can meet.
        """
        world, value = self.world, 0.0
        moves = world.transitions()
        readings = world.readings.reshape(world.places, world.hidden, -1)
        memories, mass = np.asarray(policy.initial_memory(1)), world.start[None]
        for step in range(world.horizon):
            seen = mass.reshape(-1, world.places, world.hidden, 1) * readings
            memory, place, reading = np.nonzero(seen.any(axis=2))
            if not len(memory):
                break
            observation = self._observation(place, reading)
            chances = probabilities(policy, self.log, observation, step, memories[memory])
            # From here on there is one entry for each action that may be taken.
            row, action = np.nonzero(chances)
            memory, place, reading = memory[row], place[row], reading[row]
            following = policy.remember(memories[memory], self._observation(place, reading), action)
            memories, numbers = np.unique(following, axis=0, return_inverse=True)
            if len(memories) * world.rewards.size > _MOST_CELLS:
                return None
            flow = np.zeros((len(memories), world.places, world.actions, world.hidden))
            taken = seen[memory, place, :, reading] * chances[row, action, None]
            np.add.at(flow, (numbers.ravel(), place, action), taken)
            by_cell = flow.swapaxes(2, 3).reshape(len(memories), -1)
            value += float((by_cell @ world.rewards.ravel()).sum())
            mass = by_cell @ moves
        return value

    def simulated_value(self, policy: Policy) -> float:
        """Average mean rewards over episodes that are the same at each call."""
        world, rng = self.world, np.random.default_rng(0)
        episodes = _SIMULATED_STEPS * len(self.log) // self.log.steps
        state = rng.choice(world.states, episodes, p=world.start)
        memory, total = np.asarray(policy.initial_memory(episodes)), 0.0
        for step in range(world.horizon):
            if not len(state):
                break
            reading, features = world.observe(state, rng)
            observation = self._observation(state // world.hidden, reading, features)
            chances = probabilities(policy, self.log, observation, step, memory)
            total += float((chances * world.rewards[state]).sum())
            action = draw_each(chances, rng)
            branch = (state, action, draw_each(world.chances[state, action], rng))
            going_on = ~world.ends[branch]
            memory = np.asarray(policy.remember(memory, observation, action))[going_on]
            state = world.successors[branch][going_on]
        return total / episodes

    def _observation(
        self, place: IntArray, reading: IntArray, features: FloatArray | None = None
    ) -> Any:
        known: dict[str, Array] = {"place": place, "reading": reading}
        known["observation"] = place * self.world.readings.shape[1] + reading
        if features is not None:
            known |= {f"x{i}": column for i, column in enumerate(features.T)}
        return observed({name: known[name] for name in self.columns})

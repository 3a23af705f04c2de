"""The true value of any policy in a `World`, and the most that one can earn there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opegym.studies.generator.policies import Logger
from opegym.studies.generator.population_oracle import as_observation, probabilities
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
# A backup's cost is the square of the beliefs, in each observed state, so a large world gets few.
_MOST_BELIEFS, _FEWEST_BELIEFS = 400, 60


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
        """Return the policy over the whole space, of which a log knows only what it shows."""
        info, space = self.log.info, self.log.info.observation_space
        if not isinstance(space, Product):
            return policy
        whole = {
            "place": grid(self.world.n_observed),
            "reading": grid(self.world.emissions.shape[1]),
        }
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
        """Return the value from the mass on each (memory, state), or None if there are too many.

        The policy is asked only about what it can meet.
        """
        world, value = self.world, 0.0
        moves = world.transitions()
        emissions = world.emissions.reshape(world.n_observed, world.hidden, -1)
        memories, mass = np.asarray(policy.initial_memory(1)), world.start[None]
        for step in range(world.horizon):
            seen = mass.reshape(-1, world.n_observed, world.hidden, 1) * emissions
            memory, observed, emission = np.nonzero(seen.any(axis=2))
            if not len(memory):
                break
            observation = self._observation(observed, emission)
            chances = probabilities(policy, self.log, observation, step, memories[memory])
            # From here on there is one entry for each action that may be taken.
            row, action = np.nonzero(chances)
            memory, observed, emission = memory[row], observed[row], emission[row]
            following = policy.remember(
                memories[memory], self._observation(observed, emission), action
            )
            memories, numbers = np.unique(following, axis=0, return_inverse=True)
            if len(memories) * world.rewards.size > _MOST_CELLS:
                return None
            flow = np.zeros((len(memories), world.n_observed, world.actions, world.hidden))
            taken = seen[memory, observed, :, emission] * chances[row, action, None]
            np.add.at(flow, (numbers.ravel(), observed, action), taken)
            by_cell = flow.swapaxes(2, 3).reshape(len(memories), -1)
            value += float((by_cell @ world.rewards.ravel()).sum())
            mass = by_cell @ moves
        return value

    def simulated_value(self, policy: Policy) -> float:
        """Return the mean over simulated episodes, which are the same at each call."""
        world, rng = self.world, np.random.default_rng(0)
        episodes = _SIMULATED_STEPS * len(self.log) // self.log.steps
        state = rng.choice(world.states, episodes, p=world.start)
        memory, total = np.asarray(policy.initial_memory(episodes)), 0.0
        for step in range(world.horizon):
            if not len(state):
                break
            emission, features = world.observe(state, rng)
            observation = self._observation(state // world.hidden, emission, features)
            chances = probabilities(policy, self.log, observation, step, memory)
            total += float((chances * world.rewards[state]).sum())
            action = draw_each(chances, rng)
            branch = (state, action, draw_each(world.chances[state, action], rng))
            going_on = ~world.ends[branch]
            memory = np.asarray(policy.remember(memory, observation, action))[going_on]
            state = world.successors[branch][going_on]
        return total / episodes

    def _observation(
        self, observed: IntArray, emission: IntArray, features: FloatArray | None = None
    ) -> Any:
        known: dict[str, Array] = {"place": observed, "reading": emission}
        known["observation"] = observed * self.world.emissions.shape[1] + emission
        if features is not None:
            known |= {f"x{i}": column for i, column in enumerate(features.T)}
        return as_observation({name: known[name] for name in self.columns})


def best_value(world: World) -> float:
    """Return the optimal value, or where the state is hidden that of a nearly optimal policy.

    That policy comes from point-based value iteration (Pineau, Gordon and Thrun, 2003) on the true
    tables. It sees emissions, so one that sees a gauge's features may earn a little more.
    """
    if world.hidden == 1:
        return float(world.start @ world.optimal_q().max(axis=1))
    count = max(int(_MOST_BELIEFS / world.n_observed**0.5), _FEWEST_BELIEFS)
    spread = np.random.default_rng(0).dirichlet(np.full(world.hidden, 0.5), count)
    beliefs = np.vstack([np.eye(world.hidden), spread])
    emissions = world.emissions.reshape(world.n_observed, world.hidden, -1)
    rewards = world.rewards.reshape(world.n_observed, world.hidden, -1)
    moves = _moves_by_observed(world)
    # The value of each plan from the current step on, by (observed, plan, hidden part).
    plans = np.zeros((world.n_observed, *beliefs.shape))
    for _ in range(world.horizon):
        plans = np.array(
            [
                _backup(beliefs, rewards[observed], chances, emissions[reached], plans[reached])
                for observed, (reached, chances) in enumerate(moves)
            ]
        )
    first = world.start.reshape(world.n_observed, world.hidden, 1) * emissions
    return float((plans @ first).max(axis=1).sum())


def _moves_by_observed(world: World) -> list[tuple[IntArray, FloatArray]]:
    """Return where each observed state leads, and the chances by (hidden, action, both next)."""
    transitions, cells, moves = world.transitions(), world.hidden * world.actions, []
    for observed in range(world.n_observed):
        rows = transitions[observed * cells : (observed + 1) * cells].toarray()
        chances = rows.reshape(world.hidden, world.actions, world.n_observed, world.hidden)
        reached = np.flatnonzero(chances.any(axis=(0, 1, 3)))
        moves.append((reached, chances[:, :, reached]))
    return moves


def _backup(
    beliefs: FloatArray,
    rewards: FloatArray,
    chances: FloatArray,
    emissions: FloatArray,
    plans: FloatArray,
) -> FloatArray:
    """Return the best plan for each belief: an action, and a later plan for each observation."""
    # The axes are action, next observed state, emission, later plan and hidden part.
    later = np.einsum("hapn,pnr,pkn->aprkh", chances, emissions, plans, optimize=True)
    chosen = (beliefs @ later.swapaxes(3, 4)).argmax(axis=4)
    followed = np.take_along_axis(later, chosen[..., None], axis=3).sum(axis=(1, 2))
    by_action = rewards.T[:, None] + followed
    action = (by_action * beliefs).sum(axis=2).argmax(axis=0)
    return np.asarray(by_action[action, np.arange(len(beliefs))])

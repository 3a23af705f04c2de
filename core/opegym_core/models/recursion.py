"""The one forward and the one backward recursion, for known, counted and fitted models alike.

Arrays have a leading axis for the policy's memory state. A policy without memory leaves that axis
alone, so there it can hold several starts at once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.policies.tabulated import StepTable

NEGLIGIBLE_MASS = 1e-15


@dataclass(frozen=True)
class Dynamics:
    """One step of a tabular model with S states, A actions and O observations.

    `rewards` is (S, A). `transitions` is an (S·A, S) array, dense or sparse, and what a row lacks
    of 1 is the chance that the episode ends. `emissions` is (S, O), or None if the state is seen.
    """

    rewards: FloatArray
    transitions: Any
    emissions: FloatArray | None = None

    @cached_property
    def _arrivals(self) -> Any:
        return self.transitions.T

    def advance(self, occupancy: FloatArray) -> FloatArray:
        """Return the mass on each next state: Σ_{s,a} d(s, a) P(s′ | s, a)."""
        by_cell = occupancy.reshape(len(occupancy), -1)
        arrivals: FloatArray = self._arrivals @ by_cell.T
        return arrivals.T

    def backup(self, next_values: FloatArray, gamma: float) -> FloatArray:
        """Return Q(s, a) = r(s, a) + γ Σ_{s′} P(s′ | s, a) V(s′)."""
        expected: FloatArray = self.transitions @ next_values.T
        return self.rewards + gamma * expected.T.reshape(-1, *self.rewards.shape)

    def redirect(self, occupancy: FloatArray) -> FloatArray:
        """Return the mass moved off the cells that the model knows nothing of. By default it knows all."""
        return occupancy

    def impute(self, q_values: FloatArray) -> FloatArray:
        """Return Q with those cells valued as where their mass goes: the transpose of `redirect`."""
        return q_values


Model = Callable[[int], Dynamics]
PolicyTables = Callable[[int], StepTable]


class Stage(NamedTuple):
    """Where a policy is at one step. All mass is discounted to the first step."""

    dynamics: Dynamics
    policy: StepTable
    mass: FloatArray  # (memory, state)
    occupancy: FloatArray  # (next memory, state, action)

    @property
    def reward(self) -> float:
        return float((self.occupancy * self.dynamics.rewards).sum())


class Values(NamedTuple):
    """What a policy earns from one step on."""

    q: FloatArray  # (memory, state, action), or by the next memory if the state is hidden.
    v: FloatArray  # (memory, state)


def forward(
    mass: FloatArray, model: Model, policy: PolicyTables, steps: range, gamma: float
) -> Iterator[Stage]:
    """Yield the policy's occupancy at each step, and stop early once no mass is left."""
    for step in steps:
        dynamics, table = model(step), policy(step)
        stage = Stage(dynamics, table, mass, _occupancy(mass, dynamics, table))
        yield stage
        mass = gamma * dynamics.advance(stage.occupancy)
        if mass.sum() < NEGLIGIBLE_MASS:
            return


def _occupancy(mass: FloatArray, dynamics: Dynamics, table: StepTable) -> FloatArray:
    if dynamics.emissions is None:
        return table.carry(dynamics.redirect(mass[:, :, None] * table.probabilities))
    if table.next_memory is None:
        return np.asarray(mass[:, :, None] * (dynamics.emissions @ table.probabilities[0]))
    by_state = [
        table.carry(np.outer(mass[:, state], seen)[:, :, None] * table.probabilities).sum(axis=1)
        for state, seen in enumerate(dynamics.emissions)
    ]
    return np.stack(by_state, axis=1)


def backward(model: Model, policy: PolicyTables, steps: int, gamma: float) -> list[Values]:
    """Return Q and V at each step, and after them the zeros that follow the last."""
    cells = (policy(steps - 1).next_memories, *model(steps - 1).rewards.shape)
    values = [Values(np.zeros(cells), np.zeros(cells[:2]))]
    for step in reversed(range(steps)):
        dynamics, table = model(step), policy(step)
        q = dynamics.backup(values[-1].v, gamma)
        if dynamics.emissions is None:
            q = dynamics.impute(table.look_ahead(q))
            v = (q * table.probabilities).sum(axis=2)
        else:
            v = (values_by_observation(q, table) * dynamics.emissions).sum(axis=2)
        values.append(Values(q, v))
    return values[::-1]


def values_by_observation(q_values: FloatArray, table: StepTable) -> FloatArray:
    """Return V by (memory, hidden state, observation), from Q by (next memory, state, action)."""
    if table.next_memory is None:
        return np.asarray(q_values @ table.probabilities[0].T)
    actions = np.arange(q_values.shape[2])
    chosen = q_values[table.next_memory, :, actions]  # (memory, observation, action, state)
    return np.asarray(np.einsum("moas,moa->mso", chosen, table.probabilities))

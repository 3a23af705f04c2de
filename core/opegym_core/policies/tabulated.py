"""Any policy over finitely many observations, written out as one table for each step."""

import math
from dataclasses import dataclass

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy, checked_probabilities

# For each entry: while a step's table is made, and afterwards.
_BYTES_WITH_MEMORY, _BYTES_WITHOUT = (80, 16), (24, 8)
_INSTEAD = "Weighted methods such as 'wpdis' need no table."


@dataclass(frozen=True)
class StepTable:
    """One step of a policy. Both arrays have shape (memory states, observations, actions).

    `next_memory` is None for a policy without memory.
    """

    probabilities: FloatArray
    next_memory: IntArray | None = None
    next_memories: int = 1

    def carry(self, mass: FloatArray) -> FloatArray:
        """Return mass of shape (memory, observation, action) by the memory that follows."""
        if self.next_memory is None:
            return mass
        cells = self.next_memory[0].size
        index = self.next_memory.reshape(-1, cells) * cells + np.arange(cells)
        moved = totals(index.ravel(), mass.ravel(), self.next_memories * cells)
        return moved.reshape(self.next_memories, *mass.shape[1:])

    def joint(self) -> FloatArray:
        """Return the probability of each (action, next memory), given (memory, observation)."""
        if self.next_memory is None:
            return self.probabilities[..., None]
        return self.probabilities[..., None] * np.eye(self.next_memories)[self.next_memory]

    def look_ahead(self, values: FloatArray) -> FloatArray:
        """Return values by this memory from those by the next: the transpose of `carry`."""
        if self.next_memory is None:
            return values
        return np.take_along_axis(values, self.next_memory, axis=0)


class TabulatedPolicy:
    """Tables made on demand. Memory states are numbered as they are reached, from one at step 0.

    `index` limits the tables to some observations, and `masks` gives each one's allowed actions.
    """

    def __init__(
        self,
        policy: Policy,
        observations: Space,
        actions: Space,
        index: IntArray | None = None,
        masks: Array | None = None,
    ) -> None:
        self._policy, self._observations, self._actions = policy, observations, actions
        count = spaces.size(observations) if index is None else len(index)
        limits.check_table("The policy's table", count * spaces.size(actions), _INSTEAD)
        self._index = np.arange(count) if index is None else index
        self._masks = masks
        self._memory = np.asarray(policy.initial_memory(1))
        self._tables: list[StepTable] = []
        self._bytes = 0
        self.has_memory = policy.has_memory
        self.stationary = not (policy.uses_step or policy.has_memory)

    def at(self, step: int) -> StepTable:
        """Return the table for a step."""
        step = 0 if self.stationary else step
        while len(self._tables) <= step:
            self._tables.append(self._next_table())
        return self._tables[step]

    def _next_table(self) -> StepTable:
        shape = (len(self._memory), len(self._index), spaces.size(self._actions))
        width = self._memory[0].size
        entries = math.prod(shape)
        limits.check_table("The policy's table", entries * width, _INSTEAD)
        working, kept = _BYTES_WITH_MEMORY if self.has_memory else _BYTES_WITHOUT
        size = self._bytes + working * entries * width
        limits.check_fit("The policy's tables over all steps", size, _INSTEAD)
        self._bytes += kept * entries
        memory, state = np.indices(shape[:2]).reshape(2, -1)
        probabilities = checked_probabilities(
            self._policy,
            spaces.values_at(self._observations, self._index[state]),
            np.full(len(state), len(self._tables)),
            self._memory[memory],
            shape[2],
            None if self._masks is None else self._masks[state],
        ).reshape(shape)
        if not self.has_memory:
            return StepTable(probabilities)
        memory, state, action = np.indices(shape).reshape(3, -1)
        following = self._policy.remember(
            self._memory[memory],
            spaces.values_at(self._observations, self._index[state]),
            spaces.values_at(self._actions, action),
        )
        reached, numbers = np.unique(following, axis=0, return_inverse=True)
        if len(reached) > limits.MEMORY_STATES:
            raise NotApplicableError(
                f"The policy's memory takes {len(reached):,} values after step "
                f"{len(self._tables)}; the limit is {limits.MEMORY_STATES:,}. {_INSTEAD}"
            )
        self._memory = reached
        return StepTable(probabilities, numbers.reshape(shape), len(reached))

"""The policy of each episode that a learner ran. Running them again gives a shadow log."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.policies.base import Policy


class History(Sequence[FloatArray]):
    """By-step tables, stored as their greedy actions. `collect` takes it as a list of policies."""

    def __init__(self, best: BoolArray, epsilon: float, observations: Space) -> None:
        self.best, self.epsilon, self.observations = best, epsilon, observations

    def __len__(self) -> int:
        return len(self.best)

    @overload
    def __getitem__(self, key: int) -> FloatArray: ...
    @overload
    def __getitem__(self, key: slice) -> "History": ...
    def __getitem__(self, key: int | slice) -> "FloatArray | History":
        if isinstance(key, slice):
            return History(self.best[key], self.epsilon, self.observations)
        table = self.chances(self.best[key])
        return table.reshape(len(table), *spaces.table_shape(self.observations), -1)

    def chances(self, best: BoolArray) -> FloatArray:
        greedy = best / best.sum(axis=-1, keepdims=True)
        return np.asarray(self.epsilon / best.shape[-1] + (1 - self.epsilon) * greedy)


class InTurn(Policy):
    """Runs a history's policies in turn. An episode's memory is the number of its policy."""

    def __init__(self, history: History) -> None:
        self._history, self._begun = history, 0

    def initial_memory(self, episodes: int) -> Array:
        self._begun += episodes
        return np.arange(self._begun - episodes, self._begun) % len(self._history)

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        history, space = self._history, self._history.observations
        return history.chances(
            history.best[memory, step, spaces.to_index(space, space.encode(observation))]
        )

"""The few actions that a policy might take, listed so that the others cost nothing."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, distributions, draw_each, totals
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.policies.base import Policy, Situations


class Choices(NamedTuple):
    """Some `actions` as a `Log` holds them and their `chances`, both by (situation, choice).

    A situation's actions are in sorted order, so that one random number gives the same draw
    however the policy was written. Choices with no chance pad the shorter lists.
    """

    actions: IntArray
    chances: FloatArray

    @classmethod
    def certain(cls, actions: IntArray) -> "Choices":
        """Return one action for each situation."""
        return cls(actions[:, None], np.ones((len(actions), 1)))

    @classmethod
    def among(cls, actions: IntArray, chances: FloatArray) -> "Choices":
        """Return the same sorted actions for every situation, with a row of chances for each."""
        return cls(np.broadcast_to(actions, (len(chances), *actions.shape)), chances)

    @classmethod
    def listed(cls, counts: Sequence[int], actions: IntArray, chances: FloatArray) -> "Choices":
        """Return the choices from all situations' lists end to end, and the lists' lengths."""
        owner = np.repeat(np.arange(len(counts)), counts)
        order = np.lexsort((*actions.reshape(len(actions), -1).T[::-1], owner))
        place = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
        shape = (len(counts), max(counts))
        padded, weights = np.zeros(shape + actions.shape[1:], dtype=np.int64), np.zeros(shape)
        padded[owner, place], weights[owner, place] = actions[order], chances[order]
        return cls(padded, distributions("The policy's probabilities", weights))

    def take(self, situations: IntArray) -> "Choices":
        return Choices(self.actions[situations], self.chances[situations])

    def probability_of(self, action: Array) -> FloatArray:
        matches = self.actions == action[:, None]
        if matches.ndim == 3:
            matches = matches.all(axis=2)
        return np.asarray((self.chances * matches).sum(axis=1))

    def draw(self, rng: np.random.Generator) -> IntArray:
        return self.actions[np.arange(len(self.actions)), draw_each(self.chances, rng)]

    def rows(self, actions: Space) -> FloatArray:
        """Return every action's probability in each situation."""
        (situations, width), count = self.chances.shape, spaces.size(actions)
        instead = "Use 'wpdis' with recorded propensities."
        limits.check_table("The target's probabilities", situations * count, instead)
        index = spaces.to_index(actions, self.actions.reshape(-1, *self.actions.shape[2:]))
        cells = np.repeat(np.arange(situations) * count, width) + index
        return totals(cells, self.chances.ravel(), situations * count).reshape(situations, count)


class ChoicePolicy(Policy):
    """A policy that lists its choices, and builds a row over all actions only when asked to."""

    uses_step = False
    builds_rows = False
    _checked_when_made = True

    def __init__(self, actions: Space) -> None:
        self._actions = actions

    @abstractmethod
    def choices(self, situations: Situations) -> Choices:
        """Return what the policy might do in each situation."""

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return self.probability_rows(Situations(observation, step, memory, self._actions))

    def probability_rows(self, situations: Situations) -> FloatArray:
        return self.choices(situations).rows(self._actions)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        return self.choices(situations).probability_of(action)

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        return self.choices(situations).draw(rng)

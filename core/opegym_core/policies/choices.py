"""A policy as a function from situations to the distribution of its action in each.

Targets differ in the distribution (a few listed actions, a fixed dose, a density) and in where it
comes from (a constant, a table, a function, a log's rows). Any of the one goes with any of the other.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, distributions, draw_each, totals
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, Situations
from opegym_core.policies.densities import on_bound

_INSTEAD = "Use 'wpdis' with recorded propensities."
_ONLY_WEIGHTS = (
    "The target is given only by its probability of each logged action, which does not say what "
    "else it would do. Use 'wpdis', or give its action or its probability of every action."
)


class ActionDistribution(Protocol):
    """π(· | s) for each of a batch of situations. Actions are as a `Log` holds them."""

    def take(self, situations: IntArray) -> Self:
        """Return the distributions of some of the situations."""

    def probability_of(self, action: Array) -> FloatArray:
        """Return the probability, or density, of one action in each situation."""

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return one action for each of the `count` situations."""


class Choices(NamedTuple):
    """A few `actions` and their `probabilities` by (situation, choice). The others cost nothing.

    A situation's actions are in the order of their labels, so that one random number gives the same
    draw however the policy was written. Choices with probability 0 pad the shorter lists.
    """

    actions: IntArray
    probabilities: FloatArray

    @classmethod
    def certain(cls, actions: IntArray) -> "Choices":
        """Return one action for each situation."""
        return cls(actions[:, None], np.ones((len(actions), 1)))

    @classmethod
    def among(cls, actions: IntArray, probabilities: FloatArray) -> "Choices":
        """Return the same sorted actions for every situation, with a row of probabilities for each."""
        return cls(np.broadcast_to(actions, (len(probabilities), *actions.shape)), probabilities)

    @classmethod
    def over(cls, actions: Space, rows: FloatArray) -> "Choices":
        """Return the choices for a row over all actions in each situation."""
        return cls.among(spaces.from_index(actions, np.arange(rows.shape[1])), rows)

    @classmethod
    def listed(cls, counts: Sequence[int], actions: IntArray, weights: FloatArray) -> "Choices":
        """Return the choices from all situations' lists end to end, and the lists' lengths."""
        owner = np.repeat(np.arange(len(counts)), counts)
        order = np.lexsort((*actions.reshape(len(actions), -1).T[::-1], owner))
        choice = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
        shape = (len(counts), max(counts))
        padded, rows = np.zeros(shape + actions.shape[1:], dtype=np.int64), np.zeros(shape)
        padded[owner, choice], rows[owner, choice] = actions[order], weights[order]
        return cls(padded, distributions("The policy's probabilities", rows))

    def take(self, situations: IntArray) -> "Choices":
        return Choices(self.actions[situations], self.probabilities[situations])

    def probability_of(self, action: Array) -> FloatArray:
        matches = self.actions == action[:, None]
        if matches.ndim == 3:
            matches = matches.all(axis=2)
        return np.asarray((self.probabilities * matches).sum(axis=1))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self.actions[np.arange(count), draw_each(self.probabilities, rng)]

    def rows(self, actions: Space) -> FloatArray:
        """Return every action's probability in each situation."""
        (situations, width), count = self.probabilities.shape, spaces.size(actions)
        limits.check_table("The target's probabilities", situations * count, _INSTEAD)
        index = spaces.to_index(actions, self.actions.reshape(-1, *self.actions.shape[2:]))
        cells = np.repeat(np.arange(situations) * count, width) + index
        return totals(cells, self.probabilities.ravel(), situations * count).reshape(-1, count)


class FixedDoses(NamedTuple):
    """One continuous action for each situation. It has no density."""

    doses: Array

    def take(self, situations: IntArray) -> "FixedDoses":
        return FixedDoses(self.doses[situations])

    def probability_of(self, action: Array) -> FloatArray:
        return np.full(len(action), np.nan)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self.doses


class Uniform(NamedTuple):
    """Equal chances of all slates, or of all doses within the bounds, in so many situations."""

    actions: Any
    situations: int = 1

    def take(self, situations: IntArray) -> "Uniform":
        return Uniform(self.actions, len(situations))

    def probability_of(self, action: Array) -> FloatArray:
        if self.actions.counts:
            return np.full(len(action), 1 / math.prod(self.actions.counts))
        volume = np.prod(np.subtract(self.actions.high, self.actions.low))
        return np.where(on_bound(self.actions, action).any(axis=1), 0.0, 1 / volume)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        actions, shape = self.actions, (count, self.actions.width)
        if isinstance(actions, Box):
            return actions.encode(rng.uniform(self.actions.low, self.actions.high, shape))
        return rng.integers(actions.counts, size=shape)

    def rows(self, actions: Space) -> FloatArray:
        count = spaces.size(actions)
        limits.check_table("The target's probabilities", self.situations * count, _INSTEAD)
        return np.full((self.situations, count), 1 / count)


class OfLoggedAction(NamedTuple):
    """The probability, or density, of the logged action alone. It serves for weights."""

    action: Array
    probability: FloatArray

    def take(self, situations: IntArray) -> "OfLoggedAction":
        return OfLoggedAction(self.action[situations], self.probability[situations])

    def probability_of(self, action: Array) -> FloatArray:
        if not np.array_equal(action, self.action):
            raise NotApplicableError(_ONLY_WEIGHTS)
        return self.probability

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        raise NotApplicableError(_ONLY_WEIGHTS)


class DistributionPolicy(BasePolicy):
    """The policy whose `distribution` function gives an `ActionDistribution` for some situations."""

    def __init__(
        self, distribution: Callable[[Situations], Any], actions: Space, description: str = ""
    ) -> None:
        self.distribution, self._actions, self.description = distribution, actions, description

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        return np.asarray(self.distribution(situations).probability_of(action))

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        return np.asarray(self.distribution(situations).draw(len(situations.step), rng))


class ChoicePolicy(DistributionPolicy, Policy):
    """Its distributions are `Choices`, so it builds a row over all actions only when asked to."""

    uses_step = False
    builds_rows = False
    _checked_when_made = True

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return self.probability_rows(Situations(observation, step, memory, self._actions))

    def probability_rows(self, situations: Situations) -> FloatArray:
        return np.asarray(self.distribution(situations).rows(self._actions))


class DosePolicy(DistributionPolicy, ContinuousPolicy):
    """Its distributions are over continuous actions."""

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        drawn = self.draw_actions(self._situations(observation, memory), rng)
        return np.asarray(self._actions.decode(drawn))

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        situations = self._situations(observation, memory)
        return self.action_probability(situations, self._actions.encode(action))

    def _situations(self, observation: Any, memory: Array) -> Situations:
        return Situations(observation, np.zeros(len(memory), np.int64), memory, self._actions)


class FixedDosePolicy(DosePolicy):
    """Its distributions are `FixedDoses`."""

    deterministic = True


def policy_class(example: object, actions: Space) -> type[DistributionPolicy]:
    """Return the class of policy whose distributions are like this one."""
    if isinstance(example, OfLoggedAction):
        return DistributionPolicy
    if not isinstance(actions, Box):
        return ChoicePolicy
    return FixedDosePolicy if isinstance(example, FixedDoses) else DosePolicy

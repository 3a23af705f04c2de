"""Targets that are known only on a log's rows, as a column is. Values are in the log's order."""

from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, Situations
from opegym_core.policies.choices import ChoicePolicy, Choices
from opegym_core.policies.densities import Distribution
from opegym_core.policies.row_order import ONLY_ON_ROWS, RowFinder

_ONLY_WEIGHTS = (
    "The target is given only by its probability of each logged action, which does not say what "
    "else it would do. Use 'wpdis', or give its action or its probability of every action."
)


class ColumnPolicy(Policy):
    """A target over discrete actions that has no answer for an observation alone."""

    uses_step = False

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        raise NotApplicableError(ONLY_ON_ROWS)


class ColumnChoices(ColumnPolicy, ChoicePolicy):
    """The action, or the probabilities of some actions, on each row."""

    def __init__(self, choices: Choices, log: Log) -> None:
        super().__init__(log.info.action_space)
        self._choices, self._finder = choices, RowFinder(log)

    def choices(self, situations: Situations) -> Choices:
        return self._choices.take(self._finder.rows(situations))


class ColumnActions(ContinuousPolicy):
    """The continuous action that the target would take on each row."""

    deterministic = True

    def __init__(self, actions: FloatArray, log: Log) -> None:
        self._actions, self._finder = actions, RowFinder(log)

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        raise NotApplicableError(ONLY_ON_ROWS)

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        return self._actions[self._finder.rows(situations)]


class ColumnDensities(ContinuousPolicy):
    """A distribution of the continuous action on each row."""

    def __init__(self, distribution: Distribution, log: Log) -> None:
        self._distribution, self._finder = distribution, RowFinder(log)

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        raise NotApplicableError(ONLY_ON_ROWS)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        return self._distribution.take(self._finder.rows(situations)).density(action)

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        rows = self._finder.rows(situations)
        return self._distribution.take(rows).draw((len(rows), situations.actions.width), rng)


class LoggedProbability(BasePolicy):
    """The target's probability, or density, of each row's logged action. It serves for weights."""

    def __init__(self, probability: FloatArray, log: Log) -> None:
        self._probability, self._action, self._finder = probability, log.action, RowFinder(log)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        rows = self._finder.rows(situations)
        if not np.array_equal(action, self._action[rows]):
            raise NotApplicableError(_ONLY_WEIGHTS)
        return self._probability[rows]

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        raise NotApplicableError(_ONLY_WEIGHTS)

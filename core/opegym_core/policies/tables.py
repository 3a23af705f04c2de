"""Policies over discrete actions that are given as tables."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from opegym_core.arrays import Array, BoolArray, Categorical, FloatArray, IntArray, distributions
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import encode_actions
from opegym_core.policies.base import Policy, Situations
from opegym_core.policies.choices import ChoicePolicy, Choices

# Up to here, writing a table out in full is cheap and makes looking it up fastest.
_MOST_ENTRIES_IN_FULL = 1_000_000


class _Gathered(Policy):
    """A policy with a few stored rows, from which each situation needs only one entry."""

    builds_rows = False
    _checked_when_made = True

    @property
    @abstractmethod
    def _stored(self) -> FloatArray:
        """The rows, of shape (rows, actions)."""

    @abstractmethod
    def _places(self, observation: Any, step: IntArray) -> IntArray:
        """Return each situation's row."""

    @cached_property
    def _sampler(self) -> Categorical:
        return Categorical(self._stored)

    def _can_gather(self, situations: Situations) -> bool:
        """The general path applies masks, and reports a table for other actions."""
        plain = not (self.obeys_masks or self.takes_likeliest)
        return plain and self._stored.shape[1] == spaces.size(situations.actions)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        if not self._can_gather(situations):
            return super().action_probability(situations, action)
        places = self._places(situations.observation, situations.step)
        return self._stored[places, spaces.to_index(situations.actions, action)]

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        if not self._can_gather(situations):
            return super().draw_actions(situations, rng)
        places = self._places(situations.observation, situations.step)
        return spaces.from_index(situations.actions, self._sampler.draw(places, rng))


class TablePolicy(_Gathered):
    """A table of shape (*observation axes, actions), with an optional leading axis for the step."""

    def __init__(self, table: object, observation_space: Space, actions: int) -> None:
        array = distributions("The policy's table", table)
        expected = (*spaces.table_shape(observation_space), actions)
        if expected not in (array.shape, array.shape[1:]):
            raise OpegymError(
                f"The policy's table must have shape {expected}, or that with a leading axis "
                f"for the step; found {array.shape}."
            )
        self.uses_step = array.shape != expected
        self.observation_space = observation_space
        #: Always of shape (steps or 1, observations, actions).
        self.table = array.reshape(-1, spaces.size(observation_space), actions)

    def is_over(self, observations: Space, actions: int) -> bool:
        """Return whether the table was made for these observations and so many actions."""
        return self.observation_space == observations and self.table.shape[2] == actions

    def layer(self, step: IntArray) -> IntArray:
        """Return the index on `table`'s first axis for each step."""
        if not self.uses_step:
            return np.zeros_like(step)
        if len(step) and step.max() >= len(self.table):
            raise OpegymError(
                f"The policy's table covers {len(self.table)} steps, but episodes last longer."
            )
        return step

    @property
    def _stored(self) -> FloatArray:
        return self.table.reshape(-1, self.table.shape[2])

    def _places(self, observation: Any, step: IntArray) -> IntArray:
        space = self.observation_space
        index = spaces.to_index(space, space.encode(observation))
        return self.layer(step) * self.table.shape[1] + index

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return self._stored[self._places(observation, step)]


class ConstantPolicy(_Gathered):
    """The same probabilities whatever is observed."""

    uses_step = False

    def __init__(self, row: FloatArray) -> None:
        self.row = row

    @property
    def _stored(self) -> FloatArray:
        return self.row[None]

    def _places(self, observation: Any, step: IntArray) -> IntArray:
        return np.zeros(len(step), dtype=np.int64)

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return np.broadcast_to(self.row, (len(step), len(self.row)))


class _ChoicesByObservation(ChoicePolicy):
    def __init__(
        self, choices: Choices, observations: Space, actions: Space, known: BoolArray
    ) -> None:
        super().__init__(actions)
        self._choices, self._observations, self._known = choices, observations, known

    def choices(self, situations: Situations) -> Choices:
        space, actions = self._observations, self._actions
        index = spaces.to_index(space, space.encode(situations.observation))
        choices, known = self._choices.take(index), self._known[index]
        if known.all():
            return choices
        rows = _uniform_unless(known, choices.rows(actions))
        return Choices.among(spaces.from_index(actions, np.arange(rows.shape[1])), rows)


def by_observation(
    choices: Choices, observations: Space, actions: Space, known: BoolArray | None = None
) -> Policy:
    """Return the policy with these choices for each observation. It is uniform if not `known`."""
    states, count = spaces.size(observations), spaces.size(actions)
    known = np.ones(states, dtype=bool) if known is None else known
    if states * count > _MOST_ENTRIES_IN_FULL:
        return _ChoicesByObservation(choices, observations, actions, known)
    table = _uniform_unless(known, choices.rows(actions))
    return TablePolicy(table.reshape(*spaces.table_shape(observations), -1), observations, count)


def _uniform_unless(known: BoolArray, rows: FloatArray) -> FloatArray:
    rows[~known] = 1 / rows.shape[1]
    return rows


class StatePolicy:
    """An agent that sees a tabular environment's hidden state, and so collects a confounded log.

    `collect` and `true_value` take it. It cannot be the target of `evaluate`.

    Parameters
    ----------
    table : array-like of shape (states, actions) or (states, observations, actions)
        The probability of each action.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> fix_if_broken = opegym.StatePolicy([[1, 0], [0, 1]])
    >>> env = gym.make("Maintenance-POMDP-v0")
    >>> log = opegym.collect(env, fix_if_broken, 10, seed=0, oracle=True)
    >>> bool((log.action == log.hidden_state).all())
    True
    """

    def __init__(self, table: object) -> None:
        array = distributions("The policy's table", table)
        if array.ndim not in (2, 3):
            raise OpegymError(
                "A StatePolicy's table must have shape (states, actions) or "
                f"(states, observations, actions); found {array.shape}."
            )
        self._table = array.reshape(len(array), -1, array.shape[-1])

    def table(self, states: int, observations: int, actions: int) -> FloatArray:
        """Return the probabilities with shape (states, observations, actions)."""
        if self._table.shape not in ((states, 1, actions), (states, observations, actions)):
            raise OpegymError(
                f"Expected a StatePolicy for {states} states, {observations} observations and "
                f"{actions} actions; found shape {self._table.shape}."
            )
        return np.broadcast_to(self._table, (states, observations, actions))


def place_of(action: Any, actions: Space) -> int | None:
    """Return a single action's place among the labels, or None if it is not one of them."""
    if not isinstance(actions, spaces.Finite) or np.ndim(action):
        return None
    label = np.asarray(action).item()
    label = str(label) if isinstance(actions.labels[0], str) else label
    return actions.labels.index(label) if label in actions.labels else None


def unknown_action(error: OpegymError) -> OpegymError:
    return OpegymError(
        f"The policy names an unknown action. {error} "
        "Declare actions that the log never shows with actions=."
    )


def by_label(probabilities: Mapping[Any, Any], actions: Space) -> FloatArray:
    """Return probabilities keyed by action as a row. Actions left out get 0."""
    row = np.zeros(spaces.size(actions))
    try:
        places = spaces.to_index(actions, encode_actions(list(probabilities), actions))
    except OpegymError as error:
        raise unknown_action(error) from error
    row[places] = distributions("The policy's probabilities", list(probabilities.values()))
    return row

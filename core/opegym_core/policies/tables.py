"""Policies that are stored as tables: one row for all observations, or one for each."""

from abc import abstractmethod
from functools import cached_property, partial
from typing import Any

import numpy as np

from opegym_core.arrays import Array, BoolArray, Categorical, FloatArray, IntArray, distributions
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_core.policies.base import BasePolicy, Policy, Situations
from opegym_core.policies.choices import Choices, policy_class

# Up to here, writing a table out in full is cheap and makes looking it up fastest.
_MOST_ENTRIES_IN_FULL = 1_000_000


class _Gathered(Policy):
    """A policy with a few stored rows, from which each situation needs only one entry."""

    builds_rows = False
    _checked_when_made = True
    #: Of shape (rows, actions).
    _stored: FloatArray

    @abstractmethod
    def _row_numbers(self, observation: Any, step: IntArray) -> IntArray:
        """Return each situation's row."""

    @cached_property
    def _sampler(self) -> Categorical:
        return Categorical(self._stored)

    def _can_gather(self, situations: Situations) -> bool:
        """Return False if the general path must apply masks, or report a table for other actions."""
        plain = not (self.obeys_masks or self.takes_likeliest)
        return plain and self._stored.shape[1] == spaces.size(situations.actions)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        if not self._can_gather(situations):
            return super().action_probability(situations, action)
        rows = self._row_numbers(situations.observation, situations.step)
        return self._stored[rows, spaces.to_index(situations.actions, action)]

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        if not self._can_gather(situations):
            return super().draw_actions(situations, rng)
        rows = self._row_numbers(situations.observation, situations.step)
        return spaces.from_index(situations.actions, self._sampler.draw(rows, rng))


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
        self._stored = array.reshape(-1, actions)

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

    def _row_numbers(self, observation: Any, step: IntArray) -> IntArray:
        space = self.observation_space
        index = spaces.to_index(space, space.encode(observation))
        return self.layer(step) * self.table.shape[1] + index

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return self._stored[self._row_numbers(observation, step)]


class ConstantPolicy(_Gathered):
    """The same probabilities whatever is observed."""

    uses_step = False

    def __init__(self, row: FloatArray, description: str = "") -> None:
        self.row, self._stored, self.description = row, row[None], description

    def _row_numbers(self, observation: Any, step: IntArray) -> IntArray:
        return np.zeros(len(step), dtype=np.int64)

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return np.broadcast_to(self.row, (len(step), len(self.row)))


class StatePolicy:
    """An agent that sees the hidden state, and so collects a confounded log.

    Under `HideState` it sees the whole observation, and otherwise the state of one of opegym's
    environments. `collect` and `true_value` take it. It cannot be the target of `evaluate`.

    Parameters
    ----------
    policy : policy
        A policy as for `evaluate`, which is given the state in place of the observation. In a
        tabular environment it may also be a table of shape (states, observations, actions).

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

    def __init__(self, policy: object) -> None:
        self.policy: object = policy.policy if isinstance(policy, StatePolicy) else policy
        is_array = isinstance(self.policy, list | tuple | np.ndarray)
        axes = np.array(self.policy, dtype=object).ndim if is_array else 0
        self.is_table, self.needs_observation = axes > 1, axes > 2

    def table(self, states: int, observations: int, actions: int) -> FloatArray:
        """Return a table's probabilities with shape (states, observations, actions)."""
        array = distributions("The policy's table", self.policy)
        table = array[:, None] if array.ndim == 2 else array
        if table.shape not in ((states, 1, actions), (states, observations, actions)):
            raise OpegymError(
                f"Expected a StatePolicy for {states} states, {observations} observations and "
                f"{actions} actions; found shape {array.shape}."
            )
        return np.broadcast_to(table, (states, observations, actions))


def by_observation(
    each: Any, observations: Space, actions: Space, known: BoolArray | None = None
) -> BasePolicy:
    """Return the policy with a distribution for each observation. It is uniform if not `known`."""
    states = spaces.size(observations)
    known = np.ones(states, dtype=bool) if known is None else known
    if not isinstance(each, Choices) or states * spaces.size(actions) > _MOST_ENTRIES_IN_FULL:
        return policy_class(each, actions)(partial(_looked_up, each, observations, known), actions)
    table = _uniform_unless(known, each.rows(actions))
    shape = (*spaces.table_shape(observations), -1)
    return TablePolicy(table.reshape(shape), observations, spaces.size(actions))


def _looked_up(each: Any, space: Space, known: BoolArray, situations: Situations) -> Any:
    index = spaces.to_index(space, space.encode(situations.observation))
    if known[index].all():
        return each.take(index)
    rows = each.take(index).rows(situations.actions)
    return Choices.over(situations.actions, _uniform_unless(known[index], rows))


def _uniform_unless(known: BoolArray, rows: FloatArray) -> FloatArray:
    rows[~known] = 1 / rows.shape[1]
    return rows

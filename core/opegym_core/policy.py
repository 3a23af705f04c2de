"""Policies: batched rules from what an agent has seen to its next action."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opegym_core import spaces
from opegym_core.arrays import Array, FloatArray, IntArray, distributions, ratio
from opegym_core.errors import OpegymError
from opegym_core.spaces import Space


class Remembering:
    """The memory of an episode so far. By default there is none."""

    #: Said in results where the same object could stand for more than one policy.
    description: str = ""

    def initial_memory(self, episodes: int) -> Array:
        """Return the memory at step 0: an array with one row for each episode."""
        return np.zeros(episodes, dtype=np.int64)

    def remember(self, memory: Array, observation: Any, action: Any) -> Array:
        """Return the memory for the next step."""
        return memory

    @property
    def has_memory(self) -> bool:
        """Whether `remember` is overridden."""
        return type(self).remember is not Remembering.remember


class Policy(Remembering, ABC):
    """Action probabilities for many episodes at once, perhaps with a memory of each.

    Subclass it and define `probabilities`. For a memory, also define `remember`. Observations
    and actions come stacked, as a vector environment stacks them. Exact values need the memory
    to take finitely many values.

    >>> class FixAfterTwoHot(Policy):
    ...     def probabilities(self, observation, step, memory):
    ...         return np.eye(2)[observation & memory]
    ...     def remember(self, memory, observation, action):
    ...         return observation & (action == 0)
    """

    #: False promises that `probabilities` ignores the step, so that it is tabulated once.
    uses_step: bool = True
    #: True if the probabilities are to be renormalised over the actions that are allowed.
    obeys_masks: bool = False
    #: True if the policy always takes the likeliest of the allowed actions.
    takes_likeliest: bool = False

    @abstractmethod
    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        """Return an array of shape (episodes, actions), with the actions in sorted order."""


class ContinuousPolicy(Remembering, ABC):
    """A policy over `Box` actions."""

    #: A deterministic policy has no density, so weights cannot evaluate it.
    deterministic: bool = False

    @abstractmethod
    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        """Return the actions that the environment would receive, after any clipping."""

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        """Return each action's density, or NaN if unknown. A clipped part has its tail's mass."""
        return np.full(len(action), np.nan)


AnyPolicy = Policy | ContinuousPolicy


class TablePolicy(Policy):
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

    def layer(self, step: IntArray) -> IntArray:
        """Return the index on `table`'s first axis for each step."""
        if not self.uses_step:
            return np.zeros_like(step)
        if len(step) and step.max() >= len(self.table):
            raise OpegymError(
                f"The policy's table covers {len(self.table)} steps, but episodes last longer."
            )
        return step

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        space = self.observation_space
        return self.table[self.layer(step), spaces.to_index(space, space.encode(observation))]


class ConstantPolicy(Policy):
    """The same probabilities whatever is observed."""

    uses_step = False

    def __init__(self, row: FloatArray) -> None:
        self.row = row

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return np.broadcast_to(self.row, (len(step), len(self.row)))


class FunctionPolicy(Policy):
    """A function from one observation to probabilities: a sequence, or a dict by action."""

    uses_step = False

    def __init__(self, function: Callable[[Any], Any], observations: Space, actions: Space) -> None:
        self._function, self._observations, self._actions = function, observations, actions

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        space, places = self._observations, np.arange(len(step))
        if spaces.is_finite(space):  # One call serves all the rows with the same observation.
            index, places = np.unique(
                spaces.to_index(space, space.encode(observation)), return_inverse=True
            )
            observation = spaces.values_at(space, index)
        rows = [self._function(value) for value in self._observations.unstack(observation)]
        rows = [by_label(row, self._actions) if isinstance(row, Mapping) else row for row in rows]
        if np.ndim(rows[0]) == 0:
            raise OpegymError(
                f"A policy function must return a probability for each action; found {rows[0]!r}. "
                "To take one action for certain, return {action: 1}."
            )
        return distributions("The policy function's result", rows)[places]


class StatePolicy:
    """An agent that sees a tabular environment's hidden state. It can log, but is no target.

    The table has shape (states, actions), or (states, observations, actions).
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


def by_label(probabilities: Mapping[Any, Any], actions: Space) -> FloatArray:
    """Return probabilities keyed by action as a row. Actions left out get 0."""
    row = np.zeros(spaces.size(actions))
    try:
        places = spaces.to_index(actions, actions.encode(actions.stack(list(probabilities))))
    except OpegymError as error:
        raise OpegymError(
            f"The policy names an unknown action. {error} "
            "Declare actions that the log never shows with actions=."
        ) from error
    row[places] = distributions("The policy's probabilities", list(probabilities.values()))
    return row


def checked_probabilities(
    policy: Policy,
    observation: Any,
    step: IntArray,
    memory: Array,
    actions: int,
    mask: Array | None = None,
) -> FloatArray:
    """Return a policy's probabilities, once they are shown to be such."""
    result = policy.probabilities(observation, step, memory)
    if not isinstance(policy, TablePolicy | ConstantPolicy):
        result = distributions("The policy's probabilities", result)
    if result.shape != (len(step), actions):
        raise OpegymError(
            f"The policy must give {actions} probabilities for each of {len(step)} observations; "
            f"found shape {result.shape}."
        )
    if policy.obeys_masks and mask is not None:
        result = ratio(result * mask, (result * mask).sum(axis=1, keepdims=True))
    if policy.takes_likeliest:
        result = (np.arange(actions) == result.argmax(axis=1)[:, None]).astype(np.float64)
    return result

"""Policies over discrete actions that are given as tables or functions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, distributions
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_core.policies.base import Policy


class TablePolicy(Policy):
    """A table of shape (*observation axes, actions), with an optional leading axis for the step."""

    _checked_when_made = True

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

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        space = self.observation_space
        return self.table[self.layer(step), spaces.to_index(space, space.encode(observation))]


class ConstantPolicy(Policy):
    """The same probabilities whatever is observed."""

    uses_step = False
    _checked_when_made = True

    def __init__(self, row: FloatArray) -> None:
        self.row = row

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return np.broadcast_to(self.row, (len(step), len(self.row)))


class FunctionPolicy(Policy):
    """A function from one observation to an action, or to probabilities: a sequence or a dict."""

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
        rows = [self._row(self._function(value)) for value in space.unstack(observation)]
        return distributions("The policy function's result", rows)[places]

    def _row(self, result: Any) -> Any:
        if isinstance(result, Mapping):
            return by_label(result, self._actions)
        if np.ndim(result):
            return result
        if (place := place_of(result, self._actions)) is None:
            raise OpegymError(
                "A policy function must return an action, a probability for each action, or "
                f"{{action: probability}}; found {result!r}. The actions are {self._actions}."
            )
        return np.arange(spaces.size(self._actions)) == place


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
    return actions.labels.index(label) if label in actions.labels else None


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

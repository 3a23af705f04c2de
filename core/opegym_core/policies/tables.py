"""Policies over discrete actions that are given as tables, or as one action."""

from abc import abstractmethod
from functools import cached_property, partial
from typing import Any

import numpy as np

from opegym_core.arrays import (
    Array,
    BoolArray,
    Categorical,
    FloatArray,
    IntArray,
    distributions,
    is_distribution,
    numbers,
)
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Finite, Space
from opegym_core.errors import NotApplicableError, OpegymError, unknown
from opegym_core.policies.actions import (
    AS_A_DOSE,
    is_slate,
    lies_between,
    miscounted,
    number_in,
    refuse_short_slate,
)
from opegym_core.policies.base import Policy, Situations
from opegym_core.policies.choices import ChoicePolicy, Choices

# Up to here, writing a table out in full is cheap and makes looking it up fastest.
_MOST_ENTRIES_IN_FULL = 1_000_000
FORMS = (
    "A policy may be an action to always take, a probability for each action, an action for each "
    "observation, a table of probabilities by observation and action, a dict, a function, a Policy, "
    "a classifier, a Stable-Baselines3 model or a name. For a log it may also be columns, or "
    "values for each row."
)
ONE_EACH = "The target is read as one action for each observation."
# A description lists the probabilities of at most this many actions.
_MOST_NAMED = 6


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


def from_table(given: Any, observations: Space, actions: Space) -> Policy:
    """Return the policy for an action or its name, "uniform", or an array."""
    if isinstance(given, str):
        if given == "uniform":
            return _uniform(actions)
        given = action_named(given, actions)
    elif hasattr(given, "__len__"):
        try:
            return _array(given, observations, actions)
        except NotApplicableError:
            raise
        except OpegymError as error:
            raise OpegymError(f"{error} {FORMS}") from error
    if (index := index_of(given, actions)) is None:
        found = f"{FORMS} Found {given!r}, and the actions are {actions}."
        raise OpegymError(f"{found} {AS_A_DOSE}" if lies_between(given, actions) else found)
    row = np.zeros(spaces.size(actions))
    row[index] = 1
    return constant(row, actions)


def action_named(text: str, actions: Space) -> object:
    """Return the action that a name stands for. The command line gives numbers as text too."""
    labels = {str(label): label for label in getattr(actions, "labels", ())}
    if text in labels:
        return labels[text]
    number = number_in(text)
    if number is not None and (isinstance(actions, Box) or lies_between(number, actions)):
        return number
    if is_slate(actions) and text in map(str, getattr(actions.parts[0], "labels", ())):
        refuse_short_slate([text], actions)
    raise unknown("policy", text, ["uniform", *labels])


def index_of(action: Any, actions: Space) -> int | None:
    """Return a single action's index among the labels, or None if it is not one of them."""
    if not isinstance(actions, Finite) or np.ndim(action):
        return None
    label = np.asarray(action).item()
    label = str(label) if isinstance(actions.labels[0], str) else label
    return actions.labels.index(label) if label in actions.labels else None


def constant(row: FloatArray, actions: Space) -> Policy:
    """Return the policy with these probabilities, and a description that names them."""
    taken = np.flatnonzero(row)
    if len(taken) > _MOST_NAMED:
        words = "The target has the same probability for each action on every row, as given."
        return ConstantPolicy(row, words)
    names = [spaces.in_words(actions, action) for action in spaces.from_index(actions, taken)]
    if len(taken) == 1:
        return ConstantPolicy(row, f"The target always takes {names[0]}.")
    shares = [f"{name} with probability {p:.3g}" for name, p in zip(names, row[taken], strict=True)]
    return ConstantPolicy(row, f"On every row the target takes {', '.join(shares)}.")


def _uniform(actions: Space) -> Policy:
    count, words = spaces.size(actions), "The target takes every action with equal probability."
    if index_of("uniform", actions) is not None:
        words = (
            "The target 'uniform' is read as equal probabilities. For the action of that name, "
            "give {'uniform': 1}."
        )
    return ConstantPolicy(np.full(count, 1 / count), words)


def _array(given: Any, observations: Space, actions: Space) -> Policy:
    """Return numbers as probabilities if they can be, and otherwise as one action an observation."""
    has_names = isinstance(actions, Finite) and isinstance(actions.labels[0], str)
    if has_names and len(given) in (observations.counts or ())[:1]:
        named = _actions_by_observation(np.array(given, dtype=object), observations, actions)
        if named is not None:
            return _one_each(named, observations, actions)
    table, count = numbers("The policy's table", given), spaces.size(actions)
    chosen = _actions_by_observation(table, observations, actions)
    if table.shape == (count,) and (chosen is None or is_distribution(table)):
        policy = constant(distributions("The policy's probabilities", table), actions)
        if chosen is not None and count > 1:
            policy.description = (
                "The target is read as a probability for each action, whatever is observed. For "
                "one action for each observation, give a dict or a table of probabilities."
            )
        return policy
    if chosen is not None:
        return _one_each(chosen, observations, actions)
    is_row = table.ndim == 1 or (table.ndim > 1 and table.shape[-1] > count)
    if is_row and is_distribution(table[(0,) * (table.ndim - 1)]):
        raise miscounted(table.shape[-1], actions)
    if not spaces.is_finite(observations):
        raise NotApplicableError(
            f"The policy has shape {table.shape}, which is neither a probability for each of the "
            f"{count:,} actions nor a value for each row. A table by observation needs discrete "
            f"observations; found {observations}."
        )
    full = TablePolicy(table, observations, count)
    axes = "step, observation" if full.uses_step else "observation"
    full.description = f"The target is a table of probabilities by {axes} and action."
    return full


def _actions_by_observation(table: Array, observations: Space, actions: Space) -> IntArray | None:
    """Return the actions' indices, if the table has an action for each observation."""
    if table.shape != observations.counts or not isinstance(actions, Finite):
        return None
    try:
        return actions.encode(table)
    except (OpegymError, TypeError):
        return None


def _one_each(chosen: IntArray, observations: Space, actions: Space) -> Policy:
    policy = by_observation(Choices.certain(chosen), observations, actions)
    policy.description = ONE_EACH
    return policy


def by_observation(
    choices: Choices, observations: Space, actions: Space, known: BoolArray | None = None
) -> Policy:
    """Return the policy with these choices for each observation. It is uniform if not `known`."""
    states, count = spaces.size(observations), spaces.size(actions)
    known = np.ones(states, dtype=bool) if known is None else known
    if states * count > _MOST_ENTRIES_IN_FULL:
        return ChoicePolicy(partial(_looked_up, choices, observations, known), actions)
    table = _uniform_unless(known, choices.rows(actions))
    return TablePolicy(table.reshape(*spaces.table_shape(observations), -1), observations, count)


def _looked_up(choices: Choices, space: Space, known: BoolArray, situations: Situations) -> Choices:
    index, actions = (
        spaces.to_index(space, space.encode(situations.observation)),
        situations.actions,
    )
    if known[index].all():
        return choices.take(index)
    rows = _uniform_unless(known[index], choices.take(index).rows(actions))
    return Choices.among(spaces.from_index(actions, np.arange(rows.shape[1])), rows)


def _uniform_unless(known: BoolArray, rows: FloatArray) -> FloatArray:
    rows[~known] = 1 / rows.shape[1]
    return rows

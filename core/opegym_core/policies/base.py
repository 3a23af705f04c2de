"""Policies: batched rules from what an agent has seen to its next action."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opegym_core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    distributions,
    draw_each,
    ratio,
)
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError


class Situations(NamedTuple):
    """A batch of moments at which a policy must act."""

    observation: Any
    step: IntArray
    memory: Array
    actions: Space
    allowed: BoolArray | None = None
    #: The log and rows that they come from, if any. A target given as columns needs them.
    logged: tuple[Log, IntArray] | None = None


class Doubt(NamedTuple):
    """A reason to think that a policy will not act as its owner means it to, with a warning's code."""

    code: str
    message: str


class Folded(NamedTuple):
    """Of a target that follows another policy on each of so many `folds`."""

    folds: int
    #: The target that gives each fold the next one's policy, and whether that changes nothing.
    rotated: "BasePolicy"
    agree: bool


class BasePolicy(ABC):
    """A policy gives the probability of an action, and draws one.

    Neither needs a row over all actions, which thousands of items or a dose do not have. Actions
    come and go as a `Log` holds them. By default a policy has no memory of its episode.
    """

    #: How the target was read, in a sentence that results show among their assumptions.
    description: str = ""
    #: Each makes a result doubtful.
    doubts: tuple[Doubt, ...] = ()
    #: Each is a warning on a result, and leaves its verdict as it is.
    notes: tuple[Doubt, ...] = ()
    #: Whether it is known not to have been fitted on the episodes in hand.
    predates_log: bool = False
    #: For a policy that was learned from a log, the `Provenance` by which it knows that log again.
    provenance: Any = None
    #: For a cross-validated target, what shows how much its folds depend on each other.
    folded: Folded | None = None

    @abstractmethod
    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        """Return the probability, or for continuous actions the density, of one action in each."""

    @abstractmethod
    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        """Return one action for each situation."""

    def initial_memory(self, episodes: int) -> Array:
        """Return the memory at step 0, which by default is the integer 0 for each episode.

        Parameters
        ----------
        episodes : int
            The number of episodes in the batch.

        Returns
        -------
        ndarray
            An array with one row for each episode.
        """
        return np.zeros(episodes, dtype=np.int64)

    def remember(self, memory: Array, observation: Any, action: Any) -> Array:
        """Return the memory for the next step. By default it does not change.

        Parameters
        ----------
        memory : ndarray
            Each episode's memory before this step.
        observation, action : array-like
            What each episode saw and did at this step.

        Returns
        -------
        ndarray
            The new memory, with one row for each episode.
        """
        return memory

    @property
    def has_memory(self) -> bool:
        """Whether `remember` is overridden."""
        return type(self).remember is not BasePolicy.remember


class Policy(BasePolicy):
    """The base class of policies that act in many episodes at once, perhaps with a memory of each.

    Subclass it and define `probabilities`. For a memory, also define `remember`. Observations
    and actions come stacked, as a vector environment stacks them. Exact values need the memory
    to take finitely many values.

    Attributes
    ----------
    uses_step : bool, default True
        False promises that `probabilities` ignores the step, so that it is tabulated once.
    obeys_masks : bool, default False
        Whether the probabilities are renormalised over the actions that are allowed.
    takes_likeliest : bool, default False
        Whether the policy always takes the likeliest of the allowed actions.

    Examples
    --------
    This policy fixes the machine after two hot readings in a row.

    >>> import numpy as np
    >>> import gymnasium as gym
    >>> import opegym
    >>> class FixAfterTwoHot(opegym.Policy):
    ...     def probabilities(self, observation, step, memory):
    ...         return np.eye(2)[observation & memory]
    ...     def remember(self, memory, observation, action):
    ...         return observation & (action == 0)
    >>> round(opegym.true_value(gym.make("Maintenance-POMDP-v0"), FixAfterTwoHot()), 1)
    -22.1
    """

    uses_step: bool = True
    obeys_masks: bool = False
    takes_likeliest: bool = False
    #: False if `action_probability` and `draw_actions` need no row over all actions.
    builds_rows: bool = True
    _checked_when_made: bool = False

    @abstractmethod
    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        """Return the probability of every action in each episode of a batch.

        Parameters
        ----------
        observation : array-like
            Each episode's current observation.
        step : ndarray of shape (episodes,)
            Each episode's step, from 0.
        memory : ndarray
            Each episode's memory, from `initial_memory` or `remember`.

        Returns
        -------
        ndarray of shape (episodes, actions)
            Rows that sum to 1, with the actions in the order of their labels.
        """

    def _preferences(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        """Return the rows to mask. A one-hot row has no second choice if its action is forbidden."""
        return self.probabilities(observation, step, memory)

    def _preferences_within(
        self, observation: Any, step: IntArray, memory: Array, mask: Array | None
    ) -> FloatArray:
        """Return the rows to mask, for a policy that picks its second choice itself."""
        return self._preferences(observation, step, memory)

    def probability_rows(self, situations: Situations) -> FloatArray:
        """Return every action's probability in each situation, after any mask."""
        observation, step, memory, actions, allowed, _ = situations
        return checked_probabilities(self, observation, step, memory, spaces.size(actions), allowed)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        index = spaces.to_index(situations.actions, action)
        return self.probability_rows(situations)[np.arange(len(index)), index]

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        index = draw_each(self.probability_rows(situations), rng)
        return spaces.from_index(situations.actions, index)


class ContinuousPolicy(BasePolicy):
    """A policy over `Box` actions."""

    #: A deterministic policy has no density, so weights cannot evaluate it.
    deterministic: bool = False

    @abstractmethod
    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        """Return the actions that the environment would receive, after any clipping."""

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        """Return each action's density, or NaN if unknown. A clipped part has its tail's mass."""
        return np.full(len(action), np.nan)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        values = situations.actions.decode(action)
        return self.density(situations.observation, situations.memory, values)

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        values = self.sample(situations.observation, situations.memory, rng)
        return situations.actions.encode(values)


AnyPolicy = TypeVar("AnyPolicy", bound=BasePolicy)


def described(policy: AnyPolicy, description: str) -> AnyPolicy:
    """Return the policy, with the sentence that says how it was read."""
    policy.description = description
    return policy


def standing_for(policy: AnyPolicy, other: BasePolicy) -> AnyPolicy:
    """Return the policy, with all that results say of another that it restates."""
    policy.doubts, policy.notes, policy.predates_log = other.doubts, other.notes, other.predates_log
    policy.provenance, policy.folded = other.provenance, other.folded
    return described(policy, other.description)


def checked_probabilities(
    policy: Policy,
    observation: Any,
    step: IntArray,
    memory: Array,
    actions: int,
    mask: Array | None = None,
) -> FloatArray:
    """Return a policy's probabilities, once they are shown to be such."""
    obeyed = mask if policy.obeys_masks else None
    result = policy._preferences_within(observation, step, memory, obeyed)
    if not policy._checked_when_made:
        result = distributions("The policy's probabilities", result)
    if result.shape != (len(step), actions):
        raise OpegymError(
            f"The policy must give {actions} probabilities for each of {len(step)} observations; "
            f"found shape {result.shape}."
        )
    if obeyed is not None:
        result = ratio(result * obeyed, (result * obeyed).sum(axis=1, keepdims=True))
    if policy.takes_likeliest:
        result = on_likeliest(result)
    return result


def on_likeliest(rows: FloatArray) -> FloatArray:
    """Return rows with all their probability on their likeliest action."""
    return np.asarray(np.arange(rows.shape[1]) == rows.argmax(axis=1)[:, None], dtype=np.float64)


class Learner(ABC):
    """A logger that learns as it acts. Subclass it to give `collect` one of your own.

    Attributes
    ----------
    version : int
        A number that changes whenever the policy does. It is logged as `policy_version`.
    """

    version: int = 0

    @abstractmethod
    def prepare(self, info: LogInfo, episodes: int) -> None:
        """Get ready for more episodes in an environment, or raise if it does not fit."""

    @abstractmethod
    def act(self, observation: Any, step: int, rng: np.random.Generator) -> tuple[Any, float]:
        """Return an action and its probability, which is NaN if unknown."""

    @abstractmethod
    def learn(self, observation: Any, action: Any, reward: float, ended: bool) -> None:
        """Take in the outcome of the last action."""

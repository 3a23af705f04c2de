"""Targets that are known only on a log's rows, as a column is: one distribution for each row."""

from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo, source_rows
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import BasePolicy, Policy, Situations, standing_for
from opegym_core.policies.choices import (
    ActionDistribution,
    ChoicePolicy,
    Choices,
    FixedDoses,
    OfLoggedAction,
    policy_class,
)
from opegym_core.policies.readings import answer
from opegym_core.policies.replay import replay
from opegym_core.policies.tables import ConstantPolicy, by_observation

ONLY_ON_ROWS = (
    "A target given as columns is known only on the log's rows. Use 'dr', 'wdr' or 'fqe'."
)


class ColumnPolicy(Policy):
    """A target over discrete actions that has no answer for an observation alone."""

    uses_step = False

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        raise NotApplicableError(ONLY_ON_ROWS)


class _ColumnChoices(ColumnPolicy, ChoicePolicy):
    """The action, or the probabilities of some actions, on each row."""


class ByRow:
    """A distribution for each row of one log, which finds them again in slices and resamples."""

    def __init__(
        self, each: Any, log: Log, columns: tuple[str, ...] = (), reads_step: bool = False
    ) -> None:
        self.each, self._action = each, log.action
        #: The log's columns that it was read from, and whether it is known to follow the step.
        self.columns, self.reads_step = columns, reads_step
        sources = source_rows(log)
        # The last entry stays -1, and stands for every later row.
        self._row_of = np.full(sources.max(initial=0) + 2, -1)
        self._row_of[sources] = np.arange(log.steps)

    def __call__(self, situations: Situations) -> Any:
        if situations.logged is None:
            raise NotApplicableError(ONLY_ON_ROWS)
        log, rows = situations.logged
        sources = rows if log.source_row is None else log.source_row[rows]
        found = self._row_of.take(sources, mode="clip")
        # Another log's rows have numbers too, but not the same actions.
        if (found < 0).any() or not np.array_equal(self._action[found], log.action[rows]):
            raise NotApplicableError(ONLY_ON_ROWS)
        return self.each.take(found)


def by_row(policy: BasePolicy) -> ByRow | None:
    """Return the distributions of a target that is known only on a log's rows, or else None."""
    source = getattr(getattr(policy, "_policy", policy), "distribution", None)  # Under any masks.
    return source if isinstance(source, ByRow) else None


def row_policy(rows: ByRow, log: Log, description: str = "") -> BasePolicy:
    """Return the policy with these distributions on the log's rows."""
    actions = log.info.action_space
    kind = _ColumnChoices if isinstance(rows.each, Choices) else policy_class(rows.each, actions)
    return kind(rows, actions, description)


def answers(policy: BasePolicy, log: Log) -> Array:
    """Return the policy's `answer` on each row. A constant policy needs none."""
    if isinstance(policy, ConstantPolicy):
        return np.zeros(0)
    if isinstance(policy, Policy):
        entries = log.steps * spaces.size(log.info.action_space)
        limits.check_table("The target's probabilities", entries, "Use 'wpdis' on the images.")
    blocks = [(rows, answer(policy, seen)) for rows, seen in replay(policy, log, dense=True)]
    order, found = map(np.concatenate, zip(*blocks, strict=True))
    return np.asarray(found[np.argsort(order)])


def from_answers(policy: BasePolicy, given: Array, log: Log) -> BasePolicy:
    """Return the policy as one that is known on the log's rows, where it gave these `answers`."""
    if isinstance(policy, ConstantPolicy):
        return policy
    each: ActionDistribution = OfLoggedAction(log.action, given)
    if isinstance(policy, Policy):
        each = Choices.over(log.info.action_space, given)
    elif getattr(policy, "deterministic", False):
        each = FixedDoses(given)
    own = by_row(policy)
    reads_step = own.reads_step if own else getattr(policy, "uses_step", False)
    rows = ByRow(each, log, own.columns if own else (), reads_step)
    return standing_for(row_policy(rows, log), policy)


def as_table(policy: BasePolicy, log: Log) -> BasePolicy:
    """Return a target by row as a table if it follows a discrete observation, so that models apply."""
    space, actions = log.info.observation_space, log.info.action_space
    if not isinstance(policy, _ColumnChoices) or not can_tabulate(log.info, log.steps):
        return policy
    if policy.folded is not None and not policy.folded.agree:
        return policy
    assert isinstance(policy.distribution, ByRow)
    choices = policy.distribution.each
    index = spaces.to_index(space, log.observation)
    example = np.full(spaces.size(space), -1)
    example[index] = np.arange(log.steps)
    # In blocks, since a user's matrix may be large, and the first block usually settles it.
    for rows in np.array_split(np.arange(log.steps), 1 + choices.probabilities.size // 1_000_000):
        own, shared = choices.take(rows), choices.take(example[index[rows]])
        if (own.actions != shared.actions).any() or not np.allclose(
            own.probabilities, shared.probabilities
        ):
            return policy
    table = by_observation(choices.take(example), space, actions, known=example >= 0)
    return standing_for(table, policy)


def can_tabulate(info: LogInfo, steps: int) -> bool:
    """Return whether a table by observation and action is worth seeking in so many rows."""
    is_finite = spaces.is_finite(info.observation_space) and spaces.is_finite(info.action_space)
    return is_finite and spaces.size(info.observation_space) <= max(steps, 10_000)

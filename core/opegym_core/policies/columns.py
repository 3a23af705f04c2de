"""Targets that are known only on a log's rows, as a column is.

Each is one `ActionDistribution` over the rows, in the log's order. This file makes it from values,
however they were obtained. `source` names them in descriptions, as in "the column 'advice'".
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import SUM_TOLERANCE, Array, FloatArray, IntArray, is_distribution, numbers
from opegym_core.data import spaces
from opegym_core.data.lazy import pd
from opegym_core.data.log import Log, LogInfo, source_rows
from opegym_core.data.spaces import Box, Finite
from opegym_core.errors import NotApplicableError, OpegymError, listing
from opegym_core.policies.actions import (
    AS_A_DOSE,
    encode_actions,
    encode_slots,
    is_slate,
    miscounted,
    refuse_short_slate,
)
from opegym_core.policies.base import BasePolicy, Policy, Situations, standing_for
from opegym_core.policies.choices import (
    ActionDistribution,
    ChoicePolicy,
    Choices,
    DistributionPolicy,
    FixedDosePolicy,
    FixedDoses,
)
from opegym_core.policies.replay import first_in_table, replay
from opegym_core.policies.tables import ConstantPolicy, by_observation

#: The keys that mark values as the target's probability of the logged action.
LOGGED_KEYS = ("probability", "density")
ONLY_ON_ROWS = (
    "A target given as columns is known only on the log's rows. Use 'dr', 'wdr' or 'fqe'."
)
_ONLY_WEIGHTS = (
    "The target is given only by its probability of each logged action, which does not say what "
    "else it would do. Use 'wpdis', or give its action or its probability of every action."
)


class ColumnPolicy(Policy):
    """A target over discrete actions that has no answer for an observation alone."""

    uses_step = False

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        raise NotApplicableError(ONLY_ON_ROWS)


class _ColumnChoices(ColumnPolicy, ChoicePolicy):
    """The action, or the probabilities of some actions, on each row."""

    def __init__(self, choices: Choices, log: Log, description: str) -> None:
        super().__init__(ByRow(choices, log), log.info.action_space, description)
        self.choices = choices


class ByRow:
    """A distribution for each row of one log, which finds them again in slices and resamples."""

    #: The log's columns that it was read from, if it was.
    columns: tuple[str, ...] = ()
    #: Whether it is known to follow the step.
    reads_step = False

    def __init__(self, distribution: ActionDistribution, log: Log) -> None:
        self._distribution, self._action = distribution, log.action
        sources = source_rows(log)
        # The last entry stays -1, and stands for every later row.
        self._row_of = np.full(sources.max(initial=0) + 2, -1)
        self._row_of[sources] = np.arange(log.steps)

    def __call__(self, situations: Situations) -> ActionDistribution:
        if situations.logged is None:
            raise NotApplicableError(ONLY_ON_ROWS)
        log, rows = situations.logged
        sources = rows if log.source_row is None else log.source_row[rows]
        found = self._row_of.take(sources, mode="clip")
        # Another log's rows have numbers too, but not the same actions.
        if (found < 0).any() or not np.array_equal(self._action[found], log.action[rows]):
            raise NotApplicableError(ONLY_ON_ROWS)
        return self._distribution.take(found)


def by_row(policy: BasePolicy) -> ByRow | None:
    """Return the distributions of a target that is known only on a log's rows, or else None."""
    source = getattr(getattr(policy, "_policy", policy), "distribution", None)  # Under any masks.
    return source if isinstance(source, ByRow) else None


class _OfLoggedAction(NamedTuple):
    """The probability, or density, of the logged action alone. It serves for weights."""

    action: Array
    probability: FloatArray

    def take(self, situations: IntArray) -> "_OfLoggedAction":
        return _OfLoggedAction(self.action[situations], self.probability[situations])

    def probability_of(self, action: Array) -> FloatArray:
        if not np.array_equal(action, self.action):
            raise NotApplicableError(_ONLY_WEIGHTS)
        return self.probability

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        raise NotApplicableError(_ONLY_WEIGHTS)


def from_values(values: Array, log: Log, source: str, sees_action: bool = True) -> BasePolicy:
    """Return the policy for a column of actions, or a matrix with a column for each action or slot.

    Values that were made without the logged action (not `sees_action`) are not its probability.
    """
    _refuse_missing(values, log)
    actions = log.info.action_space
    if isinstance(actions, Box):
        return _doses(values, log, source)
    if values.ndim == 2 and is_slate(actions) and values.shape[1] == actions.width:
        return _certain(encode_slots(list(values.T), actions), log, source)
    if values.ndim == 2 and values.shape[1] == spaces.size(actions):
        every = spaces.from_index(actions, np.arange(values.shape[1]))
        return _stochastic(every, numbers("The target's probabilities", values), log, source)
    if values.size != log.steps:
        if is_distribution(values[0]):
            raise miscounted(values.shape[1], actions)
        raise OpegymError(
            "Expected one action for each row, or a column for each action or slot "
            f"({actions}); found shape {values.shape}."
        )
    column = values.reshape(log.steps)
    try:
        return _certain(encode_actions(column, actions), log, source)
    except OpegymError:
        if column.dtype.kind != "f" or not ((column >= 0) & (column <= 1)).all():
            raise
    if sees_action and actions.counts != (2,):
        return _logged_probability(column, log, source)
    raise _unclear_probabilities(log, sees_action)


def from_named(columns: Mapping[Any, Array], log: Log, source: str) -> BasePolicy:
    """Return the policy for columns by slot, or probabilities by action. Of two, one is enough."""
    actions = log.info.action_space
    refuse_short_slate(columns, actions)
    for column in columns.values():
        _refuse_missing(column, log)
    if is_slate(actions) and actions.names and set(columns) == set(actions.names):
        slots = [columns[name] for name in actions.names]
        return _certain(encode_slots(slots, actions), log, source)
    if is_logged_probability(columns, log):
        return _logged_probability(next(iter(columns.values())), log, source)
    if isinstance(actions, Box):
        return _doses(np.column_stack(list(columns.values())), log, source)
    chosen = encode_actions(list(columns), actions)
    given = np.column_stack(
        [numbers(f"The probabilities of {key!r}", column) for key, column in columns.items()]
    )
    if isinstance(actions, Finite) and len(actions.labels) == 2 and len(columns) == 1:
        source += f" for {actions.labels[chosen[0]]!r}, and the other action takes the rest"
        chosen, given = np.append(chosen, 1 - chosen), np.hstack([given, 1 - given])
    order = np.lexsort(chosen.reshape(len(chosen), -1).T[::-1])
    return _stochastic(chosen[order], given[:, order], log, source)


def is_logged_probability(given: Mapping[Any, Any], log: Log) -> bool:
    """Return whether this is {"probability": ...}, and no action has that name."""
    labels = getattr(log.info.action_space, "labels", ())
    return len(given) == 1 and all(key in LOGGED_KEYS and key not in labels for key in given)


def _refuse_missing(values: Array, log: Log) -> None:
    missing = np.asarray(pd.isna(values).any(axis=tuple(range(1, values.ndim))))
    if missing.any():
        others = f" (and {missing.sum() - 1:,} more)" if missing.sum() > 1 else ""
        where = first_in_table(log, missing)[1]
        raise OpegymError(f"The target has no value in {where}{others}. Every row needs one.")


def _unclear_probabilities(log: Log, sees_action: bool) -> OpegymError:
    actions = log.info.action_space
    last = getattr(actions, "labels", ["action"])[-1]
    if actions.counts != (2,):
        advice = "For probabilities, give a column for each action."
    else:
        advice = f"If they are the chance of {last!r}, give {{{last!r}: column}}."
    if sees_action:
        advice += " If they are the chance of the logged action, give {'probability': column}."
    if isinstance(actions, Finite) and type(last) is int and len(actions.labels) > 2:
        advice += f" {AS_A_DOSE}"
    return OpegymError(
        f"These numbers from 0 to 1 are not actions ({actions}), and do not say which action they "
        f"are the probability of. {advice}"
    )


def _doses(values: Array, log: Log, source: str) -> BasePolicy:
    doses = numbers("The target's actions", values.tolist() if values.dtype == object else values)
    actions = log.info.action_space
    if doses.size != log.steps * actions.width:
        raise OpegymError(f"Expected {actions} for each row; found shape {doses.shape}.")
    words = f"The target's action on each row is read from {source}."
    return FixedDosePolicy(ByRow(FixedDoses(doses.reshape(log.steps, -1)), log), actions, words)


def _logged_probability(values: Array, log: Log, source: str) -> BasePolicy:
    continuous = isinstance(log.info.action_space, Box)
    what = "density" if continuous else "probability"
    given = numbers(f"The target's {what} of the logged action", values)
    if given.shape != (log.steps,):
        raise OpegymError(f"Expected one {what} for each row; found shape {given.shape}.")
    if (wrong := (given < 0) | (given > (np.inf if continuous else 1 + SUM_TOLERANCE))).any():
        row, where = first_in_table(log, wrong)
        raise OpegymError(f"Expected a {what}; found {given[row]:g} in {where}.")
    words = f"The target's {what} of the logged action on each row is read from {source}."
    by_row = ByRow(_OfLoggedAction(log.action, given), log)
    return DistributionPolicy(by_row, log.info.action_space, words)


def _certain(chosen: Array, log: Log, source: str) -> Policy:
    words = f"The target's action on each row is read from {source}."
    return _ColumnChoices(Choices.certain(chosen), log, words)


def _stochastic(actions: Array, given: FloatArray, log: Log, source: str) -> Policy:
    sums = given.sum(axis=1)
    if (wrong := (given.min(axis=1) < -SUM_TOLERANCE) | (abs(sums - 1) > SUM_TOLERANCE)).any():
        row, where = first_in_table(log, wrong)
        raise OpegymError(
            f"The target's probabilities must be from 0 to 1, and must sum to 1 in each row; "
            f"{where} has {listing(given[row].tolist(), 6)}, which sums to {sums[row]:.6g}."
        )
    np.maximum(given, 0, out=given)
    given /= given.sum(axis=1, keepdims=True)
    words = f"The target's probabilities on each row are read from {source}."
    return _ColumnChoices(Choices.among(actions, given), log, words)


def _is_fixed_dose(policy: BasePolicy) -> bool:
    return getattr(policy, "deterministic", False)


def answers(policy: BasePolicy, log: Log) -> Array:
    """Return by row its probability of each action, its fixed dose, or its logged action's density."""
    if isinstance(policy, ConstantPolicy):
        return np.zeros(0)
    if isinstance(policy, Policy):
        entries = log.steps * spaces.size(log.info.action_space)
        limits.check_table("The target's probabilities", entries, "Use 'wpdis' on the images.")
    order, found = [], []
    for rows, situations in replay(policy, log, dense=True):
        order.append(rows)
        if isinstance(policy, Policy):
            found.append(policy.probability_rows(situations))
        elif _is_fixed_dose(policy):
            found.append(policy.draw_actions(situations, np.random.default_rng(0)))
        else:
            found.append(policy.action_probability(situations, log.action[rows]))
    return np.concatenate(found)[np.argsort(np.concatenate(order))]


def from_answers(policy: BasePolicy, given: Array, log: Log) -> BasePolicy:
    """Return the policy as one that is known on the log's rows, where it gave these `answers`."""
    if isinstance(policy, ConstantPolicy):
        return policy
    if isinstance(policy, Policy):
        every = spaces.from_index(log.info.action_space, np.arange(given.shape[1]))
        restated: BasePolicy = _stochastic(every, given, log, "")
    else:
        restated = (_doses if _is_fixed_dose(policy) else _logged_probability)(given, log, "")
    if (rows := by_row(restated)) is not None:
        own = by_row(policy)
        rows.reads_step = own.reads_step if own else getattr(policy, "uses_step", False)
        rows.columns = own.columns if own else ()
    return standing_for(restated, policy)


def as_table(policy: BasePolicy, log: Log) -> BasePolicy:
    """Return a target by row as a table if it follows a discrete observation, so that models apply."""
    space, actions = log.info.observation_space, log.info.action_space
    if not isinstance(policy, _ColumnChoices) or not can_tabulate(log.info, log.steps):
        return policy
    choices = policy.choices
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

"""A log as weighted transitions, in the numbers and labels that a network reads."""

from dataclasses import replace

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data.log import Log
from opegym_core.data.spaces import Box, Finite, Space
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, cached
from opegym_evaluators.nuisance.censoring import censoring_chances
from opegym_evaluators.nuisance.simulator.training import MEMBERS
from opegym_evaluators.options import Options

_FEW_VALUES = 4  # A column of numbers with no more values, such as a flag, is a label.
MOST_MASKS = 100  # Each distinct mask is one input and one output of a network.


class Transitions:
    """Each row's state, action, reward and following state, and how much each of those counts.

    A state is the observation and, if the log has `masks`, a last column with its mask's number.
    `weight` is the sampling weight. `reward_weight` is 0 where the reward is pending.
    `following_weight` is 0 where the following state is unknown, and makes those who stayed stand
    in for those who dropped out.
    """

    def __init__(self, data: Batch, options: Options) -> None:
        log = data.log
        self.horizon, self.longest = data.horizon, data.longest
        self.state, self.following = as_matrix(log.observation), as_matrix(log.next_observation)
        self.action, self.reward = as_matrix(log.action), log.reward
        self.step, self.episode = log.step, log.episode
        self.at_horizon, self.ends = log.step + 1 == self.horizon, endings(data)
        self.fold = data.clusters.folds(MEMBERS, options.seed)[log.episode]
        self.cluster = data.clusters.of_episodes[log.episode]
        self.following_known = np.ones(log.steps, dtype=bool)
        self.following_known[log.last_rows] = log.final_known

        is_finite = finite_columns(log.info.observation_space)
        self.masks: BoolArray | None = None
        if (distinct := distinct_masks(data)) is not None:
            self.masks, mask_number = distinct
            self.state = np.column_stack([self.state, mask_number])
            self.following = np.column_stack([self.following, np.roll(mask_number, -1)])
            self.following_known[log.last_rows] = False  # A final observation has no mask.
            is_finite.append(True)

        self.weight = data.weights[log.episode]
        self.reward_weight = self.weight * arrived(log)
        self.following_weight = self.weight * self.following_known
        dropped_out = log.last_rows[data.censored_episodes]
        if not self.following_known[dropped_out].all():
            # Late rewards must not hide the rows after them from the model of drop-out.
            everyone = data if log.pending is None else data.transformed(_without_pending)
            self.following_weight /= censoring_chances(everyone, options).staying
            self.following_weight[dropped_out] = 0
        if len(np.unique(self.fold[arrived(log)])) < MEMBERS:
            raise NotApplicableError(
                f"Too few rewards have arrived for each of {MEMBERS} networks to hold some out."
            )

        self.seen = np.vstack([self.state, self.following[self.following_known]])
        self.states = Encoder(self.seen, is_finite, _FEW_VALUES)
        self.actions = Encoder(self.action, finite_columns(log.info.action_space), 0)

    def __len__(self) -> int:
        return len(self.reward)

    def observe(self, state: Array) -> tuple[Array, BoolArray | None]:
        """Return the states' observations and allowed actions.

        Observations are cut to the logged ranges, past which a policy may not be defined.
        """
        state = np.clip(state, self.states.least, self.states.most)
        if self.masks is None:
            return state, None
        return state[:, :-1], self.masks[state[:, -1].astype(np.int64)]


class Encoder:
    """Which columns are `real`, which are `labelled`, and the `values` that each of those takes.

    A column is labelled if it `is_finite`, or takes at most `few` values.
    """

    def __init__(self, rows: Array, is_finite: list[bool], few: int) -> None:
        values = [np.unique(column) for column in rows.T]
        self.labelled = [i for i, finite in enumerate(is_finite) if finite or len(values[i]) <= few]
        self.real = [i for i in range(len(values)) if i not in self.labelled]
        self.values = [values[i] for i in self.labelled]
        self.counts = tuple(map(len, self.values))
        self.least, self.most = rows.min(axis=0), rows.max(axis=0)
        self._centre, deviation = rows[:, self.real].mean(axis=0), rows[:, self.real].std(axis=0)
        self._scale = np.where(deviation > 0, deviation, 1.0)

    def standardised(self, rows: Array) -> Array:
        return np.asarray((rows[:, self.real] - self._centre) / self._scale)

    def indicators(self, rows: Array) -> list[Array]:
        """Return each label as one column for each value. One that the log lacks is all zeros."""
        pairs = zip(self.labelled, self.values, strict=True)
        return [rows[:, [column]] == values for column, values in pairs]

    def labels(self, rows: Array) -> IntArray:
        """Return each label's index among its values, or -1 if the log lacks it."""
        index = np.empty((len(rows), len(self.labelled)), dtype=np.int64)
        for column, matches in enumerate(self.indicators(rows)):
            index[:, column] = np.where(matches.any(axis=1), matches.argmax(axis=1), -1)
        return index

    def features(self, rows: Array) -> Array:
        return np.hstack([self.standardised(rows), *self.indicators(rows)], dtype=np.float32)


def endings(data: Batch) -> BoolArray:
    """Return the rows at which an episode ended, for any reason but the horizon."""
    log = data.log
    ends = np.zeros(log.steps, dtype=bool)
    ends[log.last_rows] = log.finished & (log.lengths != data.horizon)
    return ends


def arrived(log: Log) -> BoolArray:
    """Return the rows whose reward is known."""
    return np.ones(log.steps, dtype=bool) if log.pending is None else ~log.pending


def _without_pending(log: Log) -> Log:
    return replace(log, pending=None)


@cached
def distinct_masks(data: Batch) -> tuple[BoolArray, IntArray] | None:
    """Return the log's distinct masks and each row's number among them, if there are few enough."""
    if data.log.action_mask is None:
        return None
    masks, number = np.unique(data.log.action_mask, axis=0, return_inverse=True)
    return (masks, number.ravel()) if len(masks) <= MOST_MASKS else None


def as_matrix(rows: Array) -> Array:
    return (rows[:, None] if rows.ndim == 1 else rows).astype(np.float64, copy=False)


def finite_columns(space: Space) -> list[bool]:
    """Return whether the space declares each column to hold labels."""
    if isinstance(space, Finite | Box):
        return [isinstance(space, Finite)] * space.width
    return [is_finite for part in space.parts for is_finite in finite_columns(part)]

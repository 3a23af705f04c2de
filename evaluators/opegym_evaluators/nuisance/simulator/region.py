"""The region of states and actions that the log covers, and where rollouts leave it."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_evaluators.nuisance.simulator.training import MEMBERS, Examples, Hyperparameters, train
from opegym_evaluators.nuisance.simulator.transitions import Transitions

_NEIGHBOURS = 24
_MOST_FOR_A_TREE = 8  # Real columns. With more, a tree is slower than comparing with every row.
_PROBES_A_FOLD = 2000
_COVERED_SHARE = 0.999  # Of the log's own held-out rows.
_LEAST_RADIUS = 0.25  # Deviations. In a dense log, chance alone would put many rollouts outside.
_MARGIN = 0.02  # Of a column's range.
_LABEL_GAP = 100.0  # Rows with different labels are never near.
_LEAST_VARIANCE = 0.01  # A direction in which the log varies less is stretched no further.
_LEAST_CHANCE = 0.01  # Of an action's chance under a uniform logger.
_MOST_DEVIATIONS = 4.0
_LOGGER = Hyperparameters("Learning the logger", (64, 64), 200, members=1, batch=512)


class Visits(NamedTuple):
    """Some steps of some episodes, logged or simulated."""

    episode: IntArray
    step: IntArray
    state: Array
    action: Array

    def select(self, chosen: Array) -> "Visits":
        return Visits(*(column[chosen] for column in self))


class Region:
    """A visit is inside if it is within the logged ranges, and as near the log as its own rows are.

    Distance says little when there are many features, so a model of the logger also judges actions.
    A row whose reward is pending covers nothing.
    """

    def __init__(
        self, transitions: Transitions, clock: bool, rng: np.random.Generator, device: str
    ) -> None:
        from sklearn.neighbors import NearestNeighbors

        self._transitions, self._clock = transitions, clock
        self._rows = np.flatnonzero(transitions.reward_weight)
        self._step_centre, self._step_scale = (
            transitions.step.mean(),
            max(transitions.step.std(), 1),
        )
        logged = Visits(
            transitions.episode, transitions.step, transitions.state, transitions.action
        )
        logged, fold = logged.select(self._rows), transitions.fold[self._rows]
        real = self._real(logged)
        variances, axes = np.linalg.eigh(real.T @ real / len(real))
        self._whitening = axes / np.sqrt(np.maximum(variances, _LEAST_VARIANCE))
        margin = _MARGIN * np.ptp(real, axis=0)
        self._least, self._most = real.min(axis=0) - margin, real.max(axis=0) + margin

        points = self._points(logged)
        search = "kd_tree" if real.shape[1] <= _MOST_FOR_A_TREE else "brute"
        neighbours = min(_NEIGHBOURS, len(points))
        self._index = NearestNeighbors(n_neighbors=neighbours, algorithm=search).fit(points)
        gaps = np.concatenate(
            [
                NearestNeighbors(n_neighbors=1, algorithm=search)
                .fit(points[fold != each])
                .kneighbors(rng.permutation(points[fold == each])[:_PROBES_A_FOLD])[0]
                for each in range(MEMBERS)
            ]
        )
        radius = np.quantile(np.where(gaps < _LABEL_GAP / 2, gaps, 0), _COVERED_SHARE)
        self._radius = max(float(radius), _LEAST_RADIUS)

        actions, weight = transitions.actions, transitions.weight[self._rows]
        inputs = transitions.states.features(logged.state)
        outputs = (actions.standardised(logged.action), actions.labels(logged.action))
        examples = Examples(inputs, fold, weight, weight[:, None], *outputs, actions.counts)
        self._logger = train(examples, _LOGGER, rng, device)

    def locate(self, visits: Visits) -> tuple[BoolArray, IntArray]:
        """Return whether each visit is inside, and its nearest rows, or -1 where labels differ."""
        distances, nearest = self._index.kneighbors(self._points(visits))
        inside = self.in_range(visits) & (distances[:, 0] <= self._radius + 1e-3)
        return inside, np.where(distances < _LABEL_GAP / 2, self._rows[nearest], -1)

    def in_range(self, visits: Visits) -> BoolArray:
        real = self._real(visits)
        return np.asarray(((real >= self._least) & (real <= self._most)).all(axis=1))

    def rarity(self, visits: Visits) -> Array:
        """Return how unlike the logger each action is. Above 1, it would all but never take it."""
        states, actions = self._transitions.states, self._transitions.actions
        _, mean, deviation, log_chances = self._logger.predict(0, states.features(visits.state))
        distance = np.abs(actions.standardised(visits.action) - mean[:, 0])
        columns = [distance / (_MOST_DEVIATIONS * deviation[:, 0] + 1e-6)]
        for chances, taken in zip(log_chances, actions.indicators(visits.action), strict=True):
            log_chance = np.where(taken, chances[:, 0], -np.inf).max(axis=1, keepdims=True)
            columns.append(log_chance / np.log(_LEAST_CHANCE / taken.shape[1]))
        return np.asarray(np.hstack(columns).max(axis=1))

    def _real(self, visits: Visits) -> Array:
        states, actions = self._transitions.states, self._transitions.actions
        columns = [states.standardised(visits.state), actions.standardised(visits.action)]
        time = (visits.step[:, None] - self._step_centre) / self._step_scale
        return np.hstack([*columns, time] if self._clock else columns)

    def _points(self, visits: Visits) -> Array:
        states, actions = self._transitions.states, self._transitions.actions
        labels = [states.labels(visits.state), actions.labels(visits.action)]
        labels += [visits.step[:, None] + 1 == self._transitions.horizon] * self._clock
        return np.hstack([self._real(visits) @ self._whitening, _LABEL_GAP * np.hstack(labels)])


class ExitTracker:
    """Makes the quick tests at every step, since one brief exit can decide an episode.

    Finding neighbours is slow, so it keeps for that test only each rollout's rarest action.
    """

    def __init__(self, region: Region, rollouts: int, gamma: float) -> None:
        self._region, self._gamma = region, gamma
        self._left_at = np.full(rollouts, np.iinfo(np.int64).max)
        self._rarity = np.full(rollouts, -np.inf)
        self._rarest: Visits | None = None
        self._steps = self._improbable_steps = 0.0

    def see(self, now: Visits) -> None:
        """Take in one step of the rollouts that are running, which at first is all of them."""
        self.mark(now.select(~self._region.in_range(now)))
        rarity = self._region.rarity(now)
        discount = self._gamma ** int(now.step[0])
        self._steps += discount * len(rarity)
        self._improbable_steps += discount * int((rarity > 1).sum())

        rarer = rarity > self._rarity[now.episode]
        self._rarity[now.episode[rarer]] = rarity[rarer]
        if self._rarest is None:
            self._rarest = Visits(*(column.copy() for column in now))
        for kept, column in zip(self._rarest, now, strict=True):
            kept[now.episode[rarer]] = column[rarer]

    def mark(self, outside: Visits) -> None:
        np.minimum.at(self._left_at, outside.episode, outside.step)

    @property
    def improbable_share(self) -> float:
        """The discounted share of steps with an action that the logger all but never took there."""
        return self._improbable_steps / self._steps

    def exits(self, followed: IntArray) -> IntArray:
        """Return the first step at which each of some rollouts was outside, or a huge number."""
        assert self._rarest is not None
        rarest = self._rarest.select(followed)
        inside, _ = self._region.locate(rarest)
        self.mark(rarest.select(~inside))
        return self._left_at[followed]

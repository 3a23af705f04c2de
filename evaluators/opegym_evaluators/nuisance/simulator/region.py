"""The region of observations and actions that the log covers."""

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_evaluators.nuisance.simulator.forecasts import Examples, Recipe
from opegym_evaluators.nuisance.simulator.training import train
from opegym_evaluators.nuisance.simulator.transitions import Transitions

_NEIGHBOURS = 24
_MOST_FOR_A_TREE = 8  # Real columns. With more, a tree is slower than comparing with every row.
_PROBES_A_FOLD = 2000
_COVERED_SHARE = 0.999  # Of the log's own held-out rows.
_MARGIN = 0.02  # Of a column's range.
_LABEL_GAP = 100.0  # Rows with different labels are never near.
_LEAST_VARIANCE = 0.01  # A direction in which the log varies less is stretched no further.
_LEAST_CHANCE = 0.01  # Of an action's chance under a uniform logger.
_MOST_DEVIATIONS = 4.0


class Region:
    """A point is inside if it is within the logged ranges, and as near the log as its own rows are.

    Distance says little when there are many features, so a model of the logger also judges actions.
    """

    def __init__(
        self, transitions: Transitions, clock: bool, rng: np.random.Generator, device: str
    ) -> None:
        self._transitions, self._clock = transitions, clock
        real = self._real(transitions.observation, transitions.action, transitions.step)
        variances, axes = np.linalg.eigh(real.T @ real / len(real))
        self._whitening = axes / np.sqrt(np.maximum(variances, _LEAST_VARIANCE))
        margin = _MARGIN * np.ptp(real, axis=0)
        self._least, self._most = real.min(axis=0) - margin, real.max(axis=0) + margin

        points = self._points(transitions.observation, transitions.action, transitions.step)
        search = "kd_tree" if real.shape[1] <= _MOST_FOR_A_TREE else "brute"
        neighbours = min(_NEIGHBOURS, len(transitions))
        from sklearn.neighbors import NearestNeighbors

        self._index = NearestNeighbors(n_neighbors=neighbours, algorithm=search).fit(points)
        gaps = np.concatenate(
            [
                NearestNeighbors(n_neighbors=1, algorithm=search)
                .fit(np.delete(points, rows, axis=0))
                .kneighbors(points[rng.permutation(rows)[:_PROBES_A_FOLD]])[0]
                for rows in transitions.held_out()
            ]
        )
        self.radius = float(np.quantile(np.where(gaps < _LABEL_GAP / 2, gaps, 0), _COVERED_SHARE))

        actions = transitions.actions
        examples = Examples(
            transitions.observations.features(transitions.observation),
            transitions.fold,
            actions.standardised(transitions.action),
            actions.labels(transitions.action),
            actions.counts,
        )
        recipe = Recipe("Learning the logger", (64, 64), 800, members=1, batch=512)
        self._logger = train(examples, recipe, rng, device)

    def locate(
        self, observation: Array, action: Array, step: IntArray
    ) -> tuple[BoolArray, IntArray]:
        """Return whether each point is inside, and its nearest rows, or -1 where labels differ."""
        distances, rows = self._index.kneighbors(self._points(observation, action, step))
        inside = self.in_range(observation, action, step) & (distances[:, 0] <= self.radius + 1e-3)
        return inside, np.where(distances < _LABEL_GAP / 2, rows, -1)

    def in_range(self, observation: Array, action: Array, step: IntArray) -> BoolArray:
        real = self._real(observation, action, step)
        return np.asarray(((real >= self._least) & (real <= self._most)).all(axis=1))

    def rarity(self, observation: Array, action: Array) -> Array:
        """Return how unlike the logger each action is. Above 1, it would all but never take it."""
        actions = self._transitions.actions
        inputs = self._transitions.observations.features(observation)
        mean, deviation, log_chances = self._logger.forecast(0, inputs)
        parts = [
            np.abs(actions.standardised(action) - mean) / (_MOST_DEVIATIONS * deviation + 1e-6)
        ]
        for chances, taken in zip(log_chances, actions.indicators(action), strict=True):
            log_chance = np.where(taken, chances, -np.inf).max(axis=1, keepdims=True)
            parts.append(log_chance / np.log(_LEAST_CHANCE / taken.shape[1]))
        return np.asarray(np.hstack(parts).max(axis=1))

    def _real(self, observation: Array, action: Array, step: IntArray) -> Array:
        transitions = self._transitions
        parts = [
            transitions.observations.standardised(observation),
            transitions.actions.standardised(action),
        ]
        time = (step[:, None] - transitions.step.mean()) / max(transitions.step.std(), 1)
        return np.hstack([*parts, time] if self._clock else parts)

    def _points(self, observation: Array, action: Array, step: IntArray) -> Array:
        transitions = self._transitions
        labels = [transitions.observations.labels(observation), transitions.actions.labels(action)]
        labels += [step[:, None] + 1 == transitions.horizon] * self._clock
        whitened = self._real(observation, action, step) @ self._whitening
        return np.hstack([whitened, _LABEL_GAP * np.hstack(labels)])

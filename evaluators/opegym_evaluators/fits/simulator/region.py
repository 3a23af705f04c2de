"""The region of observations and actions that the log covers."""

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_evaluators.fits.simulator.forecasts import Examples, Recipe
from opegym_evaluators.fits.simulator.training import train
from opegym_evaluators.fits.simulator.transitions import Transitions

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
        self, data: Transitions, clock: bool, rng: np.random.Generator, device: str
    ) -> None:
        self._data, self._clock = data, clock
        real = self._real(data.observation, data.action, data.step)
        variances, axes = np.linalg.eigh(real.T @ real / len(real))
        self._whitening = axes / np.sqrt(np.maximum(variances, _LEAST_VARIANCE))
        margin = _MARGIN * np.ptp(real, axis=0)
        self._least, self._most = real.min(axis=0) - margin, real.max(axis=0) + margin

        points = self._points(data.observation, data.action, data.step)
        search = "kd_tree" if real.shape[1] <= _MOST_FOR_A_TREE else "brute"
        neighbours = min(_NEIGHBOURS, len(data))
        from sklearn.neighbors import NearestNeighbors

        self._index = NearestNeighbors(n_neighbors=neighbours, algorithm=search).fit(points)
        gaps = np.concatenate(
            [
                NearestNeighbors(n_neighbors=1, algorithm=search)
                .fit(np.delete(points, rows, axis=0))
                .kneighbors(points[rng.permutation(rows)[:_PROBES_A_FOLD]])[0]
                for rows in data.held_out()
            ]
        )
        self.radius = float(np.quantile(np.where(gaps < _LABEL_GAP / 2, gaps, 0), _COVERED_SHARE))

        actions = data.actions
        examples = Examples(
            data.observations.features(data.observation),
            data.fold,
            actions.standardised(data.action),
            actions.labels(data.action),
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
        actions = self._data.actions
        inputs = self._data.observations.features(observation)
        mean, deviation, log_chances = self._logger.forecast(0, inputs)
        parts = [
            np.abs(actions.standardised(action) - mean) / (_MOST_DEVIATIONS * deviation + 1e-6)
        ]
        for chances, taken in zip(log_chances, actions.indicators(action), strict=True):
            log_chance = np.where(taken, chances, -np.inf).max(axis=1, keepdims=True)
            parts.append(log_chance / np.log(_LEAST_CHANCE / taken.shape[1]))
        return np.asarray(np.hstack(parts).max(axis=1))

    def _real(self, observation: Array, action: Array, step: IntArray) -> Array:
        data = self._data
        parts = [data.observations.standardised(observation), data.actions.standardised(action)]
        time = (step[:, None] - data.step.mean()) / max(data.step.std(), 1)
        return np.hstack([*parts, time] if self._clock else parts)

    def _points(self, observation: Array, action: Array, step: IntArray) -> Array:
        data = self._data
        labels = [data.observations.labels(observation), data.actions.labels(action)]
        labels += [step[:, None] + 1 == data.horizon] * self._clock
        whitened = self._real(observation, action, step) @ self._whitening
        return np.hstack([whitened, _LABEL_GAP * np.hstack(labels)])

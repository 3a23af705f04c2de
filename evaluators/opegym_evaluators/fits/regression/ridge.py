"""Ridge regression with coefficients that all items share, and a shrunken departure for each item."""

from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, vecdot
from opegym_evaluators.fits.features import bumps
from opegym_evaluators.fits.regression.design import Inputs
from opegym_evaluators.fits.regression.task import Task

_BYTES_A_SUM = 32  # Solving holds four copies.
_MOST_BUMPS, _ROWS_A_BUMP = 100, 40
_BUMP_HEIGHT = 3.0  # Then a bump varies about as much as a standardised feature.
_ITEM_SUMS = 500_000  # With many items, only the first columns get slopes for each item.


class _Penalties(NamedTuple):
    """Each is worth so many rows that show no effect."""

    item_slopes: float = 100.0
    shared_slopes: float = 1.0
    item_means: float = 1.0


_CHOICES = {
    "item_slopes": (0.3, 10.0, 1e3, 1e7),
    "shared_slopes": (0.01, 30.0, 1e3, 1e7),
    "item_means": (30.0, 1e3),
}


class _Sums(NamedTuple):
    """Σ w·φφᵀ and Σ w·φy: by fold over all columns, and by (fold, item) for the item's own."""

    gram: FloatArray
    response: FloatArray
    item_gram: FloatArray
    item_response: FloatArray


class Ridge:
    """Forecasts φ·(β + δ_item). If `smooth`, φ includes bumps around logged points."""

    def __init__(self, task: Task, smooth: bool = False) -> None:
        self.name, self._task = "smooth" if smooth else "linear", task
        inputs, rows = task.inputs(), task.rows
        count = min(_MOST_BUMPS, len(rows) // _ROWS_A_BUMP) * smooth
        chosen = np.random.default_rng(task.options.seed).permutation(len(rows))[:count]
        self._centres = task.design.position(inputs)[chosen]
        features, items = self._features(inputs), task.design.items
        width = features.shape[1]
        self._own = 0 if items == 1 else int(np.clip(_ITEM_SUMS // (items * width), 1, width))

        response, weight, fold = task.response[rows], task.weight[rows], task.fold[rows]
        weight = weight * weight.sum() / (weight @ weight)  # They add up to the effective count.
        sums = self._training_sums(features, inputs.item, fold, response, weight)

        def held_out_loss(penalties: _Penalties) -> float:
            self._solve(sums, penalties)
            return float(weight @ (response - self._forecast(features, inputs.item, fold)) ** 2)

        best = _Penalties()
        losses = {best: held_out_loss(best)}
        for name in _CHOICES if self._own else ["shared_slopes"]:
            rivals = (best._replace(**{name: choice}) for choice in _CHOICES[name])
            losses |= {rival: held_out_loss(rival) for rival in rivals}
            best = min(losses, key=losses.__getitem__)
        self._solve(sums, best)

    def predict(self, inputs: Inputs, fold: IntArray) -> FloatArray:
        return self._forecast(self._features(inputs), inputs.item, fold)

    def _features(self, inputs: Inputs) -> FloatArray:
        heights = _BUMP_HEIGHT * bumps(self._task.design.position(inputs), self._centres)
        return np.column_stack([np.ones(len(heights)), inputs.numbers, heights])

    def _forecast(self, features: FloatArray, item: IntArray, fold: IntArray) -> FloatArray:
        shared = (features @ self._shared.T)[np.arange(len(fold)), fold]
        return np.asarray(shared + vecdot(features[:, : self._own], self._departures[fold, item]))

    def _training_sums(
        self,
        features: FloatArray,
        item: IntArray,
        fold: IntArray,
        response: FloatArray,
        weight: FloatArray,
    ) -> _Sums:
        folds, items, own = self._task.folds, self._task.design.items, self._own
        width = features.shape[1]
        entries = folds * (width + items * own) * (width + 1)
        instead = "Use fewer features or folds, or 'wpdis'."
        limits.check_fit("The regression's sums", _BYTES_A_SUM * entries, instead)
        whole, by_item = (
            np.zeros((folds, width, width + 1)),
            np.zeros((folds, items, own, width + 1)),
        )
        for number in range(folds):
            rows = np.flatnonzero(fold == number)
            rows = rows[np.argsort(item[rows], kind="stable")]
            left = features[rows] * weight[rows, None]
            right = np.column_stack([features[rows], response[rows]])
            whole[number] = left.T @ right
            edges = np.searchsorted(item[rows], np.arange(items + 1))
            for each in np.flatnonzero(np.diff(edges)):
                block = slice(edges[each], edges[each + 1])
                by_item[number, each] = left[block, :own].T @ right[block]
        if folds > 1:
            whole, by_item = whole.sum(axis=0) - whole, by_item.sum(axis=0) - by_item
        return _Sums(whole[..., :-1], whole[..., -1], by_item[..., :-1], by_item[..., -1])

    def _solve(self, sums: _Sums, penalties: _Penalties) -> None:
        """Eliminate each item's departure, solve for what they share, and substitute back."""
        (folds, width), own = sums.response.shape, self._own
        own_penalty = np.diag([penalties.item_means, *[penalties.item_slopes] * own][:own])
        inverse = np.linalg.inv(sums.item_gram[..., :own] + own_penalty.reshape(own, own))
        follows = inverse @ sums.item_gram
        alone = (inverse @ sums.item_response[..., None])[..., 0]
        across = sums.item_gram.reshape(folds, -1, width).transpose(0, 2, 1)
        gram = sums.gram - across @ follows.reshape(folds, -1, width)
        response = sums.response[..., None] - across @ alone.reshape(folds, -1, 1)
        shared_penalty = np.diag([1e-6, *[penalties.shared_slopes] * (width - 1)])
        shared = np.linalg.solve(gram + shared_penalty, response)
        self._shared = shared[..., 0]
        self._departures = alone - (follows @ shared[:, None])[..., 0]

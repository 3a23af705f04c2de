"""Ridge regression with coefficients that all items share, and a shrunken departure for each item."""

import copy
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, vecdot
from opegym_core.cores import on_cores
from opegym_evaluators.nuisance.features import radial_features
from opegym_evaluators.nuisance.regression.design import Inputs
from opegym_evaluators.nuisance.regression.task import Task

_BYTES_A_SUM = 32  # Solving holds four copies.
_MOST_BUMPS, _ROWS_A_BUMP = 100, 40
_BUMP_HEIGHT = 3.0  # Then a bump varies about as much as a standardised feature.
_ITEM_SUMS = 500_000  # With many items, only the first columns get slopes for each item.
# Solving costs the cube of the columns, so past this many only the first folds choose the penalties.
_WIDE, _ROWS_TO_JUDGE_BY = 300, 1000
_FITTING = "Fitting a regression"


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
        self._design = task.design.without_rows()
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

        judges = _judging_folds(fold, task.folds) if width > _WIDE else task.folds
        judged = fold < judges if judges < task.folds else slice(None)
        on_judged = (features[judged], inputs.item[judged], fold[judged])
        systems = _Systems(_Sums(*(each[:judges] for each in sums)))

        def held_out_loss(penalties: _Penalties) -> float:
            self._shared, self._departures = systems.solve(penalties)
            return float(weight[judged] @ (response[judged] - self._forecast(*on_judged)) ** 2)

        best = _Penalties()
        losses = {best: held_out_loss(best)}
        for name in _CHOICES if self._own else ["shared_slopes"]:
            rivals = (best._replace(**{name: choice}) for choice in _CHOICES[name])
            losses |= {rival: held_out_loss(rival) for rival in rivals}
            best = min(losses, key=losses.__getitem__)
        self._shared, self._departures = _Systems(sums).solve(best)

    def predict(self, inputs: Inputs, fold: IntArray) -> FloatArray:
        return self._forecast(self._features(inputs), inputs.item, fold)

    def without_rows(self) -> "Ridge":
        ridge = copy.copy(self)
        del ridge._task
        return ridge

    def _features(self, inputs: Inputs) -> FloatArray:
        heights = _BUMP_HEIGHT * radial_features(self._design.position(inputs), self._centres)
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
            np.zeros((folds, width + 1, width + 1)),
            np.zeros((folds, items, own, width + 1)),
        )

        def add_up(number: int) -> None:
            rows = np.flatnonzero(fold == number)
            rows = rows[np.argsort(item[rows], kind="stable")]
            scaled = np.column_stack([features[rows], response[rows]])
            scaled *= np.sqrt(weight[rows, None])
            whole[number] = scaled.T @ scaled
            edges = np.searchsorted(item[rows], np.arange(items + 1))
            for each in np.flatnonzero(np.diff(edges)):
                block = scaled[edges[each] : edges[each + 1]]
                by_item[number, each] = block[:, :own].T @ block

        on_cores(add_up, range(folds), _FITTING)
        if folds > 1:
            for sums in (whole, by_item):
                np.subtract(sums.sum(axis=0), sums, out=sums)
        return _Sums(whole[:, :-1, :-1], whole[:, :-1, -1], by_item[..., :-1], by_item[..., -1])


def _judging_folds(fold: IntArray, folds: int) -> int:
    """Return how many of the first folds hold enough rows to choose the penalties by."""
    rows = np.cumsum(np.bincount(fold, minlength=folds))
    return min(int(np.searchsorted(rows, _ROWS_TO_JUDGE_BY)) + 1, folds)


class _Systems:
    """The equations of each fold. They keep the latest elimination, which a shared penalty leaves alone."""

    def __init__(self, sums: _Sums) -> None:
        self._sums = sums
        self._eliminated: dict[tuple[float, float], tuple[FloatArray, ...]] = {}

    def solve(self, penalties: _Penalties) -> tuple[FloatArray, FloatArray]:
        """Eliminate each item's departure, solve for what they share, and substitute back."""
        of_items = (penalties.item_means, penalties.item_slopes)
        if of_items not in self._eliminated:
            self._eliminated.clear()
            self._eliminated[of_items] = self._eliminate(*of_items)
        gram, response, follows, alone = self._eliminated[of_items]
        penalty = np.diag([1e-6, *[penalties.shared_slopes] * (gram.shape[1] - 1)])

        def solve_fold(fold: int) -> FloatArray:
            return np.linalg.solve(gram[fold] + penalty, response[fold])

        shared = np.array(on_cores(solve_fold, range(len(gram)), _FITTING))
        return shared[..., 0], alone - (follows @ shared[:, None])[..., 0]

    def _eliminate(self, on_means: float, on_slopes: float) -> tuple[FloatArray, ...]:
        sums = self._sums
        folds, _, own, width = sums.item_gram.shape
        penalty = np.diag([on_means, *[on_slopes] * own][:own]).reshape(own, own)
        inverse = np.linalg.inv(sums.item_gram[..., :own] + penalty)
        follows = inverse @ sums.item_gram
        alone = (inverse @ sums.item_response[..., None])[..., 0]
        across = sums.item_gram.reshape(folds, -1, width).transpose(0, 2, 1)
        gram = sums.gram - across @ follows.reshape(folds, -1, width)
        response = sums.response[..., None] - across @ alone.reshape(folds, -1, 1)
        return gram, response, follows, alone

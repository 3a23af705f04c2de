"""Ridge regression with coefficients that all items share, and a shrunken departure for each item.

It works on sums by fold and item, so thousands of items and a dozen penalties cost one pass.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_core.models.basis import radial_features, with_bends
from opegym_evaluators.nuisance.cross_fit import CrossFit, Folds
from opegym_evaluators.nuisance.features import amounts
from opegym_evaluators.nuisance.regression.design import Inputs, Task

_BYTES_A_SUM = 32  # Solving holds four copies.
_MOST_CENTRES, _ROWS_A_CENTRE = 100, 40
_RADIAL_HEIGHT = 3.0  # Then a radial feature varies about as much as a standardised one.
_MOST_SMOOTH_SPLITS = 3  # Each costs as much as ten linear ones.
_MOST_PAIRS, _ROWS_TO_SCREEN, _COLUMNS_TO_SCREEN = 12, 10_000, 200
_ITEM_SUMS = 500_000  # With many items, only the first columns get slopes for each item.
# Solving costs the cube of the columns, so past this many only the first folds choose the penalties.
_WIDE, _ROWS_TO_JUDGE_BY = 150, 1000
# Each penalty is worth so many rows that show no effect. The search starts from the first of each.
_PENALTIES = {
    "item_slopes": (100.0, 0.3, 10.0, 1e3, 1e7),
    "shared_slopes": (1.0, 0.01, 30.0, 1e3, 1e7),
    "item_means": (1.0, 30.0, 1e3),
}


class _Curves(NamedTuple):
    """Radial features around the `centres`, `bent` columns, and the products of some `pairs`."""

    centres: FloatArray
    bent: IntArray
    pairs: IntArray

    def features(self, inputs: Inputs) -> FloatArray:
        radial = _RADIAL_HEIGHT * radial_features(inputs.position, self.centres)
        numbers, products = with_bends(inputs.numbers, self.bent), inputs.numbers[:, self.pairs]
        return np.column_stack([np.ones(len(radial)), numbers, products.prod(axis=2), radial])


class Ridge(NamedTuple):
    """Predicts φ·(β + δ_item), where φ is a constant, the inputs and their `curves`."""

    curves: _Curves
    shared: FloatArray
    departures: FloatArray

    def predict(self, inputs: Inputs) -> FloatArray:
        return self.times(self.curves.features(inputs), inputs.item)

    def times(self, features: FloatArray, item: IntArray) -> FloatArray:
        own = features[:, : self.departures.shape[1]]
        return np.asarray(features @ self.shared + np.vecdot(own, self.departures[item]))


def _clear_pairs(task: Task, missed: FloatArray) -> IntArray:
    """Return the few pairs of columns whose products go with these errors, well beyond chance."""
    rows = task.rows[:: 1 + len(task.rows) // _ROWS_TO_SCREEN]
    # Later columns are products already, and a dose's cube would fit badly at its ends.
    numbers, _, position = task.inputs(rows)
    x, errors = (
        numbers[:, : min(position.shape[1], _COLUMNS_TO_SCREEN)],
        (task.weight * missed)[rows],
    )
    scaled = x * errors[:, None]
    evidence = np.triu(ratio(np.abs(scaled.T @ x), np.sqrt((scaled**2).T @ x**2)), 1)
    needed = 1 + np.sqrt(2 * np.log(max(evidence.size, 2)))
    clearest = np.argsort(-evidence, axis=None)[: min(np.sum(evidence > needed), _MOST_PAIRS)]
    return np.column_stack(np.unravel_index(clearest, evidence.shape))


def fit_ridge(task: Task, missed: FloatArray | None = None) -> list[CrossFit[Ridge]]:
    """Return each split's ridges, with the penalties whose held-out loss is least.

    Given what a line `missed` on each row, they are smooth.
    """
    smooth = missed is not None
    splits = task.splits[: _MOST_SMOOTH_SPLITS if smooth else None]
    pairs = np.zeros((0, 2), np.int64) if missed is None else _clear_pairs(task, missed)
    solvers, losses = zip(*(_problem(task, x, smooth, pairs) for x in splits), strict=True)
    best = {name: choices[0] for name, choices in _PENALTIES.items()}
    losses = losses[: 1 + _ROWS_TO_JUDGE_BY // len(task.rows)]
    for name in _PENALTIES if task.design.items > 1 else ["shared_slopes"]:
        tried = (best | {name: each} for each in _PENALTIES[name])
        best = min(tried, key=lambda penalties: sum(loss(**penalties) for loss in losses))
    return [
        folds.fit(functools.partial(solve, **best))
        for folds, solve in zip(splits, solvers, strict=True)
    ]


def _problem(
    task: Task, folds: Folds, smooth: bool, pairs: IntArray
) -> tuple[Callable[..., Ridge], Callable[..., float]]:
    """Return two functions of the penalties: a fold's ridge, and the held-out loss."""
    rows, items = task.rows, task.design.items
    count = min(_MOST_CENTRES, len(rows) // _ROWS_A_CENTRE) * smooth
    shuffled = np.random.default_rng(folds.seed).permutation(rows)
    centres = task.inputs(shuffled[: count + 1]).position[:count]
    bent = amounts(task.inputs(shuffled[: count * _ROWS_A_CENTRE]).numbers) if smooth else rows[:0]
    curves = _Curves(centres, bent, pairs)
    width = curves.features(task.inputs(rows[:1])).shape[1]
    own = 0 if items == 1 else int(np.clip(_ITEM_SUMS // (items * width), 1, width))
    size = _BYTES_A_SUM * folds.count * len(task.splits) * (width + items * own) * (width + 1)
    limits.check_fit("The regression's sums", size, "Use fewer features or folds, or 'wpdis'.")
    # The weights add up to the effective count.
    weight = task.weight * task.weight[rows].sum() / (task.weight[rows] @ task.weight[rows])

    # Σ w·φ(φ, y)ᵀ by fold, and its first rows by (fold, item).
    whole = np.zeros((folds.count, width, width + 1))
    by_item, held_out = np.zeros((folds.count, items, own, width + 1)), []
    for fold in range(folds.count):
        if not len(some := rows[folds.of_row[rows] == fold]):
            continue
        inputs = task.inputs(some)
        order = np.argsort(inputs.item, kind="stable")
        scaled = np.column_stack([curves.features(inputs), task.response[some]])[order]
        scaled *= np.sqrt(weight[some[order], None])
        present, starts = np.unique(inputs.item[order], return_index=True)
        for item, block in zip(present, np.split(scaled, starts[1:]), strict=True):
            by_item[fold, item] = (
                (block.T @ block)[:-1] if own == width else block[:, :own].T @ block
            )
        whole[fold] = by_item[fold].sum(axis=0) if own == width else (scaled.T @ scaled)[:-1]
        held_out.append((fold, scaled, inputs.item[order]))
    whole, by_item = folds.training_sums(whole), folds.training_sums(by_item)

    @functools.lru_cache(folds.count)
    def eliminated(fold: int, on_means: float, on_slopes: float) -> tuple[FloatArray, FloatArray]:
        penalty = np.diag([on_means, *[on_slopes] * own][:own]).reshape(own, own)
        follows, tried = np.zeros_like(by_item[fold]), by_item[fold].any(axis=(1, 2))
        follows[tried] = np.linalg.solve(
            by_item[fold, tried, :, :own] + penalty, by_item[fold, tried]
        )
        across = by_item[fold].reshape(-1, width + 1)[:, :-1]
        return whole[fold] - across.T @ follows.reshape(-1, width + 1), follows

    def solve(fold: int, item_slopes: float, shared_slopes: float, item_means: float) -> Ridge:
        """Return the fit: eliminate each item's departure, solve for what they share, and substitute back."""
        system, follows = eliminated(fold, item_means, item_slopes)
        penalty = np.diag([1e-6, *[shared_slopes] * (width - 1)])
        shared: Any = np.linalg.solve(system[:, :-1] + penalty, system[:, -1])
        return Ridge(curves, shared, follows @ np.append(-shared, 1))

    judges = held_out[: folds.first_holding(rows, _ROWS_TO_JUDGE_BY) if width > _WIDE else None]

    @functools.cache
    def loss(**penalties: float) -> float:
        errors = (x[:, -1] - solve(k, **penalties).times(x[:, :-1], item) for k, x, item in judges)
        return float(sum(each @ each for each in errors))

    return solve, loss

"""Linear, smooth and boosted regressions, and their average by held-out loss."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_evaluators.data import Batch, cached, common, effective_count
from opegym_evaluators.nuisance.cross_fit import CrossFit, Folds, OnBatch, predictions, shares_of
from opegym_evaluators.nuisance.features import fit_copy
from opegym_evaluators.nuisance.own_models import predicted
from opegym_evaluators.nuisance.regression.design import Design, Inputs, Task
from opegym_evaluators.nuisance.regression.items import ItemDesign, Rater, fit_items
from opegym_evaluators.nuisance.regression.ridge import Ridge, fit_ridge

_FEWEST_ROWS_FOR_CURVES, _FEWEST_ROWS_FOR_TREES = 200, 600
# On a long and wide log, trees would take several times as long as all else.
_MOST_TREE_CELLS, _ROWS_FOR_WIDE_TREES = 2_000_000, 20_000
_FEW_ACTIONS = 3
_MOST_CATEGORIES = 250  # The trees' own limit. Rarer items share a category.


class _Trees(NamedTuple):
    """Gradient-boosted trees, with the item as one more category. They add to any `base`."""

    category: IntArray
    trees: Any
    base: Ridge | None

    def predict(self, inputs: Inputs) -> Any:
        columns = np.column_stack([self.category[inputs.item], inputs.numbers])
        return predicted(self.trees.predict, columns) + (
            self.base.predict(inputs) if self.base else 0
        )


class _Part(NamedTuple):
    """One split's models of one kind, and their `share` of an average."""

    share: float
    design: Design | ItemDesign
    fits: CrossFit[Any]

    def taking(self, batch: Batch, rows: IntArray, action: Array) -> FloatArray:
        space = batch.info.action_space
        are_few = isinstance(space, spaces.Finite) and spaces.size(space) <= _FEW_ACTIONS
        if are_few and len(rows) >= batch.steps:
            table = _for_every_action(batch, self.design, self.fits)
            return self.share * table[action.astype(np.int64), rows]
        return self.share * _predicted(batch, self.design, self.fits, rows, action)


def _predicted(
    batch: Batch, design: Design | ItemDesign, fits: CrossFit[Any], rows: IntArray, action: Array
) -> FloatArray:
    def in_fold(model: Ridge | _Trees | Rater, some: IntArray) -> Any:
        return model.predict(design.inputs(batch, rows[some], action[some]))

    return fits.predict(batch, rows, in_fold)


@cached
def _for_every_action(batch: Batch, design: Design | ItemDesign, fits: CrossFit[Any]) -> FloatArray:
    """Return the predictions by (action, row), which serve every target and every average."""
    rows, actions = np.arange(batch.steps), range(spaces.size(batch.info.action_space))
    return np.array([_predicted(batch, design, fits, rows, np.full(len(rows), x)) for x in actions])


@dataclass(frozen=True, eq=False)
class Regressor:
    """An average of cross-fitted models, and the `name` of the kind with the largest share."""

    name: str
    parts: list[_Part]

    def predict(self, batch: Batch) -> FloatArray:
        """Return the prediction for each logged action."""
        return self.taking(batch, np.arange(batch.log.steps), batch.log.action)

    def taking(self, batch: Batch, rows: IntArray, action: Array) -> FloatArray:
        """Return the prediction for taking each action on each row."""
        return np.asarray(sum(part.taking(batch, rows, action) for part in self.parts))

    def without(self, fold: int, seed: int) -> "Regressor":
        """Return the models that never saw this fold of the seed's split, to predict every row."""
        parts = [part for part in self.parts if part.fits.seed == seed]
        total = sum(part.share for part in parts)
        alone = [
            part._replace(
                share=part.share / total, fits=CrossFit([part.fits.models[fold]], 1, seed)
            )
            for part in parts
        ]
        return replace(self, parts=alone)


class Predictions(OnBatch[Regressor]):
    """A regressor's out-of-fold predictions on one batch."""

    @property
    def held_out(self) -> FloatArray:
        """The prediction for each logged action."""
        return predictions(self.data, self.model)

    def predict(self, rows: IntArray, action: Array) -> FloatArray:
        """Return the prediction for taking each action on each row."""
        return self.model.taking(self.data, rows, action)

    def on(self, batch: Batch) -> "Predictions":
        """Return the same regressor's predictions on another batch."""
        return Predictions(self.model, batch)


@dataclass(frozen=True)
class Regression(Predictions):
    """Those on the rows of the `task` that it learned."""

    task: Task

    @classmethod
    def of(cls, task: Task, name: str, splits: Sequence[CrossFit[Any]]) -> "Regression":
        parts = [_Part(1 / len(splits), task.design, fits) for fits in splits]
        return cls(Regressor(name, parts), task.data, task)


def linear(task: Task, name: str = "linear") -> Regression:
    return Regression.of(task, name, fit_ridge(task))


@cached
def through_features(data: Batch, folds: int, seed: int) -> Regressor:
    """Return the regression of the reward on the observation and the item's features."""
    return Regressor("items' features", [_Part(1.0, *fit_items(data, folds, seed))])


def candidates(task: Task) -> list[Regression]:
    """Return the regressions that are worth averaging, simplest first."""
    data, folds, rows, found = task.data, task.folds, task.rows, [linear(task)]
    both = (data.info.observation_space, data.info.action_space)
    # With one label each, the linear model already has a term for every label and item.
    saturated = data.discrete and all(isinstance(space, spaces.Finite) for space in both)
    if len(rows) < _FEWEST_ROWS_FOR_CURVES or folds.count == 1 or saturated:
        return found
    smooth = fit_ridge(task, task.response - found[0].held_out)
    found.append(Regression.of(task, "smooth", smooth))
    first = rows[folds.of_row[rows] == 0]
    if (
        len(rows) < _FEWEST_ROWS_FOR_TREES
        or not 0 < len(first) < len(rows) - _FEWEST_ROWS_FOR_CURVES
    ):
        return found

    @functools.cache
    def grow(on_curves: bool, split: int, fold: int) -> _Trees:
        return _grow(
            task, task.splits[split], fold, smooth[split].models[fold] if on_curves else None
        )

    @functools.cache
    def boosted(on_curves: bool, splits: int, count: int | None) -> Regression:
        fits = [
            task.splits[k].fit(functools.partial(grow, on_curves, k), count) for k in range(splits)
        ]
        return Regression.of(task, "boosted", fits)

    def earns_a_share(trees: Regression, some: IntArray) -> bool:
        models = [*found, trees]
        errors = [task.response[some] - x.predict(some, data.log.action[some]) for x in models]
        return bool(_shares(models, errors, task.weight[some], effective_count(task.weight))[-1])

    # Trees are slow, so they get the other folds, and then the other splits, only while they do well.
    # Those that add to the curves find a step beside a slope. If they do, trees alone may do better.
    for on_curves, splits in ((True, len(smooth)), (False, len(task.splits))):
        tried = ((boosted(on_curves, 1, count), some) for count, some in ((1, first), (None, rows)))
        if not all(earns_a_share(*each) for each in tried):
            break
        found.append(boosted(on_curves, splits, None))
    return found


def least_loss(regressions: Sequence[Regression], weight: FloatArray) -> Regression:
    """Return the average of those whose weighted squared error is about the least out of fold."""
    errors = [each.task.response - each.held_out for each in regressions]
    shares = _shares(regressions, errors, weight, effective_count(weight))
    best = regressions[int(shares.argmax())]
    parts = [
        part._replace(share=share * part.share)
        for share, each in zip(shares, regressions, strict=True)
        for part in each.model.parts
        if share
    ]
    return best if shares.max() == 1 else replace(best, model=Regressor(best.model.name, parts))


def _shares(
    models: Sequence[Regression], errors: Sequence[FloatArray], weight: FloatArray, rows: float
) -> FloatArray:
    losses = [math.log(weight @ each**2 + math.ulp(0)) / 2 for each in errors]
    return shares_of(losses, [each.model.name == "boosted" for each in models], rows)


def _grow(task: Task, folds: Folds, fold: int, base: Ridge | None) -> _Trees:
    from sklearn.ensemble import HistGradientBoostingRegressor

    rows, items = task.rows[folds.train(fold)[task.rows]], task.design.items
    most = max(_MOST_TREE_CELLS // task.data.info.observation_space.width, _ROWS_FOR_WIDE_TREES)
    if len(rows) > most:
        rows = np.sort(np.random.default_rng(folds.seed).choice(rows, most, replace=False))
    inputs = task.inputs(rows)
    category = common(np.append(np.arange(items), inputs.item), _MOST_CATEGORIES)[:items]
    trees = HistGradientBoostingRegressor(
        learning_rate=0.2,
        max_leaf_nodes=12,
        max_bins=_MOST_CATEGORIES,
        l2_regularization=5,
        categorical_features=[0],
        early_stopping=True,
        n_iter_no_change=4,
    )
    columns = np.column_stack([category[inputs.item], inputs.numbers])
    left = task.response[rows] - (base.predict(inputs) if base else 0)
    return _Trees(category, fit_copy(trees, columns, left, folds.seed, task.weight[rows]), base)

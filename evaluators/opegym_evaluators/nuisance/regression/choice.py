"""Linear, smooth and boosted regressions, and the choice among them by held-out loss."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_evaluators.data import Batch, common
from opegym_evaluators.nuisance.cross_fit import CrossFit, OnBatch, predictions
from opegym_evaluators.nuisance.features import fit_copy
from opegym_evaluators.nuisance.own_models import predicted
from opegym_evaluators.nuisance.regression.design import Design, Inputs, Task
from opegym_evaluators.nuisance.regression.ridge import Ridge, fit_ridge

_FEWEST_ROWS_FOR_CURVES, _FEWEST_ROWS_FOR_TREES = 200, 600
_MOST_CATEGORIES = 250  # The trees' own limit. Rarer items share a category.


class _Trees(NamedTuple):
    """Gradient-boosted trees, with the item as one more category."""

    category: IntArray
    trees: Any

    def predict(self, inputs: Inputs) -> Any:
        columns = np.column_stack([self.category[inputs.item], inputs.numbers])
        return predicted(self.trees.predict, columns)


@dataclass(frozen=True, eq=False)
class Regressor:
    """A cross-fitted model, and the `name` of its kind."""

    name: str
    design: Design
    fits: CrossFit[Ridge | _Trees]

    def predict(self, batch: Batch) -> FloatArray:
        """Return the prediction for each logged action."""
        return self.taking(batch, np.arange(batch.log.steps), batch.log.action)

    def taking(self, batch: Batch, rows: IntArray, action: Array) -> FloatArray:
        """Return the prediction for taking each action on each row."""

        def in_fold(model: Ridge | _Trees, some: IntArray) -> Any:
            return model.predict(self.design.inputs(batch, rows[some], action[some]))

        return self.fits.predict(batch, rows, in_fold)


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
    def of(cls, task: Task, name: str, fits: CrossFit[Any]) -> "Regression":
        return cls(Regressor(name, task.design, fits), task.data, task)


def linear(task: Task) -> Regression:
    return Regression.of(task, "linear", fit_ridge(task))


def candidates(task: Task) -> list[Regression]:
    """Return the regressions that are worth choosing from, simplest first."""
    data, folds, rows, found = task.data, task.folds, task.rows, [linear(task)]
    both = (data.info.observation_space, data.info.action_space)
    # With one label each, the linear model already has a term for every label and item.
    saturated = data.discrete and all(isinstance(space, spaces.Finite) for space in both)
    if len(rows) < _FEWEST_ROWS_FOR_CURVES or folds.count == 1 or saturated:
        return found
    found.append(Regression.of(task, "smooth", fit_ridge(task, smooth=True)))
    first = rows[folds.of_row[rows] == 0]
    if (
        len(rows) < _FEWEST_ROWS_FOR_TREES
        or not 0 < len(first) < len(rows) - _FEWEST_ROWS_FOR_CURVES
    ):
        return found

    def loss(model: Regression) -> float:
        errors = task.response[first] - model.predict(first, data.log.action[first])
        return float(task.weight[first] @ errors**2)

    # Trees are slow, so the other folds get theirs only if the first fold's win.
    grow = functools.cache(functools.partial(_grow, task))
    if loss(Regression.of(task, "boosted", folds.fit(grow, first=1))) < min(map(loss, found)):
        found.append(Regression.of(task, "boosted", folds.fit(grow)))
    return found


def least_loss(regressions: Sequence[Regression], weight: FloatArray) -> Regression:
    """Return the one whose weighted squared error is least out of fold."""
    return min(regressions, key=lambda x: float(weight @ (x.task.response - x.held_out) ** 2))


def _grow(task: Task, fold: int) -> _Trees:
    from sklearn.ensemble import HistGradientBoostingRegressor

    rows, items = task.rows[task.folds.train(fold)[task.rows]], task.design.items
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
    fitted = fit_copy(trees, columns, task.response[rows], task.folds.seed, task.weight[rows])
    return _Trees(category, fitted)

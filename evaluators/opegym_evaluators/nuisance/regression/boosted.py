"""Gradient-boosted trees, with the item as one more category."""

import copy
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_evaluators.data import common
from opegym_evaluators.nuisance.features import PREDICTING
from opegym_evaluators.nuisance.regression.design import Inputs
from opegym_evaluators.nuisance.regression.task import Task

_MOST_CATEGORIES = 250  # The trees' own limit. Rarer items share a category.


class Boosted:
    """A fold's trees are grown when it is first asked for, so one fold can show that they are poor."""

    name = "boosted"

    def __init__(self, task: Task) -> None:
        self._task, self._trees = task, dict[int, Any]()
        every_item = np.append(np.arange(task.design.items), task.inputs().item)
        self._category = common(every_item, _MOST_CATEGORIES)[: task.design.items]

    def predict(self, inputs: Inputs, fold: IntArray) -> FloatArray:
        columns, forecast = self._columns(inputs), np.empty(len(fold))
        for number in np.unique(fold).tolist():
            if number not in self._trees:
                self._trees[number] = self._grow(number)
            with PREDICTING:
                forecast[fold == number] = self._trees[number].predict(columns[fold == number])
        return forecast

    def without_rows(self) -> "Boosted":
        boosted = copy.copy(self)
        for number in set(range(self._task.folds)) - set(self._trees):
            self._trees[number] = self._grow(number)
        del boosted._task
        return boosted

    def _columns(self, inputs: Inputs) -> FloatArray:
        return np.column_stack([self._category[inputs.item], inputs.numbers])

    def _grow(self, left_out: int) -> Any:
        from sklearn.ensemble import HistGradientBoostingRegressor

        task = self._task
        train = task.fold[task.rows] != left_out
        trees = HistGradientBoostingRegressor(
            learning_rate=0.2,
            max_leaf_nodes=12,
            max_bins=_MOST_CATEGORIES,
            l2_regularization=5,
            categorical_features=[0],
            early_stopping=True,
            n_iter_no_change=4,
            random_state=task.options.seed,
        )
        response, weight = task.response[task.rows[train]], task.weight[task.rows[train]]
        weight_if_any = weight if np.ptp(weight) else None  # Weights slow the binning.
        return trees.fit(self._columns(task.inputs())[train], response, weight_if_any)

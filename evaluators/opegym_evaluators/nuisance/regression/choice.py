"""Linear, smooth and boosted regressions, and the choice among them by held-out loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_evaluators.nuisance.regression.boosted import Boosted
from opegym_evaluators.nuisance.regression.ridge import Ridge
from opegym_evaluators.nuisance.regression.task import Regressor, Task

_FEWEST_ROWS_FOR_CURVES, _FEWEST_ROWS_FOR_TREES = 200, 600


class Regression(NamedTuple):
    """A fitted regressor, with its `held_out` forecast for each row's logged action."""

    task: Task
    regressor: Regressor
    held_out: FloatArray

    @classmethod
    def of(cls, task: Task, regressor: Regressor) -> "Regression":
        log = task.data.log
        return cls(task, regressor, task.predict(regressor, np.arange(log.steps), log.action))

    def predict(self, rows: IntArray, action: Array) -> FloatArray:
        return self.task.predict(self.regressor, rows, action)

    @property
    def squared_errors(self) -> FloatArray:
        return (self.task.response - self.held_out) ** 2


def linear(task: Task) -> Regression:
    return Regression.of(task, Ridge(task))


def candidates(task: Task) -> list[Regression]:
    """Return the regressions that are worth choosing from, simplest first."""
    found, rows = [linear(task)], len(task.rows)
    if rows < _FEWEST_ROWS_FOR_CURVES or task.folds == 1 or _has_one_label(task):
        return found
    found.append(Regression.of(task, Ridge(task, smooth=True)))
    if rows >= _FEWEST_ROWS_FOR_TREES and _wins_one_fold(trees := Boosted(task), found):
        found.append(Regression.of(task, trees))
    return found


def least_loss(regressions: Sequence[Regression], weight: FloatArray) -> Regression:
    return min(regressions, key=lambda each: float(weight @ each.squared_errors))


def _has_one_label(task: Task) -> bool:
    """Then the linear model already has a term for each label and item."""
    data = task.data
    both = (data.info.observation_space, data.info.action_space)
    return all(isinstance(space, spaces.Finite) for space in both) and data.discrete


def _wins_one_fold(trees: Boosted, rivals: list[Regression]) -> bool:
    task = rivals[0].task
    rows = task.rows[task.fold[task.rows] == 0]
    if not 0 < len(rows) < len(task.rows) - _FEWEST_ROWS_FOR_CURVES:
        return False
    errors = task.response[rows] - task.predict(trees, rows, task.data.log.action[rows])
    weight = task.weight[rows]
    return all(weight @ errors**2 < weight @ rival.squared_errors[rows] for rival in rivals)

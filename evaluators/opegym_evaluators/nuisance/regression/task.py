"""What every regressor is given, and what it gives back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.regression.design import Design, Inputs
from opegym_evaluators.options import Options

_MOST_ROWS = 100_000  # More would hardly improve a model that weights go on to correct.
_ROWS_AT_ONCE = 16_384


class Regressor(Protocol):
    name: str

    def predict(self, inputs: Inputs, fold: IntArray) -> FloatArray:
        """Return each row's forecast by the model that left out its fold."""

    def without_rows(self) -> "Regressor":
        """Return a copy that can only predict, and is small enough to send to a worker."""


@dataclass(frozen=True, eq=False)
class Task:
    """Predict `response` from the `design`. Both it and `weight` have a value for each logged row."""

    data: Batch
    options: Options
    design: Design
    response: FloatArray
    weight: FloatArray

    @cached_property
    def folds(self) -> int:
        return min(self.options.folds, self.data.clusters.term_count)

    @cached_property
    def fold(self) -> IntArray:
        by_episode = self.data.clusters.folds(self.options.folds, self.options.seed)
        return by_episode[self.data.log.episode]

    @cached_property
    def rows(self) -> IntArray:
        """The rows to learn from."""
        rows = np.flatnonzero(self.weight)
        if len(rows) <= _MOST_ROWS:
            return rows
        return np.sort(np.random.default_rng(self.options.seed).permutation(rows)[:_MOST_ROWS])

    def inputs(self) -> Inputs:
        return self.design.inputs(self.rows, self.data.log.action[self.rows])

    def predict(self, regressor: Regressor, rows: IntArray, action: Array) -> FloatArray:
        """Return the held-out forecast for taking each action on each row."""
        return forecasts(regressor, self.design, self.fold, rows, action)


def forecasts(
    regressor: Regressor, design: Design, fold: IntArray, rows: IntArray, action: Array
) -> FloatArray:
    forecast = np.empty(len(rows))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        block = slice(start, start + _ROWS_AT_ONCE)
        inputs = design.inputs(rows[block], action[block])
        forecast[block] = regressor.predict(inputs, fold[rows[block]])
    return forecast

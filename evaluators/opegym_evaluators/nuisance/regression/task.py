"""What every default regressor is given."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.cross_fit import Folds, folds_of
from opegym_evaluators.nuisance.regression.design import Design, Inputs
from opegym_evaluators.options import Options

_MOST_ROWS = 100_000  # More would hardly improve a model that weights go on to correct.


@dataclass(frozen=True, eq=False)
class Task:
    """Predict `response` from the `design`. Both it and `weight` have a value for each logged row."""

    data: Batch
    options: Options
    design: Design
    response: FloatArray
    weight: FloatArray

    @property
    def folds(self) -> Folds:
        return folds_of(self.data, self.options.folds, self.options.seed)

    @cached_property
    def rows(self) -> IntArray:
        """The rows to learn from."""
        rows = np.flatnonzero(self.weight)
        return np.sort(np.random.default_rng(self.options.seed).permutation(rows)[:_MOST_ROWS])

    def inputs(self, rows: IntArray) -> Inputs:
        """Return the inputs for the logged actions."""
        return self.design.inputs(self.data, rows, self.data.log.action[rows])

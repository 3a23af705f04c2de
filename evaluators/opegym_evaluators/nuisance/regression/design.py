"""Observations and actions as the inputs of one model that serves every action."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.cross_fit import Folds, folds_of, splits_of
from opegym_evaluators.nuisance.features import ActionColumns, context, encoding, products
from opegym_evaluators.options import Options

_SLOT_COLUMNS = 400  # For all of a slate's slots.
_MOST_ROWS = 100_000  # More would hardly improve a model that weights go on to correct.


class Inputs(NamedTuple):
    """By row: `numbers`, an `item` that may have its own slopes, and a `position` for distances."""

    numbers: FloatArray
    item: IntArray
    position: FloatArray


class Design:
    """The observation, and if `with_actions` the action too.

    A lone item gets coefficients of its own. A slate gets indicators, so that a linear model adds
    up over its slots. Each dose gets a parabola, whose slope varies with the observation.
    """

    def __init__(self, data: Batch, with_actions: bool = False) -> None:
        self._encoding, self.items, log = encoding(data), 1, data.log
        self._space = space = log.info.action_space if with_actions else None
        if isinstance(space, spaces.Finite):
            # Items that were never logged share the last number, and get the shared model.
            logged = np.unique(log.action)
            self._number, self.items = np.full(spaces.size(space), len(logged)), len(logged) + 1
            self._number[logged] = np.arange(len(logged))
        elif space is not None:
            self._columns = ActionColumns(log, max(_SLOT_COLUMNS // space.width, 2))

    def inputs(self, batch: Batch, rows: IntArray, action: Array) -> Inputs:
        """Return the inputs for taking each action on each row."""
        seen, item = context(batch, self._encoding)[rows], np.zeros_like(rows)
        if isinstance(self._space, spaces.Finite):
            item = self._number[action.astype(np.int64)]
        if self._space is None or isinstance(self._space, spaces.Finite):
            return Inputs(seen, item, seen)
        taken = self._columns(action)
        if self._space.counts is not None:
            return Inputs(np.hstack([seen, taken]), item, seen)
        stretch = np.sqrt(
            max(seen.shape[1] / taken.shape[1], 1)
        )  # Doses count as much as features.
        numbers = np.hstack([seen, taken, taken**2, products(seen, taken)])
        return Inputs(numbers, item, np.hstack([seen, stretch * taken]))


def design_with_actions(data: Batch) -> Design:
    return Design(data, with_actions=True)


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
    def splits(self) -> list[Folds]:
        return splits_of(self.data, self.folds, self.inputs(self.rows[:1]).numbers.shape[1])

    @cached_property
    def rows(self) -> IntArray:
        """The rows to learn from."""
        rows = np.flatnonzero(self.weight)
        return np.sort(np.random.default_rng(self.options.seed).permutation(rows)[:_MOST_ROWS])

    def inputs(self, rows: IntArray) -> Inputs:
        """Return the inputs for the logged actions."""
        return self.design.inputs(self.data, rows, self.data.log.action[rows])

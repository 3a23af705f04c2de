"""Observations and actions as the inputs of one model that serves every action."""

import copy
from typing import NamedTuple, Self

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_evaluators.data import Batch, common
from opegym_evaluators.nuisance.features import context

_SLOT_COLUMNS = 400  # For all of a slate's slots. The rarest items of a slot share one.


class Inputs(NamedTuple):
    """`numbers` by (row, column), and the `item` of each row, which may have slopes of its own."""

    numbers: FloatArray
    item: IntArray


class Design:
    """The observation alone. Subclasses add the action."""

    items = 1

    def __init__(self, data: Batch) -> None:
        self._context = context(data)

    def over(self, context: FloatArray) -> Self:
        """Return the same design for other rows, given their context in the same columns."""
        design = copy.copy(self)
        design._context = context
        return design

    def without_rows(self) -> Self:
        return self.over(self._context[:0].copy())

    def inputs(self, rows: IntArray, action: Array) -> Inputs:
        return Inputs(self._context[rows], np.zeros_like(rows))

    def position(self, inputs: Inputs) -> FloatArray:
        """Return the coordinates in which near rows should have near outcomes."""
        return inputs.numbers[:, : self._context.shape[1]]


class _Items(Design):
    def __init__(self, data: Batch) -> None:
        super().__init__(data)
        logged = np.unique(data.log.action)
        # Items that were never logged share the last number, and get the shared model.
        self._number = np.full(spaces.size(data.info.action_space), len(logged))
        self._number[logged] = np.arange(len(logged))
        self.items = len(logged) + 1

    def inputs(self, rows: IntArray, action: Array) -> Inputs:
        return Inputs(self._context[rows], self._number[action.astype(np.int64)])


class _Slates(Design):
    """An indicator for the item in each slot, so that a linear model adds up over the slots."""

    def __init__(self, data: Batch, counts: tuple[int, ...]) -> None:
        super().__init__(data)
        self._classes = []
        for logged, count in zip(data.log.action.T, counts, strict=True):
            every = np.append(np.arange(count), logged).astype(np.int64)
            self._classes.append(common(every, max(_SLOT_COLUMNS // len(counts), 2))[:count])

    def inputs(self, rows: IntArray, action: Array) -> Inputs:
        slots = zip(self._classes, action.astype(np.int64).T, strict=True)
        shown = [kind[item][:, None] == np.arange(kind.max() + 1) for kind, item in slots]
        return Inputs(np.hstack([self._context[rows], *shown]), np.zeros_like(rows))


class _Doses(Design):
    """A parabola in each dose, whose slope varies with the observation."""

    def __init__(self, data: Batch) -> None:
        super().__init__(data)
        logged = data.log.action.astype(np.float64)
        self._centre, self._spread = logged.mean(axis=0), logged.std(axis=0)

    def inputs(self, rows: IntArray, action: Array) -> Inputs:
        seen, dose = self._context[rows], (action - self._centre) / np.maximum(self._spread, 1e-12)
        slopes = (seen[:, :, None] * dose[:, None]).reshape(len(rows), -1)
        return Inputs(np.hstack([seen, dose, dose**2, slopes]), np.zeros_like(rows))

    def position(self, inputs: Inputs) -> FloatArray:
        """The doses count for as much as all the features."""
        features, doses = self._context.shape[1], len(self._centre)
        stretch = np.sqrt(max(features / doses, 1))
        seen, dose = np.hsplit(inputs.numbers[:, : features + doses], [features])
        return np.hstack([seen, stretch * dose])


def design_with_actions(data: Batch) -> Design:
    actions = data.info.action_space
    if actions.counts is None:
        return _Doses(data)
    return _Items(data) if isinstance(actions, spaces.Finite) else _Slates(data, actions.counts)

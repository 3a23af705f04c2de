"""Observations and actions as the inputs of one model that serves every action."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_evaluators.data import Batch, common
from opegym_evaluators.nuisance.features import Scale, context, encoding

_SLOT_COLUMNS = 400  # For all of a slate's slots.


class Inputs(NamedTuple):
    """By row: `numbers`, an `item` that may have its own slopes, and a `position` for distances."""

    numbers: FloatArray
    item: IntArray
    position: FloatArray


class ActionIndicators:
    """An indicator for the item in each slot, of which the rarest share one. Doses stay as they are."""

    def __init__(self, log: Log, most: int) -> None:
        slots = zip(log.info.action_space.counts or (), log.action.reshape(log.steps, -1).T)  # noqa: B905
        every = ((np.append(np.arange(count), logged), count) for count, logged in slots)
        self._classes = [common(items.astype(np.int64), most)[:count] for items, count in every]

    def __call__(self, action: Array) -> FloatArray:
        if not self._classes:
            return action.astype(np.float64)
        slots = zip(self._classes, action.reshape(len(action), -1).astype(np.int64).T, strict=True)
        shown = [kind[item][:, None] == np.arange(kind.max() + 1) for kind, item in slots]
        return np.hstack(shown, dtype=np.float64)


class Design:
    """The observation alone. Subclasses add the action."""

    items = 1

    def __init__(self, data: Batch) -> None:
        self._encoding = encoding(data)

    def inputs(self, batch: Batch, rows: IntArray, action: Array) -> Inputs:
        """Return the inputs for taking each action on each row."""
        seen = context(batch, self._encoding)[rows]
        return self._with_action(Inputs(seen, np.zeros_like(rows), seen), action)

    def _with_action(self, seen: Inputs, action: Array) -> Inputs:
        return seen


class _Items(Design):
    def __init__(self, data: Batch) -> None:
        super().__init__(data)
        logged = np.unique(data.log.action)
        # Items that were never logged share the last number, and get the shared model.
        self._number = np.full(spaces.size(data.info.action_space), len(logged))
        self._number[logged] = np.arange(len(logged))
        self.items = len(logged) + 1

    def _with_action(self, seen: Inputs, action: Array) -> Inputs:
        return seen._replace(item=self._number[action.astype(np.int64)])


class _Slates(Design):
    """A linear model then adds up over the slots."""

    def __init__(self, data: Batch, slots: int) -> None:
        super().__init__(data)
        self._shown = ActionIndicators(data.log, max(_SLOT_COLUMNS // slots, 2))

    def _with_action(self, seen: Inputs, action: Array) -> Inputs:
        return seen._replace(numbers=np.hstack([seen.numbers, self._shown(action)]))


class _Doses(Design):
    """A parabola in each dose, whose slope varies with the observation."""

    def __init__(self, data: Batch) -> None:
        super().__init__(data)
        self._scale = Scale.of(data.log.action.astype(np.float64))

    def _with_action(self, seen: Inputs, action: Array) -> Inputs:
        x, dose = seen.numbers, self._scale(action)
        slopes = (x[:, :, None] * dose[:, None]).reshape(len(x), -1)
        stretch = np.sqrt(max(x.shape[1] / dose.shape[1], 1))  # Doses count as much as features.
        numbers = np.hstack([x, dose, dose**2, slopes])
        return Inputs(numbers, seen.item, np.hstack([x, stretch * dose]))


def design_with_actions(data: Batch) -> Design:
    """Return the design that suits the log's actions."""
    actions = data.info.action_space
    if actions.counts is None:
        return _Doses(data)
    return (
        _Items(data) if isinstance(actions, spaces.Finite) else _Slates(data, len(actions.counts))
    )

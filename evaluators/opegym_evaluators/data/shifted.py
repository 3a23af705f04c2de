"""A `Shift` as a policy on a batch's rows, and the log in which its action is only what it changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo
from opegym_core.data.spaces import Box, Finite, Product, Space
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.policies.base import BasePolicy, Situations
from opegym_core.policies.columns import ColumnPolicy
from opegym_core.policies.shift import Shift, ShiftOnRows

ONLY_DOUBLY_ROBUST = "A Shift is known only through the logger. Use 'wdr' or 'dr'."
_CHANGES = "The target changes the action that the logger would take, by the Shift's function."


class Shifted(BasePolicy):
    """The changed action on each row of a `log`, or some `columns` of it.

    Its chance of each logged action needs a model of the logger, and comes from `taken_on(batch, self)`.
    """

    description = f"{_CHANGES} The outcome changes smoothly between doses that are close together."

    def __init__(
        self,
        shift: Shift,
        log: Log,
        columns: IntArray | None = None,
        taken_on: Callable[[Any, "Shifted"], FloatArray] | None = None,
    ) -> None:
        self.shift, self.log, self.taken_on = shift, log, taken_on
        self._logged = log.action.reshape(log.steps, -1)
        self._columns = np.arange(self._logged.shape[1]) if columns is None else columns
        self._on_rows = ShiftOnRows(shift, log)

    def moved(self, action: Array) -> Array:
        """Return what would become of this action on each row, by (row, column)."""
        whole = self._logged.copy()
        whole[:, self._columns] = action
        return self._whole(whole)[:, self._columns]

    def _whole(self, action: Array) -> Array:
        return self._on_rows(action.reshape(self.log.action.shape)).reshape(action.shape)

    @cached_property
    def own(self) -> Array:
        """What becomes of each logged action, in all its columns."""
        new = self._whole(self._logged)
        if not np.isfinite(new).all():
            raise OpegymError("The Shift's function gives no finite action on some rows.")
        return new

    @property
    def changes(self) -> Array:
        """Whether each column of the action changes on any row."""
        return np.asarray((self.own != self._logged).any(axis=0))

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        raise NotApplicableError(ONLY_DOUBLY_ROBUST)

    def draw_actions(self, situations: Situations, rng: np.random.Generator | None) -> Array:
        assert situations.logged is not None
        log, rows = situations.logged
        new = self.own[rows][:, self._columns]
        return new.reshape(len(rows), *log.action.shape[1:]).astype(log.action.dtype)


class ShiftedLabels(Shifted, ColumnPolicy):
    """The same, for discrete actions."""

    description = _CHANGES

    def probability_rows(self, situations: Situations) -> FloatArray:
        index = spaces.to_index(situations.actions, self.draw_actions(situations, None))
        return np.asarray(index[:, None] == np.arange(spaces.size(situations.actions)), np.float64)


@dataclass(frozen=True, eq=False)
class Narrowing:
    """Restates a log whose action has several columns, of which only some are the target's to change.

    The logger decides the others as it did, so they are as good as observed.
    """

    info: LogInfo
    columns: IntArray

    def _spaces(self, chosen: bool) -> Space:
        actions = self.info.action_space
        parts = actions.parts if isinstance(actions, Product) else (Box(()),) * actions.width
        kept = tuple(part for i, part in enumerate(parts) if (i in self.columns) == chosen)
        return kept[0] if len(kept) == 1 else Product(kept, "tuple")

    def __call__(self, log: Log) -> Log:
        """Return the log with the other columns of its action in the observation."""
        others, actions = np.delete(log.action, self.columns, axis=1), self._spaces(True)
        parts, names = (self.info.observation_space, self._spaces(False)), ("seen", "other action")
        seen = Product(parts, "dict", names)
        action = log.action[:, self.columns]
        return replace(
            log,
            info=replace(log.info, observation_space=seen, action_space=actions),
            observation=np.column_stack([log.observation, others]),
            final_observation=np.column_stack([log.final_observation, others[log.last_rows]]),
            final_known=np.zeros(len(log), dtype=bool),
            action=action[:, 0] if isinstance(actions, Finite) else action,
            prior_observation=None,
            propensity=None,
        )

    def undone(self, log: Log) -> Log:
        """Return the rows with the observation and the action that the target's function knows."""
        space, whole = self.info.observation_space, self.info.action_space
        action = np.empty((log.steps, whole.width), log.action.dtype)
        is_chosen = np.isin(np.arange(whole.width), self.columns)
        action[:, is_chosen] = log.action.reshape(log.steps, -1)
        action[:, ~is_chosen] = log.observation[:, space.width :]
        return replace(with_first_columns(self.info, log), info=self.info, action=action)


def with_first_columns(info: LogInfo, log: Log) -> Log:
    """Return the log without what was added to the observation that `info` describes."""
    space = info.observation_space
    own = 0 if isinstance(space, Finite) else slice(space.width)
    rows, final = (x[:, own] for x in (log.observation, log.final_observation))
    kind = np.int64 if spaces.is_finite(space) else rows.dtype
    info = replace(log.info, observation_space=space)
    return replace(
        log, info=info, observation=rows.astype(kind), final_observation=final.astype(kind)
    )

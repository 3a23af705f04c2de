"""A learned table: for each observation, and perhaps each step, the actions from best to worst."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame
from opegym_core.data.labels import UNSEEN, for_print
from opegym_core.data.lazy import pd
from opegym_core.policies.learned.base import Inputs, LearnedPolicy
from opegym_core.policies.learned.schema import Lookup

_ROUNDING = 1e-9


class Ranking(NamedTuple):
    """The `order` of actions, best first, and the most probability that each in turn may take.

    The limit is 1 for an action that the log shows well, and else the logger's own share.
    """

    order: IntArray
    limits: FloatArray

    def at(self, *index: Any) -> "Ranking":
        return Ranking(self.order[index], self.limits[index])

    def chances(self, allowed: BoolArray | None = None) -> FloatArray:
        """Return chances by (row, action). Each allowed action in turn takes all that it may."""
        limits = self.limits
        if allowed is not None:
            limits = limits * np.take_along_axis(allowed, self.order, axis=-1)
        left = 1 - (np.cumsum(limits, axis=-1) - limits)
        taken = np.where(left > _ROUNDING, np.minimum(limits, left), 0)
        chances = np.zeros(limits.shape)
        np.put_along_axis(chances, self.order, taken, axis=-1)
        return ratio(chances, chances.sum(axis=-1, keepdims=True))


@dataclass(eq=False, repr=False)
class LearnedTable(LearnedPolicy):
    """`ranking` is by (step or 0, index in `seen`, rank), and its last step serves all later ones.

    `seen` holds the numbers of the observations that the log showed, or if those are real
    numbers their rows. On any other, the policy takes each action with its chance in `fallback`.
    """

    kind = "table"
    seen: Array
    ranking: Ranking
    fallback: FloatArray

    def __post_init__(self) -> None:
        super().__post_init__()
        self.uses_step = len(self.ranking.order) > 1
        self._lookup = Lookup(self.seen_rows.reshape(len(self.seen), -1))

    @property
    def seen_rows(self) -> Array:
        seen = self.seen
        return seen if seen.ndim > 1 else spaces.from_index(self.schema.observations, seen)

    def _label_columns(self) -> list[int]:
        return [index for index, column in enumerate(self.schema.columns) if column.labels]

    def _has_no_rule(self, rows: Array) -> BoolArray:
        return np.asarray(self._lookup(rows) == UNSEEN)

    def _chances(self, inputs: Inputs) -> FloatArray:
        index = self._lookup(inputs.features.rows)
        layer = np.minimum(inputs.step, len(self.ranking.order) - 1)
        chances = self.ranking.at(layer, index).chances(inputs.allowed)
        known = (index != UNSEEN) & chances.any(axis=1)
        return np.where(known[:, None], chances, self.fallback)

    def heading(self) -> str:
        heading = "A table of what to do"
        heading += " by observation" * self.schema.has_observations
        heading += " and step. Its last step serves any later one." if self.uses_step else "."
        if self.schema.has_observations:
            heading += " On any other observation it takes each action as often as the logger did."
        return (
            heading + " In place of a forbidden action it takes the next best." * self.obeys_masks
        )

    def to_pandas(self) -> "pd.DataFrame":
        """Return the whole table.

        Returns
        -------
        pandas.DataFrame
            A row for each observation, run of steps with one rule, and action that it may take.
            `basis` is "logger" where the log is thin, and the action keeps the logger's share.
        """
        schema, chances = self.schema, self.ranking.chances().swapaxes(0, 1)
        is_thin = np.take_along_axis(self.ranking.limits < 1, self.ranking.order.argsort(), axis=2)
        changes = np.ones(chances.shape[:2], dtype=bool)
        changes[:, 1:] = (chances[:, 1:] != chances[:, :-1]).any(axis=2)
        state, first = np.nonzero(changes)
        last = (np.roll(first, -1) - 1) % chances.shape[1]
        run, action = np.nonzero(chances[state, first])
        state, first, last = state[run], first[run], last[run]

        rows = self.seen_rows[state]
        parts = [as_frame(schema.observations, rows, schema.observation_name).map(for_print)]
        parts *= schema.has_observations
        parts += [pd.DataFrame({"from_step": first, "to_step": last})] * self.uses_step
        actions = spaces.from_index(schema.actions, action)
        parts.append(as_frame(schema.actions, actions, schema.action_name))
        basis = np.where(is_thin[first, state, action], "logger", "learned")
        parts.append(pd.DataFrame({"probability": chances[state, first, action], "basis": basis}))
        table: pd.DataFrame = pd.concat(parts, axis=1)
        return table

"""A learned table: for each observation, and perhaps each step, the actions from best to worst."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from opegym_core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    distributions,
    ratio,
    row_keys,
)
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame
from opegym_core.data.labels import UNSEEN, for_print
from opegym_core.data.lazy import pd
from opegym_core.errors import OpegymError
from opegym_core.policies.learned.base import Inputs, LearnedPolicy
from opegym_core.policies.learned.schema import Schema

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


class LearnedTable(LearnedPolicy):
    """`ranking` is by (step or 0, index in `seen`, rank), and its last step serves all later ones.

    `seen` holds the sorted numbers of the observations that the log showed, or if those are real
    numbers their rows. On any other, the policy takes each action with its chance in `fallback`.
    """

    kind = "table"

    def __init__(
        self,
        schema: Schema,
        seen: Array,
        ranking: Ranking,
        fallback: FloatArray,
        *,
        obeys_masks: bool = False,
    ) -> None:
        super().__init__(schema, obeys_masks=obeys_masks)
        self._seen, self._ranking, self._fallback = seen, ranking, fallback
        self.uses_step = len(ranking.order) > 1

    def listing(self, schema: Schema, restored: Callable[[Array], Array]) -> "LearnedTable":
        """Return the table for the observations that its labels stand for."""
        rows = restored(self._seen_rows).astype(np.float64)
        order = np.argsort(row_keys(rows))
        ranking = self._ranking.at(slice(None), order)
        table = LearnedTable(schema, rows[order], ranking, self._fallback)
        table.obeys_masks, table.provenance = self.obeys_masks, self.provenance
        return table

    @property
    def _seen_rows(self) -> Array:
        seen = self._seen
        return seen if seen.ndim > 1 else spaces.from_index(self.schema.observations, seen)

    def _label_columns(self) -> list[int]:
        return [index for index, column in enumerate(self.schema.columns) if column.labels]

    def _looked_up(self, rows: Array) -> tuple[IntArray, BoolArray]:
        """Return each row's index in the table, and whether it has one."""
        labelled = (rows != UNSEEN).reshape(len(rows), self.schema.observations.width).all(axis=1)
        seen = self._seen
        if seen.ndim > 1:
            seen, state, labelled = row_keys(seen), row_keys(rows.astype(np.float64)), np.True_
        else:
            state = spaces.to_index(self.schema.observations, np.maximum(rows, 0))
        index = np.minimum(np.searchsorted(seen, state), len(seen) - 1)
        return index, labelled & (seen[index] == state)

    def _has_no_rule(self, rows: Array) -> BoolArray:
        return ~self._looked_up(rows)[1]

    def _chances(self, inputs: Inputs) -> FloatArray:
        index, known = self._looked_up(inputs.features.rows)
        layer = np.minimum(inputs.step, len(self._ranking.order) - 1)
        chances = self._ranking.at(layer, index).chances(inputs.allowed)
        known &= chances.any(axis=1)
        return np.where(known[:, None], chances, self._fallback)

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
        schema, chances = self.schema, self._ranking.chances().swapaxes(0, 1)
        is_thin = np.take_along_axis(
            self._ranking.limits < 1, self._ranking.order.argsort(), axis=2
        )
        changes = np.ones(chances.shape[:2], dtype=bool)
        changes[:, 1:] = (chances[:, 1:] != chances[:, :-1]).any(axis=2)
        state, first = np.nonzero(changes)
        last = (np.roll(first, -1) - 1) % chances.shape[1]
        run, action = np.nonzero(chances[state, first])
        state, first, last = state[run], first[run], last[run]

        rows = self._seen_rows[state]
        parts = [as_frame(schema.observations, rows, schema.observation_name).map(for_print)]
        parts *= schema.has_observations
        parts += [pd.DataFrame({"from_step": first, "to_step": last})] * self.uses_step
        actions = spaces.from_index(schema.actions, action)
        parts.append(as_frame(schema.actions, actions, schema.action_name))
        basis = np.where(is_thin[first, state, action], "logger", "learned")
        parts.append(pd.DataFrame({"probability": chances[state, first, action], "basis": basis}))
        table: pd.DataFrame = pd.concat(parts, axis=1)
        return table

    def _contents(self) -> dict[str, Any]:
        return {
            "seen": self._seen.tolist(),
            "order": self._ranking.order.tolist(),
            "limits": self._ranking.limits.tolist(),
            "fallback": self._fallback.tolist(),
        }

    @classmethod
    def _from_contents(cls, schema: Schema, contents: Mapping[str, Any]) -> Self:
        order, space = np.array(contents["order"], dtype=np.int64), schema.observations
        if spaces.is_finite(space):
            seen: Array = np.array(contents["seen"], dtype=np.int64).reshape(-1)
            keys = np.concatenate([[-1], seen, [spaces.size(space)]])
        else:
            seen = np.array(contents["seen"], dtype=np.float64).reshape(-1, space.width)
            keys = row_keys(seen)
        limits = np.array(contents["limits"], dtype=np.float64)
        fallback = distributions("Its fallback", contents["fallback"])
        actions = spaces.size(schema.actions)
        shape = (len(order), len(seen), actions)
        if order.shape != shape or limits.shape != shape or fallback.shape != (actions,):
            raise OpegymError("Its table does not fit its observations and actions.")
        ranks_all = (np.sort(order) == np.arange(actions)).all()
        if not (ranks_all and (keys[1:] > keys[:-1]).all() and (limits >= 0).all()):
            raise OpegymError("Its table holds impossible entries.")
        return cls(schema, seen, Ranking(order, limits), fallback)

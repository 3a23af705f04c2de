"""A total that a batch of rows may cost, and no more."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray
from opegym_core.errors import OpegymError
from opegym_core.policies.learned.schema import Features


class Cost(NamedTuple):
    """An action costs a fixed `amount`, or else the number in a `column` of the observation."""

    action: int
    amount: float
    column: int = -1


class Cap(NamedTuple):
    """A batch of about so many `rows` may cost the `total`. The other actions are free."""

    costs: tuple[Cost, ...]
    rows: int
    total: float

    def costs_on(self, features: Features) -> FloatArray:
        """Return the costs by (row, action)."""
        table = np.zeros((len(features), len(features.schema.action_labels)))
        for action, amount, column in self.costs:
            table[:, action] = costs = amount if column < 0 else features.numbers(column)
            if not (np.isfinite(costs) & (costs >= 0)).all():
                raise OpegymError(
                    f"The column {features.schema.names[column]!r} holds a cost, so each row needs "
                    "a number there, of at least 0."
                )
        return table

    def affordable(self, cost: FloatArray, worth: FloatArray, must: BoolArray) -> BoolArray:
        """Return the rows that keep their actions: those that `must`, then by worth for the cost."""
        if (forced := cost[must].sum()) > self.total:
            raise OpegymError(
                f"The rows that allow no free action cost {forced:g}, and the budget is {self.total:g}."
            )
        kept = must | (cost == 0)
        others = np.flatnonzero(~kept)
        others = others[np.argsort(-worth[others] / cost[others], kind="stable")]
        kept[others] = forced + np.cumsum(cost[others]) <= self.total
        return np.asarray(kept)

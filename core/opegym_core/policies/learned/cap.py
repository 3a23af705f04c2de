"""A total that a batch of rows may cost, and no more."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, ratio
from opegym_core.data.columns import find_column
from opegym_core.data.labels import UNSEEN, places
from opegym_core.errors import OpegymError, number, unknown, whole_number
from opegym_core.policies.learned.schema import Features, Schema

_ROUNDING = 1 + 1e-9  # Three costs of 0.1 fit in 0.3.
_PLACES_IN_A_TIE = 32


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

    @property
    def is_share(self) -> bool:
        """Whether it says no more than what share of the rows may get one action."""
        return self.rows == 1 and [cost.amount for cost in self.costs] == [1]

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

    def affordable(self, cost: FloatArray, rank: FloatArray) -> BoolArray:
        """Return the rows that keep their actions, by `rank`. Those with an infinite one must."""
        most, must = self.total * _ROUNDING, np.isposinf(rank)
        if (forced := cost[must].sum()) > most:
            raise OpegymError(
                f"The rows that allow no free action cost {forced:g}, and the budget is {self.total:g}."
            )
        kept = must | (cost == 0)
        others = np.flatnonzero(~kept)
        others = others[np.argsort(-rank[others], kind="stable")]
        kept[others] = forced + np.cumsum(cost[others]) <= most
        return np.asarray(kept)


class Queue:
    """The chance that a random batch has room for an action, given who comes before it.

    It is made from rows like those of a batch: by (row, action), what is `spent` on average over
    them, the `costs`, and the `rank`, which is the worth for the cost.
    """

    def __init__(self, cap: Cap, spent: FloatArray, costs: FloatArray, rank: FloatArray) -> None:
        paid = spent > 0
        order = np.argsort(-rank[paid], kind="stable")
        self._cap, self._ranks = cap, -rank[paid][order]
        moments = np.array([spent[paid], (spent * costs)[paid]])[:, order]
        self._ahead = np.pad(moments.cumsum(axis=1), ((0, 0), (1, 0)))

    def room(self, costs: FloatArray, rank: FloatArray) -> FloatArray:
        """Return that chance for actions with these costs and ranks. Ties are broken at random.

        What the other rows spend first is binomial for a count. Other costs get the binomial that
        has their mean and variance.
        """
        from scipy.special import bdtr

        # Each is slow to compute, and a tree's rows repeat a few.
        (costs, rank), row = np.unique([costs, rank], axis=1, return_inverse=True)
        others, left = self._cap.rows - 1, self._cap.total * _ROUNDING - costs
        first, last = (
            self._ahead[:, self._ranks.searchsorted(-rank, x)] for x in ("left", "right")
        )
        chance = np.zeros(len(costs))
        # Only the last of those who tie are at risk, so the steps are short there.
        places = _PLACES_IN_A_TIE if ((last - first)[0] * others > costs / 10).any() else 1
        for start, end in itertools.pairwise(1 - np.linspace(1, 0, places + 1) ** 3):
            mean, square = first + (start + end) / 2 * (last - first)
            fit = np.floor(ratio(left * mean, square)).clip(0, others)
            chance += (end - start) * bdtr(fit, others, ratio(mean**2, square).clip(0, 1))
        return np.where(np.isposinf(rank), 1, chance * (left >= 0))[row.ravel()]


class Budget:
    """A count, or a sum of costs, that a batch of rows may not pass. Give it to `improve`.

    The policy is learned to spend `total` on `rows` rows on average. Its `act` never spends more
    than `total` in one call, however many rows it gets.

    Parameters
    ----------
    costs : action, list of actions, or dict
        What draws on the budget. Each listed action costs 1, which makes the budget a count. A dict
        gives each action's cost, as a number or as the name of a column of the observation. The
        other actions are free, and there must be one.
    total : float
        The most that a batch may cost.
    rows : int
        The usual number of rows in a batch.

    Examples
    --------
    >>> import opegym
    >>> opegym.Budget("train", total=50, rows=500)
    Budget({'train': 1.0}, total=50, rows=500)
    >>> opegym.Budget({"mail": 0.4, "visit": "miles"}, total=2000, rows=10_000).total
    2000.0
    """

    def __init__(self, costs: Any, *, total: float, rows: int) -> None:
        if not isinstance(costs, Mapping):
            costs = dict.fromkeys(costs if isinstance(costs, list | set) else [costs], 1)
        self.costs: dict[Any, str | float] = {
            action: cost if isinstance(cost, str) else number(f"The cost of {action!r}", cost, 0)
            for action, cost in costs.items()
        }
        self.total, self.rows = number("total", total, 0), whole_number("rows", rows, 1)

    def __repr__(self) -> str:
        return f"Budget({self.costs!r}, total={self.total:g}, rows={self.rows})"

    def in_terms_of(self, schema: Schema) -> Cap:
        """Return the budget with the schema's numbers for its actions and columns."""
        costs = {action_index(schema, action): cost for action, cost in self.costs.items()}
        paid = tuple(
            Cost(action, 0.0, _column_index(schema, cost))
            if isinstance(cost, str)
            else Cost(action, cost)
            for action, cost in costs.items()
            if cost
        )
        if not 0 < len(paid) < len(schema.action_labels):
            raise OpegymError(
                "A Budget needs an action that costs something, and a free one for the rows that "
                f"it does not stretch to; found the costs {self.costs!r}. If all actions cost, take "
                "the least cost off each of them, and off the total for every row."
            )
        return Cap(paid, self.rows, self.total)


def action_index(schema: Schema, action: object) -> int:
    """Return the number of an action that a budget names."""
    labels = schema.action_labels
    if (index := int(places(labels, [action])[0])) == UNSEEN:
        raise unknown("action in the budget", str(action), [str(each) for each in labels])
    return index


def _column_index(schema: Schema, name: str) -> int:
    found = find_column(schema.names, name)
    if found is None or not schema.columns[schema.names.index(found)].holds_numbers:
        raise OpegymError(
            f"The cost {name!r} must be a column of numbers in the observation, since the policy "
            "has to see it. Name it in observation=."
        )
    return schema.names.index(found)

"""Keeping to a budget: by a price on each of its limits, and then by chance.

A price makes a learner give the action only where it earns most. No price may meet the budget
exactly, as when all rows gain alike, and then some rows are drawn at random.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.errors import OpegymError
from opegym_core.policies.learned.base import NOTHING
from opegym_core.policies.learned.cap import Cap
from opegym_evaluators.improve.scores import Scores

T = TypeVar("T")
_ROUNDING = 1e-9
_MOST_DOUBLINGS = 12
_CLOSE_ENOUGH = 0.98  # Of the budget.
# The share of the gain that may be given up for a policy that leaves nothing to chance.
_PRICE_OF_CERTAINTY = 0.04


class Plan(NamedTuple, Generic[T]):
    """A way to act on some rows, with what it adds to the value and what it spends from each pool."""

    way: T
    value: float
    shares: FloatArray

    def fits(self, budget: FloatArray) -> bool:
        return bool((self.shares <= budget + _ROUNDING).all())


class Limits(NamedTuple):
    """The `most` that a row may spend on average from each pool, and the `pool` that each action draws on.

    With shares, each action costs 1 from a pool of its own. With a sum of costs, all share one pool.
    """

    most: FloatArray
    pool: IntArray
    #: By (row, action), in multiples of the `unit`.
    cost: FloatArray
    unit: float = 1.0

    @classmethod
    def of(cls, scores: Scores, cap: Cap | None) -> "Limits":
        actions = np.arange(len(scores.actions))
        if cap is None:
            return cls(scores.budget, actions, np.broadcast_to(1.0, scores.predicted.shape))
        cost = cap.costs_on(scores.features)[:, scores.actions]
        unit = float(cost.max(axis=1).mean()) or 1.0
        return cls(np.array([cap.total / cap.rows / unit]), 0 * actions, cost / unit, unit)

    def charges(self, prices: FloatArray) -> FloatArray:
        """Return what is taken off each score, by (row, action)."""
        return np.asarray(self.cost * prices[self.pool])

    def plan(
        self, way: T, action: IntArray, rows: IntArray, table: FloatArray, weight: FloatArray
    ) -> Plan[T]:
        """Return the plan that takes `action` on the `rows` of a table of scores."""
        acts = action != NOTHING
        rows, action = rows[acts], action[acts]
        share = weight[rows] / weight.sum()
        spent = totals(self.pool[action], share * self.cost[rows, action], len(self.most))
        return Plan(way, float(share @ table[rows, action]), spent)


def priced_plans(
    respond: Callable[[FloatArray], Plan[T]], budget: FloatArray, halvings: int, step: float
) -> list[Plan[T]]:
    """Return the plans met in the search for the least prices that keep to the budget.

    `respond` gives the best plan at given prices. `step` is the first rise in a price to try.
    """
    prices = np.zeros(len(budget))
    plans = [current := respond(prices)]
    # A higher price for one action sends rows to others, which may then need theirs raised.
    for _ in range(3 * max(int((budget < 1).sum()), 1)):
        if current.fits(budget):
            break
        action = int((current.shares - budget).argmax())
        only = np.arange(len(budget)) == action
        low, high, left = 0.0, np.inf, halvings
        while left and low < step * 2**_MOST_DOUBLINGS:
            rise = max(2 * low, step) if high == np.inf else (low + high) / 2
            left -= high < np.inf
            plans.append(plan := respond(prices + rise * only))
            if plan.shares[action] > budget[action] + _ROUNDING:
                low = rise
                continue
            high, current = rise, plan
            if plan.shares[action] >= _CLOSE_ENOUGH * budget[action]:
                break
        if high == np.inf:
            break
        prices = prices + high * only
    return plans


def best_mixture(
    groups: Sequence[Sequence[Plan[T]]], budget: FloatArray
) -> Plan[list[list[tuple[float, T]]]]:
    """Return the chances of each group's plans that earn most within the budget."""
    from scipy.optimize import linprog

    plans = [plan for group in groups for plan in group]
    owner = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    shares = np.column_stack([plan.shares for plan in plans])
    one_each = owner == np.arange(len(groups))[:, None]
    costs = [-plan.value for plan in plans]
    found = linprog(costs, shares, budget, one_each, np.ones(len(groups)))
    if not found.success:
        raise OpegymError(
            "No policy keeps to the budget with the actions that the rows allow. Raise the budget."
        )
    chances = np.where(found.x > _ROUNDING, found.x, 0)
    chances /= totals(owner, chances, len(groups))[owner]
    ways = [
        [(float(chances[index]), plans[index].way) for index in np.flatnonzero(own & (chances > 0))]
        for own in one_each
    ]
    return Plan(ways, -float(found.fun), shares @ chances)


def certain_if_close(plans: Sequence[Plan[T]], mixed: float, budget: FloatArray) -> Plan[T] | None:
    """Return the best plan within the budget, if it earns almost the value of the best mixture."""
    within = sorted((plan for plan in plans if plan.fits(budget)), key=lambda plan: plan.value)
    if not within:
        return None
    best, worst = within[-1], within[0]
    close = mixed - best.value <= _PRICE_OF_CERTAINTY * (mixed - worst.value) + _ROUNDING
    return best if close else None

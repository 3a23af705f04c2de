"""Tests of conditional independence that keep their level on sparse logs."""

import numpy as np
from scipy.special import chdtrc

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_evaluators.cells import UNKNOWN, Cells, combine

LEVEL = 0.01


def independence_p(table: IntArray, row: IntArray, column: IntArray) -> float:
    """Return the p-value that `row` and `column` are independent within each `table`.

    Pearson's X² is summed over the tables and compared with its exact mean and variance given
    the margins (Haldane and Dawson). The textbook degrees of freedom fail when counts are small.
    """
    if not len(table):
        return 1.0
    tables = int(table.max()) + 1
    total = np.bincount(table).astype(np.float64)

    def margin(key: IntArray) -> tuple[IntArray, IntArray]:
        group = combine(table, key)
        return group, np.bincount(group)[group]

    (rows, row_total), (_, column_total) = margin(row), margin(column)
    joint = combine(rows, column)
    # Summing over observations counts a category of size R exactly R times.
    r, c = (np.rint(totals(table, 1 / size, tables)) for size in (row_total, column_total))
    keep = (total >= 4) & (r >= 2) & (c >= 2)
    n, r, c = total[keep], r[keep], c[keep]
    pearson = n * (
        totals(table, np.bincount(joint)[joint] / row_total / column_total, tables)[keep] - 1
    )
    sigma = (n * totals(table, row_total**-2.0, tables)[keep] - r**2) / (n - 2)
    tau = (n * totals(table, column_total**-2.0, tables)[keep] - c**2) / (n - 2)
    nu, mu = (r - 1) * (n - r) / (n - 1), (c - 1) * (n - c) / (n - 1)
    mean = (n * (r - 1) * (c - 1) / (n - 1)).sum()
    variance = (2 * n * (nu - sigma) * (mu - tau) / (n - 3) + n**2 * sigma * tau / (n - 1)).sum()
    if variance < 1e-9:
        return 1.0
    return float(chdtrc(2 * mean**2 / variance, 2 * mean * max(pearson.sum(), 0) / variance))


def homogeneity_p(cells: Cells) -> float:
    """Return the p-value that reward and next state ignore the step, given state and action."""
    step, known = cells.log.step, cells.outcome != UNKNOWN
    outcome = combine(cells.reward_class[known], cells.outcome[known])
    moves = independence_p(cells.pair[known], step[known], outcome)
    # The horizon's step has a reward but no outcome, so it is compared with the rest apart.
    last_rewards = independence_p(cells.pair, known.astype(np.int64), cells.reward_class)
    return min(1.0, moves / 0.75, last_rewards / 0.25)


def hidden_state_p(cells: Cells, pooled: bool) -> float:
    """Return the p-value that reward and next state ignore the step before, given the present."""
    later = np.flatnonzero(cells.log.step > 0)
    outcome = cells.outcome[later]
    layer = (outcome == UNKNOWN).astype(np.int64) + (0 if pooled else 2 * cells.log.step[later])
    broad = independence_p(
        combine(layer, cells.pair[later]),
        cells.pair[later - 1],
        combine(cells.reward_class[later], outcome),
    )
    return min(1.0, 2 * broad, 2 * _reward_echo_p(cells, later))


def _reward_echo_p(cells: Cells, later: IntArray) -> float:
    """Test whether a surprising reward or action foretells the next reward's surprise.

    The broad test spreads its power over thousands of degrees of freedom, and this one has few.
    """
    log = cells.log
    situation = combine(log.step, cells.state)
    cell = combine(situation, cells.action)

    def surprise(values: FloatArray, group: IntArray) -> FloatArray:
        return values - ratio(totals(group, values, 0), np.bincount(group))[group]

    reward = surprise(log.reward, cell)
    reward[np.abs(reward) < 1e-9 * np.abs(log.reward).max()] = 0
    actions = cells.action[later - 1] * cells.actions + cells.action[later]
    group = actions if cells.actions <= 4 else 0 * actions
    statistic, freedom = 0.0, 0
    for before in (reward, surprise(cells.action.astype(np.float64), situation)):
        terms = reward[later] * surprise(before[later - 1], cell[later])
        squares = totals(group, terms**2, 0)
        # Sums that a few rows dominate are far from normal.
        steady = squares**2 > 20 * totals(group, terms**4, 0)
        statistic += float((totals(group, terms, 0)[steady] ** 2 / squares[steady]).sum())
        freedom += int(steady.sum())
    return float(chdtrc(freedom, statistic)) if freedom else 1.0


def drift_p(cells: Cells) -> float:
    """Return the p-value that the logger's actions ignore how far into the log an episode comes."""
    log = cells.log
    # Learners change fastest at first, so the early periods are short.
    period = np.searchsorted(
        np.array([1, 4, 16, 32, 48]) / 64 * len(log), log.episode, side="right"
    )
    return independence_p(combine(log.step, cells.state), period, cells.action)


def propensity_predicts_p(cells: Cells) -> float:
    """Return the p-value that outcomes ignore the propensity, given step, state and action."""
    assert cells.log.propensity is not None
    level = np.rint(-3 * np.log(np.clip(cells.log.propensity, 1e-4, 1))).astype(np.int64)
    return independence_p(
        combine(cells.log.step, cells.pair), level, combine(cells.reward_class, cells.outcome)
    )

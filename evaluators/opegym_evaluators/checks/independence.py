"""Tests of conditional independence that keep their level on sparse logs."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import chdtrc

from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals
from opegym_evaluators.cells import UNKNOWN
from opegym_evaluators.merging import Tally, combine

if TYPE_CHECKING:
    from opegym_evaluators.evidence import Evidence

LEVEL = 0.01


def independence_p(table: IntArray, row: Array, column: Array, counts: FloatArray) -> float:
    """Return the p-value that `row` and `column` are independent within each `table`.

    Pearson's X² is summed over the tables and compared with its exact mean and variance given
    the margins (Haldane and Dawson). The textbook degrees of freedom fail when counts are small.
    """
    if not len(table):
        return 1.0
    table = combine(table)

    def sizes(*keys: Array) -> FloatArray:
        group = combine(table, *keys)
        return totals(group, counts, 0)[group]

    def by_table(values: Array) -> FloatArray:
        return totals(table, counts * values, 0)

    row_total, column_total, total = sizes(row), sizes(column), totals(table, counts, 0)
    # Summing over observations counts a category of size R exactly R times.
    r, c = (np.rint(by_table(1 / size)) for size in (row_total, column_total))
    keep = (total >= 4) & (r >= 2) & (c >= 2)
    n, r, c = total[keep], r[keep], c[keep]
    pearson = n * (by_table(sizes(row, column) / row_total / column_total)[keep] - 1)
    sigma = (n * by_table(row_total**-2.0)[keep] - r**2) / (n - 2)
    tau = (n * by_table(column_total**-2.0)[keep] - c**2) / (n - 2)
    nu, mu = (r - 1) * (n - r) / (n - 1), (c - 1) * (n - c) / (n - 1)
    mean = (n * (r - 1) * (c - 1) / (n - 1)).sum()
    variance = (2 * n * (nu - sigma) * (mu - tau) / (n - 3) + n**2 * sigma * tau / (n - 1)).sum()
    if variance < 1e-9:
        return 1.0
    return float(chdtrc(2 * mean**2 / variance, 2 * mean * max(pearson.sum(), 0) / variance))


def homogeneity_p(evidence: "Evidence") -> float:
    """Return the p-value that reward and next state ignore the step, given state and action."""
    tally = evidence.total_over_cells(_outcomes)
    (step, pair, reward, outcome), counts = tally.keys, tally.counts
    known = outcome != UNKNOWN
    moves = independence_p(pair[known], step[known], combine(reward, outcome)[known], counts[known])
    # The horizon's step has a reward but no outcome, so it is compared with the rest apart.
    last_rewards = independence_p(pair, known, reward, counts)
    return min(1.0, moves / 0.75, last_rewards / 0.25)


def _outcomes(part: "Evidence") -> Tally:
    cells = part.cells
    return Tally.of((part.log.step, cells.pair, cells.reward_class, cells.outcome))


def hidden_state_p(evidence: "Evidence") -> float:
    """Return the p-value that reward and next state ignore the step before, given the present."""
    tally = evidence.total_over_cells(_outcomes_by_past, evidence.homogeneous)
    step, pair, before, reward, outcome = tally.keys
    present = combine(outcome == UNKNOWN, step, pair)
    broad = independence_p(present, before, combine(reward, outcome), tally.counts)
    return min(1.0, 2 * broad, 2 * _reward_echo_p(evidence))


def _outcomes_by_past(part: "Evidence", pooled: bool) -> Tally:
    cells, later = part.cells, np.flatnonzero(part.log.step)
    step = part.log.step[later] * (not pooled)
    pairs = (cells.pair[later], cells.pair[later - 1])
    return Tally.of((step, *pairs, cells.reward_class[later], cells.outcome[later]))


def _reward_echo_p(evidence: "Evidence") -> float:
    """Test whether a surprising reward or action foretells the next reward's surprise.

    The broad test spreads its power over thousands of degrees of freedom, and this one has few.
    """
    visits = evidence.visits
    sums, squares, fourths = evidence.total(_echoes, evidence.total(_past_surprises) / visits.rows)
    # Sums that a few rows dominate are far from normal.
    steady = squares**2 > 20 * fourths
    statistic = (sums[steady] ** 2 / squares[steady]).sum()
    return float(chdtrc(steady.sum(), statistic)) if steady.any() else 1.0


def _surprises(part: "Evidence") -> tuple[FloatArray, FloatArray]:
    """Return how far each row's reward and action are from what is usual there."""
    visits = part.visits
    reward = part.log.reward - (visits.rewards / visits.rows)[part.visit]
    reward[np.abs(reward) < 1e-9 * np.abs(part.observed_rewards).max()] = 0
    taken, rows = (totals(visits.situation, visits.rows * x, 0) for x in (visits.action, 1))
    return reward, (visits.action - ratio(taken, rows)[visits.situation])[part.visit]


def _past_surprises(part: "Evidence") -> FloatArray:
    later, size = np.flatnonzero(part.log.step), len(part.visits.rows)
    return np.array([totals(part.visit[later], x[later - 1], size) for x in _surprises(part)])


def _echoes(part: "Evidence", usual_past: FloatArray) -> tuple[FloatArray, ...]:
    """Return the sums of the products of surprises, their squares and their fourth powers."""
    cells, later, surprises = part.cells, np.flatnonzero(part.log.step), _surprises(part)
    actions = cells.action[later - 1] * cells.actions + cells.action[later]
    group = actions if cells.actions <= 4 else 0 * actions
    terms = np.array(
        [
            surprises[0][later] * (before[later - 1] - usual[part.visit[later]])
            for before, usual in zip(surprises, usual_past, strict=True)
        ]
    )
    # Each surprise is measured from a mean that includes it, which hides some of its variance.
    rows = part.visits.rows[part.visit[later]]
    squares = terms * terms * rows / np.maximum(rows - 1, 1)
    return tuple(
        np.array([totals(group, row, 16) for row in power])
        for power in (terms, squares, squares * squares)
    )


def logger_memory_p(evidence: "Evidence") -> float:
    """Return the p-value that the logger's action ignores the step before, given the observation."""
    tally = evidence.total_over_cells(_actions_by_past)
    (step, state, before, reward, action), counts = tally.keys, tally.counts
    by_step = independence_p(state, step, action, counts) < LEVEL
    return independence_p(combine(step * by_step, state), combine(before, reward), action, counts)


def _actions_by_past(part: "Evidence") -> Tally:
    cells, later = part.cells, np.flatnonzero(part.log.step)
    past = (cells.pair[later - 1], cells.reward_class[later - 1])
    return Tally.of((part.log.step[later], cells.state[later], *past, cells.action[later]))


def drift_p(evidence: "Evidence") -> float:
    """Return the p-value that the logger's actions ignore how far into the log an episode comes."""
    tally = evidence.total_over_cells(_actions_by_period)
    step, state, period, action = tally.keys
    return independence_p(combine(step, state), period, action, tally.counts)


def _actions_by_period(part: "Evidence") -> Tally:
    # Learners change fastest at first, so the early periods are short.
    edges = np.array([1, 4, 16, 32, 48]) / 64 * part.episodes
    period = np.searchsorted(edges, part.episode, side="right")
    return Tally.of((part.log.step, part.cells.state, period, part.cells.action))


def propensity_predicts_p(evidence: "Evidence") -> float:
    """Return the p-value that outcomes ignore the propensity, given step, state and action."""
    tally = evidence.total_over_cells(_outcomes_by_propensity)
    step, pair, level, reward, outcome = tally.keys
    return independence_p(combine(step, pair), level, combine(reward, outcome), tally.counts)


def _outcomes_by_propensity(part: "Evidence") -> Tally:
    log, cells = part.log, part.cells
    assert log.propensity is not None
    level = np.rint(-3 * np.log(np.clip(log.propensity, 1e-4, 1))).astype(np.int64)
    return Tally.of((log.step, cells.pair, level, cells.reward_class, cells.outcome))

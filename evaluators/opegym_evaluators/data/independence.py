"""A test of conditional independence that keeps its level on sparse logs."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from opegym_core.arrays import Array, FloatArray, IntArray, totals
from opegym_evaluators.data.count_table import combine


class Dependence(NamedTuple):
    p_value: float
    #: Pearson's X² beyond what chance gives, for each row of the log.
    size: float


def independence_p(table: IntArray, row: Array, column: Array, counts: FloatArray) -> float:
    return dependence(table, row, column, counts).p_value


def dependence(table: IntArray, row: Array, column: Array, counts: FloatArray) -> Dependence:
    """Return the test of whether `row` and `column` are independent within each `table`.

    Pearson's X² is summed over the tables and compared with its exact mean and variance given
    the margins (Haldane and Dawson). The textbook degrees of freedom fail when counts are small.
    """
    if not len(table):
        return Dependence(1.0, 0.0)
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
    p_value = matched_chi_square_p(max(pearson.sum(), 0), mean, variance)
    return Dependence(p_value, float((pearson.sum() - mean) / counts.sum()))


def agreement_p(table: IntArray, row: IntArray, column: IntArray, counts: FloatArray) -> float:
    """Return the p-value that `row` and `column` are equal as often as independence would have it.

    It has one degree of freedom however many values they take (Cohen, 1960).
    """
    if not len(table):
        return 1.0
    table = combine(table)
    value = combine(np.tile(table, 2), np.append(row, column)).reshape(2, -1)
    size = int(value.max()) + 1
    chance = totals(value[1], counts, size)[value[0]] / totals(table, counts, 0)[table]
    surplus = counts @ ((row == column) - chance)
    return float(chdtrc(1, surplus**2 / (counts @ (chance * (1 - chance)) + 1)))


def matched_chi_square_p(statistic: float, mean: float, variance: float) -> float:
    """Return the upper tail of the scaled χ² that has this mean and variance."""
    if variance < 1e-9:
        return 1.0
    return float(chdtrc(2 * mean**2 / variance, 2 * mean * statistic / variance))

"""Tests of a count table's rank, which is how many hidden states link its rows and columns."""

import numpy as np
from scipy.special import chdtrc

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, renumber, totals
from opegym_evaluators.sample.independence import matched_chi_square_p

_LEAST_MARGIN = 50


def beyond_rank(counts: FloatArray, rank: int) -> tuple[float, int]:
    """Return the χ² statistic for dependence beyond `rank`, and its degrees of freedom."""
    counts = counts[counts.sum(axis=1) > 0][:, counts.sum(axis=0) > 0]
    if min(counts.shape) <= rank:
        return 0.0, 0
    scaled = counts / np.sqrt(np.outer(counts.sum(axis=1), counts.sum(axis=0)))
    singular = np.linalg.svd(scaled, compute_uv=False)[rank:]
    freedom = (counts.shape[0] - rank) * (counts.shape[1] - rank)
    return float(counts.sum() * (singular @ singular)), freedom


def p_value(statistic: float, freedom: int) -> float:
    return float(chdtrc(freedom, statistic)) if freedom else 1.0


def count_tables(
    group: IntArray, row: IntArray, column: IntArray, counts: FloatArray
) -> list[FloatArray]:
    """Return a table for each group, without the rows and columns too rare for a χ² test."""
    tables = []
    for number in np.unique(group):
        (rows, down), (columns, across) = (renumber(key[group == number]) for key in (row, column))
        limits.check_table("The proxy's table", len(rows) * len(columns), "Try 'latent'.")
        cell, size = down * len(columns) + across, len(rows) * len(columns)
        table = totals(cell, counts[group == number], size).reshape(len(rows), -1)
        tables.append(
            table[table.sum(axis=1) >= _LEAST_MARGIN][:, table.sum(axis=0) >= _LEAST_MARGIN]
        )
    return tables


def rank_at_most_p(tables: list[FloatArray], rank: int) -> float:
    """Return the p-value that no table's rank exceeds `rank`.

    Above rank 1 a cell's variance no longer follows its margins, so the statistic's mean and
    variance are estimated, and matched to a scaled χ².
    """
    statistic = mean = variance = 0.0
    for table in tables:
        counts = table[table.sum(axis=1) > 0][:, table.sum(axis=0) > 0]
        if min(counts.shape) <= rank:
            continue
        margins = np.outer(counts.sum(axis=1), counts.sum(axis=0))
        left, singular, right = np.linalg.svd(counts / np.sqrt(margins), full_matrices=False)
        rows, columns = (np.eye(len(v)) - v[:, :rank] @ v[:, :rank].T for v in (left, right.T))
        noise = counts.sum() * counts / margins
        statistic += counts.sum() * (singular[rank:] @ singular[rank:])
        mean += rows.diagonal() @ noise @ columns.diagonal()
        variance += 2 * (noise * (rows**2 @ noise @ columns**2)).sum()
    return matched_chi_square_p(statistic, mean, variance)

"""Tests of a count table's rank, which is how many hidden states link its rows and columns."""

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, renumber, totals
from opegym_evaluators.data.independence import matched_chi_square_p

_LEAST_MARGIN = 50


def _trimmed(counts: FloatArray, least: int = 1) -> FloatArray:
    """Return the table without the rows and columns that have fewer than `least` counts."""
    return np.asarray(counts[counts.sum(axis=1) >= least][:, counts.sum(axis=0) >= least])


def beyond_rank(counts: FloatArray, rank: int) -> tuple[float, int]:
    """Return the χ² statistic for dependence beyond `rank`, and its degrees of freedom."""
    counts = _trimmed(counts)
    if min(counts.shape) <= rank:
        return 0.0, 0
    scaled = counts / np.sqrt(np.outer(counts.sum(axis=1), counts.sum(axis=0)))
    singular = np.linalg.svd(scaled, compute_uv=False)[rank:]
    freedom = (counts.shape[0] - rank) * (counts.shape[1] - rank)
    return float(counts.sum() * (singular @ singular)), freedom


def p_value(statistic: float, freedom: int) -> float:
    return matched_chi_square_p(statistic, freedom, 2 * freedom)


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
        tables.append(_trimmed(table, _LEAST_MARGIN))
    return tables


def rank_at_most_p(tables: list[FloatArray], rank: int) -> float:
    """Return the p-value that no table's rank exceeds `rank`.

    Above rank 1 a cell's variance no longer follows its margins, so the statistic's mean and
    variance are estimated, and matched to a scaled χ².
    """
    statistic = mean = variance = 0.0
    for table in tables:
        counts = _trimmed(table)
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

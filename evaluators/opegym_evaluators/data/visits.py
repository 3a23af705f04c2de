"""The one contingency table of a discrete log, and its margin by (step, state, action)."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, totals
from opegym_evaluators.data.count_table import CountTable, combine
from opegym_evaluators.data.dataset import Batch, Dataset, cached

#: The outcome of a row whose episode went on to a state that the log omits.
CUT = -2


class Folding(NamedTuple):
    number: int = 1
    seed: int = 0


ONE_FOLD = Folding()


class Counts(NamedTuple):
    """An entry for each combination of the first five fields that occurs, with sums over its rows."""

    fold: IntArray
    step: IntArray
    pair: IntArray
    outcome: IntArray
    arrived: BoolArray
    rows: FloatArray
    analysis_weight: FloatArray
    #: Σ weight and Σ weight · reward: for the sampling weights, and then for those over μ(a).
    weighted: tuple[FloatArray, ...]


@cached
def count_rows(data: Dataset, folds: Folding) -> Counts:
    """Return the counts from which every tabular model and counted propensity is made."""
    table = data.sum(_count, folds, data.summary.known_propensities == data.steps)
    fold, step, pair, outcome, arrived = table.keys
    rows, analysis_weight, *weighted = table.sums
    return Counts(fold, step, pair, outcome, arrived, rows, analysis_weight, tuple(weighted))


def _count(batch: Batch, folds: Folding, has_propensities: bool) -> CountTable:
    log, cells = batch.log, batch.cells
    outcome = cells.outcome.copy()
    outcome[cells.cut] = CUT
    arrived = np.ones(log.steps, dtype=bool) if log.pending is None else ~log.pending
    keys = (batch.clusters.folds(*folds)[log.episode], log.step, cells.pair, outcome, arrived)
    weights = [
        row_weights(batch, False),
        *[row_weights(batch, has_propensities)] * has_propensities,
    ]
    sums = (column for weight in weights for column in (weight, weight * log.reward))
    return CountTable.of(keys, batch.analysis_weights[log.episode], *sums)


def row_weights(batch: Batch, inverse: bool) -> FloatArray:
    """Return sampling weights. If `inverse`, rows also stand for a logger that acts uniformly."""
    log = batch.log
    sampling = batch.weights[log.episode] if batch.is_weighted else np.ones(log.steps)
    if not inverse:
        return sampling
    assert log.propensity is not None
    return np.asarray(sampling / (log.propensity * batch.numbering.actions))


class Visits:
    """An entry for each (step, state, action) that occurs. A situation is a (step, state)."""

    def __init__(self, counts: Counts, actions: int) -> None:
        keys = (counts.step, *np.divmod(counts.pair, actions))
        self.table = CountTable.of(keys, counts.rows, counts.analysis_weight)
        self.step, self.state, self.action = self.table.keys
        _, self.rows, self.analysis_weight = self.table.sums
        self.situation = combine(self.step, self.state)

    def in_situation(self, values: Array) -> FloatArray:
        """Return, for each entry, the sum of `values` over its situation."""
        return totals(self.situation, values, 0)[self.situation]


@cached
def count_visits(data: Dataset, folds: Folding = ONE_FOLD) -> Visits:
    """Return the visits. They are the same for any `folds`, whose counts they share."""
    return Visits(count_rows(data, folds), data.numbering.actions)


@cached
def entries(batch: Batch, visits: Visits) -> IntArray:
    """Return each row's entry."""
    return visits.table.find(batch.log.step, batch.cells.state, batch.cells.action)

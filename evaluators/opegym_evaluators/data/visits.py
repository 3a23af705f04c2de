"""How often each (step, state, action) occurs in a log with discrete observations and actions."""

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, totals
from opegym_evaluators.data.caching import cached
from opegym_evaluators.data.count_table import CountTable, combine
from opegym_evaluators.data.dataset import Batch


class Visits:
    """An entry for each (step, state, action) that occurs. A situation is a (step, state)."""

    def __init__(self, tally: CountTable) -> None:
        self.tally = tally
        self.step, self.state, self.action = tally.keys
        self.rows, self.member_rows, self.rewards = tally.sums
        self.situation = combine(self.step, self.state)

    def in_situation(self, values: Array) -> FloatArray:
        """Return, for each entry, the sum of `values` over its situation."""
        return totals(self.situation, values, 0)[self.situation]


@cached
def count_visits(data: Batch) -> Visits:
    return Visits(data.sum(_tally))


def _tally(part: Batch) -> CountTable:
    log, cells = part.log, part.cells
    return CountTable.of(
        (log.step, cells.state, cells.action), part.analysis_weights[log.episode], log.reward
    )


@cached
def entries(part: Batch, visits: Visits) -> IntArray:
    """Return each row's entry."""
    return visits.tally.find(part.log.step, part.cells.state, part.cells.action)


def is_shunned(visits: Array, target: Array) -> BoolArray:
    """Return where an action's absence is no accident: the target would have taken it often."""
    return np.asarray((visits >= 30) & (visits * target >= 5))

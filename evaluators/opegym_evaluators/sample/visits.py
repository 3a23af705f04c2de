"""How often each (step, state, action) occurs in a log with discrete observations and actions."""

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, totals
from opegym_evaluators.sample.caching import cached
from opegym_evaluators.sample.sample import Sample
from opegym_evaluators.sample.tally import Tally, combine


class Visits:
    """An entry for each (step, state, action) that occurs. A situation is a (step, state)."""

    def __init__(self, tally: Tally) -> None:
        self.tally = tally
        self.step, self.state, self.action = tally.keys
        self.rows, self.member_rows, self.rewards = tally.sums
        self.situation = combine(self.step, self.state)

    def in_situation(self, values: Array) -> FloatArray:
        """Return, for each entry, the sum of `values` over its situation."""
        return totals(self.situation, values, 0)[self.situation]


@cached
def count_visits(sample: Sample) -> Visits:
    return Visits(sample.sum_over_parts(_tally))


def _tally(part: Sample) -> Tally:
    log, cells = part.log, part.cells
    return Tally.of((log.step, cells.state, cells.action), part.members[log.episode], log.reward)


@cached
def entries(part: Sample, visits: Visits) -> IntArray:
    """Return each row's entry."""
    return visits.tally.find(part.log.step, part.cells.state, part.cells.action)


def is_shunned(visits: Array, target: Array) -> BoolArray:
    """Return where an action's absence is no accident: the target would have taken it often."""
    return np.asarray((visits >= 30) & (visits * target >= 5))

"""A log as sequences of symbols: (observation, action, reward class, ending).

Continuous rewards fall into fine bins that keep their mean and variance. EM then maximises a
lower bound that is all but the Gaussian likelihood, with one density a bin instead of one a row.
"""

from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, renumber, totals
from opegym_evaluators.sample import UNKNOWN, Cells, combine
from opegym_evaluators.sample.cells import few_values

_BINS = 40
CONTINUES, ENDS, UNSEEN = 0, 1, 2


@dataclass(frozen=True)
class Sequences:
    """Episodes end to end, and how many times each occurred."""

    symbol: IntArray
    lengths: IntArray
    weight: FloatArray


class Symbols:
    """Arrays named for a part hold that part of each symbol."""

    def __init__(self, cells: Cells) -> None:
        log = cells.log
        self.cells, self.observations, self.actions = cells, cells.states, cells.actions
        self.reward_values = few_values(log.reward)
        self.gaussian = self.reward_values is None
        self.scale = float(log.reward.std()) or 1.0
        edges = self.reward_values
        if edges is None:
            levels = np.linspace(0, 1, _BINS)
            edges = np.union1d(
                np.quantile(log.reward, levels), log.reward.min() + np.ptp(log.reward) * levels
            )
        reward_class = np.searchsorted(edges, log.reward)
        ending = np.where(cells.outcome == UNKNOWN, UNSEEN, cells.outcome == cells.states)
        self.of_row = combine(cells.pair, reward_class, ending)
        self.count = int(self.of_row.max()) + 1
        example = np.zeros(self.count, dtype=np.int64)
        example[self.of_row] = np.arange(log.steps)
        self.observation, self.action = cells.state[example], cells.action[example]
        self.reward_class, self.ending = reward_class[example], ending[example]
        sizes = np.bincount(self.of_row)
        self.reward_mean = totals(self.of_row, log.reward, self.count) / sizes
        self.reward_variance = (
            totals(self.of_row, (log.reward - self.reward_mean[self.of_row]) ** 2, self.count)
            / sizes
        )

    def sequences(self, episodes: IntArray) -> Sequences:
        """Return some episodes, with identical short ones merged."""
        log = self.cells.log
        lengths, first_rows = log.lengths[episodes], log.first_rows[episodes]
        weight = np.ones(len(episodes))
        if not self.gaussian and lengths.max() <= 32:
            prefix = np.zeros(len(episodes), dtype=np.int64)
            for step in range(lengths.max()):
                symbol = np.where(
                    step < lengths, self.of_row[first_rows + np.minimum(step, lengths - 1)] + 1, 0
                )
                prefix = renumber(prefix * (self.count + 1) + symbol)[1]
            _, kept, counts = np.unique(prefix, return_index=True, return_counts=True)
            order = np.argsort(counts, kind="stable")  # The kernel is faster on runs of one weight.
            episodes, weight = episodes[kept[order]], counts[order].astype(np.float64)
        return Sequences(self.of_row[log.rows_of(episodes)], log.lengths[episodes], weight)

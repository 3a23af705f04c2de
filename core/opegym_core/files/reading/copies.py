"""Counted rows: each episode of a table, as often as it occurred and in a random order.

Such a table is usually sorted, even by its outcome. Folds, blocks and shards all take neighbouring
or evenly spaced episodes for a random sample, so the copies are shuffled.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import IntArray
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.files.reading import counting, episodes, values
from opegym_core.files.reading.plan import Plan
from opegym_core.files.reading.table import Table

_STREAM = 1_668_247_669  # So that the order is unrelated to a fit's own folds.
_BYTES_FOR_A_NUMBER = 24  # With the copies that slicing makes.


class Counted(NamedTuple):
    """A table's episodes, and how often each occurred."""

    log: Log
    counts: IntArray

    @property
    def steps(self) -> int:
        return int(self.counts @ self.log.lengths)

    def share(self, part: int, parts: int) -> "Counted":
        """Return one of so many parts. Each copy falls in one at random, found by halving."""
        counts, low, high = self.counts, 0, parts
        while high - low > 1:
            middle, rng = (low + high) // 2, np.random.default_rng([_STREAM, low, high])
            first = rng.binomial(counts, (middle - low) / (high - low))
            counts, low, high = (
                (first, low, middle) if part < middle else (counts - first, middle, high)
            )
        return Counted(self.log, counts)

    def copies(self, part: int = 0, parts: int = 1) -> Log:
        """Return the single episodes of a part."""
        own, log = self.share(part, parts), self.log
        instead = "Open the file with scan_log, which repeats one part at a time."
        if own.steps > limits.COUNTED_STEPS:
            raise limits.too_many("counted steps", own.steps, limits.COUNTED_STEPS, instead)
        limits.check_fit("The single rows", own.steps * self.width * _BYTES_FOR_A_NUMBER, instead)
        each = np.repeat(np.arange(len(log)), own.counts)
        np.random.default_rng([_STREAM, part]).shuffle(each)
        return dataclasses.replace(log[each], source_row=None)

    @property
    def width(self) -> int:
        """About how many numbers a row amounts to."""
        return self.log.info.observation_space.width + len(self.log.info.columns)


def counts_of(table: Table, plan: Plan) -> IntArray:
    """Return each row's count, which its whole episode must share."""
    name, found = plan.names["count"], episodes.arrange(table, plan.rules)
    counts = values.floats(table, name)
    table.refuse(name, np.isnan(counts), "Every row needs a count.")
    table.refuse(
        name,
        ~np.isfinite(counts) | (counts < 0) | (counts != np.floor(counts)),
        "A count is a whole number, and not negative. Give a sampling weight as weight=.",
    )
    counting.by_episode(table, name, counts, found, "count")
    if not counts.any():
        raise OpegymError(f"Column {name!r} has the count 0 in every row, so nothing happened.")
    if counts.sum() > limits.SCANNED_COUNTS:
        instead = "Draw a sample of them."
        raise limits.too_many("counted steps", int(counts.sum()), limits.SCANNED_COUNTS, instead)
    return counts.astype(np.int64)

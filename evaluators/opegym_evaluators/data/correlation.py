"""The statistic behind the tests of conditional independence: sums of products of residuals.

What is given is taken out of both sides, so that a misfit on one side alone raises no alarm. This is
the generalised covariance measure of Shah and Peters (2020).
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_evaluators.data.count_table import combine, examples, indicator
from opegym_evaluators.data.levels import LEVEL

# Both regressions are a little off, which leaves correlations of up to about this size.
_NEGLIGIBLE_CORRELATION = 0.02


class Correlation(NamedTuple):
    """The p-value that a partial correlation is 0, and its size."""

    p_value: float = 1.0
    size: float = 0.0
    #: False if there were too few rows to take out what is given.
    ran: bool = True
    #: Its χ² for each degree of freedom, which ranks those whose p-values round to 0.
    strength: float = 0.0
    #: Which of the other side's columns it is with.
    column: int = 0
    #: For a window of the past, its nearest and farthest step back.
    lags: tuple[int, int | None] = (1, 1)
    #: What in that window: the "observation", "action" or "reward", if that is known.
    signal: str = ""

    @property
    def matters(self) -> bool:
        return self.p_value < LEVEL and self.size > _NEGLIGIBLE_CORRELATION


NOT_RUN = Correlation(ran=False)


def clearest(found: Iterable[Correlation]) -> Correlation:
    """Return the clearest correlation, with a p-value that allows for their number (Bonferroni)."""
    every = list(found)
    adjusted = [x._replace(p_value=min(1.0, x.p_value * len(every))) for x in every]
    return min(
        adjusted, key=lambda x: (not x.matters, x.p_value, -x.strength), default=Correlation()
    )


class Residuals:
    """Residuals by (row, column), to correlate with others.

    Rows of different `block`s are independent. A correlation is tested overall, and also within each
    `group` of rows, since its sign may differ among them.
    """

    def __init__(self, values: FloatArray, block: IntArray, group: IntArray | None = None) -> None:
        group = np.zeros_like(block) if group is None else group
        values, term = values[:, values.any(axis=0)], combine(group, block)
        places, groups = (term, np.arange(len(term) + 1)), int(group.max(initial=0)) + 1
        shape = (int(term.max(initial=0)) + 1, len(term))
        self._to_terms = [sparse.csc_array((column, *places), shape) for column in values.T]
        self._rows_to_groups = indicator(group, groups)
        self._terms_to_groups = indicator(group[examples(term)], groups)
        self._sizes, self._squares = np.bincount(group), self._rows_to_groups @ values**2

    def correlations(self, others: FloatArray, inflation: float = 1.0) -> list[Correlation]:
        """Return one for each pair of columns. `inflation` restores the variance that a fit took out."""
        other_squares, found = self._rows_to_groups @ others**2, list[Correlation]()
        for to_terms, squares in zip(self._to_terms, self._squares.T, strict=True):
            terms = to_terms @ others
            sums = self._terms_to_groups @ terms
            # A log that lacks the rare, large products would otherwise seem to have little noise.
            # Nor is a group quieter than the rest, since there a fit's own error would pass for a sign.
            noise = np.maximum(ratio(squares, self._sizes), squares.sum() / self._sizes.sum())
            if_independent = (noise * (squares > 0))[:, None] * other_squares
            variance = inflation * np.maximum(self._terms_to_groups @ terms**2, if_independent)
            varies, scale = (
                np.flatnonzero(variance.any(axis=0)).tolist(),
                squares.sum() * other_squares.sum(axis=0),
            )
            overall = sums.sum(axis=0) ** 2
            tests = [(1, ratio(overall, variance.sum(axis=0)), ratio(overall, scale))]
            if len(self._sizes) > 1:
                explained = ratio(sums**2 - variance, other_squares).sum(axis=0) / squares.sum()
                freedom = np.count_nonzero(variance, axis=0).clip(1)
                tests.append((freedom, ratio(sums**2, variance).sum(axis=0), explained.clip(0)))
            for freedom, statistic, share in tests:
                p_values, sizes = chdtrc(freedom, statistic).tolist(), np.sqrt(share).tolist()
                strengths = (statistic / freedom).tolist()
                found += (Correlation(p_values[i], sizes[i], True, strengths[i], i) for i in varies)
        return found

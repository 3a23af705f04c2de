"""The page's balance table: do the rows that stand for a target resemble the whole log?"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from opegym.reporting.observations import MOST_ROWS, shortened
from opegym_core.arrays import FloatArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Estimand
from opegym_evaluators.nuisance.features import observed_columns
from opegym_evaluators.nuisance.propensities import fit_propensities
from opegym_evaluators.results.formatting import short

_HEADINGS = ("column", "whole log", "before", "after", "gap before", "gap after")


class Balance(NamedTuple):
    """`rows` of text under a row of headings, and how many columns are `left_out`."""

    rows: list[tuple[str, ...]]
    left_out: int


class _Row(NamedTuple):
    """A column's `means` in the whole log, before weighting and after, and its standard deviation."""

    name: str
    means: FloatArray
    spread: float

    @property
    def gaps(self) -> FloatArray:
        return ratio(self.means[1:] - self.means[0], self.spread)


def balance(estimand: Estimand, unused: Collection[str]) -> Balance | None:
    """Return the table for the observation and these unused columns, if the log has weights."""
    data, log = estimand.data, estimand.log
    columns = {
        name: pd.Series(space.decode(values) if isinstance(space, spaces.Finite) else values)
        for name, (space, values) in observed_columns(log).items()
    }
    if log.extras is not None:
        names = (name for name in log.extras.column_names if name in unused)
        columns |= {f"{name} (not used)": log.extras[name].to_pandas() for name in names}
    if not columns or log.slot_propensity is not None:
        return None
    try:
        taken, chance = estimand.target.taken, fit_propensities(estimand).on_rows(data)
    except NotApplicableError:
        return None
    if not taken.any():
        return None
    weights = [data.weights[log.episode] * x for x in (1, taken, taken / chance)]
    found = [_row(name, column, weights) for name, column in columns.items()]
    found.sort(key=lambda row: -np.abs(row.gaps).max())
    rows = [
        (shortened(x.name), *map(short, x.means), *(f"{round(gap, 2) + 0.0:.2f}" for gap in x.gaps))
        for x in found[:MOST_ROWS]
    ]
    return Balance([_HEADINGS, *rows], len(found) - len(rows))


def _row(name: str, column: pd.Series, weights: Sequence[FloatArray]) -> _Row:
    """Return the means of a column of numbers, or the shares of its least balanced label."""
    if column.dtype.kind in "fiub":
        values = column.to_numpy(np.float64, na_value=np.nan)
        known, values = ~np.isnan(values), np.nan_to_num(values)
        means = np.array([ratio(weight @ values, weight @ known) for weight in weights])
        variance = ratio(weights[0] @ (known * (values - means[0]) ** 2), weights[0] @ known)
        return _Row(name, means, float(np.sqrt(variance)))
    codes, labels = pd.factorize(column, use_na_sentinel=False)
    shares = np.array([totals(codes, weight, 0) / weight.sum() for weight in weights])
    worst = int(np.abs(shares[1:] - shares[0]).max(axis=0).argmax())
    share = shares[0, worst]
    return _Row(
        f"{name} = {labels[worst]}", shares[:, worst], float(np.sqrt(share * abs(1 - share)))
    )

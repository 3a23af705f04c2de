"""The logger's probability of each logged action: recorded, counted or fitted."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Estimand, Visits, cached, count_visits, entries
from opegym_evaluators.data.visits import Folds
from opegym_evaluators.nuisance.densities import fitted_densities
from opegym_evaluators.nuisance.fitted_logger import fit_logger
from opegym_evaluators.nuisance.recorded import has_true_propensities

Source = Literal["recorded", "counted", "fitted"]


class Propensities(Protocol):
    def on_rows(self, batch: Batch) -> FloatArray: ...


@dataclass(frozen=True)
class Recorded:
    def on_rows(self, batch: Batch) -> FloatArray:
        assert batch.log.propensity is not None
        return batch.log.propensity


@dataclass(frozen=True, eq=False)
class Counted:
    """Each action's share of its (step, state), given a count for each entry of `visits`."""

    visits: Visits
    counts: FloatArray

    def on_rows(self, batch: Batch) -> FloatArray:
        shares = ratio(self.counts, self.visits.in_situation(self.counts))
        return np.where(self.counts > 0, shares, 1.0)[entries(batch, self.visits)]

    def influence_by_entry(self, data: Batch, downstream: FloatArray) -> FloatArray:
        """Return a row's influence through the counts, from all that each row's weight scales.

        Counting removes the noise of the logger's own draws, so without this intervals are too wide.
        """
        entry, visits = entries(data, self.visits), self.visits
        weight = data.analysis_weights[data.log.episode]
        counts, sums = (totals(entry, x, len(self.counts)) for x in (weight, downstream))
        usual = ratio(visits.in_situation(sums), visits.in_situation(counts))
        return (usual - ratio(sums, counts)) * (counts > 0)


def propensity_source(estimand: Estimand) -> Source:
    """Return where the propensities come from: by default the log, if its own are believable."""
    options, data = estimand.options, estimand.data
    if options.propensity == "recorded":
        if data.whole.summary.known_propensities < data.whole.steps:
            raise NotApplicableError(
                "The log lacks a propensity on some or all steps. Name their column with "
                "read_log(..., propensity=), or use propensity='estimated'."
            )
        return "recorded"
    if options.propensity_model is not None:
        return "fitted"
    if options.propensity is None and has_true_propensities(data):
        return "recorded"
    return estimated_source(data)


def estimated_source(data: Batch) -> Source:
    return "counted" if data.discrete and not _too_thin_to_count(data) else "fitted"


def _too_thin_to_count(data: Batch) -> bool:
    """Return whether a classifier should pool observations that have parts in common."""
    return data.sparse and isinstance(data.info.observation_space, spaces.Product)


@cached
def fit_propensities(estimand: Estimand, source: Source | None = None) -> Propensities:
    if not estimand.data.whole.summary.finished:
        raise NotApplicableError(
            "No episode in the log has finished, so there is no whole return to weigh. Mark "
            "endings as terminated or truncated, declare horizon=, or use the method 'model'."
        )
    data, options = estimand.data, estimand.options
    source = source or propensity_source(estimand)
    if source == "counted":
        visits = count_visits(data.whole, Folds(options.folds, options.seed))
        return Counted(visits, visits.analysis_weight)
    if source == "recorded":
        return Recorded()
    if data.info.action_space.counts is None:
        return fitted_densities(data, options)
    return fit_logger(data, options)

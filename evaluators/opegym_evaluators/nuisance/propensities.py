"""The logger's probability of each logged action: recorded, counted or fitted."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, ratio
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Estimand, Visits, cached, count_visits, entries
from opegym_evaluators.nuisance.densities import fitted_densities
from opegym_evaluators.nuisance.fitted_logger import fitted_probabilities
from opegym_evaluators.nuisance.recorded import has_true_propensities
from opegym_evaluators.nuisance.sampled_logger import Classifiers, fit_classifiers

Source = Literal["recorded", "counted", "fitted"]
_NEVER, _NEVER_OF_UNIFORM = 0.01, 0.1


class Propensities(Protocol):
    def on_rows(self, part: Batch) -> FloatArray: ...


class Recorded:
    def on_rows(self, part: Batch) -> FloatArray:
        assert part.log.propensity is not None
        return part.log.propensity


@dataclass(frozen=True, eq=False)
class Counted:
    """Each action's share of its (step, state), given a count for each entry of `visits`."""

    visits: Visits
    counts: FloatArray

    def on_rows(self, part: Batch) -> FloatArray:
        shares = ratio(self.counts, self.visits.in_situation(self.counts))
        return np.where(self.counts > 0, shares, 1.0)[entries(part, self.visits)]

    def influence(self, data: Batch, downstream: FloatArray) -> FloatArray:
        """Return an estimate's influence through the counts, from the terms that each one scales.

        Counting removes the noise of the logger's own draws, so without this intervals are too wide.
        """
        usual = ratio(self.visits.in_situation(downstream), self.visits.in_situation(self.counts))
        by_entry = usual - ratio(downstream, self.counts)
        return data.sum(_sum_over_members, self.visits, by_entry)


def _sum_over_members(part: Batch, visits: Visits, by_entry: FloatArray) -> FloatArray:
    by_episode = np.add.reduceat(by_entry[entries(part, visits)], part.log.first_rows)
    return part.clusters.sums(by_episode * part.analysis_weights)


@dataclass(frozen=True, eq=False)
class Fitted:
    """A classifier's probability of every action on each row."""

    probabilities: FloatArray

    @property
    def never(self) -> float:
        """A probability below this stands for an action that the logger avoids."""
        return min(_NEVER, _NEVER_OF_UNIFORM / self.probabilities.shape[1])

    @property
    def avoided(self) -> BoolArray:
        return self.probabilities < self.never

    def on_rows(self, part: Batch) -> FloatArray:
        action = spaces.to_index(part.info.action_space, part.log.action)
        return self.probabilities[np.arange(len(action)), action]


@dataclass(frozen=True, eq=False)
class Forecast:
    """On shards: classifiers that were fitted on an excerpt, and forecast for one part at a time."""

    classifiers: Classifiers

    def on_rows(self, part: Batch) -> FloatArray:
        return in_part(part, self).on_rows(part)


@cached
def in_part(part: Batch, propensities: Propensities) -> Propensities:
    """Return a `Forecast` as the `Fitted` probabilities on a part's rows, and others as they are."""
    if isinstance(propensities, Forecast):
        return Fitted(propensities.classifiers.probabilities(part))
    return propensities


def propensity_source(estimand: Estimand) -> Source:
    """By default, recorded propensities are used if the log has believable ones."""
    options, data = estimand.options, estimand.data
    if options.propensity == "recorded":
        if data.summary.known_propensities < data.steps:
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
    """A classifier can pool observations that have parts in common."""
    return data.sparse and isinstance(data.info.observation_space, spaces.Product)


@cached
def fit_propensities(estimand: Estimand, source: Source | None = None) -> Propensities:
    if not estimand.data.summary.finished:
        raise NotApplicableError(
            "No episode in the log has finished, so there is no whole return to weigh. Mark "
            "endings as terminated or truncated, declare horizon=, or use the method 'model'."
        )
    source = source or propensity_source(estimand)
    if source == "counted":
        visits = count_visits(estimand.data)
        return Counted(visits, visits.member_rows)
    if source == "fitted" and estimand.data.info.action_space.counts is None:
        return fitted_densities(estimand.data, estimand.options)
    if source == "fitted" and not estimand.data.in_memory:
        options = estimand.options
        model, folds, seed = options.propensity_model, options.folds, options.seed
        return Forecast(fit_classifiers(estimand.data, model, folds, seed))
    if source == "fitted":
        return Fitted(fitted_probabilities(estimand.data, estimand.options))
    return Recorded()

"""The target's value in the fitted hidden-state model, and how far the log leaves it open."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.data import Estimand, cached, indicator
from opegym_evaluators.nuisance.latent.fit import LatentFit, fit_latent
from opegym_evaluators.nuisance.latent.tables import Tables
from opegym_evaluators.nuisance.latent.targets import (
    AveragedTarget,
    Outcome,
    Rollouts,
    exact_outcome,
)

#: Values a target in some tables. One known only on rows is averaged with these episodes' weights.
Valuer = Callable[[Tables, FloatArray], Outcome]


class LatentValue:
    def __init__(self, estimand: Estimand) -> None:
        self.fit = latent_fit_for(estimand)
        self._models, self._equal = self.fit.models, np.ones(len(estimand.log))
        self.averaged_target: AveragedTarget | None = None
        self._outcome = self._valuer(estimand)
        self.value, by_site, self.simulation_variance = self._outcome(
            self._models.best, self._equal
        )
        place, visits = self._models.layout.place_of_site, self._models.visits
        by_place = indicator(place, len(visits)) @ by_site.reshape(len(place), -1)
        #: By (place, state, action), over all steps.
        self.occupancy: FloatArray = by_place.reshape(visits.shape)

    def _valuer(self, estimand: Estimand) -> Valuer:
        steps, best = self.fit.steps, self._models.best
        if not estimand.target.policy.has_memory:
            if estimand.has_tables:
                return lambda tables, _: exact_outcome(estimand, tables, estimand.target.tables.at)
            self.averaged_target = target = AveragedTarget(estimand, steps)
            return lambda tables, weights: exact_outcome(estimand, tables, target.tables(weights))
        if estimand.has_tables and isinstance(best.emissions, np.ndarray):
            with suppress(NotApplicableError):  # Its memory takes too many values for a table.
                estimand.target.tables.at(estimand.returns.steps - 1)
                return lambda tables, _: exact_outcome(estimand, tables, estimand.target.tables.at)
        rollouts = Rollouts(estimand, steps, best)
        return lambda tables, _: rollouts.outcome(tables)

    @cached_property
    def _changes(self) -> FloatArray:
        refits = zip(self._models.refits, self._models.refit_weights.T, strict=True)
        values = np.array([self._outcome(tables, weights).value for tables, weights in refits])
        return np.asarray(values - self.value)

    @property
    def influence(self) -> FloatArray:
        return self._models.influence(self._changes)

    @property
    def bias(self) -> float:
        return self._models.bias(self._changes)

    @cached_property
    def rivals(self) -> FloatArray:
        """The values in the best fit and in those that the log cannot tell from it."""
        others = [self._outcome(tables, self._equal).value for tables in self._models.rivals]
        return np.array([self.value, *others])


def latent_fit_for(estimand: Estimand) -> LatentFit:
    options = estimand.options
    if options.fit is None:
        return fit_latent(estimand.data, options.hidden_states, options.seed)
    if not isinstance(options.fit, LatentFit) or options.fit.given is not estimand.data.given:
        raise OpegymError(
            "fit must be the result of fit_latent on this same Log object. "
            "One from fit_simulator is for the method 'simulator'."
        )
    return options.fit


@cached
def latent_value(estimand: Estimand) -> LatentValue:
    return LatentValue(estimand)

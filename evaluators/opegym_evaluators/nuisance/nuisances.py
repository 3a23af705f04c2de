"""The fitted models that an estimator may ask for, on any batch's rows."""

from functools import cached_property
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, ratio
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Estimand, cached, count_visits, entries
from opegym_evaluators.data.estimand import Query
from opegym_evaluators.data.kernel import Kernel
from opegym_evaluators.data.visits import Folds, Visits
from opegym_evaluators.nuisance.censoring import Censoring, fit_censoring
from opegym_evaluators.nuisance.propensities import Propensities, fit_propensities
from opegym_evaluators.nuisance.q_functions import QFunction, fit_q_function
from opegym_evaluators.nuisance.rollout import roll_out
from opegym_evaluators.nuisance.weights import log_importance, plain_weights, step_ratios


class Nuisances:
    """The target, and the models of the logger, of drop-out and of Q, as an `Estimator` gets them.

    Each method takes a `Batch` and returns a number for each of its rows. A model is fitted when it
    is first needed, and is shared by all the methods and targets of a call. No row is predicted by
    a regression that learned from its own unit.

    Attributes
    ----------
    gamma : float
        The discount.
    """

    def __init__(self, estimand: Estimand) -> None:
        self.estimand, self.gamma, self._query = estimand, estimand.gamma, estimand.query

    def __getstate__(self) -> dict[str, Any]:
        """Return the fitted models without the rows, which is all that a remote worker needs."""
        return {name: value for name, value in vars(self).items() if name != "estimand"}

    def target(self, batch: Batch) -> FloatArray:
        """Return the target's probability, or density, of each logged action."""
        return self._on(batch).target.taken

    def propensity(self, batch: Batch) -> FloatArray:
        """Return the logger's probability, or density, of each logged action."""
        return self.propensities.on_rows(batch)

    def observed(self, batch: Batch) -> FloatArray:
        """Return 0 where a reward is pending or the episode dropped out, and elsewhere 1 / chance."""
        return np.ones(batch.steps) if self.censoring is None else self.censoring.weights(batch)

    def ratio(self, batch: Batch) -> FloatArray:
        """Return each step's own ratio: `target` / `propensity` · `observed`."""
        return step_ratios(self._on(batch), self.propensities, self.censoring)

    def cumulative_ratio(self, batch: Batch) -> FloatArray:
        """Return the product of an episode's ratios up to and including each step."""
        return plain_weights(log_importance(self._on(batch), self.propensities, self.censoring))

    def marginal_ratio(self, batch: Batch) -> FloatArray:
        """Return how much more often the target than the log has each (step, observation, action).

        It comes from the counted model, so it needs discrete observations that are the whole state.
        """
        visits, ratios = self._marginal_ratios
        return ratios[entries(batch, visits)]

    def q_and_v(self, batch: Batch) -> tuple[FloatArray, FloatArray]:
        """Return Q(o, a) of each logged action, and V(o), its mean over the target's actions."""
        return self.q_function.on_rows(self._on(batch))

    def with_kernel(self, kernel: Kernel) -> "Nuisances":
        """Return the same models, with the target's fixed dose spread by another kernel."""
        estimand = self.estimand
        other = Nuisances(Estimand(estimand.data, estimand.policy, estimand.options, kernel))
        vars(other).update(vars(self) | vars(other))
        return other

    @cached_property
    def propensities(self) -> Propensities:
        return fit_propensities(self.estimand)

    @cached_property
    def censoring(self) -> Censoring | None:
        data = self.estimand.data
        return fit_censoring(data, self.estimand.options) if data.is_censored else None

    @cached_property
    def q_function(self) -> QFunction:
        return fit_q_function(self.estimand)

    @cached_property
    def _marginal_ratios(self) -> tuple[Visits, FloatArray]:
        estimand, data = self.estimand, self.estimand.data.whole
        if not estimand.has_tables or estimand.target.policy.has_memory or data.is_censored:
            raise NotApplicableError(
                "Marginal ratios need discrete observations, a target without memory, and no "
                "drop-out or pending rewards. Cumulative ratios need none of these."
            )
        visits = count_visits(data, Folds(estimand.options.folds, estimand.options.seed))
        occupancy = np.zeros(len(visits.step))
        for step, stage in enumerate(roll_out(estimand, False).stages):
            now = visits.step == step
            discounted = stage.occupancy[0, visits.state[now], visits.action[now]]
            occupancy[now] = ratio(discounted, self.gamma**step)
        return visits, ratio(occupancy * data.analysed_episodes, visits.analysis_weight)

    def _on(self, batch: Batch) -> Estimand:
        if "estimand" in vars(self) and batch is self.estimand.data:
            return self.estimand
        return _estimand_on(batch, self._query)


@cached
def _estimand_on(batch: Batch, query: Query) -> Estimand:
    return query.on(batch)

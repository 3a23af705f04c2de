"""`drl`: the one formula under marginal ratios, which a linear basis gives for features."""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Dataset, Estimand, mean_and_influence
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.estimators.model import Model
from opegym_evaluators.nuisance.linear.pooling import fit_linear
from opegym_evaluators.nuisance.linear.q import LARGEST
from opegym_evaluators.premises.regressor import (
    check_basis,
    check_pooling,
    check_ratios,
    effective_steps,
)
from opegym_evaluators.premises.td_errors import check_logger, check_state, check_target_choices
from opegym_evaluators.results import ESTIMATOR, BiasBound, Finding, Score


class DoubleRL(Estimator):
    """The mean of V_0(s_0), plus Σ_t γ^t w_t(s, a) (r + γ V_{t+1}(s′) − Q_t(s, a)) over the rows.

    w_t is how much more often the target is at (s, a) on step t than the log's rows are. The value is
    right if either w or Q is (Kallus and Uehara, 2020 and 2022). Both are cross-fitted.
    """

    name, options = "drl", ("pool", "folds", "dropout_model")
    doubly_robust = on_subsample = allows_for_drop_out = tests_its_state = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        require_no_memory(estimand, self.name)
        batch, fit = estimand.data, fit_linear(estimand)
        starts, corrections = batch.weights * fit.first_values, fit.terms.correction
        value, influence = _mean(batch, starts + batch.discounted_sums(corrections, 1))
        plug_in = _mean(batch, starts)[0]
        # What is left of both fits' errors is no larger than the first's, which the correction shows.
        left = abs(value - plug_in)
        diagnostics = {
            "pooled": fit.q.layout.pooled,
            "effective_steps": effective_steps(fit),
            "plug_in_value": plug_in,
        }
        bias = {ESTIMATOR: BiasBound(left, left)}
        return Score(value, influence, fit.q.unseen_variance, bias, diagnostics=diagnostics)

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        estimand = nuisances.estimand
        yield from check_basis(estimand)
        yield check_state(estimand)
        yield from check_logger(estimand)
        yield check_target_choices(estimand)
        yield from check_pooling(estimand)
        yield from check_ratios(estimand, score)

    def specialised(self, estimand: Estimand) -> Estimator:
        return Model(self.name) if estimand.has_tables else self


def require_no_memory(estimand: Estimand, method: str) -> None:
    """Raise for a target with a memory, whose Q is no function of the log's state."""
    if estimand.target.policy.has_memory:
        raise NotApplicableError(
            f"{method!r} needs a target without memory. Use 'wdr' or 'simulator'."
        )


def _mean(batch: Batch, weighted: FloatArray) -> tuple[float, FloatArray]:
    """Return the mean over all episodes, since the rows of an unfinished one count too."""
    sums = batch.clusters.sums(np.clip(weighted, -LARGEST, LARGEST))
    return mean_and_influence(sums, batch.clusters.sums(batch.weights))


DRL = DoubleRL()

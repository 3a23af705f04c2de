"""`pseudo-inverse`: a slate's value from a propensity for each slot."""

from collections.abc import Iterator

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_evaluators.data import Dataset, mean_and_influence
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.features import standardised
from opegym_evaluators.nuisance.outcomes import linear_model
from opegym_evaluators.nuisance.slates import slate_weights
from opegym_evaluators.premises.slates import covered_slots, separate_slots, true_slot_propensities
from opegym_evaluators.results import ESTIMATOR, Finding, Score, towards


class PseudoInverse(Estimator):
    """The mean of V(o) + w · (r − Q(o, s)), where w = E_π[1_s]ᵀ Γ⁺ 1_s and Q is additive.

    1_s indicates the item in each slot, and Γ = E_μ[1_s 1_sᵀ]. If the logger fills its slots
    independently, w = 1 + Σ_k (π_k / μ_k − 1). It is unbiased if the reward adds up over the slots
    (Swaminathan and others, 2017).

    A chance of a click levels off as good items join. So the interval reaches the estimate whose Q
    is a parabola in the additive one.
    """

    name, options = "pseudo-inverse", ("folds", "dropout_model")
    allows_for_confounding = allows_for_drop_out = on_subsample = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        batch, options, found = estimand.data, estimand.options, slate_weights(estimand)
        model, weight = (
            linear_model(batch, options.folds, options.seed),
            fit_weights(batch, options),
        )
        row, slate, chance = found.choices
        logged, wanted, reward = model.held_out, model.predict(row, slate), batch.log.reward

        def doubly_robust(q_logged: FloatArray, q_wanted: FloatArray) -> tuple[float, FloatArray]:
            direct = batch.weights * totals(row, chance * q_wanted, len(reward))
            scores = direct + weight * found.weight * (reward - q_logged)
            return mean_and_influence(
                batch.clusters.sums(scores), batch.clusters.sums(batch.weights)
            )

        value, influence = doubly_robust(logged, wanted)
        powers, powers_wanted = (np.vander(standardised(q, logged), 3) for q in (logged, wanted))
        scale = np.sqrt(weight)
        curve = np.linalg.lstsq(powers * scale[:, None], reward * scale, rcond=None)[0]
        curved_value = doubly_robust(powers @ curve, powers_wanted @ curve)[0]
        return Score(value, influence, bias_bounds={ESTIMATOR: towards(curved_value - value)})

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        yield from true_slot_propensities(nuisances.estimand, score)
        yield from covered_slots(nuisances.estimand, score)
        yield from separate_slots(nuisances.estimand, score)

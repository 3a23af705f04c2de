"""`pseudo-inverse`: a slate's value from a propensity for each slot."""

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_core.data.declarations import DECLARATIONS
from opegym_evaluators.data import Estimand, mean_and_influence
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.features import standardised
from opegym_evaluators.nuisance.outcomes import linear_model
from opegym_evaluators.nuisance.slates import slate_weights
from opegym_evaluators.premises.slates import covered_slots, separate_slots, true_slot_propensities
from opegym_evaluators.results import Score, towards


def estimate_pseudo_inverse(estimand: Estimand) -> Score:
    """Return the mean of V(o) + w · (r − Q(o, s)), where w = E_π[1_s]ᵀ Γ⁺ 1_s and Q is additive.

    1_s indicates the item in each slot, and Γ = E_μ[1_s 1_sᵀ]. If the logger fills its slots
    independently, w = 1 + Σ_k (π_k / μ_k − 1). It is unbiased if the reward adds up over the slots
    (Swaminathan and others, 2017).

    A chance of a click levels off as good items join. So the interval reaches the estimate whose Q
    is a parabola in the additive one.
    """
    data, options, found = estimand.data, estimand.options, slate_weights(estimand)
    model, weight = linear_model(data, options.folds, options.seed), fit_weights(data, options)
    row, slate, chance = found.choices
    logged, wanted, reward = model.held_out, model.predict(row, slate), data.log.reward

    def doubly_robust(q_logged: FloatArray, q_wanted: FloatArray) -> tuple[float, FloatArray]:
        direct = data.weights * totals(row, chance * q_wanted, len(reward))
        scores = direct + weight * found.weight * (reward - q_logged)
        return mean_and_influence(data.clusters.sums(scores), data.clusters.sums(data.weights))

    value, influence = doubly_robust(logged, wanted)
    powers, powers_wanted = (np.vander(standardised(q, logged), 3) for q in (logged, wanted))
    scale = np.sqrt(weight)
    curve = np.linalg.lstsq(powers * scale[:, None], reward * scale, rcond=None)[0]
    curved_value = doubly_robust(powers @ curve, powers_wanted @ curve)[0]
    return Score(value, influence, bias_bound=towards(curved_value - value))


PSEUDO_INVERSE = Method(
    "pseudo-inverse",
    estimate_pseudo_inverse,
    (true_slot_propensities, covered_slots, separate_slots),
    options=("folds",),
    honours=DECLARATIONS,
    allows_for_drop_out=True,
    needs="One-step slates with a propensity for each slot, and a reward that adds up over the slots",
    under_confounding="Yes",
)

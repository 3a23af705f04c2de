"""`pseudo-inverse`: a slate's value from a propensity for each slot."""

from opegym_core.data.declarations import DECLARATIONS
from opegym_evaluators.checks.slates import covered_slots, separate_slots, true_slot_propensities
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.fits.censoring import fit_weights
from opegym_evaluators.fits.outcomes import expected, linear_model
from opegym_evaluators.fits.slates import slate_weights
from opegym_evaluators.results import Score
from opegym_evaluators.sample import Question, mean_and_influence


def estimate_pseudo_inverse(question: Question) -> Score:
    """Return the mean of V(o) + w · (r − Q(o, s)), where w = E_π[1_s]ᵀ Γ⁺ 1_s and Q is additive.

    1_s indicates the item in each slot, and Γ = E_μ[1_s 1_sᵀ]. If the logger fills its slots
    independently, w = 1 + Σ_k (π_k / μ_k − 1). It is unbiased if the reward adds up over the slots
    (Swaminathan and others, 2017).
    """
    sample, options, found = question.sample, question.options, slate_weights(question)
    model = linear_model(sample, options.folds, options.seed)
    correction = fit_weights(sample, options) * found.weight * (sample.log.reward - model.held_out)
    scores = sample.weights * expected(model, found.choices) + correction
    return Score(
        *mean_and_influence(sample.units.terms(scores), sample.units.terms(sample.weights))
    )


PSEUDO_INVERSE = Method(
    "pseudo-inverse",
    estimate_pseudo_inverse,
    (true_slot_propensities, covered_slots, separate_slots),
    options=("folds",),
    honours=DECLARATIONS,
    allows_for_drop_out=True,
)

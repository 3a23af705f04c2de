"""`latent`: the target's exact value in the fitted hidden-state model, with its logger discarded."""

import numpy as np

from opegym_evaluators.checks.latent import few_hidden_states
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.fits.latent.value import latent_value
from opegym_evaluators.results import Score
from opegym_evaluators.sample import Question


def estimate_latent(question: Question) -> Score:
    """Return Σ_t γ^t Σ_{s,a} d_t(s, a) r̂(s, a) over the hidden states s of the likeliest model.

    EM fits the model (Baum and others, 1970). By the delta method the variance is
    gᵀ(Σ sᵢsᵢᵀ + Λ)⁻¹g, with sᵢ an episode's score, g the value's gradient and Λ a weak prior.
    """
    found = latent_value(question)
    fit, posterior = found.fit, found.fit.posterior
    by_episode = np.concatenate(
        [posterior.scores(block) @ found.direction for block in posterior.blocks()]
    )
    return Score(
        found.value,
        question.sample.units.terms(by_episode),
        extra_variance=float(posterior.prior @ found.direction**2),
        diagnostics={
            "hidden_states": fit.hidden_states,
            "logger_reads": fit.family.logger_reads,
            "fit_p": fit.fit_p,
        },
    )


LATENT = Method("latent", estimate_latent, (few_hidden_states,), options=("hidden_states", "fit"))

"""`latent`: the target's value in the fitted hidden-state model, with its logger discarded."""

from opegym_evaluators.data import Estimand
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.nuisance.latent.value import latent_value
from opegym_evaluators.premises.latent import (
    few_hidden_states,
    identified_value,
    target_of_the_observation,
    visited_states,
)
from opegym_evaluators.results import BiasBound, Pairing, Score, towards


def estimate_latent(estimand: Estimand) -> Score:
    """Return Σ_t γ^t Σ_{s,a} d_t(s, a) r̂(s, a) over the hidden states s of the likeliest model.

    EM fits the model (Baum and others, 1970). The influence terms come from refits on reweighted
    episodes, which also show the fit's bias. The interval allows for that.
    """
    found = latent_value(estimand)
    if estimand.data.resampled_from is not None:  # The bootstrap needs only the value.
        return Score(found.value)
    fit, bias = found.fit, found.fit.models.bias(found.changes)
    return Score(
        found.value,
        fit.models.influence(found.changes),
        extra_variance=found.simulation_variance,
        bias_bound=towards(-bias),
        bias=bias,
        diagnostics={
            "hidden_states": fit.hidden_states,
            "logger_sees_state": fit.structure.logger_sees_state,
            "logger_reads": fit.logger_reads,
            "fit_p": fit.fit_p,
        },
    )


def pair_in_fit(a: Estimand, b: Estimand, apart: Pairing) -> Pairing:
    """Only one of the models that fit equally well is true, and it is the same for both targets."""
    gaps = latent_value(a).near_optimal - latent_value(b).near_optimal
    rivals = BiasBound(float(gaps[0] - gaps.min()), float(gaps.max() - gaps[0]))
    return apart._replace(bias_bounds={**apart.bias_bounds, "ambiguous-fit": rivals})


LATENT = Method(
    "latent",
    estimate_latent,
    (few_hidden_states, identified_value, visited_states, target_of_the_observation),
    options=("hidden_states", "fit"),
    pair=pair_in_fit,
    honours=("unit", "weight", "pending"),
    needs="A few hidden states with constant dynamics, and three or more steps",
    under_confounding="Yes",
)

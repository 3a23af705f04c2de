"""`latent`: the target's value in the fitted hidden-state model, with its logger discarded."""

from collections.abc import Iterator

import numpy as np

from opegym_evaluators.data import Dataset, combine
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.nuisance.latent.value import latent_value
from opegym_evaluators.premises.latent import (
    few_hidden_states,
    identified_value,
    ignorable_losses,
    target_of_the_observation,
)
from opegym_evaluators.premises.visits import visited_hidden_states
from opegym_evaluators.results import ESTIMATOR, Finding, Score


class Latent(Estimator):
    """Σ_t γ^t Σ_{s,a} d_t(s, a) r̂(s, a) over the hidden states s of the likeliest model.

    EM fits the model (Baum and others, 1970). The influence terms come from refits on reweighted
    episodes, which also show the fit's bias. The interval allows for that.
    """

    name, options = "latent", ("hidden_states", "fit")
    allows_for_confounding = allows_for_drop_out = on_subsample = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        found = latent_value(estimand)
        if estimand.data.resampled_from is not None:  # The bootstrap needs only the value.
            return Score(found.value)
        fit, bias = found.fit, found.fit.models.bias(found.changes)
        return Score(
            found.value,
            fit.models.influence(found.changes),
            extra_variance=found.simulation_variance,
            # Only one of the near-optimal fits is true, and it is the same for every target.
            shifts={
                ESTIMATOR: np.array([-bias]),
                "ambiguous-fit": found.near_optimal - found.value,
            },
            diagnostics={
                "hidden_states": fit.hidden_states,
                "logger_sees_state": fit.structure.logger_sees_state,
                "logger_reads": fit.logger_reads,
                "fit_p": fit.fit_p,
            },
        )

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        estimand, found = nuisances.estimand, latent_value(nuisances.estimand)
        steps = found.fit.steps
        yield from few_hidden_states(estimand)
        yield from identified_value(estimand, score)
        yield from visited_hidden_states(estimand, found.occupancy, found.fit.models.visits)
        yield from target_of_the_observation(estimand)
        cell = combine(steps.observation, steps.columns["action"])
        yield from ignorable_losses(estimand.data, cell, steps.columns["reward"])

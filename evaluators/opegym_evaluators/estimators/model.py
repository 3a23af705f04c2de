"""`model`, `weighted-model` and `adaptive`: the target's exact value in the counted model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Dataset, Estimand
from opegym_evaluators.estimators.base import Estimator, Nuisances, require_plain_episodes
from opegym_evaluators.estimators.stabilised import Stabilised
from opegym_evaluators.inference.drift import drift_bias_bound
from opegym_evaluators.nuisance.counted import homogeneity_p
from opegym_evaluators.nuisance.model_errors import first_order_errors
from opegym_evaluators.nuisance.rollout import roll_out
from opegym_evaluators.premises.adjustment import check_recorded
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.premises.visits import visited_cells
from opegym_evaluators.results import Finding, Score

_MARKOV = frozenset({Premise.OBSERVED_STATE, Premise.CONSTANT_DYNAMICS})
_HEURISTIC = (
    "A learner biases each cell by about a standard error. This is no guarantee; 'certified' is."
)


class Model(Estimator):
    """Σ_t γ^t Σ_{s,a} d_t(s, a) r̂(s, a), where d_t is the target's occupancy under P̂.

    P̂ and r̂ are the counted transitions and mean rewards: by step, as in Yin and Wang (2020), or
    pooled over the steps. It is the one formula under marginal ratios, whose residuals sum to 0.
    """

    premises = _MARKOV | {Premise.NO_CONFOUNDING, Premise.FIXED_LOGGER}
    options = ("pool", "unvisited")
    weighted = False

    def __init__(self, name: str) -> None:
        self.name = name

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        rollout = roll_out(estimand, self.weighted)
        errors = first_order_errors(estimand, rollout)
        diagnostics = {"unvisited_mass": rollout.unvisited_mass}
        if data.discrete and data.longest > 1:
            homogeneity = homogeneity_p(estimand.data)
            diagnostics |= {"pooled": rollout.model.pooled, "homogeneity_p": homogeneity}
        return Score(
            rollout.value,
            errors.influence,
            float(errors.unseen_variance.sum()),
            diagnostics=diagnostics,
            pseudo_terms=np.sqrt(errors.unseen_variance),
        )

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        return visited_cells(nuisances.estimand, score, self.weighted)


class WeightedModel(Model):
    """`Model`, with each row counted for 1 / μ(a_t), its inverse propensity.

    Within a cell, that undoes whatever else the logger saw at that step, so the model is right
    even with a confounder that has no memory (Kallus and Zhou, 2020).
    """

    premises = _MARKOV
    weighted = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        if data.summary.known_propensities < data.steps:
            raise NotApplicableError(
                f"'{self.name}' needs a propensity on every step. Use 'model'."
            )
        return super().estimate(data, nuisances)

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        yield check_recorded(data.subsample)
        yield from super().check(data, nuisances, score)


class Adaptive(Model):
    """`Model`, with a bias bound of Σ_c exposure_c · standard error_c on each side.

    A cell's exposure grows with how unevenly its visits fall through the log. The estimator is that
    of Madhow, Qiao, Yin and Wang, and the bound is our own heuristic: see docs/adaptive.md.
    """

    premises = _MARKOV | {Premise.NO_CONFOUNDING}
    allows_learned_target = True

    def specialised(self, estimand: Estimand) -> Estimator:
        has_features = estimand.data.longest == 1 and not estimand.has_tables
        return Stabilised(self.name) if has_features else self

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        require_plain_episodes(data, f"The method '{self.name}'")
        score, estimand = super().estimate(data, nuisances), nuisances.estimand
        bound = drift_bias_bound(estimand, roll_out(estimand, False))
        diagnostics = {**score.diagnostics, "drift_allowance": max(bound)}
        score = score.with_bias("adaptive-log", bound)
        return replace(score, assumes=(_HEURISTIC,), diagnostics=diagnostics)

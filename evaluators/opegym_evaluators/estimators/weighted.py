"""The weighted estimators: the one formula under cumulative ratios, plain or self-normalised."""

from dataclasses import dataclass, replace

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.data import (
    Dataset,
    Estimand,
    cached,
    entries,
    mean_and_influence,
    running_sum,
)
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.nuisance.outcomes import linear_model
from opegym_evaluators.nuisance.propensities import Counted, propensity_source
from opegym_evaluators.nuisance.q_functions import model_name
from opegym_evaluators.nuisance.regression.choice import Predictions
from opegym_evaluators.nuisance.td_sums import (
    Normaliser,
    Scheme,
    StepMeans,
    Terms,
    step_means,
    weighted_terms,
)
from opegym_evaluators.nuisance.weights import log_importance, plain_weights
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.results import ESTIMATOR, Score

ASSUMES = {
    "recorded": "The recorded propensities are the probabilities that the logger really used.",
    "counted": "The logger's probabilities are its frequencies by step and observation.",
    "fitted": "The logger's probabilities are estimated by a model on the observation.",
}


@dataclass(frozen=True)
class Weighted(Estimator):
    """The mean over episodes of Σ γ^t w_t r_t, where w_t = Π_{k≤t} π(a_k|o_k) / μ(a_k|o_k).

    That is `pdis`. `whole_episodes` puts the last weight in place of each w_t (`is`). `normalised`
    divides by each step's mean weight, in which a finished episode keeps its own (`wis`, `wpdis`;
    Precup, Sutton and Singh, 2000). `doubly_robust` weighs r_t − Q(o_t, a_t) + γV(o_{t+1}) in place
    of r_t, and adds V(o_0) (`dr`: Jiang and Li, 2016; `wdr`: Thomas and Brunskill, 2016). All are
    valid if μ is what the logger really used, whatever it could see.
    """

    name: str
    whole_episodes: bool = False
    normalised: bool = False
    doubly_robust: bool = False
    options: tuple[str, ...] = ()

    premises = (Premise.KNOWN_PROPENSITIES, Premise.OVERLAP)
    allows_for_drop_out = True

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand = nuisances.estimand
        scheme = Scheme(
            nuisances.propensities,
            nuisances.censoring,
            nuisances.q_function if self.doubly_robust else None,
            estimand.options.clip,
            self.whole_episodes and data.longest > 1,
        )
        source, given_q = propensity_source(estimand), estimand.options.q is not None
        diagnostics = {"propensities": "recorded" if source == "recorded" else "estimated"}
        if self.doubly_robust and (model := model_name(scheme.q_function)) is not None:
            diagnostics["outcome_model"] = model
        return replace(
            weighted_score(estimand, scheme, self.normalised),
            assumes=(ASSUMES[source], *["The given Q was not fitted on this log."] * given_q),
            diagnostics=diagnostics,
        )

    def specialised(self, estimand: Estimand) -> "Weighted":
        """Return it with the options of only the models that this log calls for."""
        fitted, censored = propensity_source(estimand) == "fitted", estimand.data.is_censored
        for_q = ("q_model", "pool", "folds") if estimand.options.q is None else ("q",)
        options = ("propensity", "clip") + ("propensity_model", "folds") * fitted
        options += (
            for_q * (fitted or censored or self.doubly_robust) + ("dropout_model",) * censored
        )
        return replace(
            self, options=options + ("bandwidth",) * (estimand.target.kernel is not None)
        )


WDR = Weighted("wdr", normalised=True, doubly_robust=True)


def weighted_score(estimand: Estimand, scheme: Scheme, normalised: bool) -> Score:
    """Return the value by one scheme of weights, with its influence terms."""
    data = estimand.data.whole
    if normalised:
        normaliser = _step_means(estimand, scheme).normaliser(scheme.q_function is not None)
    else:
        log_total = np.full(data.longest, np.log(data.analysed_episodes))
        normaliser = Normaliser(log_total, np.zeros(data.longest))
    by_entry = _influence_of_counts(estimand, scheme, normaliser)
    terms, of_counts = estimand.sum(_terms, scheme, normaliser, by_entry)
    value = float(normaliser.mean @ estimand.gamma ** np.arange(data.longest))
    sums = terms.first_values + data.analysed_episodes * terms.corrections
    if data.has_drop_out:
        model = linear_model(estimand.data, estimand.options.folds, estimand.options.seed)
        sums = sums + estimand.sum(_last_rewards, scheme, model)
    mean, influence = mean_and_influence(sums, terms.episodes)
    score = Score(value + mean, influence + of_counts, weights=terms.weight_summary())
    if scheme.q_function is None:
        return score
    by_counts = isinstance(scheme.propensities, Counted) and not data.is_censored
    if normalised and by_counts and data.longest == 1:
        # Counts balance each cell exactly, so all that Q adds is the error of its cross-fitting.
        plain = _step_means(estimand, scheme).normaliser(False).mean
        score = replace(score, shifts={ESTIMATOR: plain - score.value})
    return _allowing_for_q(estimand, score)


def _allowing_for_q(estimand: Estimand, score: Score) -> Score:
    """Return the score with a standard error of at least the returns' deviation over the sample size.

    Where Q explains the rewards, the influence terms all but vanish. What is left is Q's error times
    the weights' noise, which is of that order, and which self-normalisation turns into a bias.
    """
    assert score.influence is not None and score.weights is not None
    data, size = estimand.data, max(score.weights.effective_sample_size, 1)
    noise, spread = float(np.linalg.norm(score.influence)), np.ptp(data.whole.summary.rewards)
    # If they vanish outright, the inference makes room for an outcome that has not shown up.
    if not 1e-9 * spread < noise < spread / size:
        return score
    least = float(data.discounted_sums(data.log.reward, estimand.gamma).std()) / size
    return replace(score, extra_variance=max(least * least - noise * noise, 0.0))


def reaching(score: Score, robust: Score, *, take_noise: bool = False) -> Score:
    """Return the score with an interval that reaches a doubly robust estimate, which shows its bias.

    A model's own value has no measure of the model's error, so it takes the other's noise too.
    """
    shifts = {**score.shifts, "doubly robust": np.nan_to_num([robust.value - score.value])}
    diagnostics = {**score.diagnostics, "doubly_robust_value": robust.value}
    score = replace(score, shifts=shifts, diagnostics=diagnostics)
    return replace(score, influence=robust.influence, inflation=1.0) if take_noise else score


def _step_means(estimand: Estimand, scheme: Scheme) -> StepMeans:
    """Return the means by step. Those of a pass with Q also serve the method without it."""
    found = _means_so_far(estimand)
    if scheme not in found:
        found[scheme] = found[scheme._replace(q_function=None)] = estimand.sum(step_means, scheme)
    return found[scheme]


@cached
def _means_so_far(estimand: Estimand) -> dict[Scheme, StepMeans]:
    return {}


def _influence_of_counts(
    estimand: Estimand, scheme: Scheme, normaliser: Normaliser
) -> FloatArray | None:
    """Return what a row of each entry adds to the error through propensities that were counted."""
    if not isinstance(scheme.propensities, Counted):
        return None
    log, by_row = estimand.log, np.zeros(estimand.log.steps)
    weighted_terms(estimand, scheme, normaliser, by_row)
    downstream = np.add.reduceat(by_row, log.first_rows)[log.episode]
    if not scheme.whole_episodes:
        downstream += by_row - running_sum(log, by_row)
    return scheme.propensities.influence_by_entry(estimand.data, downstream)


def _terms(
    estimand: Estimand, scheme: Scheme, normaliser: Normaliser, by_entry: FloatArray | None
) -> tuple[Terms, FloatArray | float]:
    batch, terms = estimand.data, weighted_terms(estimand, scheme, normaliser)
    if by_entry is None or not isinstance(scheme.propensities, Counted):
        return terms, 0.0
    by_episode = batch.discounted_sums(by_entry[entries(batch, scheme.propensities.visits)], 1)
    return terms, batch.clusters.sums(batch.analysis_weights * by_episode)


def _last_rewards(estimand: Estimand, scheme: Scheme, model: Predictions) -> FloatArray:
    """Return sums of γ^t w_t (1 − s_t)(r_t − R(o_t, a_t)), where R is the `model` of the reward.

    s_t is 1 / chance for one who stays after step t and else 0, and w_t is the weight without it.
    The formula weighs r_t by w_t s_t. With this term it counts for w_t, however leaving follows it.
    """
    batch, log = estimand.data, estimand.log
    assert scheme.censoring is not None
    chances = scheme.censoring.chances(batch)
    before = np.roll(plain_weights(log_importance(estimand, *scheme[:2])), 1)
    before[log.first_rows] = 1
    arrived = (True if log.pending is None else ~log.pending) / chances.arriving
    weight = before * arrived * estimand.target.taken / scheme.propensities.on_rows(batch)
    weight = np.minimum(weight, scheme.clip or np.inf) * (1 - ~batch.incomplete / chances.staying)
    sums = batch.discounted_sums(weight * (log.reward - model.on(batch).held_out), estimand.gamma)
    return batch.clusters.sums(batch.analysis_weights * sums)

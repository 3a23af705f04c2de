"""The weighted estimators. Each is one way of weighting, applied to rewards or to residuals."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opegym_core.data.declarations import DECLARATIONS
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Estimand, Means, mean_and_influence, share
from opegym_evaluators.estimators.leavers import with_leavers_rewards
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.estimators.sampled import allowing_for_excerpt
from opegym_evaluators.estimators.smoothing import allowing_for_smoothing
from opegym_evaluators.estimators.weighted_sums import Scales, Scheme, episode_terms, step_means
from opegym_evaluators.nuisance.propensities import Counted, fit_propensities, propensity_source
from opegym_evaluators.nuisance.q_functions import fit_q_function, model_name
from opegym_evaluators.premises.assumptions import known_propensities
from opegym_evaluators.premises.episodes import accounted_episodes
from opegym_evaluators.premises.overlap import overlap
from opegym_evaluators.results import Score, towards

_ASSUMES = {
    "recorded": "The recorded propensities are the probabilities that the logger really used.",
    "counted": "The logger's probabilities are its frequencies by step and observation.",
    "fitted": "The logger's probabilities are estimated by a model on the observation.",
}
_WEIGHT_OPTIONS = ("propensity", "clip")
_CLASSIFIER_OPTIONS = ("propensity_model", "folds")
_Q_OPTIONS = ("q_model", "pool", "folds")


def estimate_weighted(
    estimand: Estimand,
    *,
    whole_episodes: bool = False,
    normalised: bool = False,
    doubly_robust: bool = False,
) -> Score:
    """Return the mean over episodes of Σ γ^t w_t r_t, where w_t = Π_{k≤t} π(a_k|o_k) / μ(a_k|o_k).

    That is `pdis`. `whole_episodes` puts the last weight in place of each w_t (`is`). `normalised`
    divides by each step's mean weight, in which a finished episode keeps its own (`wis`, `wpdis`;
    Precup, Sutton and Singh, 2000). `doubly_robust` weighs r_t − Q(o_t, a_t) + γV(o_{t+1}) in place
    of r_t, and adds V(o_0) (`dr`: Jiang and Li, 2016; `wdr`: Thomas and Brunskill, 2016). All are
    valid if μ is what the logger really used, whatever it could see.
    """
    source, longest = propensity_source(estimand), estimand.data.summary.longest
    propensities = fit_propensities(estimand)
    q_function = fit_q_function(estimand) if doubly_robust else None
    scheme = Scheme(propensities, whole_episodes and longest > 1, q_function)
    given_q = doubly_robust and estimand.options.q is not None
    diagnostics = {"propensities": "recorded" if source == "recorded" else "estimated"}
    if (model := model_name(q_function)) is not None:
        diagnostics["outcome_model"] = model
    score = replace(
        weighted_score(estimand, scheme, normalised),
        assumes=(_ASSUMES[source], *["The given Q was not fitted on this log."] * given_q),
        diagnostics=diagnostics,
    )
    if not doubly_robust and (source == "fitted" or estimand.data.is_censored):
        # An error in a fitted chance moves this estimate at first order, and the robust one not.
        score = reaching(score, _robust_value(estimand, score))
    score = allowing_for_excerpt(estimand, scheme, score, weighted_score)
    if estimand.target.kernel is not None:
        rescore = partial(weighted_score, scheme=scheme, normalised=normalised)
        score = allowing_for_smoothing(estimand, score, rescore)
    return score


def weighted_score(estimand: Estimand, scheme: Scheme, normalised: bool) -> Score:
    """Return the value by one scheme of weights, with its influence terms."""
    data, propensities = estimand.data, scheme.propensities
    if normalised:
        value, scales = _normalise(estimand, scheme)
        terms = estimand.sum(episode_terms, scheme, scales)
        influence = terms.scaled
    else:
        steps, count = data.summary.longest, data.analysed_episodes
        scales = Scales(np.full(steps, np.log(count)), np.zeros(steps))
        terms = estimand.sum(episode_terms, scheme, scales)
        value, influence = mean_and_influence(terms.scaled * count, terms.weights.members)
    start, start_influence = mean_and_influence(terms.first_values, terms.weights.members)
    influence = influence + start_influence
    if isinstance(propensities, Counted) and terms.downstream is not None:
        influence += propensities.influence(data, terms.downstream)
    score = Score(value + start, influence, weights=terms.weights.summary())
    return with_leavers_rewards(estimand, propensities, score)


def _robust_value(estimand: Estimand, score: Score) -> float:
    """Drop-out alone does not keep weights from a target that no Q-function can follow."""
    try:
        return estimate_weighted(estimand, normalised=True, doubly_robust=True).value
    except NotApplicableError:
        if propensity_source(estimand) == "fitted":
            raise
        return score.value


def _normalise(estimand: Estimand, scheme: Scheme) -> tuple[float, Scales]:
    """Return the self-normalised value, and each step's total weight and mean."""
    (running, ended), steps = (
        estimand.sum(step_means, scheme),
        estimand.data.summary.longest,
    )
    if scheme.whole_episodes:
        every = Means.of(np.zeros(steps, dtype=np.int64), ended.log_weight, ended.mean, 1)
        return float(every.mean[0]), Scales(
            every.log_weight.repeat(steps), every.mean.repeat(steps)
        )
    finished = np.append(-np.inf, np.logaddexp.accumulate(ended.log_weight)[:-1])
    log_total = np.logaddexp(running.log_weight, finished)
    means = share(running.log_weight, log_total) * running.mean
    return float(means @ estimand.gamma ** np.arange(steps)), Scales(log_total, means)


def reaching(score: Score, robust_value: float) -> Score:
    """Stretch the interval towards a doubly robust estimate, whose distance measures the bias."""
    bias = float(np.nan_to_num(score.value - robust_value))
    diagnostics = {**score.diagnostics, "doubly_robust_value": robust_value}
    return replace(score, bias_bound=towards(-bias), bias=bias, diagnostics=diagnostics)


def _record(name: str, *, doubly_robust: bool = False, **weighting: Any) -> Method:
    def with_options_in_use(method: Method, estimand: Estimand) -> Method:
        fitted = propensity_source(estimand) == "fitted"
        for_q = _Q_OPTIONS if estimand.options.q is None else ("q",)
        reads_q = fitted or doubly_robust or estimand.data.is_censored
        options = _WEIGHT_OPTIONS + _CLASSIFIER_OPTIONS * fitted + for_q * reads_q
        options += ("bandwidth",) * (estimand.target.kernel is not None)
        return replace(method, options=options)

    return Method(
        name,
        partial(estimate_weighted, doubly_robust=doubly_robust, **weighting),
        (known_propensities, accounted_episodes, overlap),
        options=(
            *_WEIGHT_OPTIONS,
            *_CLASSIFIER_OPTIONS,
            "bandwidth",
            *("q", *_Q_OPTIONS) * doubly_robust,
        ),
        on_shards=True,
        honours=DECLARATIONS,
        allows_for_drop_out=True,
        tailor=with_options_in_use,
        needs="Overlap with the target, and so short episodes or a target near the logger",
        under_confounding="With recorded propensities",
    )


WDR = _record("wdr", normalised=True, doubly_robust=True)
WEIGHTED_METHODS = (
    _record("is", whole_episodes=True),
    _record("pdis"),
    _record("wis", whole_episodes=True, normalised=True),
    _record("wpdis", normalised=True),
    _record("dr", doubly_robust=True),
    WDR,
)

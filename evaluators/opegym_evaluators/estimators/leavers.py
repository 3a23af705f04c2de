"""The rewards of the steps at which people dropped out. Only what follows those is unknown."""

from dataclasses import replace

import numpy as np

from opegym_evaluators.data import Estimand, discounted_sums, mean_and_influence
from opegym_evaluators.nuisance.censoring import censoring_chances
from opegym_evaluators.nuisance.outcomes import linear_model
from opegym_evaluators.nuisance.propensities import Propensities
from opegym_evaluators.nuisance.weights import log_importance, plain_weights
from opegym_evaluators.results import Score


def with_leavers_rewards(estimand: Estimand, propensities: Propensities, score: Score) -> Score:
    """Add the mean of Σ γ^t w_t (1 − s_t)(r_t − R(o_t, a_t)), where R is a model of the reward.

    s_t is 1 / chance for one who stays after step t and else 0, and w_t is the weight without it.
    The score weighs r_t by w_t s_t. With this term it counts for w_t, however leaving follows it.
    """
    data, options = estimand.data, estimand.options
    if not (data.is_censored and data.censored_episodes.any()):
        return score
    log, chances = data.log, censoring_chances(data, options)
    before = np.roll(plain_weights(log_importance(estimand, propensities)), 1)
    before[log.first_rows] = 1
    arrived = (True if log.pending is None else ~log.pending) / chances.arriving
    weight = before * arrived * estimand.target.taken / propensities.on_rows(data)
    weight = np.minimum(weight, options.clip or np.inf)
    stayed = ~data.incomplete / chances.staying
    surprise = log.reward - linear_model(data, options.folds, options.seed).held_out
    sums = data.analysis_weights * discounted_sums(
        log, weight * (1 - stayed) * surprise, estimand.gamma
    )
    mean, influence = mean_and_influence(*map(data.clusters.sums, (sums, data.analysis_weights)))
    assert score.influence is not None
    return replace(score, value=score.value + mean, influence=score.influence + influence)

"""The rewards of the steps at which people dropped out. Only what follows those is unknown."""

from dataclasses import replace

import numpy as np

from opegym_evaluators.fits.censoring import censoring_chances
from opegym_evaluators.fits.outcomes import linear_model
from opegym_evaluators.fits.propensities import Propensities
from opegym_evaluators.fits.weights import log_importance, plain_weights
from opegym_evaluators.results import Score
from opegym_evaluators.sample import Question, discounted_sums, mean_and_influence


def with_leavers_rewards(question: Question, propensities: Propensities, score: Score) -> Score:
    """Add the mean of Σ γ^t w_t (1 − s_t)(r_t − R(o_t, a_t)), where R is a model of the reward.

    s_t is 1 / chance for one who stays after step t and else 0, and w_t is the weight without it.
    The score weighs r_t by w_t s_t. With this term it counts for w_t, however leaving follows it.
    """
    sample, options = question.sample, question.options
    if not (sample.is_censored and sample.replaced_episodes.any()):
        return score
    log, chances = sample.log, censoring_chances(sample, options)
    before = np.roll(plain_weights(log_importance(question, propensities)), 1)
    before[log.first_rows] = 1
    arrived = (True if log.pending is None else ~log.pending) / chances.arriving
    weight = before * arrived * question.target.taken / propensities.on_rows(sample)
    weight = np.minimum(weight, options.clip or np.inf)
    stayed = ~sample.incomplete / chances.staying
    surprise = log.reward - linear_model(sample, options.folds, options.seed).held_out
    sums = sample.members * discounted_sums(log, weight * (1 - stayed) * surprise, question.gamma)
    mean, influence = mean_and_influence(*map(sample.units.terms, (sums, sample.members)))
    assert score.influence is not None
    return replace(score, value=score.value + mean, influence=score.influence + influence)

"""Huge weights that never occurred look like good overlap, so ask what they would have been.

Every logged row shows all that the target might do there, and not only what the logger did.
"""

import math

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals, vecdot
from opegym_core.data import spaces
from opegym_core.policies.base import Policy
from opegym_evaluators.data import Batch, Estimand, cached, margin
from opegym_evaluators.nuisance.fitted_logger import Fitted, rough_probabilities
from opegym_evaluators.nuisance.propensities import (
    Propensities,
    Recorded,
)
from opegym_evaluators.nuisance.td_sums import deciding_step
from opegym_evaluators.nuisance.weights import weight_on_arrival
from opegym_evaluators.premises.gaps import find_gaps
from opegym_evaluators.results import BiasBound, Finding, Score, WeightSummary, passed, tested

LEAST_SAMPLE_SIZE = 50  # Below this, Student's interval for weighted means covers too seldom.
_OFTEN = 30  # An action that is taken this many times is not one whose weights could be missing.
_MOST_FITTED_ACTIONS = 30


def check_improbable_actions(
    estimand: Estimand, score: Score, propensities: Propensities, seen: WeightSummary
) -> Finding:
    if not _may_hide_weights(estimand, propensities):
        return passed("improbable-actions", "No action is so improbable that its weights hide.")
    episodes = estimand.data.whole.analysed_episodes
    sums = _expected_weights(estimand, propensities, seen.largest)
    second_moment, beyond = sums[:, : deciding_step(estimand) + 1].max(axis=1)
    size = episodes / max(second_moment, 1)
    bias = beyond * np.ptp(estimand.data.summary.rewards) / 2
    if score.influence is not None:
        inflation = math.sqrt(max(seen.effective_sample_size / max(size, LEAST_SAMPLE_SIZE), 1))
        bias += (inflation - 1) * margin(score.influence, estimand.options.level)
    fails = size < LEAST_SAMPLE_SIZE <= seen.effective_sample_size
    return tested(
        "improbable-actions",
        size,
        fails=fails,
        message="The target often takes actions that the logger all but never does. Allowing for "
        f"the weights that those would have, about {size:.0f} episodes are left. Explore more.",
        bias_bound=BiasBound(bias, bias),
        gaps=find_gaps(estimand).largest if fails else (),
    )


def _may_hide_weights(estimand: Estimand, propensities: Propensities) -> bool:
    """Return whether an action may be improbable. Counts have only untried ones, as the mean shows."""
    whole = estimand.data.whole
    if estimand.data.info.action_space.counts is None:
        return False
    if isinstance(propensities, Recorded):
        all_but_certain = whole.analysed_episodes * (1 - whole.summary.propensities[1]) < _OFTEN
        return all_but_certain or _has_no_floor(estimand.data)
    return isinstance(propensities, Fitted)


@cached
def _has_no_floor(data: Batch) -> bool:
    """Return whether the propensities of a log with features thin out towards 0."""
    if data.discrete or (propensity := data.log.propensity) is None:
        return False
    return bool((propensity < 2 * data.summary.propensities[0]).sum() < _OFTEN)


def _expected_weights(estimand: Estimand, propensities: Propensities, largest: float) -> FloatArray:
    """Return, by step, the mean of E[W²] and of the target's mass on weights above the `largest`."""
    data, (target, logger) = estimand.data, _all_actions(estimand, propensities)
    mass = weight_on_arrival(estimand, propensities)[:, None] * target
    # No weight counts for more than the whole log.
    weights = np.minimum(ratio(mass, logger), data.whole.analysed_episodes)
    by_row = (vecdot(mass, weights), vecdot(mass, weights > 1.01 * largest))
    sums = np.array([totals(data.log.step, values, data.longest) for values in by_row])
    return sums / data.analysed_episodes


def _all_actions(estimand: Estimand, propensities: Propensities) -> tuple[FloatArray, FloatArray]:
    """Return the target's and the logger's probabilities by (row, action or class of actions)."""
    data, target = estimand.data, estimand.target
    has_rows, actions = isinstance(target.policy, Policy), data.info.action_space
    if has_rows and isinstance(propensities, Fitted):
        return target.probabilities, propensities.probabilities
    # A propensity also gives the other actions' total. If that is 0, the mean weight shows it.
    taken, chance = target.taken, propensities.on_rows(data)
    several = has_rows and 2 < spaces.size(actions) <= _MOST_FITTED_ACTIONS
    if not (several and _has_no_floor(data)):
        return np.column_stack([taken, 1 - taken]), np.column_stack([chance, 1 - chance])
    # The actions that were not taken may differ widely, so a quick model shares that total out.
    logged = (np.arange(len(chance)), spaces.to_index(actions, data.log.action))
    logger = rough_probabilities(data).copy()
    logger[logged] = 0
    logger *= ((1 - chance) / logger.sum(axis=1))[:, None]
    logger[logged] = chance
    return target.probabilities, logger

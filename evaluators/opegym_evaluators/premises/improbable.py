"""Huge weights that never occurred look like good overlap, so ask what they would have been.

Every logged row shows all that the target might do there, and not only what the logger did.
"""

import math

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals, vecdot
from opegym_core.data import spaces
from opegym_core.policies.base import Policy
from opegym_evaluators.data import Batch, Estimand, cached, margin
from opegym_evaluators.nuisance.fitted_logger import rough_probabilities
from opegym_evaluators.nuisance.propensities import (
    Fitted,
    Forecast,
    Propensities,
    Recorded,
    in_part,
)
from opegym_evaluators.nuisance.sampled_logger import fit_classifiers
from opegym_evaluators.nuisance.support import weight_on_arrival
from opegym_evaluators.nuisance.weights import deciding_step
from opegym_evaluators.results import BiasBound, Finding, Score, WeightSummary, passed, tested

LEAST_SAMPLE_SIZE = 50  # Below this, Student's interval for weighted means covers too seldom.
_OFTEN = 30  # An action that is taken this many times is not one whose weights could be missing.
_MOST_FITTED_ACTIONS = 30


def check_improbable_actions(
    estimand: Estimand, score: Score, propensities: Propensities, seen: WeightSummary
) -> Finding:
    if not _may_hide_weights(estimand, propensities):
        return passed("improbable-actions", "No action is so improbable that its weights hide.")
    episodes = estimand.data.analysed_episodes
    rough = _rough_logger(estimand, propensities)
    sums = estimand.sum(_expected_weights, propensities, rough, seen.largest) / episodes
    second_moment, beyond = sums[:, : deciding_step(estimand) + 1].max(axis=1)
    size = episodes / max(second_moment, 1)
    room = beyond * np.ptp(estimand.data.summary.rewards) / 2
    if score.influence is not None:
        inflation = math.sqrt(max(seen.effective_sample_size / max(size, LEAST_SAMPLE_SIZE), 1))
        room += (inflation - 1) * margin(score.influence, estimand.options.level)
    return tested(
        "improbable-actions",
        size,
        fails=size < LEAST_SAMPLE_SIZE <= seen.effective_sample_size,
        message="The target often takes actions that the logger all but never does. Allowing for "
        f"the weights that those would have, about {size:.0f} episodes are left. Explore more.",
        bias_bound=BiasBound(room, room),
    )


def _may_hide_weights(estimand: Estimand, propensities: Propensities) -> bool:
    """Counted propensities have no improbable actions, only untried ones, which the mean weight shows."""
    summary = estimand.data.summary
    if estimand.data.info.action_space.counts is None:
        return False
    if isinstance(propensities, Recorded):
        return estimand.data.analysed_episodes * (
            1 - summary.propensities[1]
        ) < _OFTEN or _has_no_floor(estimand.data)
    return isinstance(propensities, Fitted | Forecast)


@cached
def _has_no_floor(data: Batch) -> bool:
    """Return whether the propensities of a log with features thin out towards 0."""
    if data.discrete or not data.summary.known_propensities:
        return False
    return data.sum(_rows_near_the_floor) < _OFTEN


def _rows_near_the_floor(part: Batch) -> int:
    propensity = part.log.propensity
    return 0 if propensity is None else int((propensity < 2 * part.summary.propensities[0]).sum())


def _rough_logger(estimand: Estimand, propensities: Propensities) -> Propensities | None:
    """Return a quick model of the logger, if the actions that it did not take may differ widely."""
    data = estimand.data
    if not (isinstance(propensities, Recorded) and isinstance(estimand.target.policy, Policy)):
        return None
    several = 2 < spaces.size(data.info.action_space) <= _MOST_FITTED_ACTIONS
    if not (several and _has_no_floor(data)):
        return None
    if data.in_memory:
        return Fitted(rough_probabilities(data))
    return Forecast(fit_classifiers(data, None, 1, 0))


def _expected_weights(
    part: Estimand, propensities: Propensities, rough: Propensities | None, largest: float
) -> FloatArray:
    """Return, by step, Σ E[W²] and the target's mass on weights above the `largest` seen."""
    propensities = in_part(part.data, propensities)
    target, logger = _all_actions(part, propensities, rough and in_part(part.data, rough))
    arrival, steps = weight_on_arrival(part, propensities), part.data.summary.longest
    mass = arrival[:, None] * target
    # No weight counts for more than the whole log.
    weights = np.minimum(ratio(mass, logger), part.data.analysed_episodes)
    by_row = (vecdot(mass, weights), vecdot(mass, weights > 1.01 * largest))
    return np.array([totals(part.log.step, values, steps) for values in by_row])


def _all_actions(
    part: Estimand, propensities: Propensities, rough: Propensities | None
) -> tuple[FloatArray, FloatArray]:
    """Return the target's and the logger's probabilities by (row, action or class of actions)."""
    has_rows = isinstance(part.target.policy, Policy)
    if has_rows and isinstance(propensities, Fitted):
        return part.target.probabilities, propensities.probabilities
    # A propensity also gives the other actions' total. If that is 0, the mean weight shows it.
    data, taken, chance = part.data, part.target.taken, propensities.on_rows(part.data)
    if not isinstance(rough, Fitted):
        return np.column_stack([taken, 1 - taken]), np.column_stack([chance, 1 - chance])
    logged = (np.arange(len(chance)), spaces.to_index(data.info.action_space, part.log.action))
    logger = rough.probabilities.copy()
    logger[logged] = 0
    logger *= ((1 - chance) / logger.sum(axis=1))[:, None]
    logger[logged] = chance
    return part.target.probabilities, logger

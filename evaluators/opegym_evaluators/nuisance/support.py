"""How much of what the target does, the logger never does."""

import numpy as np

from opegym_core.arrays import FloatArray, totals, vecdot
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_evaluators.data import (
    Batch,
    Estimand,
    Visits,
    cached,
    count_visits,
    entries,
    is_shunned,
)
from opegym_evaluators.data.choices import target_choices
from opegym_evaluators.nuisance.fitted_logger import Fitted
from opegym_evaluators.nuisance.propensities import Counted, Propensities, Recorded
from opegym_evaluators.nuisance.weights import weight_on_arrival

#: Up to this share of the target's episodes may leave the log, and a wider interval allows for them.
MOST_UNCOVERED = 0.05
MOST_UNCOVERED_FOR_BOUNDS = 0.01
_RANGE_SLACK = 0.005  # Of the logged doses' range, whose very ends no log quite reaches.
_MOST_ACTIONS = 500  # With more, looking at each on every row is slow, and the mean weight decides.


@cached
def uncovered_share(estimand: Estimand, propensities: Propensities) -> float:
    """Return the share of the target's episodes that reach an action the logger never takes."""
    data = estimand.data
    if not isinstance(estimand.target.policy, Policy):
        return 0.0
    if isinstance(propensities, Recorded) and data.whole.summary.propensities == (1, 1):
        leaving = 1 - estimand.target.taken
    elif isinstance(propensities, Fitted):
        leaving = (estimand.target.probabilities * propensities.avoided).sum(axis=1)
    elif _has_few_cells(data):
        leaving = _mass_on_shunned_actions(estimand, count_visits(data))
    else:
        return 0.0
    return _share_of_episodes(estimand, propensities, leaving)


def _share_of_episodes(estimand: Estimand, propensities: Propensities, mass: FloatArray) -> float:
    share = weight_on_arrival(estimand, propensities) @ mass / estimand.data.analysis_weights.sum()
    return min(float(share), 1.0)


def _has_few_cells(data: Batch) -> bool:
    return data.discrete and data.numbering.actions <= _MOST_ACTIONS


def untried_share(estimand: Estimand, propensities: Counted) -> float:
    """Return the share of the target's episodes that reach an action with no count in its situation."""
    if not isinstance(estimand.target.policy, Policy) or not _has_few_cells(estimand.data):
        return 0.0
    share = _share_of_episodes(estimand, propensities, untried_mass(estimand, propensities))
    return share if share > 1e-9 else 0.0


def share_beyond_logged_doses(estimand: Estimand) -> float:
    """Return the share of the target's episodes with a dose outside the logged range."""
    try:
        row, dose, chance = target_choices(estimand)
    except NotApplicableError:  # The target is known only by its density at the logged doses.
        return 0.0
    log = estimand.log
    least, most = log.action.min(axis=0), log.action.max(axis=0)
    slack = _RANGE_SLACK * (most - least)
    beyond = ((dose < least - slack) | (dose > most + slack)).any(axis=1)
    weight = chance * estimand.data.weights[log.episode[row]]
    return min(float(weight @ beyond) / len(log), 1.0)


def untried_mass(estimand: Estimand, propensities: Counted) -> FloatArray:
    """Return each row's chance that the target takes an action with no count in its situation."""
    visits, actions = propensities.visits, np.arange(estimand.data.numbering.actions)
    tried = (visits.situation * len(actions) + visits.action)[propensities.counts > 0]
    situation, mass = visits.situation[entries(estimand.data, visits)], np.zeros(estimand.log.steps)
    for rows, target in estimand.target.probability_blocks():
        mass[rows] = vecdot(target, ~np.isin(situation[rows, None] * len(actions) + actions, tried))
    return mass


def _mass_on_shunned_actions(estimand: Estimand, visits: Visits) -> FloatArray:
    """Return each row's chance of an action that is shunned in its state, or there at its step."""
    mass, actions = np.zeros(estimand.log.steps), estimand.data.numbering.actions
    for group in (visits.state, visits.situation):
        times, seen = totals(group, visits.rows, 0), np.unique(group * actions + visits.action)
        for rows, target in estimand.target.probability_blocks():
            place = group[entries(estimand.data, visits)[rows], None]
            tried = np.isin(place * actions + np.arange(actions), seen)
            shunned = ~tried & is_shunned(times[place], target)
            mass[rows] = np.maximum(mass[rows], (target * shunned).sum(axis=1))
    return mass

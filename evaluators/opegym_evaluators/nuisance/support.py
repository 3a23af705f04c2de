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
from opegym_evaluators.nuisance.propensities import Counted, Fitted, Propensities, Recorded, in_part
from opegym_evaluators.nuisance.weights import log_weights, plain_weights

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
    visits = count_visits(data) if _has_few_cells(data) else None
    return min(estimand.sum(_uncovered, propensities, visits) / data.analysed_episodes, 1.0)


def _has_few_cells(data: Batch) -> bool:
    return data.discrete and data.numbering.actions <= _MOST_ACTIONS


def _uncovered(part: Estimand, propensities: Propensities, visits: Visits | None) -> float:
    propensities = in_part(part.data, propensities)
    if isinstance(propensities, Recorded) and part.data.summary.propensities == (1, 1):
        leaving = 1 - part.target.taken
    elif isinstance(propensities, Fitted):
        leaving = (part.target.probabilities * propensities.avoided).sum(axis=1)
    elif visits is not None:
        leaving = _mass_on_shunned_actions(part, visits)
    else:
        return 0.0
    return float(weight_on_arrival(part, propensities) @ leaving)


def weight_on_arrival(part: Estimand, propensities: Propensities) -> FloatArray:
    """Return each row's importance weight before its own action."""
    weight = np.roll(plain_weights(log_weights(part, propensities, None)), 1)
    weight[part.log.first_rows] = part.data.analysis_weights
    return weight


def untried_share(estimand: Estimand, propensities: Counted) -> float:
    """Return the share of the target's episodes that reach an action with no count in its situation."""
    if not isinstance(estimand.target.policy, Policy) or not _has_few_cells(estimand.data):
        return 0.0
    share = estimand.sum(_untried, propensities) / estimand.data.analysed_episodes
    return min(share, 1.0) if share > 1e-9 else 0.0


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


def _untried(part: Estimand, propensities: Counted) -> float:
    visits, actions = propensities.visits, np.arange(part.data.numbering.actions)
    tried = (visits.situation * len(actions) + visits.action)[propensities.counts > 0]
    situation, arrival = (
        visits.situation[entries(part.data, visits)],
        weight_on_arrival(part, propensities),
    )
    return sum(
        float(
            arrival[rows]
            @ vecdot(target, ~np.isin(situation[rows, None] * len(actions) + actions, tried))
        )
        for rows, target in part.target.probability_blocks()
    )


def _mass_on_shunned_actions(part: Estimand, visits: Visits) -> FloatArray:
    """An action may be shunned in a state, or in that state at one step."""
    mass, actions = np.zeros(part.log.steps), part.data.numbering.actions
    for group in (visits.state, visits.situation):
        times, seen = totals(group, visits.rows, 0), np.unique(group * actions + visits.action)
        for rows, target in part.target.probability_blocks():
            place = group[entries(part.data, visits)[rows], None]
            tried = np.isin(place * actions + np.arange(actions), seen)
            shunned = ~tried & is_shunned(times[place], target)
            mass[rows] = np.maximum(mass[rows], (target * shunned).sum(axis=1))
    return mass

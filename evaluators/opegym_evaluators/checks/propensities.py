"""Are the recorded propensities real, and do they betray something that the log omits?"""

import numpy as np
from scipy.special import ndtri

from opegym_core import spaces
from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.log import Log
from opegym_evaluators.cells import Cells, combine
from opegym_evaluators.estimate import Notice

_FALSE_ALARMS = 1e-4
_TOLERATED_EXCESS = 1.05
_ROUNDING = 0.01
PLACEHOLDER = Notice(
    "placeholder-propensities",
    "Every propensity is 1, yet the logger took different actions in the same "
    "situation. Record the real probabilities, or leave the column empty.",
)


def why_not_believed(log: Log, cells: Cells | None) -> Notice | None:
    """Return the reason to disbelieve a log's propensities, if there is one."""
    propensity = log.propensity
    assert propensity is not None
    if unknown := int(np.isnan(propensity).sum()):
        return Notice(
            "missing-propensities",
            f"{unknown:,} of {log.steps:,} steps have no propensity. Record one for every step.",
        )
    actions = log.info.action_space
    if (propensity == 1).all():
        if actions.counts is None or (cells and _varies(_situation(cells), cells.action, 0)):
            return PLACEHOLDER
    elif actions.counts is not None:
        action = spaces.to_index(actions, log.action)
        excess = _excess(np.zeros_like(action), action, propensity)
        if cells is not None and cells.states > 1:
            excess = max(excess, _excess(cells.state, action, propensity))
        if excess:
            return Notice(
                "wrong-propensities",
                f"An action was taken {excess:.2f} times as often as its propensities allow. "
                "Check that the column holds the probability of the action that was taken.",
            )
    return None


def differ_in_one_situation(cells: Cells) -> bool:
    """Return whether one step, observation, action and policy version has several propensities."""
    assert cells.log.propensity is not None
    return _varies(
        combine(_situation(cells), cells.action), np.log(cells.log.propensity), _ROUNDING
    )


def _situation(cells: Cells) -> IntArray:
    version = cells.log.policy_version
    if version is None:
        return combine(cells.log.step, cells.state)
    return combine(cells.log.step, cells.state, np.unique(version, return_inverse=True)[1])


def _varies(group: IntArray, values: FloatArray | IntArray, tolerance: float) -> bool:
    one_of_group = np.zeros(group.max() + 1)
    one_of_group[group] = values
    return bool((np.abs(values - one_of_group[group]) > tolerance).any())


def _excess(state: IntArray, action: IntArray, propensity: FloatArray) -> float:
    """Return the largest mean of 1{action} / propensity that is clearly above 1, or else 0.

    Whatever the logger saw, that mean is the share of steps on which the action was possible.
    """
    pair = combine(state, action)
    pairs = int(pair.max()) + 1
    visits = np.ones(pairs)
    visits[pair] = np.bincount(state)[state]
    total = totals(pair, 1 / propensity, pairs)
    spread = np.sqrt(totals(pair, np.maximum(1 - propensity, 0) / propensity**2, pairs))
    clear = total - _TOLERATED_EXCESS * visits > -ndtri(_FALSE_ALARMS / pairs) * spread
    return float((total / visits)[clear].max(initial=0))

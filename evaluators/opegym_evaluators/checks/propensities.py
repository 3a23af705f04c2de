"""Are the recorded propensities real, and do they betray something that the log omits?"""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import Array, FloatArray, ratio
from opegym_core.data import spaces
from opegym_evaluators.estimate import Notice
from opegym_evaluators.merging import Spreads
from opegym_evaluators.options import Options

if TYPE_CHECKING:
    from opegym_evaluators.evidence import Evidence

_FALSE_ALARMS = 1e-4
_TOLERATED_EXCESS = 1.05
_ROUNDING = 0.01
_PLACEHOLDER = Notice(
    "placeholder-propensities",
    "Every propensity is 1, yet the logger took different actions in the same "
    "situation. Record the real probabilities, or leave the column empty.",
)


def why_not_believed(evidence: "Evidence") -> Notice | None:
    """Return the reason to disbelieve a log's propensities, if there is one."""
    census = evidence.census
    if unknown := evidence.steps - census.known_propensities:
        return Notice(
            "missing-propensities",
            f"{unknown:,} of {evidence.steps:,} steps have no propensity. Record one for every step.",
        )
    if census.propensities == (1, 1):
        return None if _deterministic(evidence) else _PLACEHOLDER
    sums = census.inverse_propensities
    if excess := max(_excess(sums), _excess(sums.sum(axis=0, keepdims=True))):
        return Notice(
            "wrong-propensities",
            f"An action was taken {excess:.2f} times as often as its propensities allow. "
            "Check that the column holds the probability of the action that was taken.",
        )
    return None


def _deterministic(evidence: "Evidence") -> bool:
    if evidence.info.action_space.counts is None:
        return False
    if evidence.discrete:
        return evidence.total_over_cells(_actions).widest == 0
    from opegym_evaluators.features.propensities import fitted_chances  # Loads scikit-learn.

    # Features never repeat, so a deterministic logger shows by being predictable.
    action = spaces.to_index(evidence.info.action_space, evidence.log.action)
    return bool((fitted_chances(evidence, Options()).argmax(axis=1) == action).mean() > 0.9)


def differ_in_one_situation(evidence: "Evidence") -> bool:
    """Return whether one step, observation, action and policy version has several propensities."""
    return evidence.total_over_cells(_log_propensities).widest > _ROUNDING


def _situation(part: "Evidence") -> list[Array]:
    keys = (part.log.policy_version, part.log.step, part.cells.state)
    return [key for key in keys if key is not None]


def _actions(part: "Evidence") -> Spreads:
    return Spreads.of(_situation(part), part.cells.action)


def _log_propensities(part: "Evidence") -> Spreads:
    assert part.log.propensity is not None
    return Spreads.of([*_situation(part), part.cells.action], np.log(part.log.propensity))


def _excess(sums: FloatArray) -> float:
    """Return the largest mean of 1{action} / propensity that is clearly above 1, or else 0.

    Whatever the logger saw, that mean is the share of steps on which the action was possible.
    """
    taken, total, squares = sums.transpose(2, 0, 1)
    visits, pairs = taken.sum(axis=1, keepdims=True), max(int(np.count_nonzero(taken)), 1)
    spread = np.sqrt(np.maximum(squares - total, 0))
    clear = total - _TOLERATED_EXCESS * visits > -ndtri(_FALSE_ALARMS / pairs) * spread
    return float(ratio(total, visits)[clear].max(initial=0))

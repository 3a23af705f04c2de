"""Whether a log's recorded propensities can be believed, and so used in place of a fit."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import Array, FloatArray, ratio
from opegym_core.data import spaces
from opegym_evaluators.data import Batch, Spreads, cached
from opegym_evaluators.data.clustering import recorded_design_effect
from opegym_evaluators.data.excerpt import excerpt
from opegym_evaluators.nuisance.fitted_logger import fitted_probabilities
from opegym_evaluators.options import Options
from opegym_evaluators.results import Notice

_FALSE_ALARMS = 1e-4  # Setting true propensities aside costs more than any other false alarm.
_TOLERATED_EXCESS = 1.05  # Rounded propensities miss by a few percent.
_PREDICTABLE = 0.9
_PLACEHOLDER = Notice(
    "placeholder-propensities",
    "Every propensity is 1, yet the logger took different actions in the same "
    "situation. Record the real probabilities, or leave the column empty.",
)


class Audit(NamedTuple):
    """The reason to disbelieve the propensities, if any, and the clear excess that was found."""

    fault: Notice | None
    excess: float | None = None


def has_true_propensities(data: Batch) -> bool:
    data = data.resampled_from or data
    return data.summary.known_propensities > 0 and audit_propensities(data).fault is None


@cached
def audit_propensities(data: Batch) -> Audit:
    summary = data.summary
    if not summary.known_propensities:
        return Audit(None)
    if unknown := data.steps - summary.known_propensities:
        message = (
            f"{unknown:,} of {data.steps:,} steps have no propensity. Record one for every step."
        )
        return Audit(Notice("missing-propensities", message))
    if summary.propensities == (1, 1):
        return Audit(None if _is_deterministic(data) else _PLACEHOLDER)
    data = data.thinned
    sums = data.summary.inverse_propensities
    effect = 1.0
    if data.clusters.declared is not None:
        effect = recorded_design_effect(data)
    excess = max(clear_excess(sums, effect), clear_excess(sums.sum(axis=0, keepdims=True), effect))
    message = (
        f"An action was taken {excess:.2f} times as often as its propensities allow. "
        "Check that the column holds the probability of the action that was taken. If rows were "
        "sampled at known rates, declare weight=."
    )
    return Audit(Notice("wrong-propensities", message) if excess else None, excess)


def _is_deterministic(data: Batch) -> bool:
    if data.info.action_space.counts is None:
        return False
    if data.discrete:
        return data.sum(_actions).widest == 0
    # Features never repeat, so a deterministic logger shows by being predictable.
    data = excerpt(data)
    action = spaces.to_index(data.info.action_space, data.log.action)
    predicted = fitted_probabilities(data, Options()).argmax(axis=1)
    return bool((predicted == action).mean() > _PREDICTABLE)


def _actions(part: Batch) -> Spreads:
    return Spreads.of(situation_keys(part, "version", "step"), part.cells.action)


def situation_keys(part: Batch, *names: str) -> list[Array]:
    """Return the observation, and the named other things that a logger may have acted on."""
    log = part.log
    keys = {"version": log.policy_version, "step": log.step}
    if "previous action" in names:
        keys["previous action"] = np.roll(part.cells.action, 1) * (log.step > 0)
    if "history" in names:
        keys["history"] = _histories(part)
    return [*(key for name in names if (key := keys[name]) is not None), part.cells.state]


def _histories(part: Batch) -> Array:
    """Return a hash of the observations and actions before each row, the same in every part."""
    from pandas.util import hash_array

    log = part.log
    codes = hash_array(hash_array(part.cells.pair) + log.step.astype(np.uint64))
    before = np.cumsum(codes) - codes
    return np.asarray((before - before[log.first_rows][log.episode]) >> 2, dtype=np.int64)


def clear_excess(sums: FloatArray, design_effect: float = 1.0) -> float:
    """Return the largest mean of 1{action} / propensity that is clearly above 1, or else 0.

    Whatever the logger saw, that mean is the share of steps on which the action was possible.
    """
    taken, total, squares = sums.transpose(2, 0, 1)
    visits, pairs = taken.sum(axis=1, keepdims=True), max(int(np.count_nonzero(taken)), 1)
    spread = np.sqrt(design_effect * np.maximum(squares - total, 0))
    clear = total - _TOLERATED_EXCESS * visits > -ndtri(_FALSE_ALARMS / pairs) * spread
    return float(ratio(total, visits)[clear].max(initial=0))

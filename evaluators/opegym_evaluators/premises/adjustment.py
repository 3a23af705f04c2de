"""Adjustment: do the weights balance the actions?"""

from collections.abc import Iterator

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.data.choices import target_choices
from opegym_evaluators.nuisance.densities import fitted_densities
from opegym_evaluators.nuisance.fitted_logger import batches, fit_logger
from opegym_evaluators.nuisance.propensities import (
    action_design_effect,
    audit_propensities,
    has_true_propensities,
    propensity_source,
)
from opegym_evaluators.premises.drift import (
    check_drift,
)
from opegym_evaluators.premises.hidden_state import check_hidden_state
from opegym_evaluators.premises.private_information import (
    NO_CONFOUNDER,
    check_logger_memory,
    check_private_information,
    logger_memory_p,
)
from opegym_evaluators.results import (
    Finding,
    assumed,
    passed,
    tested,
    untested,
)

_BANDS = [0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9]
_TOLERATED_RATIO = 1.25  # Every classifier is a little off, and a large log would show it.
_NO_HINT = 0.1
_NO_ROBUST_ESTIMATE = (
    "The target is known only at the logged actions, so no outcome model can correct an error in "
    "fitted propensities. Give the whole policy, or record the propensities."
)


def check_propensities(estimand: Estimand) -> Iterator[Finding]:
    data, source = estimand.data, propensity_source(estimand)
    if source == "recorded":
        yield check_recorded(data)
        return
    fitted, continuous = source == "fitted", data.info.action_space.counts is None
    if fitted and continuous:
        yield check_calibration(data, *fitted_densities(data, estimand.options).in_bands())
    elif fitted:
        action = spaces.to_index(data.info.action_space, data.log.action)
        yield check_calibration(data, fit_logger(data, estimand.options).probabilities, action)
    if fitted and not _has_robust_estimate(estimand):
        yield untested("miscalibrated-propensities", _NO_ROBUST_ESTIMATE)
    if data.discrete or not has_true_propensities(data):
        yield check_private_information(data)
    else:
        yield assumed("logger-saw-more", NO_CONFOUNDER)
    if data.longest > 1:
        yield check_logger_memory(data)
        # A hidden state is harmless if the logger clearly did not act on it.
        if logger_memory_p(data) < _NO_HINT:
            yield check_hidden_state(data)
    if fitted and not continuous and batches(data) is not None:
        yield passed("adaptive-log", "The propensities are fitted for each version of the logger.")
    else:
        yield check_drift(data)


def _has_robust_estimate(estimand: Estimand) -> bool:
    """Return whether Q can be averaged over the target, or it has one action on each row."""
    if isinstance(estimand.target.policy, Policy) or np.isin(estimand.target.taken, (0, 1)).all():
        return True
    try:
        target_choices(estimand)
    except NotApplicableError:
        return False
    return True


def check_recorded(data: Batch) -> Finding:
    fault, excess = audit_propensities(data)
    if fault is not None:
        return Finding("wrong-propensities", "failed", excess, fault.message, fault)
    if data.info.action_space.counts is None:
        return passed("wrong-propensities", "Wrong densities would show in the mean weight.")
    return tested("wrong-propensities", excess, fails=False, message="")


def check_calibration(data: Batch, probabilities: FloatArray, action: IntArray) -> Finding:
    """Return the check that each action is as frequent as predicted, in bands of that prediction."""
    weight, logged = data.weights[data.log.episode], (np.arange(len(action)), action)
    bands, actions = len(_BANDS) + 1, probabilities.shape[1]
    band = np.searchsorted(_BANDS, probabilities) + bands * np.arange(actions)
    mass = weight[:, None] * probabilities
    expected = totals(band.ravel(), mass.ravel(), bands * actions)
    # Weights may follow the action, so a count varies by the larger of the two sums of squares.
    variance = totals(band.ravel(), (mass * (weight[:, None] - mass)).ravel(), bands * actions)
    if data.is_weighted:
        variance = np.maximum(variance, totals(band[logged], weight**2, bands * actions))
    variance *= action_design_effect(data, probabilities[logged])
    found = totals(band[logged], weight, bands * actions)
    tolerated = np.clip(found, expected / _TOLERATED_RATIO, expected * _TOLERATED_RATIO)
    z = np.abs(found - tolerated) / np.sqrt(variance + 1)
    return tested(
        "miscalibrated-propensities",
        z.max(),
        fails=z.max() >= -ndtri(0.005 / np.count_nonzero(expected)),
        message=f"Where the propensity model expects an action {expected[z.argmax()]:.0f} times, it was "
        f"taken {found[z.argmax()]:.0f} times. Pass a better propensity_model=, or record the propensities.",
    )


def check_unused_columns(estimand: Estimand) -> Iterator[Finding]:
    """Yield what the table's unused columns show of the logger."""
    yield from ()

"""Are the propensities those that the logger really used?"""

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.recorded import action_design_effect, audit_propensities
from opegym_evaluators.results import Finding, passed, tested

_BANDS = [0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9]
_TOLERATED_RATIO = 1.25  # Every classifier is a little off, and a large log would show it.


def check_recorded(data: Batch) -> Finding:
    fault, excess = audit_propensities(data)
    if fault is not None:
        return Finding("wrong-propensities", "failed", excess, fault.message, fault)
    if data.info.action_space.counts is None:
        return passed("wrong-propensities", "Wrong densities would show in the mean weight.")
    return tested("wrong-propensities", excess, fails=False, message="")


def check_calibration(data: Batch, probabilities: FloatArray, action: IntArray) -> Finding:
    """Compare how often each action was taken with its forecast, in bands of that forecast."""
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

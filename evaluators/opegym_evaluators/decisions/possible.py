"""Holding a result to the returns that are possible."""

import math
from dataclasses import replace

import numpy as np

from opegym_evaluators.data import Estimand
from opegym_evaluators.decisions.verdict import with_finding
from opegym_evaluators.results import Estimate, Interval, Result, tested

_CODE = "impossible-value"
_ROUNDING = 1e-9


def kept_possible(estimand: Estimand, result: Result) -> Result:
    """Return the result with its value and interval between the returns' floor and ceiling.

    The score keeps the formula's value, because the influence terms describe that one's error.
    """
    returns, estimate = estimand.returns, result.estimate
    floor, ceiling = returns.floor, returns.ceiling
    if returns.possible.width == 0:  # Rewards that never varied show no range.
        return result
    limits = Interval(floor.value, ceiling.value)
    nearest = float(np.clip(estimate.value, *limits))
    if abs(estimate.value - nearest) > _ROUNDING * returns.possible.width:
        estimate = _moved(estimate, nearest, limits)
    low, high = estimate.interval
    relied_on = floor.assumes * (low < floor.value) + ceiling.assumes * (high > ceiling.value)
    cut = Interval(*np.clip(estimate.interval, *limits).tolist())
    estimate = replace(
        estimate,
        value=nearest,
        interval=limits if cut.width == 0 < estimate.interval.width else cut,
        assumptions=tuple(dict.fromkeys((*estimate.assumptions, *relied_on))),
    )
    return replace(result, estimate=estimate)


def _moved(estimate: Estimate, nearest: float, limits: Interval) -> Estimate:
    """The interval moves with the value: the sliver of it that was possible would look precise."""
    excess = estimate.value - nearest
    low, high = estimate.interval
    interval = Interval(-math.inf, math.inf)
    if nearest in estimate.interval:
        interval = Interval(min(low, low - excess), max(high, high - excess))
    finding = tested(
        _CODE,
        abs(excess),
        fails=True,
        message=f"The formula gives {estimate.value:.6g}, outside the possible returns {limits}. "
        "The nearest possible value is shown. Try another method, or collect more episodes.",
    )
    moved = replace(
        estimate,
        interval=interval,
        checks=tuple(check for check in estimate.checks if check.name != _CODE),
        warnings=tuple(warning for warning in estimate.warnings if warning.code != _CODE),
        diagnostics={"formula_value": estimate.value, **estimate.diagnostics},
    )
    return with_finding(moved, finding)

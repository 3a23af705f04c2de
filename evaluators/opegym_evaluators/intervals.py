"""Two-sided intervals from influence terms."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

from opegym_core.arrays import FloatArray
from opegym_evaluators.estimate import Interval


def margin(influence: FloatArray, level: float, extra_variance: float = 0.0) -> float:
    """Return the half-width for an error that is the sum of the independent terms `influence`.

    The quantile is Student's, with Satterthwaite's degrees of freedom, so it grows when a few
    terms carry the variance.
    """
    count, scale = len(influence), float(np.abs(influence).max(initial=0))
    if count < 2 or not math.isfinite(scale):
        return math.inf
    if scale < 1e-150:
        return float(stdtrit(count - 1, (1 + level) / 2)) * math.sqrt(extra_variance)
    squares = np.square(influence / scale)
    variance = float(squares.sum()) * count / (count - 1) + extra_variance / scale / scale
    unsteadiness = float(squares @ squares) - float(squares.sum()) ** 2 / count
    freedom = min(count - 1, 2 * variance * variance / max(unsteadiness, 1e-300))
    return float(stdtrit(freedom, (1 + level) / 2)) * math.sqrt(variance) * scale


def lean(influence: FloatArray, half_width: float, level: float) -> tuple[float, float]:
    """Return the room to add below and above for skewed terms, from the Cornish–Fisher expansion.

    With rare large rewards or weights, a low estimate also has a low standard error.
    """
    scale = float(np.abs(influence).max(initial=0))
    if not 1e-150 < scale < math.inf:
        return 0.0, 0.0
    terms, z = influence / scale, float(ndtri((1 + level) / 2))
    squares = terms * terms
    shift = scale * float(squares @ terms) / float(squares.sum()) * (2 * z * z + 1) / 6
    return min(max(-shift, 0.0), half_width), min(max(shift, 0.0), half_width)


def around(value: float, half_width: float, slack: tuple[float, float] = (0.0, 0.0)) -> Interval:
    return Interval(value - half_width - slack[0], value + half_width + slack[1])


def percentile_interval(values: FloatArray, level: float) -> Interval:
    low, high = np.quantile(values, [(1 - level) / 2, (1 + level) / 2])
    return Interval(float(low), float(high))

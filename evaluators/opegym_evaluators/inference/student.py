"""Student's interval from influence terms, with room for their skew."""

import math

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray
from opegym_evaluators.data import margin
from opegym_evaluators.results import BiasBound, Interval, Score, around, towards


def student_interval(score: Score, level: float) -> Interval:
    assert score.influence is not None
    half_width = margin(score.influence, level, score.extra_variance)
    return around(
        score.value, half_width, score.bias_bound.plus(_skew(score.influence, half_width, level))
    )


def _skew(influence: FloatArray, half_width: float, level: float) -> BiasBound:
    """Return the room for skewed terms, from the Cornish–Fisher expansion.

    With rare large rewards or weights, a low estimate also has a low standard error.
    """
    scale = float(np.abs(influence).max(initial=0))
    if not 1e-150 < scale < math.inf:
        return BiasBound()
    terms, z = influence / scale, float(ndtri((1 + level) / 2))
    squares = terms * terms
    shift = scale * float(squares @ terms) / float(squares.sum()) * (2 * z * z + 1) / 6
    return towards(min(max(shift, -half_width), half_width))

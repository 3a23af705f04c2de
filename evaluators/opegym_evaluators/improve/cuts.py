"""Where exactly a question should cut its column, once the rules on both sides are known."""

import math

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.policies.learned.questions import Among, Below, Features, Test

#: A rule never names a rarer label, which answers no as a new one does.
FEWEST_ROWS_A_LABEL = 10
_PLAUSIBLE = (0.35, 0.65)
# The share of a question's worth that may be given up for a rounder threshold.
_PRICE_OF_ROUNDING = 0.004


def best_cut(test: Test, features: Features, rows: IntArray, edge: FloatArray) -> Test:
    """Return the best test of the same kind. `edge` is what each row gains by a yes over a no."""
    if isinstance(test, Among):
        places = features.places(test.column)[rows]
        labels, label, counts = np.unique(places, return_inverse=True, return_counts=True)
        gain = np.bincount(label, edge)
        chosen = np.where(gain == 0, np.isin(labels, test.places), gain > 0)
        chosen &= counts >= FEWEST_ROWS_A_LABEL
        return Among(test.column, tuple(labels[chosen].tolist())) if chosen.any() else test
    every = features.numbers(test.column)
    numbers = every[rows]
    missing, threshold = np.isnan(numbers), test.threshold
    if math.isfinite(threshold):
        threshold = _threshold(numbers[~missing], edge[~missing], threshold)
    if edge[missing].any():
        side = edge[missing].sum() > 0
    else:
        side = 2 * (numbers < threshold).sum() > (~missing).sum() and math.isfinite(threshold)
    return Below(test.column, threshold, bool(side), bool(np.isnan(every).any()))


def _threshold(numbers: FloatArray, edge: FloatArray, present: float) -> float:
    """Return the roundest number among the cuts that the rows cannot tell from the best.

    The very best cut follows single rows' noise. So each cut is weighed by its likelihood as the
    point where the mean edge changes sign, and the middle of those weights is taken.
    """
    values, place = np.unique(numbers, return_inverse=True)
    if len(values) < 2:
        return present
    worth = np.cumsum(np.bincount(place, edge))[:-1]
    loss = worth.max() - worth
    stake = max(worth.max() - max(edge.sum(), 0), 0)
    close = loss <= _PRICE_OF_ROUNDING * stake
    first, last = int(close.argmax()), int(np.flatnonzero(close)[-1])
    signed = np.where(numbers < present, edge, -edge)[edge != 0]
    if len(signed) and signed.mean() > 0 and signed.var() > 0:
        mass = np.cumsum(np.exp(-loss * 2 * signed.mean() / signed.var()))
        low, high = np.searchsorted(mass, mass[-1] * np.array(_PLAUSIBLE)).tolist()
        overlaps = first <= high and low <= last
        first, last = (min(first, low), max(last, high)) if overlaps else (low, high)
    return roundest(float(values[first]), float(values[last + 1]))


def roundest(low: float, high: float) -> float:
    """Return a number of the fewest digits that is above `low` and at most `high`."""
    if low < 0 <= high:
        return 0.0
    middle, top = low / 2 + high / 2, math.ceil(math.log10(max(abs(low), abs(high))))
    for digits in range(-top, 16 - top):
        for near in (round(middle, digits), round(round(2 * middle, digits) / 2, digits + 1)):
            if low < near <= high:
                return near
        if round(high, digits) == high:
            return high
    return high

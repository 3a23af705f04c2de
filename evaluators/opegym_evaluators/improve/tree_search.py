"""The best next split of a tree, by trying every pair of splits over binned features.

A greedy search misses a split that pays only through the one after it.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio
from opegym_core.policies.learned.schema import Features
from opegym_core.policies.learned.tree import Among, Below, Test
from opegym_evaluators.data import cached

_BINS, _FINE_BINS = 16, 512
_MOST_LABELS_FOR_ALL_SETS = 5
_EVIDENCE_FOR_MANY_LABELS = 2.5  # In standard errors.
_MOST_CODES, _MOST_STATES = 12, 256  # So few whole numbers may well be labels.
# The columns that say least on their own are left out past these, so the cost stays linear.
_MOST_FIRST, _MOST_SECOND = 24, 100
# In a log that is both long and wide, the first split is sought in fewer, by its rows times pairs.
_FEWEST_FIRST, _MOST_WORK = 4, 20_000_000
#: A rule never names a rarer label, which is treated as an unseen one is.
FEWEST_ROWS_A_LABEL = 10
_PLAUSIBLE = (0.35, 0.65)
# The share of a split's worth that may be given up for a rounder threshold.
_PRICE_OF_ROUNDING = 0.004


class _Binned(NamedTuple):
    """Each row's `bin` of one column, the `tests` on it, and by (test, bin) whether it `holds`."""

    bin: IntArray
    tests: list[Test]
    holds: BoolArray


def best_split(features: Features, rows: IntArray, gains: FloatArray, depth: int) -> Test | None:
    """Return the first split of the best tree of depth 1, or of depth 2 if the depth allows.

    `gains` are the rows' weighted scores, by (action, row).
    """
    centred = gains - gains.mean(axis=0)
    columns = [each for each in _binned_columns(features, rows, centred) if each.tests]
    if not columns:
        return None
    if depth == 1:
        values = [_after_one(column, centred) for column in columns]
    else:
        affordable = _MOST_WORK // (len(rows) * min(len(columns), _MOST_SECOND))
        if len(columns) > (firsts := min(max(affordable, _FEWEST_FIRST), _MOST_FIRST)):
            columns.sort(key=lambda column: -_evidence(column, centred))
        values = [_after_two(c, columns[:_MOST_SECOND], centred) for c in columns[:firsts]]
    # Of splits that do equally well, the first is the plainest.
    enough = max(each.max() for each in values) - 1e-12 * np.abs(centred).sum()
    index = next(index for index, each in enumerate(values) if each.max() >= enough)
    return columns[index].tests[int(values[index].argmax())]


def sums_by(group: IntArray, gains: FloatArray, groups: int) -> FloatArray:
    """Return the total by (action, group). A row's gains sum to 0, which spares the last pass."""
    sums = [np.bincount(group, each, groups) for each in gains[:-1]]
    return np.array([*sums, -sum(sums)])


def _best_of_two_sides(yes: FloatArray, total: FloatArray) -> FloatArray:
    return np.asarray(yes.max(axis=0) + (total - yes).max(axis=0))


def _after_one(column: _Binned, gains: FloatArray) -> FloatArray:
    sums = sums_by(column.bin, gains, column.holds.shape[1])
    return _best_of_two_sides(sums @ column.holds.T, sums.sum(axis=1, keepdims=True))


def _after_two(first: _Binned, seconds: list[_Binned], gains: FloatArray) -> FloatArray:
    """Return the value of each test of `first`, if the best second test follows on each side."""
    sides = np.concatenate([first.holds, ~first.holds]).astype(np.float64)
    best, bins = np.full(len(sides), -np.inf), first.holds.shape[1]
    width = max(second.holds.shape[1] for second in seconds)
    offset = first.bin * width
    for second in seconds:
        cells = sums_by(offset + second.bin, gains, bins * width).reshape(-1, bins, width)
        sums = sides @ cells[..., : second.holds.shape[1]]
        values = _best_of_two_sides(sums @ second.holds.T, sums.sum(axis=2, keepdims=True))
        best = np.maximum(best, values.max(axis=1))
    return np.asarray(best.reshape(2, -1).sum(axis=0))


def _evidence(column: _Binned, gains: FloatArray) -> float:
    """Return the most variance of the scores that one of the column's tests explains."""
    bins = column.holds.shape[1]
    share = column.holds @ np.bincount(column.bin, minlength=bins) / len(column.bin)
    sums = sums_by(column.bin, gains, bins)
    excess = sums @ column.holds.T - share * sums.sum(axis=1, keepdims=True)
    return float(ratio((excess**2).sum(axis=0), share * (1 - share)).max())


def _binned_columns(features: Features, rows: IntArray, gains: FloatArray) -> list[_Binned]:
    columns = features.schema.columns
    most_codes = _MOST_STATES if len(columns) == 1 else _MOST_CODES
    by_size, by_label = [], []
    for index, column in enumerate(columns):
        labels, numeric = column.labels, column.holds_numbers
        if numeric:
            edges, fine = fine_bins(features, index)
            by_size.append(_by_size(index, edges, fine.take(rows)))
        if labels is not None and (not numeric or 2 < len(labels) <= most_codes):
            by_label.append(_by_label(index, features.codes(index)[rows], gains))
    return by_size + by_label


@cached
def fine_bins(features: Features, column: int) -> tuple[FloatArray, Array]:
    """Return the lower edges of a column's quantiles, and each row's bin. One more holds the missing.

    Every node of every tree merges these, so that no column is sorted twice.
    """
    numbers = features.numbers(column)
    distinct, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    edges = distinct[_first_of_each(counts, _FINE_BINS)]
    bins = np.searchsorted(edges, numbers, side="right") - 1
    return edges, np.where(np.isnan(numbers), len(edges), bins).astype(np.uint16)


def _first_of_each(counts: IntArray, most: int) -> IntArray:
    """Return where each quantile starts, among ordered values that occur so often."""
    present = np.flatnonzero(counts)
    if len(present) <= most:
        return present
    starts = np.searchsorted(np.cumsum(counts), counts.sum() * np.arange(most) // most, "right")
    # A cut above the least number keeps it apart, even where most rows have it.
    return np.unique([*starts, *present[1 : 1 + (starts[1] == present[0])]])


def _by_size(column: int, fine_edges: FloatArray, fine: Array) -> _Binned:
    """Return a column of numbers in bins, which are quantiles. The last holds the missing ones."""
    counts = np.bincount(fine, minlength=len(fine_edges) + 1)
    starts = _first_of_each(counts[:-1], _BINS)
    edges = fine_edges[starts]
    tests = [Below(column, edge, False) for edge in edges[1:].tolist()]
    if counts[-1] and len(edges):
        tests += [*(test._replace(missing=True) for test in tests), Below(column, math.inf, False)]
    below = edges < np.array([test.threshold for test in tests])[:, None]
    holds = np.column_stack([below, np.array([test.missing for test in tests], dtype=bool)])
    merged = np.searchsorted(starts[1:], np.arange(len(fine_edges)), side="right")
    return _Binned(np.append(merged, len(edges)).take(fine), list(tests), holds)


def _by_label(column: int, codes: IntArray, gains: FloatArray) -> _Binned:
    """Return every set of a few labels. More are sorted by their scores, and cut like numbers."""
    labels, label, counts = np.unique(codes, return_inverse=True, return_counts=True)
    common = counts >= FEWEST_ROWS_A_LABEL
    bins = min(int(common.sum()), _BINS)
    bin_of_label = np.full(len(labels), bins)  # The rare labels share a last bin.
    if bins <= _MOST_LABELS_FOR_ALL_SETS:
        bin_of_label[common] = np.arange(bins)
        sets = np.array(list(itertools.product((False, True), repeat=bins)), dtype=bool)[1:]
    else:
        centred = gains - gains.mean(axis=1, keepdims=True)
        sums, counts = sums_by(label, centred, len(labels))[:, common], counts[common]
        if not _labels_differ(sums, counts, centred):
            return _Binned(label, [], np.zeros((0, len(labels)), dtype=bool))
        direction = np.linalg.eigh((sums / counts) @ sums.T)[1][:, -1]
        bin_of_label[common] = (direction @ sums / counts).argsort().argsort() * bins // len(counts)
        sets = np.concatenate([np.tri(bins, dtype=bool), np.eye(bins, dtype=bool)[1:-1]])
        sets = np.concatenate([sets, ~sets])
        sets = sets[sets.any(axis=1)]
    if common.all():  # Then a set and the rest of the labels make the same split.
        sets = sets[~sets[:, 0]]
    holds = np.column_stack([sets, np.zeros(len(sets), dtype=bool)])
    tests: list[Test] = [Among(column, tuple(labels[row[bin_of_label]].tolist())) for row in holds]
    return _Binned(bin_of_label[label], tests, holds)


def _labels_differ(sums: FloatArray, counts: IntArray, centred: FloatArray) -> bool:
    """Return whether a chi-squared test finds an effect. Labels sorted by luck outbid real splits."""
    freedom = len(counts) - 1
    by_chance = freedom + _EVIDENCE_FOR_MANY_LABELS * math.sqrt(2 * freedom)
    return bool((sums**2 / counts).sum() > by_chance * centred.var(axis=1).sum())


def best_cut(test: Test, features: Features, rows: IntArray, edge: FloatArray) -> Test:
    """Return the best test of the same kind. `edge` is what each row gains by a yes over a no."""
    if isinstance(test, Among):
        codes = features.codes(test.column)[rows]
        labels, label, counts = np.unique(codes, return_inverse=True, return_counts=True)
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
    values, rank = np.unique(numbers, return_inverse=True)
    if len(values) < 2:
        return present
    worth = np.cumsum(np.bincount(rank, edge))[:-1]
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

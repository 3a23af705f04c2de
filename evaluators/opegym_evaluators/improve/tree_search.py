"""The best next question of a tree, by trying every pair of questions over binned features.

A greedy search misses a question that pays only through the one after it.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio
from opegym_core.policies.learned.questions import Among, Below, Features, Test
from opegym_evaluators.improve.cuts import FEWEST_ROWS_A_LABEL

_BINS = 16
_MOST_LABELS_FOR_ALL_SETS = 5
_EVIDENCE_FOR_MANY_LABELS = 2.5  # In standard errors.
_MOST_CODES, _MOST_STATES = 12, 256  # So few whole numbers may well be labels.
# The columns that say least on their own are left out past these, so the cost stays linear.
_MOST_FIRST, _MOST_SECOND = 24, 100


class _Binned(NamedTuple):
    """Each row's `bin` of one column, the `tests` on it, and by (test, bin) whether it `holds`."""

    bin: IntArray
    tests: list[Test]
    holds: BoolArray


def best_question(features: Features, rows: IntArray, gains: FloatArray, depth: int) -> Test | None:
    """Return the first question of the best tree of depth 1, or of depth 2 if there is room for it.

    `gains` are the rows' weighted scores, by (action, row).
    """
    centred = gains - gains.mean(axis=0)
    columns = [each for each in _binned_columns(features, rows, centred) if each.tests]
    if not columns:
        return None
    if depth == 1:
        values = [_after_one(column, centred) for column in columns]
    else:
        if len(columns) > _MOST_FIRST:
            columns.sort(key=lambda column: -_evidence(column, centred))
        values = [_after_two(c, columns[:_MOST_SECOND], centred) for c in columns[:_MOST_FIRST]]
    # Of questions that do equally well, the first is the plainest.
    enough = max(each.max() for each in values) - 1e-12 * np.abs(centred).sum()
    place = next(place for place, each in enumerate(values) if each.max() >= enough)
    return columns[place].tests[int(values[place].argmax())]


def sums_by(group: IntArray, gains: FloatArray, groups: int) -> FloatArray:
    """Return the total by (action, group)."""
    return np.array([np.bincount(group, each, groups) for each in gains])


def _best_of_two_sides(yes: FloatArray, total: FloatArray) -> FloatArray:
    return np.asarray(yes.max(axis=0) + (total - yes).max(axis=0))


def _after_one(column: _Binned, gains: FloatArray) -> FloatArray:
    sums = sums_by(column.bin, gains, column.holds.shape[1])
    return _best_of_two_sides(sums @ column.holds.T, sums.sum(axis=1, keepdims=True))


def _after_two(first: _Binned, seconds: list[_Binned], gains: FloatArray) -> FloatArray:
    """Return the value of each test of `first`, if the best second test follows on each side."""
    sides = np.concatenate([first.holds, ~first.holds]).astype(np.float64)
    best = np.full(len(sides), -np.inf)
    for second in seconds:
        shape = (first.holds.shape[1], second.holds.shape[1])
        cells = sums_by(first.bin * shape[1] + second.bin, gains, math.prod(shape))
        sums = sides @ cells.reshape(-1, *shape)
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
    for place, (_, labels) in enumerate(columns):
        numeric = features.holds_numbers(place)
        if numeric:
            by_size.append(_by_size(place, features.numbers(place)[rows]))
        if labels is not None and (not numeric or 2 < len(labels) <= most_codes):
            by_label.append(_by_label(place, features.places(place)[rows], gains))
    return by_size + by_label


def _by_size(column: int, numbers: FloatArray) -> _Binned:
    """Bins are quantiles, and the last holds the missing numbers."""
    missing = np.isnan(numbers)
    known = np.sort(numbers[~missing])
    edges = np.unique(known)
    if len(edges) > _BINS:
        at_quantiles = known[len(known) * np.arange(_BINS) // _BINS]
        # A cut above the least number keeps it apart, even where most rows have it.
        edges = np.unique([*at_quantiles, *edges[1 : 1 + (at_quantiles[1] == edges[0])]])
    bins = len(edges) + 1
    tests = [Below(column, edge, False) for edge in edges[1:].tolist()]
    if missing.any() and len(known):
        tests += [*(test._replace(missing=True) for test in tests), Below(column, math.inf, False)]
    holds = np.array([[*(edges < test.threshold), test.missing] for test in tests], dtype=bool)
    place = np.where(missing, bins - 1, np.searchsorted(edges, numbers, side="right") - 1)
    return _Binned(place, list(tests), holds.reshape(len(tests), bins))


def _by_label(column: int, places: IntArray, gains: FloatArray) -> _Binned:
    """Try every set of a few labels. More are put in order by their scores, and cut like numbers."""
    labels, label, counts = np.unique(places, return_inverse=True, return_counts=True)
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
    if common.all():  # Then a set and the rest of the labels make the same question.
        sets = sets[~sets[:, 0]]
    holds = np.column_stack([sets, np.zeros(len(sets), dtype=bool)])
    tests: list[Test] = [Among(column, tuple(labels[row[bin_of_label]].tolist())) for row in holds]
    return _Binned(bin_of_label[label], tests, holds)


def _labels_differ(sums: FloatArray, counts: IntArray, centred: FloatArray) -> bool:
    """A chi-squared test. Many labels in order of their luck would outbid any real question."""
    freedom = len(counts) - 1
    by_chance = freedom + _EVIDENCE_FOR_MANY_LABELS * math.sqrt(2 * freedom)
    return bool((sums**2 / counts).sum() > by_chance * centred.var(axis=1).sum())

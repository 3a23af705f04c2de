"""An observation as a place and a reading.

A place is an observed part of the state, which follows from the place and action before it.
A reading is a noisy view of the hidden state. Real-valued readings are cut into fine cells, so that
EM learns each state's emissions as a histogram, whatever their shape.
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_evaluators.fits.features import standardised
from opegym_evaluators.sample import Sample, combine

_FEW_VALUES = 12  # A part with no more is first tried as a reading.
_MOST_READINGS, _MOST_MIMICKED = 40, 8
# A place has few successors, or far fewer than it has values.
_LIKELY_REPEAT, _LIKELIER_REPEAT = 0.25, 4
_CELLS_BY_DIRECTIONS = {1: 20, 2: 32, 3: 40}
_ROWS_A_CELL = 100
_DIRECTION_LEVEL = 1e-4
_MOST_LOGGED_ACTIONS = 10


class View(NamedTuple):
    """Each row's place and reading, numbered from 0."""

    place: IntArray
    reading: IntArray


def choices_of_places(sample: Sample) -> list[frozenset[int]]:
    """Return which parts of the observation to take for the place, the likelier choice first."""
    labels = {
        number: combine(*rows.T)
        for number, (part, rows) in enumerate(_parts(sample))
        if part.counts is not None and np.ptp(rows)
    }
    repeats = {number: _repeats(sample, values) for number, values in labels.items()}
    places = frozenset(
        number
        for number, (after_the_same, at_random) in repeats.items()
        if labels[number].max() >= _FEW_VALUES
        and after_the_same > min(_LIKELY_REPEAT, _LIKELIER_REPEAT * at_random)
    )
    if places:
        few = sample.discrete and sample.numbering.states <= _MOST_READINGS
        return [places, frozenset()] if few else [places]
    steadiest = sorted(repeats, key=lambda number: np.subtract(*repeats[number]))[-1:]
    # A few hidden states can stand in for one label with few values.
    has_room = len(_parts(sample)) > 1 or any(x.max() >= _MOST_MIMICKED for x in labels.values())
    return [places, frozenset(steadiest)] if steadiest and has_room else [places]


def view_of(sample: Sample, places: frozenset[int], seed: int) -> View:
    parts, nothing = _parts(sample), np.zeros(sample.steps, dtype=np.int64)
    place = combine(nothing, *(column for number in places for column in parts[number][1].T))
    others = [part for number, part in enumerate(parts) if number not in places]
    if sample.discrete or not others:
        return View(place, combine(nothing, *(column for _, rows in others for column in rows.T)))
    features = np.hstack([_as_numbers(*part) for part in others])
    return View(place, _cells(_telling_directions(sample, standardised(features)), seed))


def _parts(sample: Sample) -> list[tuple[spaces.Space, Array]]:
    space, rows = sample.info.observation_space, sample.log.observation.reshape(sample.steps, -1)
    if isinstance(space, spaces.Product):
        return list(zip(space.parts, space.split(rows), strict=True))
    return [(space, rows)]


def _repeats(sample: Sample, values: IntArray) -> tuple[float, float]:
    """Return the chance that two rows have one value: after the same value and action, and at all."""
    later = np.flatnonzero(sample.log.step)
    before = combine(values[later - 1], *sample.log.action[later - 1].reshape(len(later), -1).T)

    def pairs(groups: IntArray) -> float:
        sizes = np.bincount(groups).astype(np.float64)
        return float(sizes @ (sizes - 1))

    after_the_same = pairs(combine(before, values[later])) / max(pairs(before), 1)
    return after_the_same, pairs(values[later]) / len(later) ** 2


def _as_numbers(part: spaces.Space, rows: Array) -> FloatArray:
    """A few labels become indicators. A missing number becomes the mean, beside an indicator."""
    if isinstance(part, spaces.Finite) and len(part.labels) <= _FEW_VALUES:
        return np.asarray(rows == np.arange(1, len(part.labels)), dtype=np.float64)
    missing = np.isnan(values := rows.astype(np.float64))
    means = ratio(np.nansum(values, axis=0), (~missing).sum(axis=0))
    return np.hstack([np.where(missing, means, values), missing[:, missing.any(axis=0)]])


def _telling_directions(sample: Sample, features: FloatArray) -> FloatArray:
    """Project the features on the directions that tell the hidden states apart.

    Given its state, a reading is independent of the rest of the log. So those are the directions
    that the neighbouring steps predict: the canonical variates (Hotelling, 1936).
    """
    if features.shape[1] == 1:
        return features
    log, whitened = sample.log, _whitened(features)
    action = spaces.to_index(log.info.action_space, log.action)
    common = np.argsort(-np.bincount(action))[:_MOST_LOGGED_ACTIONS]
    taken = action[:, None] == common
    paid = taken * standardised(log.reward.argsort().argsort().astype(np.float64))[:, None]
    has_past = (log.step > 0)[:, None]
    before = np.roll(np.hstack([whitened, taken, paid]), 1, axis=0) * has_past
    after = np.roll(whitened * has_past, -1, axis=0)
    rest = _whitened(np.hstack([before, after, taken, paid]))
    directions, correlations, _ = np.linalg.svd(whitened.T @ rest / log.steps, full_matrices=False)

    # Bartlett's test of whether any correlation is left after the first few.
    used = np.arange(len(correlations))
    left = log.steps * np.cumsum(correlations[::-1] ** 2)[::-1]
    freedom = (whitened.shape[1] - used) * (rest.shape[1] - used)
    telling = int((chdtrc(freedom, left) < _DIRECTION_LEVEL).sum())
    count = min(max(telling, 1), max(_CELLS_BY_DIRECTIONS))
    return np.asarray(whitened @ (directions * correlations)[:, :count])


def _whitened(columns: FloatArray) -> FloatArray:
    centred = columns - columns.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    kept = variances >= 1e-9 * variances.max()
    return np.asarray(centred @ axes[:, kept] / np.sqrt(variances[kept] + 1e-300))


def _cells(points: FloatArray, seed: int) -> IntArray:
    """Return each point's cell. The cells are numbered along the first direction."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    count = min(_CELLS_BY_DIRECTIONS[points.shape[1]], max(len(points) // _ROWS_A_CELL, 2))
    # Outliers would take cells of their own.
    points = np.clip(points, *np.quantile(points, [0.005, 0.995], axis=0))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        cell = KMeans(count, n_init=1, max_iter=20, random_state=seed).fit_predict(points)
    centres = ratio(totals(cell, points[:, 0], count), np.bincount(cell, minlength=count))
    return combine(centres.argsort().argsort()[cell])

"""An observation as an observed state and an emission.

The observed state follows from the one before it and the action. The emission is a noisy reading of
the hidden state. Real-valued ones are cut into fine cells, so that EM learns each state's emissions
as a histogram, whatever their shape.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals
from opegym_core.cores import lock_for
from opegym_core.data import spaces
from opegym_evaluators.data import CLEARLY, Batch, cached, combine, indicator, mid_ranks
from opegym_evaluators.nuisance.features import amounts, numeric, standardised
from opegym_evaluators.nuisance.latent.observed import FEW_VALUES, Moves, split_label

_LEAST_AUTOCORRELATION = 0.08  # The generator's emissions stay under 0.04.
_LEAST_IN_QUARTILES = 0.12
_MOST_EMISSIONS, MOST_MIMICKED = 40, 8
_CELLS_BY_DIRECTIONS = {1: 20, 2: 32, 3: 40}
_ROWS_A_CELL = 100
_MOST_LOGGED_ACTIONS = 10


class View(NamedTuple):
    """Each row's observed state and its `reading`, the emission, both numbered from 0.

    If the emissions are cells, `points` is what was cut into them: a linear function of the
    observation's components other than `observed_components`.
    """

    observed: IntArray
    reading: IntArray
    observed_components: frozenset[int] = frozenset()
    points: FloatArray | None = None


def views(data: Batch, seed: int) -> Iterator[View]:
    """Yield the ways to read the observation that are worth a fit, the likeliest first."""
    moves, components = Moves(data.log), _components(data)
    labels = {
        number: combine(*rows.T)
        for number, (space, rows) in enumerate(components)
        if space.counts is not None and np.ptp(rows)
    }
    one_label = len(components) == len(labels) == 1
    split = split_label(moves, labels[0]) if one_label else None
    is_clear = split is not None and moves.are_sparse(split[0])
    if split and is_clear:
        yield _of_labels(data, *split)
    # A few hidden states can stand in for one label with few values.
    is_large = not one_label or labels[0].max() >= MOST_MIMICKED
    chosen = frozenset(n for n, values in labels.items() if is_large and moves.is_state(values))
    yield _view(data, chosen, seed)
    if split and not is_clear:
        yield _of_labels(data, *split)
    if chosen and data.discrete and data.numbering.states <= _MOST_EMISSIONS:
        yield _view(data, frozenset(), seed)
    if labels and not chosen:
        steadiest = max(labels, key=lambda number: np.subtract(*moves.repeats(labels[number])))
        yield _view(data, frozenset([steadiest]), seed)


def _view(data: Batch, chosen: frozenset[int], seed: int) -> View:
    """Return the view in which the numbered components are the observed state."""
    components, nothing = _components(data), np.zeros(data.steps, dtype=np.int64)
    observed = combine(nothing, *(column for n in chosen for column in components[n][1].T))
    others = [component for n, component in enumerate(components) if n not in chosen]
    if data.discrete or not others:
        return _of_labels(
            data, observed, combine(nothing, *(x for _, rows in others for x in rows.T))
        )
    features = np.hstack([_as_numbers(*component) for component in others])
    points = _telling_directions(data, standardised(features))
    return View(by_first_row(observed), _cells(points, seed), chosen, points)


def _of_labels(data: Batch, observed: IntArray, reading: IntArray) -> View:
    """Return a view whose numbers do not depend on the labels' names. Emissions go by their mean reward."""
    paid = totals(reading, data.log.reward, 0) / np.bincount(reading)
    return View(by_first_row(observed), combine(paid[reading], by_first_row(reading)))


def by_first_row(labels: IntArray) -> IntArray:
    """Return the labels numbered in the order in which they first occur."""
    _, first, number = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[number]


def _components(data: Batch) -> list[tuple[spaces.Space, Array]]:
    space, rows = data.info.observation_space, data.log.observation.reshape(data.steps, -1)
    if isinstance(space, spaces.Product):
        return list(zip(space.parts, space.split(rows), strict=True))
    return [(space, rows)]


def _as_numbers(space: spaces.Space, rows: Array) -> FloatArray:
    """Return a few labels as indicators, and a missing number as the mean beside an indicator."""
    if isinstance(space, spaces.Finite) and len(space.labels) <= FEW_VALUES:
        return np.asarray(rows == np.arange(1, len(space.labels)), dtype=np.float64)
    missing = np.isnan(values := rows.astype(np.float64))
    means = ratio(np.nansum(values, axis=0), (~missing).sum(axis=0))
    return np.hstack([np.where(missing, means, values), missing[:, missing.any(axis=0)]])


def _telling_directions(data: Batch, features: FloatArray) -> FloatArray:
    """Return the features projected on the directions that tell the hidden states apart.

    Given its state, an emission is independent of the rest of the log. So those are the directions
    that the neighbouring steps predict: the canonical variates (Hotelling, 1936).
    """
    if features.shape[1] == 1:
        return features
    log, whitened = data.log, _whitened(features)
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
    telling = int((chdtrc(freedom, left) < CLEARLY).sum())
    count = min(max(telling, 1), max(_CELLS_BY_DIRECTIONS))
    return np.asarray(whitened @ (directions * correlations)[:, :count])


def _whitened(columns: FloatArray) -> FloatArray:
    centred = columns - columns.mean(axis=0)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    kept = variances >= 1e-9 * variances.max()
    return np.asarray(centred @ axes[:, kept] / np.sqrt(variances[kept] + 1e-300))


def without_outliers(points: FloatArray) -> FloatArray:
    """Return the points with the farthest clipped, which would take cells of their own."""
    return np.asarray(np.clip(points, *np.quantile(points, [0.005, 0.995], axis=0)))


def _cells(points: FloatArray, seed: int) -> IntArray:
    """Return each point's cell. The cells are numbered along the first direction."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    count = min(_CELLS_BY_DIRECTIONS[points.shape[1]], max(len(points) // _ROWS_A_CELL, 2))
    points = without_outliers(points)
    # Python keeps one list of filters for all threads.
    with lock_for(warnings), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        cell = KMeans(count, n_init=1, max_iter=20, random_state=seed).fit_predict(points)
    centres = ratio(totals(cell, points[:, 0], count), np.bincount(cell, minlength=count))
    return combine(centres.argsort().argsort()[cell])


@cached
def state_is_continuous(data: Batch) -> bool:
    """Return whether the features' residuals from their cluster means are autocorrelated.

    Emissions of a few states are not, so then no fit need be tried.
    """
    view = next(views(data.glimpse, 0)) if spaces.is_finite(data.info.action_space) else None
    if view is None or view.points is None:
        return False
    within = _within(without_outliers(view.points), view.reading)
    return _autocorrelation(within, data.glimpse) > _LEAST_AUTOCORRELATION


def moves_smoothly(data: Batch) -> bool:
    """Return the same for any feature within its quartiles. That sees more, but errs on several states."""
    columns = numeric(data.glimpse).to_numpy()
    columns = standardised(columns[:, amounts(columns)]).clip(-3, 3)
    quartiles = ((4 * mid_ranks(x, 0 * data.glimpse.log.step)).astype(np.int64) for x in columns.T)
    within = (_within(x[:, None], cell) for x, cell in zip(columns.T, quartiles, strict=True))
    return any(_autocorrelation(x, data.glimpse) > _LEAST_IN_QUARTILES for x in within)


def _within(points: FloatArray, cell: IntArray) -> FloatArray:
    sizes = np.bincount(cell)
    return np.asarray(points - ratio(indicator(cell, len(sizes)) @ points, sizes[:, None])[cell])


def _autocorrelation(points: FloatArray, data: Batch) -> float:
    later = np.flatnonzero(data.log.step)
    return float(ratio((points[later] * points[later - 1]).sum(), (points[later] ** 2).sum()))

"""The bias that the counted model may have for cells that a learning logger abandoned.

This is a heuristic and never a guarantee. A learner stops visiting a cell that looked unlucky,
which biases its mean by about a standard error. Such biases add up, whereas noise cancels.
"""

import math

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, totals
from opegym_evaluators.data import Batch, CountTable, Estimand, cached
from opegym_evaluators.nuisance.counted import CountedModel
from opegym_evaluators.nuisance.model_errors import first_order_errors
from opegym_evaluators.nuisance.rollout import Rollout
from opegym_evaluators.results import BiasBound

DRIFT_GAIN, _MOST_PERIODS = 5, 2000
_REACH_OF_LUCK, _FADE = 3.0, 4.0  # In standard errors; past the reach, a shortfall fades out.


def drifts(visits: CountTable, cells: int, periods: int) -> FloatArray:
    """Return how far each cell's share of its visits ever runs from the share of periods gone."""
    (cell, period), counts = visits.keys, visits.counts
    whole = totals(cell, counts, cells)
    so_far = np.cumsum(counts) - (np.cumsum(whole) - whole)[cell]
    gaps = np.maximum(
        so_far / whole[cell] - (period + 1) / periods,
        period / periods - (so_far - counts) / whole[cell],
    )
    drift = np.zeros(cells)
    np.maximum.at(drift, cell, gaps)
    return drift


@cached
def _exposure(data: Batch, model: CountedModel, learned: bool) -> FloatArray:
    if learned:
        # The best of several actions is flattered more than the better of two.
        return np.full(model.size, math.sqrt(math.log2(max(model.shape[2], 2))))
    if not data.info.ordered:
        return np.ones(model.size)
    periods = min(data.episodes, _MOST_PERIODS)
    cell = model.cells_of(data)
    drift = drifts(
        CountTable.of((cell, data.log.episode * periods // data.episodes)), model.size, periods
    )
    drift[np.bincount(cell, minlength=model.size) == 0] = 1  # A subsample shows nothing of it.
    return np.minimum(1, DRIFT_GAIN * drift)


def drift_bias_bound(estimand: Estimand, rollout: Rollout) -> BiasBound:
    """Return how far a learner's luck may have moved the value, from each cell's part in it."""
    errors, model = first_order_errors(estimand, rollout), rollout.model
    cell_variance, shortfall = errors.cell_variance + errors.unseen_variance, shortfalls(rollout)
    exposure = _exposure(estimand.data, model, estimand.options.learned)
    errors_by_cell = np.sqrt(cell_variance)
    bias_bound = float(exposure @ errors_by_cell)
    # A timid learner drops a cell on worse luck than one standard error. So the interval also
    # reaches the value that holds if every shortfall within the reach of luck was luck.
    excess = np.maximum(np.abs(shortfall) - _REACH_OF_LUCK * errors_by_cell, 0)
    luck = np.minimum(exposure, 1) * np.maximum(np.abs(shortfall) - _FADE * excess, 0)

    def bound(side: BoolArray) -> float:
        # The Wald term already covers some of these cells' luck.
        covered = np.sqrt(cell_variance[side & (luck > 0)].sum()) / 2
        return max(bias_bound, float(luck[side].sum() - covered))

    return BiasBound(bound(shortfall < 0), bound(shortfall > 0))


def shortfalls(rollout: Rollout) -> FloatArray:
    """Return what each cell costs the target, against the logger's favourite action in its state."""
    shortfall = np.zeros(rollout.model.size)
    for step, (q, _) in enumerate(rollout.values[:-1]):
        counts = rollout.counts(step)
        favourite = rollout.model.visits[counts.cells].reshape(q.shape[1:]).argmax(axis=1)
        regret = np.take_along_axis(q, favourite[None, :, None], axis=2) - q
        mass = counts.redirect(rollout.wanted(step))
        shortfall[counts.cells] += (mass * regret).sum(axis=0).ravel()
    return shortfall

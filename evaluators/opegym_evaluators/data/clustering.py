"""How much less rows tell when they come in groups that are alike."""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_evaluators.data.count_table import CountTable
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.data.groups import common

_MOST_ACTIONS = 10


def design_effect(group: IntArray, deviations: FloatArray) -> float:
    """Return the variance of the deviations' sum by groups, over that by rows (Kish, 1965)."""
    by_group, by_row = totals(group, deviations, 0), float(deviations @ deviations)
    return float(by_group @ by_group) / by_row if by_row else 1.0


def recorded_design_effect(data: Batch) -> float:
    """Return `action_design_effect` for the recorded propensities, of a log that may be in parts."""
    if not spaces.is_finite(data.info.action_space):
        return 1.0
    tally = data.sum(_actions)
    commonest = np.sort(
        tally.keys[0][np.argsort(-tally.counts, kind="stable")[: _MOST_ACTIONS - 1]]
    )
    sums, rows, squares = data.sum(_inverse_propensities, commonest)
    mean = sums.sum(axis=0) / data.steps
    by_unit = np.square(sums - rows[:, None] * mean).sum(axis=0)
    by_row = squares - data.steps * mean**2
    varies = by_row > 1e-9 * squares
    return float((by_unit[varies] / by_row[varies]).max(initial=1))


def _actions(part: Batch) -> CountTable:
    return CountTable.of([spaces.to_index(part.info.action_space, part.log.action)])


def _inverse_propensities(
    part: Batch, commonest: IntArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return Σ 1/p by (term, action), the rows by term, and Σ 1/p² by action. Rare ones are pooled."""
    log, terms = part.log, part.clusters.term_count
    assert log.propensity is not None
    taken, term = (
        spaces.to_index(log.info.action_space, log.action),
        part.clusters.term[log.episode],
    )
    action = np.where(np.isin(taken, commonest), np.searchsorted(commonest, taken), len(commonest))
    place = term.astype(np.int64) * _MOST_ACTIONS + action
    sums = totals(place, 1 / log.propensity, terms * _MOST_ACTIONS).reshape(terms, -1)
    return sums, part.clusters.sums(log.lengths), totals(action, log.propensity**-2, _MOST_ACTIONS)


def action_design_effect(
    data: Batch, propensity: FloatArray, item: IntArray | None = None
) -> float:
    """Return how much more counts vary because a unit keeps its action, or its `item` in a slot."""
    log, units = data.log, data.clusters
    if units.declared is None or not spaces.is_finite(log.info.action_space):
        return 1.0
    taken = spaces.to_index(log.info.action_space, log.action) if item is None else item
    index = np.unique(taken, return_inverse=True)[1]
    action, unit = common(index, _MOST_ACTIONS), units.declared[log.episode]
    counts = ((action == each) / propensity for each in np.unique(action))
    return max(1.0, *(design_effect(unit, count - count.mean()) for count in counts))

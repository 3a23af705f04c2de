"""Does one step's residual foretell the next one's? Sharp tests for a log of tables.

A test of independence spreads its power over thousands of cells. These have a few degrees of
freedom, and ask about what a value is made of: the reward, alone and with the next state's worth.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from opegym_core.arrays import FloatArray, IntArray, ratio, renumber, totals
from opegym_evaluators.data import UNKNOWN, Batch, CountTable, cached
from opegym_evaluators.nuisance.counted import steps_agree
from opegym_evaluators.nuisance.weights import running_sum

_STEADY = 20  # A sum that fewer rows dominate is far from normal.
_FEW_ACTIONS = 4
_PRIOR_VISITS = 5
_ROWS_AT_ONCE = 1 << 14
#: The kinds of residual, in the order of `_CellMeans.means`. Those before _NUMBER are outcomes.
_REWARD, _WORTH, _NUMBER, _SHARE = range(4)


class Autocorrelation(NamedTuple):
    p_value: float
    #: The largest standardised covariance of a residual with the past, in units of reward.
    size: float
    #: The number of rows that had another of their cell to be compared with.
    comparisons: float


@dataclass(frozen=True, eq=False)
class _CellMeans:
    """`means` has, by cell: the reward, the next state's worth, and how far the action's number and
    its share are from what is usual in its state."""

    cells: CountTable
    pooled: bool
    worth: FloatArray  # By (half of the episodes, outcome).
    means: FloatArray


@cached
def residual_autocorrelation(data: Batch) -> Autocorrelation:
    usual = _usual(data)
    past_sums = _past_sums(data, usual)
    compared = past_sums[0]
    sums, squares, fourths, past_squares = _products(
        data, usual, compared, ratio(past_sums[1:], compared)
    )
    steady = squares**2 > _STEADY * fourths
    # A pair of actions that lacks the rare, large terms would otherwise seem to have no noise.
    unseen = ratio(fourths.sum(axis=2), squares.sum(axis=2))[..., None]
    statistics = ratio(sums**2, squares + unseen) * steady
    by_actions = chdtrc(steady.sum(axis=2), statistics.sum(axis=2))
    sums, squares, fourths = (x.sum(axis=2) for x in (sums, squares, fourths))
    overall = chdtrc(1, ratio(sums**2, squares))[squares**2 > _STEADY * fourths]
    p_values = np.append(overall, by_actions[:, :_SHARE][steady[:, :_SHARE].any(axis=2)])
    size = ratio(np.abs(sums), np.sqrt(past_squares * compared.sum())).max()
    p_value = min(1.0, p_values.min(initial=1) * max(len(p_values), 1))
    return Autocorrelation(float(p_value), float(size), float(np.maximum(compared - 1, 0).sum()))


def _usual(data: Batch) -> _CellMeans:
    visits, later_rewards = _later_rewards(data)
    average = later_rewards.sum() / visits.sum()
    # Each half of the episodes uses the other's worths, so that no row is measured by its own past.
    worth = (average + (later_rewards - average * visits) / (visits + _PRIOR_VISITS))[::-1]
    worth = np.column_stack([worth, np.zeros(2)])
    pooled = steps_agree(data)
    cells = _cell_sums(data, pooled, worth)
    state, action = np.divmod(cells.keys[1], data.numbering.actions)
    in_state = totals(state, cells.counts, 0)[state]
    usual_action = totals(state, cells.counts * action, 0)[state] / in_state
    pair = renumber(cells.keys[1])[1]
    share = totals(pair, cells.counts, 0)[pair] / in_state
    usual_share = totals(state, cells.counts * share, 0)[state] / in_state
    means = [
        *(x / cells.counts for x in cells.sums[1:]),
        action - usual_action,
        share - usual_share,
    ]
    return _CellMeans(cells, pooled, worth, np.array(means))


def _later_rewards(data: Batch) -> tuple[IntArray, FloatArray]:
    log, states = data.log, data.cells.states
    so_far = running_sum(log, log.reward)
    to_go = so_far[log.last_rows][log.episode] - so_far + log.reward
    place = data.log.episode % 2 * states + data.cells.state
    visits = np.bincount(place, minlength=2 * states).reshape(2, states)
    return visits, totals(place, to_go, 2 * states).reshape(2, states)


def _keys(data: Batch, pooled: bool) -> tuple[IntArray, IntArray]:
    layer = data.log.step * (not pooled) * 2 + (data.cells.outcome == UNKNOWN)
    return layer * 2 + data.log.episode % 2, data.cells.pair


def _cell_sums(data: Batch, pooled: bool, worth: FloatArray) -> CountTable:
    return CountTable.of(
        _keys(data, pooled), data.log.reward, worth[data.log.episode % 2, data.cells.outcome]
    )


class _Rows(NamedTuple):
    """The rows that are compared, with their residuals and their past by (kind, row)."""

    cell: IntArray
    actions: IntArray
    residuals: FloatArray
    past: FloatArray


@cached
def _cell_of_rows(data: Batch, usual: _CellMeans) -> IntArray:
    return usual.cells.find(*_keys(data, usual.pooled))


def _blocks(data: Batch, usual: _CellMeans) -> Iterator[_Rows]:
    """Yield the rows a block at a time, since their residuals take longer to store than to work out."""
    size = max(_ROWS_AT_ONCE, len(usual.cells))  # Each block also costs a pass over the cells.
    for start in range(0, data.log.steps, size):
        yield _rows(data, usual, start, start + size)


def _rows(data: Batch, usual: _CellMeans, start: int, stop: int) -> _Rows:
    log, cells, lead = data.log, data.cells, min(start, 2)
    block = slice(start - lead, stop)  # The rows in the lead serve only as the others' past.
    cell, step, taken = _cell_of_rows(data, usual)[block], log.step[block], cells.action[block]
    residuals = usual.means.take(cell, axis=1)
    residuals[_REWARD] = log.reward[block] - residuals[_REWARD]
    worth = usual.worth[log.episode[block] % 2, cells.outcome[block]]
    residuals[_WORTH] = residuals[_REWARD] + worth - residuals[_WORTH]
    outcomes = residuals[:_NUMBER]
    outcomes[np.abs(outcomes) < 1e-9 * np.abs(data.summary.rewards).max()] = 0
    # Two rows that share a small cell's mean are anticorrelated by that alone.
    small = usual.cells.counts[cell] < np.sqrt(data.steps)
    later = lead + np.flatnonzero(((step > 0) & ~(small & (cell == np.roll(cell, 1))))[lead:])
    action, before = taken[later], taken[later - 1]
    past = residuals.take(later - 1, axis=1)
    past[_SHARE] *= residuals[_SHARE, later]
    actions = (before * cells.actions + action) * (cells.actions <= _FEW_ACTIONS)
    # Habits repeat actions too, but only something that lasts brings one back after a change.
    returns = (action == taken[later - 2]) & (step[later] > 1) & (action != before)
    past = np.vstack([past, action == before, returns])
    return _Rows(cell[later], actions, outcomes.take(later, axis=1), past)


def _past_sums(data: Batch, usual: _CellMeans) -> FloatArray:
    def of_block(rows: _Rows) -> FloatArray:
        columns = (np.ones(len(rows.cell)), *rows.past)
        return np.array([totals(rows.cell, x, len(usual.cells)) for x in columns])

    return np.asarray(sum(map(of_block, _blocks(data, usual))))


def _products(
    data: Batch, usual: _CellMeans, compared: FloatArray, usual_past: FloatArray
) -> tuple[FloatArray, ...]:
    """Return the sums of the products, their squares and their fourth powers, by (residual, past,
    pair of actions), and the past's own squares."""
    inflation = compared / np.maximum(compared - 1, 1)
    by_block = [_sum_products(rows, usual_past, inflation) for rows in _blocks(data, usual)]
    return tuple(np.sum(each, axis=0) for each in zip(*by_block, strict=True))


def _sum_products(
    rows: _Rows, usual_past: FloatArray, inflation: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return one block's sums. `inflation` restores the variance that a cell's own mean takes out."""
    cell, actions, residuals, past = rows
    centred = past - usual_past.take(cell, axis=1)
    centred[np.abs(centred) < 1e-12] = 0
    powers = np.zeros((3, len(residuals), len(past), _FEW_ACTIONS**2))
    for kind, earlier in np.ndindex(len(residuals), len(past)):
        terms = residuals[kind] * centred[earlier]
        squares = terms * terms * inflation[cell]
        for power, values in enumerate((terms, squares, squares * squares)):
            powers[power, kind, earlier] = totals(actions, values, _FEW_ACTIONS**2)
    return powers[0], powers[1], powers[2], (centred**2).sum(axis=1)

"""Does the whole past tell anything that the present observation does not? The test for tables.

`partial.py` makes it for features, on the same `windows`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_evaluators.data import (
    CLASSES,
    UNKNOWN,
    Batch,
    cached,
    cached_on_population,
    combine,
    common,
    indicator,
    sum_to_go,
)
from opegym_evaluators.data.correlation import NOT_RUN, Correlation, Residuals, clearest
from opegym_evaluators.nuisance.counted import steps_agree
from opegym_evaluators.nuisance.features import indicators
from opegym_evaluators.premises.change import Change, clearest_change

#: The lags of each window. Later lags are pooled, and the last window is the whole past.
_LAGS = ((1, 1), (2, 2), (3, 3), (4, 4), (5, 8), (9, 16), (1, None))
#: The columns of `_signals`. All the rest are of the action too.
_SIGNALS = ("reward", "reward", "observation", "observation", "action")
_OWN_GROUP = 0.04  # A state with this share of the rows is tested apart.
_BLOCKS = 1000
_PRIOR_VISITS = 5
# With fewer rows to compare, a fault that moves the answer would pass unseen.
_FEWEST_COMPARISONS, _LEAST_COMPARED_SHARE = 20, 0.1


class Window(NamedTuple):
    """Some signals' `sums` over the steps at these `lags` before each row, and how many those usually are."""

    lags: tuple[int, int | None]
    sums: FloatArray
    length: float


def windows(signals: FloatArray, step: IntArray) -> Iterator[Window]:
    """Yield each window of an episode's past, for signals by (row, column)."""
    row = np.arange(len(step))
    before = np.cumsum(signals, axis=0) - signals
    for nearest, farthest in _LAGS:
        if step.max() < (nearest if farthest else 2):
            continue
        reach = step if farthest is None else np.minimum(step, farthest)
        skipped = np.minimum(step, nearest - 1)
        sums = before.take(row - skipped, axis=0) - before.take(row - reach, axis=0)
        yield Window((nearest, farthest), sums, float((reach - skipped)[reach > skipped].mean()))


@cached_on_population
def outcomes_by_past(data: Batch) -> Correlation:
    """Return how the reward and the next state's worth follow the past, given state and action.

    Its size is in standard deviations of the outcome, if every step of a window moves by one of its own.
    """
    return _given_the_cell(data.spaced, _outcomes(data.spaced))


def errors_by_past(data: Batch, errors: FloatArray) -> Correlation:
    """Return how a model's errors by (row, column) follow the past, given state and action."""
    return _given_the_cell(data.spaced, errors[data.spaced_rows])


def _given_the_cell(data: Batch, errors: FloatArray) -> Correlation:
    """Return the clearest correlation, overall or within the commoner states and actions."""
    cells = data.cells
    states = int((np.bincount(cells.state) > _OWN_GROUP * data.steps).sum()) + 1
    group = combine(common(cells.action, CLASSES), common(cells.state, states))
    return _by_past(data, errors, _cell(data), group, _repeats(data))


@cached_on_population
def choices_by_past(data: Batch) -> Correlation:
    """Return how the logger's action follows the past, given the step and the state."""
    data = data.spaced
    cells = data.cells
    situation = combine(_half(data), data.log.step, cells.state)
    taken = indicators(common(cells.action, CLASSES))
    return _by_past(data, taken[:, : max(taken.shape[1] - 1, 1)], situation, None, None)


def late_effect(data: Batch, taken: FloatArray, gamma: float, errors: FloatArray | None) -> Change:
    """Return how far a model's value is off if outcomes follow how often the target was obeyed before.

    `taken` is the target's chance of each logged action. The `errors` are by default the counted model's.
    """
    cell = combine(data.log.step > 0, _cell(data))
    outcomes = _outcomes(data) if errors is None else errors[:, None]
    agreement = _centred(taken[:, None], combine(data.log.step, data.cells.state))[:, 0]
    so_far, gain = obedience(agreement, taken, data.log.step, gamma)
    so_far, residuals = (
        _centred(so_far[:, None], cell)[:, 0],
        _against_others(data, outcomes, cell)[0],
    )
    cluster = data.clusters.of_episodes[data.log.episode]
    return clearest_change(shift_by(so_far, residual, gain, cluster) for residual in residuals.T)


def obedience(
    agreement: FloatArray, taken: FloatArray, step: IntArray, gamma: float
) -> tuple[FloatArray, FloatArray]:
    """Return the sum of the earlier steps' `agreement` with the target, and what the target adds to it."""
    before = np.cumsum(agreement) - agreement
    gain = ratio(agreement.var(), taken.mean()) * step * gamma**step / (step == 0).sum()
    return before - before[np.arange(len(step)) - step], gain


def shift_by(
    signal: FloatArray, residual: FloatArray, gain: FloatArray, cluster: IntArray
) -> Change:
    """Return the residual's slope on a signal, times the signal's `gain` by row under the target."""
    varies = residual != 0
    products, squares = signal * residual, varies @ signal**2
    by_cluster = totals(cluster, products, 0)
    variance = max(by_cluster @ by_cluster, ratio(residual @ residual * squares, varies.sum()))
    scale = float(ratio(varies @ gain, squares))
    return Change(scale * float(products.sum()), scale * float(variance) ** 0.5)


def cause(found: Correlation) -> str:
    """Return in words what in the past a correlation is with."""
    (nearest, farthest), signal = found.lags, found.signal
    if farthest is None:
        return f"the running total of the {signal}s"
    if nearest < farthest:
        return f"the {signal} {nearest} to {farthest} steps before"
    return f"the {signal} {nearest} steps before" if nearest > 1 else "the step before"


def is_late_effect(found: Correlation) -> bool:
    """Return whether a correlation is with an action that lies further back than the step before."""
    return found.matters and found.lags[0] > 1 and found.signal == "action"


def outcome_deviation(data: Batch) -> float:
    """Return the standard deviation of what a step earns and leads to, given state and action."""
    return float(_centred(_outcomes(data), _cell(data)).std(axis=0).max())


def _by_past(
    data: Batch,
    outcomes: FloatArray,
    cell: IntArray,
    group: IntArray | None,
    more: FloatArray | None,
) -> Correlation:
    """Return the clearest correlation with any window, or with `more` of the past, within cells."""
    log = data.log
    cluster, later = data.clusters.of_episodes[log.episode], log.step > 0
    cell = combine(later, cell)
    residuals, compared = _against_others(data, outcomes, cell)
    if later @ compared < max(_FEWEST_COMPARISONS, _LEAST_COMPARED_SHARE * later.sum()):
        return NOT_RUN
    block = (
        cluster % _BLOCKS if data.clusters.repeat else np.arange(log.steps) * _BLOCKS // log.steps
    )
    left, by_window = Residuals(residuals, block, group), list[list[Correlation]]()
    # What a cell's own mean takes out of the products' variance, on average.
    inflation = 1 / np.average(compared, weights=(residuals**2).sum(axis=1) + 1e-300)
    for lags, past, length in windows(_signals(data), log.step):
        if more is not None and not by_window:
            past = np.hstack([past, more])
        centred = _centred(past, cell)
        centred *= later[:, None] * (np.abs(centred) > 1e-7)
        found = left.correlations(centred, inflation)
        by_window.append([_named(x._replace(size=x.size * length**0.5, lags=lags)) for x in found])
    # The step before shows most faults, so it gets half of the test's level.
    nearest, *others = by_window
    return clearest(clearest(x) for x in (nearest, [x for each in others for x in each]) if x)


def _named(found: Correlation) -> Correlation:
    return found._replace(signal=_SIGNALS[min(found.column, len(_SIGNALS) - 1)])


def _against_others(
    data: Batch, outcomes: FloatArray, cell: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the later rows' residuals, and for each row the share of its cell that it is compared with.

    That is the rows of other clusters, since a row's luck shapes the past of its own episode's rows.
    """
    visit = combine(cell, data.clusters.of_episodes[data.log.episode])
    own_share = np.bincount(visit)[visit] / np.bincount(cell)[cell]
    residuals = _centred(outcomes, cell) - own_share[:, None] * _centred(outcomes, visit)
    is_rounding = np.abs(residuals) <= 1e-9 * np.abs(outcomes).max(axis=0)
    return residuals * ((data.log.step > 0)[:, None] & ~is_rounding), 1 - own_share


def _half(data: Batch) -> IntArray:
    """Return each row's half of the clusters."""
    return data.clusters.of_episodes[data.log.episode] % 2


@cached
def _cell(data: Batch) -> IntArray:
    """Return the rows that should have like outcomes. Each half has its own measure of worth."""
    cells, step = data.cells, data.log.step * (not steps_agree(data))
    return combine(_half(data), step, cells.outcome == UNKNOWN, cells.pair)


def _outcomes(data: Batch) -> FloatArray:
    """Return each row's reward, alone and with the worth of its next state."""
    reward = data.log.reward
    return np.column_stack([reward, reward + _state_values(data)[_half(data), data.cells.outcome]])


@cached
def _state_values(data: Batch) -> FloatArray:
    """Return what follows each state, by (half of the clusters, outcome). An ending is worth 0.

    Each half gets the other's, so that no row is measured by its own past.
    """
    log, states = data.log, data.cells.states
    to_go = sum_to_go(log, log.reward)
    place = _half(data) * states + data.cells.state
    sums, visits = (
        totals(place, x, 2 * states) for x in (to_go - to_go.mean(), np.ones(log.steps))
    )
    worth = to_go.mean() + (sums / (visits + _PRIOR_VISITS)).reshape(2, states)
    return np.column_stack([worth[::-1], np.zeros(2)])


@cached
def _signals(data: Batch) -> FloatArray:
    """Return what a row may leave behind: its luck, its state and its action. Each is standardised."""
    cells, share = data.cells, _action_frequency(data)
    seen = np.column_stack([_state_values(data)[_half(data), cells.state], cells.state])
    taken = [1.0 * cells.action[:, None]]
    if cells.actions > 2:
        taken += [indicators(common(cells.action, CLASSES))[:, :-1]]
    signals = [
        _centred(_outcomes(data), _cell(data)),
        _centred(seen, _half(data)),
        _centred(np.hstack([*taken, share[:, None]]), cells.state),
    ]
    values = np.hstack(signals)
    spread = values.std(axis=0)
    return ratio(values, spread * (spread > 1e-9))


@cached
def _action_frequency(data: Batch) -> FloatArray:
    """Return how much commoner each row's action is than most in its state."""
    state, pair = data.cells.state, combine(data.cells.pair)
    return _centred((np.bincount(pair)[pair] / np.bincount(state)[state])[:, None], state)[:, 0]


def _repeats(data: Batch) -> FloatArray:
    """Return how each row's action goes with those before, which a lasting state would show in."""
    action, share = data.cells.action, _action_frequency(data)
    same = action == np.roll(action, 1)
    # Habits repeat actions too, but only something that lasts brings one back after a change.
    returns = (action == np.roll(action, 2)) & (data.log.step > 1) & ~same
    luck = np.roll(_centred(data.log.reward[:, None], _cell(data))[:, 0], 1)
    return np.column_stack(
        [same, returns, share * np.roll(share, 1), same * ratio(luck, luck.std())]
    )


def _centred(values: FloatArray, cell: IntArray) -> FloatArray:
    """Return values by (row, column), less their means in each cell."""
    sizes = np.bincount(cell)
    means = ratio(indicator(cell, len(sizes)) @ values, sizes[:, None])
    return np.asarray(values - means.take(cell, axis=0))

"""How a learning logger will go on, and what that does to the counted model's interval.

Each cell keeps its recent pace, with two exceptions. Exploration goes on fading as it has so far.
And where the log shows a better action than the learner's favourite, the two will change places.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import boxcox, erf

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio
from opegym_evaluators.data import Estimand
from opegym_evaluators.inference.drift import DRIFT_GAIN
from opegym_evaluators.nuisance.rollout import Errors, Rollout, first_order_errors, roll_out
from opegym_evaluators.results.precision import GROWTHS, Rate

_PERIODS = 16
_MARKS = 1000  # At most so many cells are followed, which keeps a large table quick.
_CHANCE_DRIFT = 0.87  # Kolmogorov's mean: n evenly spread visits drift by this over √n.
#: A clearly bad habit outlasts a log k times as long with the chance k ** -_HAZARD. The log cannot
#: time a change of mind, so this is about what SARSA shows.
_HAZARD = 2.0
_QUANTILES = np.linspace(0.1, 0.9, 5)


class Trend(NamedTuple):
    """The rates at which the parts of an interval shrink."""

    noise: Rate
    unseen: Rate
    room: Rate


class Habit(NamedTuple):
    """By cell: its visits for each log's length, and whether the learner only explores it."""

    pace: FloatArray
    explored: BoolArray

    def visits(self, start: FloatArray | float, end: FloatArray | float, fade: float) -> FloatArray:
        """Return the visits between two growths, if exploration falls as growth ** -`fade`."""
        power = 1 - fade * self.explored
        return np.asarray(self.pace * (boxcox(end, power) - boxcox(start, power)))


def learners_trend(estimand: Estimand, variance: float) -> Trend:
    """Forecast each cell's visits, and from them its part in a value that has this `variance`."""
    data, rollout = estimand.data, roll_out(estimand, False)
    model, errors = rollout.model, first_order_errors(estimand, rollout)
    used, stands_for = _cells_that_matter(np.sqrt(errors.cell_variance + errors.unseen_variance))
    seen, unseen = errors.cell_variance[used], errors.unseen_variance[used]
    of_first_states = max(variance - errors.cell_variance.sum(), 0)

    cell, period = model.cells_of(data), data.log.episode * _PERIODS // data.episodes
    quarter = 4 * period // _PERIODS
    # One visit more, since none in the last quarter is not yet never.
    pace = 4.0 * np.bincount(cell[quarter == 3], minlength=model.size) + 1
    explored = ~_is_most_used(pace, model.actions)
    fade = _fade(quarter[~_is_most_used(model.visits, model.actions)[cell]])
    successor, sureness = _changes_of_mind(rollout, errors, pace)
    habit, later = (Habit(pace[x], explored[x]) for x in (used, successor[used]))
    so_far = _visits_so_far(cell, period, used)
    past = np.arange(1, _PERIODS + 1)[:, None] / _PERIODS

    def parts(growth: float, quantile: float) -> FloatArray:
        wait = -math.log(quantile) / np.maximum(_HAZARD * sureness[used], 1e-9)
        switch = np.exp(np.minimum(wait, math.log(growth)))
        at_switch = so_far[-1] + habit.visits(1, switch, fade)
        visits = at_switch + later.visits(switch, growth, fade)
        drift = np.maximum(
            np.abs(so_far / visits - past / growth).max(axis=0),
            np.abs(at_switch / visits - switch / growth),
        )
        exposure = np.minimum(1, DRIFT_GAIN * np.maximum(drift, _CHANCE_DRIFT / np.sqrt(visits)))
        left = so_far[-1] / visits
        variances = seen * left, unseen * left**2
        room = exposure * np.sqrt(sum(variances))
        of_cells = np.array([*variances, room]) @ stands_for
        return np.asarray(of_cells + np.array([of_first_states / growth, 0, 0]))

    now, rates = parts(1, 1), []
    for growth in GROWTHS:
        then = np.mean([parts(growth, quantile) for quantile in _QUANTILES], axis=0)
        shrinkage = np.where(then > 0, ratio(now, then), growth)
        rates.append(np.log(shrinkage) / math.log(growth))
    return Trend._make(map(tuple, np.transpose(rates).tolist()))


def _cells_that_matter(error: FloatArray) -> tuple[IntArray, FloatArray]:
    """Pick cells in proportion to their errors, and say how many like itself each stands for."""
    total = float(error.sum())
    marks = (np.arange(_MARKS if total > 0 else 0) + 0.5) * total / _MARKS
    cells, hits = np.unique(np.searchsorted(error.cumsum(), marks), return_counts=True)
    return cells, hits * total / _MARKS / error[cells]


def _visits_so_far(cell: IntArray, period: IntArray, used: IntArray) -> FloatArray:
    """Return the visits by the end of each period of the log, by (period, used cell)."""
    rows = np.isin(cell, used)
    place = period[rows] * len(used) + np.searchsorted(used, cell[rows])
    visits = np.bincount(place, minlength=_PERIODS * len(used)).reshape(_PERIODS, len(used))
    return np.asarray(visits.cumsum(axis=0), dtype=np.float64)


def _is_most_used(visits: FloatArray, actions: int) -> BoolArray:
    by_state = visits.reshape(-1, actions)
    return np.asarray(by_state == by_state.max(axis=1, keepdims=True)).ravel()


def _fade(quarter_of_each_try: IntArray) -> float:
    """Return the power of time at which exploration falls, from the second quarter to the last."""
    tries = np.bincount(quarter_of_each_try, minlength=4) + 1
    return float(np.clip(math.log(tries[1] / tries[3]) / math.log(7 / 3), 0, 1))


def _changes_of_mind(
    rollout: Rollout, errors: Errors, pace: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return, by cell, the one whose habit it would take over, and how sure the log is of that."""
    model = rollout.model
    advantage, tried = _advantages(rollout, pace), model.visits > 0
    by_state = pace.reshape(-1, model.actions)
    # The outcome may be a cost, so the learner's own leaning says which way is better.
    leaning = (by_state - by_state.mean(axis=1, keepdims=True)).ravel()
    merit = advantage if (tried * leaning) @ advantage >= 0 else -advantage
    first = np.arange(0, model.size, model.actions)
    best = first + np.where(tried, merit, -np.inf).reshape(by_state.shape).argmax(axis=1)
    favourite = first + by_state.argmax(axis=1)
    successor = np.arange(model.size)
    successor[best], successor[favourite] = favourite, best

    row_variance = ratio(errors.cell_variance.sum(), errors.slopes.reward**2 @ model.visits)
    variance = row_variance / np.maximum(model.visits, 1)
    spread = np.sqrt(np.maximum(2 * (variance + variance[successor]), 1e-300))
    return successor, erf(np.abs(merit - merit[successor]) / spread)


def _advantages(rollout: Rollout, pace: FloatArray) -> FloatArray:
    """Return each cell's advantage if the learner goes on as now, at its earliest step."""
    model = rollout.model
    advantage, ahead = np.zeros(model.size), np.zeros((1, model.states))
    for step in reversed(range(len(rollout.stages))):
        counts = rollout.counts(step)
        q = counts.impute(counts.backup(ahead, rollout.gamma))
        habit = pace[counts.cells].reshape(model.shape[1:])
        ahead = (q * habit).sum(axis=2) / habit.sum(axis=1)
        advantage[counts.cells] = (q - ahead[:, :, None]).ravel()
    return advantage

"""How a learning logger will go on, and what that does to the counted model's interval."""

import math
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_evaluators.fits.rollout import Rollout, first_order_errors, roll_out
from opegym_evaluators.intervals.drift import DRIFT_GAIN
from opegym_evaluators.results.precision import GROWTHS, Rate
from opegym_evaluators.sample import Question

_PERIODS = 16
_MARKS = 1000  # At most so many cells are followed, which keeps a large table quick.
_CHANCE_DRIFT = 0.87  # Kolmogorov's mean: n evenly spread visits drift by this over √n.
#: The growths at which a learner takes up a better action, as equally likely cases. The log cannot
#: time that, so a habit's chance of outlasting a log k times as long is taken to be 1/k.
_SWITCHES = 1 / np.linspace(0.9, 0.1, 5)


class Trend(NamedTuple):
    """The rates at which the parts of an interval shrink."""

    noise: Rate
    unseen: Rate
    room: Rate


def learners_trend(question: Question, variance: float) -> Trend:
    """Forecast each cell's visits, and from them its part in a value that has this `variance`."""
    rollout = roll_out(question, False)
    errors = first_order_errors(question, rollout)
    used, stands_for = _cells_that_matter(np.sqrt(errors.cell_variance + errors.unseen_variance))
    seen, unseen = errors.cell_variance[used], errors.unseen_variance[used]
    of_first_states = max(variance - errors.cell_variance.sum(), 0)

    sample, model = question.sample, rollout.model
    cell, period = model.cells_of(sample), sample.log.episode * _PERIODS // sample.episodes
    last_quarter = np.bincount(cell[period >= 3 * _PERIODS // 4], minlength=model.size)
    pace = 4.0 * last_quarter + 1  # In visits for each log's length. No visit is not yet never.
    pace, later_pace = pace[used], _pace_once_it_knows(rollout, pace)[used]
    so_far = _visits_so_far(cell, period, used)
    past = np.arange(1, _PERIODS + 1) / _PERIODS

    def parts(growth: float, switch: float) -> FloatArray:
        switch = min(switch, growth)
        at_switch = so_far[-1] + (switch - 1) * pace
        visits = at_switch + (growth - switch) * later_pace
        shares = np.vstack([so_far, at_switch]) / visits
        drift = np.abs(shares - np.append(past, switch)[:, None] / growth).max(axis=0)
        exposure = np.minimum(1, DRIFT_GAIN * np.maximum(drift, _CHANCE_DRIFT / np.sqrt(visits)))
        left = so_far[-1] / visits
        variances = seen * left, unseen * left**2
        room = exposure * np.sqrt(sum(variances))
        return np.array([*variances, room]) @ stands_for + [of_first_states / growth, 0, 0]

    now = parts(1, 1)
    rates = []
    for growth in GROWTHS:
        then = np.mean([parts(growth, switch) for switch in _SWITCHES], axis=0)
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


def _pace_once_it_knows(rollout: Rollout, pace: FloatArray) -> FloatArray:
    """In each state, the best action and the learner's favourite change places."""
    by_state = pace.reshape(-1, rollout.model.actions)
    q = _advantages(rollout, pace).reshape(by_state.shape)
    tried = rollout.model.visits.reshape(by_state.shape) > 0
    # The outcome may be a cost, so the learner's own leaning says which way is better.
    leaning = np.sum(tried * (by_state - by_state.mean(axis=1, keepdims=True)) * q)
    best = np.where(tried, q if leaning >= 0 else -q, -np.inf).argmax(axis=1)
    states, favourite = np.arange(len(by_state)), by_state.argmax(axis=1)
    later = by_state.copy()
    later[states, best] = by_state[states, favourite]
    later[states, favourite] = by_state[states, best]
    return later.ravel()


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

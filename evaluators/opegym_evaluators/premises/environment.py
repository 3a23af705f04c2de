"""One environment: would an episode at the log's end earn what one at its start did?"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.data import Batch, Estimand, cached, indicator, mid_ranks
from opegym_evaluators.nuisance.outcomes import linear_model
from opegym_evaluators.options import Options
from opegym_evaluators.premises.drift import logger_adapts, unknown_order
from opegym_evaluators.premises.influence import (
    MOST_EPISODES,
    own_influence,
    stand_ins,
    start_times,
)
from opegym_evaluators.premises.shift import HINT, Shift
from opegym_evaluators.results import NO_BIAS, BiasBound, Finding, Score, tested
from opegym_evaluators.results.formatting import short

DRIFT = "reward-drift"
_ONE_ENVIRONMENT = "The target will run in the environment that the log came from."
_HINTED = "The log hints that its rewards drift, and the interval allows for that."
_PERIOD = 0.2  # The share of the log that counts as its start, or as its end.
_TOLERABLE = 0.1  # Of the returns' standard deviation. A large log shows every weekend.


def check_environment(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the check that the influence terms do not drift. The interval reaches any latest value."""
    data = estimand.data
    if (unordered := unknown_order(data, DRIFT, _ONE_ENVIRONMENT)) is not None:
        yield unordered
        return
    influence = own_influence(data, score)
    overall, *by_action = _logged_shifts(data)
    own = by_action if influence is None else [_shift(influence, data)]
    shift = _clearest([overall, *own])
    # A mere hint in the noisier terms would widen too many intervals, by too much.
    bound = shift.bias_bound if shift.is_clear else overall.bias_bound
    yield tested(
        DRIFT,
        shift.p_value,
        fails=shift.is_clear and abs(shift.size) > _TOLERABLE * _deviation(data),
        notable=shift.is_clear,
        message=f"The same actions earn about {short(abs(shift.size))} "
        f"{'more' if shift.size > 0 else 'less'} at the log's end than on average, so the interval "
        "reaches that way. If the environment changed, evaluate the latest episodes alone. If recent "
        "outcomes have not all arrived, leave them empty and read the log with pending=True. If the "
        "rows are not in order of time, name their dates with step=, or say that there are none with "
        "ordered=False.",
        assumes=(_ONE_ENVIRONMENT, *[_HINTED] * (any(bound) and not shift.is_clear)),
        bias_bound=bound,
    )


def drift_in_difference(data: Batch, difference: Score) -> BiasBound:
    """Return the bound for any clear drift in a difference. That which moves both values cancels."""
    if (influence := own_influence(data, difference)) is not None:
        shift = _shift(influence, data)
        return shift.bias_bound if shift.is_clear else NO_BIAS
    by_action = _logged_shifts(data)[1:]
    gaps = (Shift(a.size - b.size, a.error + b.error) for a in by_action for b in by_action)
    size = max((max(gap.bias_bound) for gap in gaps), default=0.0)
    return BiasBound(size, size)


def _clearest(shifts: Iterable[Shift]) -> Shift:
    every = list(shifts)
    return max(every, key=lambda x: x.z)._replace(tests=sum(x.tests for x in every))


@cached
def _logged_shifts(data: Batch) -> list[Shift]:
    """Return the shift in each of the `stand_ins`, but not what a learner's own choices make."""
    some = slice(None, None, 1 + data.episodes // MOST_EPISODES)
    log = data.log if data.episodes < MOST_EPISODES else data.log[some]
    found = [_shift(terms, data, some) for terms in stand_ins(log).T]
    if min(shift.p_value for shift in found) >= HINT or not _may_learn(data):
        return found
    if data.longest > 1:
        return [Shift()]
    residual = log.reward - linear_model(data, Options.folds, Options.seed).held_out[some]
    return [_shift(terms, data, some) for terms in stand_ins(replace(log, reward=residual)).T]


def _may_learn(data: Batch) -> bool:
    """Return whether the logger's actions drift, or its propensities, which show more of what it saw."""
    if logger_adapts(data) or data.log.propensity is None:
        return logger_adapts(data)
    usual = data.discounted_sums(np.nan_to_num(data.log.propensity), 1) / data.log.lengths
    return _shift((usual - usual.mean()).round(9), data).p_value < HINT


def _shift(terms: FloatArray, data: Batch, episodes: slice = slice(None)) -> Shift:
    """Return the latest value less the mean, by a steady trend, a late change or an early one."""
    # Only the episodes that count show what is early and late: a learner leaves some actions behind.
    counted = np.flatnonzero(terms)
    if len(counted) < 2:
        return Shift()
    terms, time = terms[counted], _times(data)[episodes][counted]
    courses = np.array([6 * time, (time > 1 - _PERIOD) / _PERIOD, (time > _PERIOD) / (1 - _PERIOD)])
    courses -= courses.mean(axis=1, keepdims=True)
    products = terms * courses
    if data.clusters.repeat:
        unit = data.clusters.of_episodes[episodes][counted]
        products = (indicator(unit, int(unit.max()) + 1) @ products.T).T
    if_steady = terms @ terms * (courses**2).mean(axis=1)
    errors = np.sqrt(np.maximum((products**2).sum(axis=1), if_steady))
    return _clearest(map(Shift, products.sum(axis=1).tolist(), errors.tolist()))


@cached
def _times(data: Batch) -> FloatArray:
    """Return how far through the log each episode comes, from 0 to 1."""
    if data.log.env_index is None:
        return (np.arange(data.episodes) + 0.5) / data.episodes
    return mid_ranks(start_times(data.log), np.zeros(data.episodes, dtype=np.int64))


@cached
def _deviation(data: Batch) -> float:
    return float(data.discounted_sums(data.log.reward, 1).std())

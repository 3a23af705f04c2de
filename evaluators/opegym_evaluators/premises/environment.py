"""One environment: would an episode at the log's end earn what one at its start did?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_evaluators.data import Batch, Estimand, cached, indicator, mid_ranks
from opegym_evaluators.nuisance.outcomes import linear_model
from opegym_evaluators.options import Options
from opegym_evaluators.premises.correlation import HINT, STRICT, Shift
from opegym_evaluators.premises.drift import logger_adapts, unknown_order
from opegym_evaluators.premises.influence import (
    MOST_EPISODES,
    own_influence,
    stand_ins,
    start_times,
)
from opegym_evaluators.results import Finding, Score, tested
from opegym_evaluators.results.formatting import short

_ONE_ENVIRONMENT = "The target will run in the environment that the log came from."
_PERIOD = 0.2  # The share of the log that counts as its start, or as its end.
_TOLERABLE = 0.1  # Of the returns' standard deviation. A large log shows every weekend.


def check_environment(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the check that the influence terms do not drift. The interval reaches any latest value."""
    data = estimand.data
    if (unordered := unknown_order(data, "reward-drift", _ONE_ENVIRONMENT)) is not None:
        yield unordered
        return
    influence, found = own_influence(data, score), _logged_changes(data)
    if influence is not None:
        # Those of the logged returns by action add little to the target's own.
        found = np.hstack([_changes(influence[:, None], data, slice(None)), found[:, :1]])
    shift = _clearest(found)
    change, drifts = shift.size, shift.p_value < STRICT
    yield tested(
        "reward-drift",
        shift.p_value,
        fails=drifts and abs(change) > _TOLERABLE * _deviation(data),
        notable=drifts,
        message=f"The same actions earn about {short(abs(change))} {'more' if change > 0 else 'less'} "
        "at the log's end than on average, so the interval reaches that way. If the environment "
        "changed, evaluate the latest episodes alone. If recent outcomes have not all arrived, leave "
        "them empty and read the log with pending=True. If the rows are not in order of time, name "
        "their dates with step=, or say that there are none with ordered=False.",
        assumes=(_ONE_ENVIRONMENT,),
        bias_bound=shift.bias_bound,
    )


def _clearest(changes: FloatArray) -> Shift:
    sizes, scores = changes.reshape(2, -1)
    return Shift(sizes[scores.argmax()], scores.max(), len(scores)) if len(scores) else Shift()


@cached
def _logged_changes(data: Batch) -> FloatArray:
    """Return the `_changes` in the logged returns, but not those that a learner's own choices make."""
    some = slice(None, None, 1 + data.episodes // MOST_EPISODES)
    log = data.log if data.episodes < MOST_EPISODES else data.log[some]
    found = _changes(stand_ins(log), data, some)
    if _clearest(found).p_value >= HINT or not _may_learn(data):
        return found
    if data.longest > 1:
        return found[:, :0]
    residual = log.reward - linear_model(data, Options.folds, Options.seed).held_out[some]
    return _changes(stand_ins(replace(log, reward=residual)), data, some)


def _may_learn(data: Batch) -> bool:
    """Return whether the logger's actions drift, or its propensities, which show more of what it saw."""
    if logger_adapts(data) or data.log.propensity is None:
        return logger_adapts(data)
    usual = data.discounted_sums(np.nan_to_num(data.log.propensity), 1) / data.log.lengths
    return (
        _clearest(_changes((usual - usual.mean()).round(9)[:, None], data, slice(None))).p_value
        < HINT
    )


def _changes(terms: FloatArray, data: Batch, episodes: slice) -> FloatArray:
    """Return the latest value less the mean, and then that in standard errors, by (column, course).

    The courses are a steady trend, a late change and an early one.
    """
    time, unit = _times(data)[episodes], data.clusters.of_episodes[episodes]
    courses = np.array(
        [6 * time, (time > 1 - _PERIOD) / _PERIOD, (time > _PERIOD) / (1 - _PERIOD)]
    ).T
    return np.transpose(
        [_along(column, courses, unit if data.clusters.repeat else None) for column in terms.T],
        (1, 0, 2),
    )


def _along(terms: FloatArray, courses: FloatArray, unit: IntArray | None) -> FloatArray:
    """Return the terms' sum along each course, and its size in standard errors."""
    # Only the episodes that count show what is early and late: a learner leaves some actions behind.
    counted = terms != 0
    centred = (courses - ratio(counted @ courses, counted.sum())) * counted[:, None]
    products = terms[:, None] * centred
    if unit is not None:
        products = indicator(unit, int(unit.max()) + 1) @ products
    if_steady = ratio(terms @ terms * (centred**2).sum(axis=0), counted.sum())
    sums, variance = products.sum(axis=0), np.maximum((products**2).sum(axis=0), if_steady)
    return np.array([sums, ratio(np.abs(sums), np.sqrt(variance))])


@cached
def _times(data: Batch) -> FloatArray:
    """Return how far through the log each episode comes, from 0 to 1."""
    if data.log.env_index is None:
        return (np.arange(data.episodes) + 0.5) / data.episodes
    return mid_ranks(start_times(data.log), np.zeros(data.episodes, dtype=np.int64))


def _deviation(data: Batch) -> float:
    return float(data.discounted_sums(data.log.reward, 1).std())

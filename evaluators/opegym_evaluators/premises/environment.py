"""One environment: would an episode at the log's end earn what one at its start did?"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio
from opegym_evaluators.data import HINT, Batch, Estimand, cached, indicator, mid_ranks
from opegym_evaluators.nuisance.outcomes import linear_model
from opegym_evaluators.options import Options
from opegym_evaluators.premises.change import Change, clearest_change
from opegym_evaluators.premises.drift import is_sorted_by_arm, logger_adapts, unknown_order
from opegym_evaluators.premises.influence import (
    first_actions,
    logged_influence,
    own_influence,
    rough_influence,
    start_times,
)
from opegym_evaluators.results import NO_BIAS, BiasBound, Finding, Score, tested
from opegym_evaluators.results.formatting import short

DRIFT = "reward-drift"
_ONE_ENVIRONMENT = "The target will run in the environment that the log came from."
_HINTED = "The log hints that its rewards drift, and the interval allows for that."
_PERIOD = 0.2  # The share of the log that counts as its start, or as its end.
_RUNS = 1000  # Of consecutive episodes, whose sums screen a large log.
_TOLERABLE = 0.1  # Of the returns' `_scale`. A large log shows every weekend.


def check_environment(estimand: Estimand, score: Score) -> Iterator[Finding]:
    """Yield the check that the influence terms do not drift. The interval reaches any latest value."""
    data = estimand.data
    if (unordered := unknown_order(data, DRIFT, _ONE_ENVIRONMENT)) is not None:
        yield unordered
        return
    overall = _logged_shift(data)
    if (influence := own_influence(data, score)) is not None:
        own = _shift(influence, data)
    else:
        part = data if overall.p_value < HINT else data.glimpse
        own = _unless_learned(data, partial(rough_influence, estimand), part)
    # In a table that is sorted by arm, the target's own terms change with the arm.
    shifts = [overall] if is_sorted_by_arm(data) else [overall, own]
    shift = clearest_change(shifts)
    if shift.is_clear:  # The target's own drift may be the larger, though it is measured less well.
        shift = max((x for x in shifts if x.is_clear), key=lambda x: abs(x.size))
    # A mere hint in the noisier terms would widen too many intervals, by too much.
    bound = shift.bias_bound if shift.is_clear else overall.bias_bound
    yield tested(
        DRIFT,
        shift.p_value,
        fails=shift.is_clear and abs(shift.size) > _TOLERABLE * _scale(data),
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


def drift_in_difference(a: Estimand | None, b: Estimand | None, difference: Score) -> BiasBound:
    """Return the bound for any clear drift in a difference, in which None stands for the logger.

    A drift that moves both values alike cancels.
    """

    def terms(part: Batch, reward: FloatArray) -> FloatArray:
        ours, theirs = (rough_influence(x, part, reward) for x in (a, b))
        return ours - theirs

    data = next(x.data for x in (a, b) if x is not None)
    influence = own_influence(data, difference)
    shift = (
        _unless_learned(data, terms, data.spaced) if influence is None else _shift(influence, data)
    )
    return shift.bias_bound if shift.is_clear and not is_sorted_by_arm(data) else NO_BIAS


@cached
def _logged_shift(data: Batch) -> Change:
    """Return the shift in the logged returns. A large log is read whole only if they seem to move."""
    if data.glimpse is not data and not data.is_weighted and data.log.env_index is None:
        runs = data.log.first_rows[:: 1 + data.episodes // _RUNS]
        sums = np.add.reduceat(data.log.reward, runs)[:-1]
        centred = sums - ratio(sums.sum(), len(sums))
        if _shift_along(centred, np.linspace(0, 1, len(sums)), None).p_value >= HINT:
            return Change()
    return _unless_learned(data, logged_influence, data)


def _unless_learned(
    data: Batch, influence: Callable[[Batch, FloatArray], FloatArray], part: Batch
) -> Change:
    """Return the shift in a `part`'s unweighted rewards, but not one that a learner's choices could make."""
    found = _shift(influence(part, part.log.reward), part)
    if found.p_value >= HINT or not _may_learn(data):
        return found
    if data.longest > 1:
        return Change()
    expected = linear_model(part, Options.folds, Options.seed).held_out
    return _shift(influence(part, part.log.reward - expected), part)


def _may_learn(data: Batch) -> bool:
    """Return whether the logger's actions drift, or its propensities, which show more of what it saw."""
    if logger_adapts(data) or data.log.propensity is None:
        return logger_adapts(data)
    usual = data.discounted_sums(np.nan_to_num(data.log.propensity), 1) / data.log.lengths
    return _shift((usual - usual.mean()).round(9), data).p_value < HINT


def _shift(terms: FloatArray, data: Batch) -> Change:
    """Return the shift in a term for each episode."""
    # Only the episodes that count show what is early and late: a learner leaves some actions behind.
    counted = np.flatnonzero(terms * _had_time_to_finish(data))
    unit = data.clusters.of_episodes[counted] if data.clusters.repeat else None
    return _shift_along(terms[counted], _times(data)[counted], unit)


def _shift_along(terms: FloatArray, time: FloatArray, unit: IntArray | None) -> Change:
    """Return the latest value less the mean, by a steady trend, a late change or an early one."""
    if len(terms) < 2:
        return Change()
    contrasts = np.array(
        [6 * time, (time > 1 - _PERIOD) / _PERIOD, (time > _PERIOD) / (1 - _PERIOD)]
    )
    contrasts -= contrasts.mean(axis=1, keepdims=True)
    products = terms * contrasts
    if unit is not None:
        products = (indicator(unit, int(unit.max()) + 1) @ products.T).T
    if_steady = terms @ terms * (contrasts**2).mean(axis=1)
    errors = np.sqrt(np.maximum((products**2).sum(axis=1), if_steady))
    return clearest_change(map(Change, products.sum(axis=1).tolist(), errors.tolist()))


@cached
def _had_time_to_finish(data: Batch) -> BoolArray | bool:
    """Return the episodes that began early enough. In parallel runs, a late one ends only if short."""
    if data.log.env_index is None:
        return True
    starts = start_times(data.log)
    return np.asarray(starts + data.longest <= (starts + data.log.lengths).max())


@cached
def _times(data: Batch) -> FloatArray:
    """Return how far through the log, or through its sorted arm, each episode comes, from 0 to 1."""
    if is_sorted_by_arm(data):
        return mid_ranks(np.arange(data.episodes), first_actions(data.log))
    if data.log.env_index is None:
        return (np.arange(data.episodes) + 0.5) / data.episodes
    return mid_ranks(start_times(data.log), np.zeros(data.episodes, dtype=np.int64))


@cached
def _scale(data: Batch) -> float:
    """Return the returns' standard deviation, or their mean size if rare ones make that smaller."""
    returns = data.discounted_sums(data.log.reward, 1)
    return float(min(returns.std(), np.abs(returns).mean()))

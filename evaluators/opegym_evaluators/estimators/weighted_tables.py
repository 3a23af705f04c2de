"""Laying a question out for the compiled loops, so that each row needs one look-up."""

import math

import numpy as np

from opegym_core.arrays import Array, FloatArray, ratio
from opegym_core.data import spaces
from opegym_evaluators.data import Estimand
from opegym_evaluators.data.compiling import read_only
from opegym_evaluators.estimators.weighted_loops import Tables
from opegym_evaluators.nuisance.q_functions import GivenQ, QFunction

# Within this and its inverse, weights and their squares are safe as plain numbers.
_HUGE = 1e100


def tables_for(part: Estimand, q_function: QFunction | None) -> Tables | None:
    """Return the tables for recorded propensities, or None if the target or Q is no table."""
    if part.target.lookup is None:
        return None
    log, target, q = part.log, part.target.lookup.table, None
    if isinstance(q_function, GivenQ) and target.shape[1:] == q_function.table.shape[1:]:
        q = q_function.table
    elif q_function is not None:
        return None
    pair, places, fixed = _pairs(part)
    by_step = len(target) > 1 or (q is not None and len(q) > 1)
    shape = (part.data.summary.longest if by_step else 1, places, target.shape[2])
    target, values = np.broadcast_to(target[: shape[0]], shape), None
    if q is not None:
        q = np.broadcast_to(q[: shape[0]], shape)
        v = np.broadcast_to((q * target).sum(axis=2, keepdims=True), shape)
        values = read_only(np.stack([q, v]).reshape(2, -1))
    with np.errstate(over="ignore"):  # The loops turn down a weight that is too large.
        factor = target if fixed is None else ratio(target, fixed)
    return Tables(
        lengths=read_only(log.lengths, np.int64),
        finished=read_only(log.finished, bool),
        pair=pair,
        reward=read_only(log.reward),
        propensity=read_only(log.propensity) if fixed is None else None,
        factor=read_only(factor).ravel(),
        values=values,
        stride=np.uint64(shape[1] * shape[2]) if by_step else None,
        gamma=float(part.gamma),
        limit=_HUGE if _may_be_extreme(part, target) else None,
    )


def _pairs(part: Estimand) -> tuple[Array, int, FloatArray | None]:
    """Return each row's place · actions + action, the number of places, and fixed propensities."""
    log, lookup, survey = part.log, part.target.lookup, part.data.survey()
    assert lookup is not None
    assert survey.pair is not None
    (places, actions), surveyed = lookup.table.shape[1:], survey.inverse_propensities.shape
    if places in (1, surveyed[0]) and actions == surveyed[1]:
        return survey.pair, surveyed[0], survey.fixed_propensities
    pair = lookup.place * actions + spaces.to_index(log.info.action_space, log.action)
    return read_only(pair, np.uint32), places, None


def _may_be_extreme(part: Estimand, target: FloatArray) -> bool:
    """Return whether any run of steps could take a weight out of the range of plain numbers."""
    summary = part.data.summary
    (least, most), chances = summary.propensities, target[target > 0]
    rise = math.log(chances.max(initial=1)) - math.log(least)
    fall = math.log(most) - math.log(chances.min(initial=1))
    return not summary.longest * max(rise, fall) < math.log(_HUGE) - 1

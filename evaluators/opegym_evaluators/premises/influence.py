"""Each episode's influence on a value, for the tests that sum it by time or by label."""

from contextlib import suppress

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Estimand, combine
from opegym_evaluators.results import Score


def own_influence(data: Batch, score: Score) -> FloatArray | None:
    """Return the score's influence terms, if there is one for each episode."""
    one_each = score.influence is not None and len(score.influence) == data.whole.episodes
    if not one_each or data.is_partial or score.influence is None:
        return None
    return score.influence[data.clusters.term] if np.isfinite(score.influence).all() else None


def logged_influence(data: Batch, reward: FloatArray) -> FloatArray:
    """Return each episode's influence on the mean sum of these rewards, given its first action."""
    returns, action, weight = (
        data.discounted_sums(reward, 1),
        first_actions(data.log),
        _weights(data),
    )
    usual = ratio(*(totals(action, weight * x, 0) for x in (returns, 1)))
    return ratio(weight * (returns - usual[action]), weight.sum())


def rough_influence(estimand: Estimand | None, data: Batch, reward: FloatArray) -> FloatArray:
    """Return each episode's influence on the rewards of the rows where the logger obeyed a target, if any.

    It stands in where episodes share their terms: in a large log, in units, or under a refitted model.
    """
    taken = np.ones(data.steps)
    if estimand is not None:
        with suppress(NotApplicableError):  # A fixed dose never recurs.
            taken = (estimand if data is estimand.data else estimand.query.on(data)).target.taken
    weight = _weights(data)[data.log.episode] * taken
    terms = weight * (reward - ratio(weight @ reward, weight.sum()))
    return ratio(data.discounted_sums(terms, 1), weight.sum() * data.episodes / data.steps)


def _weights(data: Batch) -> FloatArray:
    """Return the sampling weights of the episodes whose returns are known, and 0 for the others."""
    log = data.log
    pending = False if log.pending is None else np.logical_or.reduceat(log.pending, log.first_rows)
    return np.asarray(data.weights * (log.finished & ~np.asarray(pending)))


def first_actions(log: Log) -> IntArray:
    """Return a number for each episode's first action, or 0 if the actions cannot be listed."""
    actions = log.info.action_space
    if not spaces.is_finite(actions):
        return np.zeros(len(log), dtype=np.int64)
    return combine(spaces.to_index(actions, log.action[log.first_rows]))


def start_times(log: Log) -> IntArray:
    """Return how many steps each episode's environment had run before it.

    Parallel environments log an episode when it ends, so there the order follows the lengths.
    """
    if log.env_index is None:
        return log.first_rows
    order, times = np.argsort(log.env_index, kind="stable"), np.empty(len(log), dtype=np.int64)
    before, env = np.cumsum(log.lengths[order]) - log.lengths[order], log.env_index[order]
    times[order] = before - before[np.searchsorted(env, env)]
    return times

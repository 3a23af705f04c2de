"""Each episode's influence on a value, for the tests that sum it by time or by label."""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_evaluators.data import Batch, combine, common
from opegym_evaluators.results import Score

#: The tests read at most so many episodes.
MOST_EPISODES = 200_000
_ACTION_CLASSES = 4


def own_influence(data: Batch, score: Score) -> FloatArray | None:
    """Return the score's influence terms, if there is one for each episode."""
    one_each = score.influence is not None and len(score.influence) == data.whole.episodes
    if not one_each or data.is_partial or score.influence is None:
        return None
    return score.influence[data.clusters.term] if np.isfinite(score.influence).all() else None


def stand_ins(log: Log) -> FloatArray:
    """Return the influence on the mean return, and on that after each common first action, by column.

    They serve where episodes share their terms, as in a large log or under a refitted model.
    """
    returns, action = np.add.reduceat(log.reward, log.first_rows), first_actions(log)
    weight = log.finished * (1.0 if log.weight is None else log.weight)
    if log.pending is not None:
        weight = weight * ~np.logical_or.reduceat(log.pending, log.first_rows)
    terms = weight * (
        returns - ratio(*(totals(action, weight * x, 0) for x in (returns, 1)))[action]
    )
    kind = common(action, _ACTION_CLASSES)
    among = np.column_stack([kind >= 0, kind[:, None] == np.arange(kind.max() + 1)])
    return ratio(terms[:, None] * among, weight @ among)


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

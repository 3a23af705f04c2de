"""A user's table in the form that estimators read."""

import dataclasses

import numpy as np

from opegym_core.arrays import BoolArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError

NOTHING_COUNTS = "Every episode has the weight 0, so nothing counts."


def prepared(log: Log) -> Log:
    """Return the log in the one form that estimators read.

    Episodes of weight 0 are gone, and every episode that dropped out is unfinished. A pending reward
    holds a typical value, so that it adds nothing to the rewards' range.
    """
    if log.weight is not None and not log.weight.all():
        if not log.weight.any():
            raise OpegymError(NOTHING_COUNTS)
        log = log[log.weight > 0]
    if log.info.from_table and (cut_short := log.truncated & log.dropped_out).any():
        log = dataclasses.replace(log, truncated=log.truncated & ~cut_short)
    if log.pending is not None and not log.pending.any():
        log = dataclasses.replace(log, pending=None)
    if log.pending is not None and not log.pending.all():
        typical = np.quantile(log.reward[~log.pending], 0.5, method="lower")
        log = dataclasses.replace(log, reward=np.where(log.pending, typical, log.reward))
    return log


def varying_masks(log: Log) -> BoolArray | None:
    """Return a table's masks if they tell something that its observations do not."""
    masks, space = log.action_mask, log.info.observation_space
    if masks is None or not log.info.from_table or (masks == masks[0]).all():
        return None
    if not spaces.is_finite(space):
        return masks
    index = spaces.to_index(space, log.observation)
    _, example, state = np.unique(index, return_index=True, return_inverse=True)
    return None if (masks == masks[example[state]]).all() else masks

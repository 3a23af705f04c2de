"""Time limits that no flag marks, as the jumps between next observations and the rows below show them."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, IntArray, row_keys

# A few jumps may share a divisor by chance, so they explain at most three resets each that do not show.
_MANY_RESETS, _UNSEEN_RESETS = 10, 3


def jumps(now: Array, later: Array, known: BoolArray) -> BoolArray:
    """Return which rows observe something other than the next observation of the row above."""
    pair = later[:-1], now[1:]
    same = np.isclose(*pair, equal_nan=True) if now.dtype.kind == "f" else np.equal(*pair)
    return np.append(False, known[:-1] & ~same.all(axis=tuple(range(1, same.ndim))))


def elapsed(starts: BoolArray) -> IntArray:
    """Return how many rows each row is after the latest start."""
    rows = np.arange(len(starts))
    return np.asarray(rows - np.maximum.accumulate(np.where(starts, rows, 0)))


class Resets(NamedTuple):
    """The time `limit` that explains why observations jump, if one does, and the rows `past` it."""

    limit: int | None
    past: BoolArray


def find_resets(
    observation: Array, jumped: BoolArray, ended: BoolArray, horizon: int | None
) -> Resets:
    """Return the time limit of rows that only flags split, whose own last rows may have been dropped.

    A reset need not jump, but must lead to an observation with which some episode is seen to start.
    A table may keep the limit's row only where it ended the episode, which would bias the last step.
    """
    starts = np.append(True, ended[:-1])
    since, seen = elapsed(starts), jumped & ~starts
    limit, nowhere = int(np.gcd.reduce(since[seen], initial=0)), np.zeros_like(ended)
    if limit < 2:
        return Resets(None if limit else horizon, nowhere)
    limit = horizon if horizon and limit % horizon == 0 else limit
    keys = row_keys(observation.reshape(len(ended), -1))
    unseen = (since % limit == 0) & ~seen & ~starts
    past = unseen & ~np.isin(keys, keys[starts | seen])
    cut = seen.sum() + (not ended[-1] and (since[-1] + 1) % limit == 0)
    is_clear = (
        limit == horizon
        or cut >= _MANY_RESETS
        or (cut > 1 and unseen.sum() <= _UNSEEN_RESETS * cut)
    )
    # Beside such rows, an ending at a start could be either.
    is_clear &= not past.any() or np.array_equal(past, unseen & ended)
    return Resets(limit, past) if is_clear else Resets(None, nowhere)

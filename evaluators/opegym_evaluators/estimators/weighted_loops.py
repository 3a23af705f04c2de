"""Compiled twins of the sums in weighted_sums.py, for recorded propensities and tables.

Logs of one-step episodes have a loop of their own, since an inner loop would cost more than its step.
Each loop spells out the payoff: a helper that takes the arrays makes it over ten times slower.
Numba drops the branch for an argument that is None, so the loops take the tables one by one.
"""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_evaluators.data.compiling import compiled

_BLOCK = 2048


class Tables(NamedTuple):
    """The log's columns, then flat tables in which a row's entry is its `pair` + step · `stride`.

    A step multiplies the weight by its `factor`, over its `propensity` if that is given. Its payoff
    is r, or r − Q + γV′ if there are `values`.
    """

    lengths: IntArray
    finished: BoolArray
    pair: Array
    reward: FloatArray
    propensity: FloatArray | None
    factor: FloatArray
    values: FloatArray | None  # Two rows: Q, and V of the pair's state.
    stride: np.uint64 | None
    gamma: float
    #: Each weight is tested against this and its inverse, unless none could get that far.
    limit: float | None


def sum_by_step(tables: Tables, steps: int) -> FloatArray | None:
    """Return by step Σw, Σ w · payoff, and Σw of the episodes that end there. None if w is extreme."""
    sums = np.zeros((3, steps))
    return sums if _sum_steps(*tables, sums) else None


def sum_by_slot(
    tables: Tables, by_step: FloatArray, deciding_step: int, slots: int
) -> FloatArray | None:
    """Add up the finished episodes, which take the slots in turn. Return None if w is extreme.

    With `by_step` as (scale, mean, tail), an episode adds to six rows: Σ w · scale · (payoff − mean)
    − w · tail at its end; its first V; 1; and its deciding weight, as a sum, a maximum and a square.
    """
    sums = np.zeros((6, slots))
    early_step = np.uint64(deciding_step) if deciding_step < by_step.shape[1] - 1 else None
    return sums if _weigh_episodes(*tables, by_step, early_step, sums) else None


def sum_single_steps(tables: Tables, slots: int) -> FloatArray | None:
    """Like `sum_by_slot` for one-step episodes, with Σ w · payoff as the first row."""
    _, finished, pair, reward, propensity, factor, values, _, _, limit = tables
    room, sums = np.empty(_BLOCK), np.zeros((6, slots))
    plain = _sum_single_steps(finished, pair, reward, propensity, factor, values, limit, room, sums)
    return sums if plain else None


@compiled
def _extreme(w: float, limit: float) -> bool:
    return not w < limit or (w <= 1 / limit and w != 0)


@compiled
def _sum_steps(
    lengths: IntArray,
    finished: BoolArray,
    pair: Array,
    reward: FloatArray,
    propensity: FloatArray | None,
    factor: FloatArray,
    values: FloatArray | None,
    stride: np.uint64 | None,
    gamma: float,
    limit: float | None,
    sums: FloatArray,
) -> bool:
    end = np.uint64(0)
    for episode in range(len(lengths)):
        first, length = end, np.uint64(lengths[episode])
        end += length
        if not finished[episode]:
            continue
        w = 1.0
        for step in range(length):
            row = first + step
            entry = pair[row] if stride is None else step * stride + pair[row]
            w *= factor[entry] if propensity is None else factor[entry] / propensity[row]
            if limit is not None and _extreme(w, limit):
                return False
            payoff = reward[row]
            if values is not None:
                payoff -= values[0, entry]
                following = row + np.uint64(1)
                if following < end:
                    layer = np.uint64(0) if stride is None else step * stride + stride
                    payoff += gamma * values[1, layer + pair[following]]
            sums[0, step] += w
            sums[1, step] += w * payoff
        sums[2, length - np.uint64(1)] += w
    return True


@compiled
def _weigh_episodes(
    lengths: IntArray,
    finished: BoolArray,
    pair: Array,
    reward: FloatArray,
    propensity: FloatArray | None,
    factor: FloatArray,
    values: FloatArray | None,
    stride: np.uint64 | None,
    gamma: float,
    limit: float | None,
    by_step: FloatArray,
    deciding_step: np.uint64 | None,
    sums: FloatArray,
) -> bool:
    end, slot = np.uint64(0), -1
    for episode in range(len(lengths)):
        first, length = end, np.uint64(lengths[episode])
        end += length
        slot = slot + 1 if slot + 1 < sums.shape[1] else 0
        if not finished[episode]:
            continue
        w, deciding, total = 1.0, -1.0, 0.0
        for step in range(length):
            row = first + step
            entry = pair[row] if stride is None else step * stride + pair[row]
            w *= factor[entry] if propensity is None else factor[entry] / propensity[row]
            if limit is not None and _extreme(w, limit):
                return False
            payoff = reward[row]
            if values is not None:
                payoff -= values[0, entry]
                following = row + np.uint64(1)
                if following < end:
                    layer = np.uint64(0) if stride is None else step * stride + stride
                    payoff += gamma * values[1, layer + pair[following]]
            total += w * by_step[0, step] * (payoff - by_step[1, step])
            if deciding_step is not None and step == deciding_step:
                deciding = w
        deciding = w if deciding < 0 else deciding
        at = np.uint64(slot)
        sums[0, at] += total - w * by_step[2, length - np.uint64(1)]
        if values is not None:
            sums[1, at] += values[1, pair[first]]
        sums[2, at] += 1
        sums[3, at] += deciding
        sums[4, at] = max(sums[4, at], deciding)
        sums[5, at] += deciding * deciding
    return True


@compiled
def _sum_single_steps(
    finished: BoolArray,
    pair: Array,
    reward: FloatArray,
    propensity: FloatArray | None,
    factor: FloatArray,
    values: FloatArray | None,
    limit: float | None,
    weights: FloatArray,
    sums: FloatArray,
) -> bool:
    slots, block = sums.shape[1], len(weights)
    # A block of slots stays in the processor's cache while it takes all its rows.
    for start in range(0, slots, block):
        paid, first_values, members = sums[0, start:], sums[1, start:], sums[2, start:]
        total, largest, squares = sums[3, start:], sums[4, start:], sums[5, start:]
        for first in range(start, len(reward), slots):
            size = min(block, slots - start, len(reward) - first)
            counted, pairs, rewards = finished[first:], pair[first:], reward[first:]
            for i in range(size):
                weights[i] = factor[pairs[i]]
                if propensity is not None:
                    weights[i] /= propensity[first + i]
            # Short loops over few arrays compile to vector instructions.
            for i in range(size):
                members[i] += np.float64(counted[i])
                weights[i] *= np.float64(counted[i])
            for i in range(size):
                if limit is not None and _extreme(weights[i], limit):
                    return False
                if values is None:
                    paid[i] += weights[i] * rewards[i]
                elif counted[i]:
                    paid[i] += weights[i] * (rewards[i] - values[0, pairs[i]])
                    first_values[i] += values[1, pairs[i]]
            for i in range(size):
                w = weights[i]
                total[i] += w
                squares[i] += w * w
                largest[i] = np.maximum(largest[i], w)  # max() compiles to a slow masked store.
    return True

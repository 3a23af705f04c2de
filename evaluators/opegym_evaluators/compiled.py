"""Loops over every row, compiled. Each reads its inputs once and builds nothing of their size.

Logs of one-step episodes have loops of their own, since an inner loop would cost more than its step.
Each loop spells out the payoff: a helper that takes the arrays makes it over ten times slower.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray

# Within these, weights and their squares are safe as plain numbers.
_TINY, _HUGE = 1e-100, 1e100
_loop: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(
    cache=True, nogil=True, error_model="numpy"
)


def fixed(array: Array | None, dtype: type = np.float64) -> Array:
    """Return an array in the one form that the loops are compiled for. None becomes empty."""
    view: Array = np.ascontiguousarray(() if array is None else array, dtype=dtype).view()
    view.flags.writeable = False
    return view


def index(array: Array | None) -> Array:
    """Unsigned indices save a test for negative ones at each use."""
    return fixed(array, np.int64).view(np.uint64)


@_loop
def count_endings(
    lengths: IntArray,
    terminated: BoolArray,
    truncated: BoolArray,
    reward: FloatArray,
    by_length: IntArray,
) -> int:
    """Count all, finished and truncated episodes by length. Return how many last steps pay."""
    paid, end = 0, 0
    if len(lengths) == len(reward) > 0:
        finished = cut = 0
        for row in range(len(reward)):
            paid += reward[row] != 0
            finished += terminated[row] | truncated[row]
            cut += truncated[row]
        by_length[1] += np.array([len(reward), finished, cut])
        return paid
    for episode, length in enumerate(lengths):
        end += length
        paid += reward[end - 1] != 0
        by_length[length, 0] += 1
        by_length[length, 1] += terminated[episode] | truncated[episode]
        by_length[length, 2] += truncated[episode]
    return paid


@_loop
def survey_rows(
    reward: FloatArray, propensity: FloatArray, state: Array, action: Array, inverse: FloatArray
) -> tuple[float, float, int, float, float, int]:
    """Return the rewards' range and how many pay, and the propensities' range and how many are known.

    Adds 1, 1/p and 1/p² to `inverse` by state and action. An empty array of those stands for 0.
    """
    low, high, least, most, paid, known = np.inf, -np.inf, np.inf, -np.inf, 0, 0
    s = a = np.uint64(0)
    for row in range(len(reward)):
        low, high = min(low, reward[row]), max(high, reward[row])
        paid += reward[row] != 0
        p = propensity[row] if len(propensity) else 0.0
        if p > 0:
            least, most, known = min(least, p), max(most, p), known + 1
            if len(state):
                s = state[row]
            if len(action):
                a = action[row]
            w = 1 / p
            inverse[s, a, 0] += 1
            inverse[s, a, 1] += w
            inverse[s, a, 2] += w * w
    return low, high, paid, least, most, known


@_loop
def _extreme(w: float) -> bool:
    return not w < _HUGE or (w <= _TINY and w != 0)


@_loop
def _layer(step: int, layers: int) -> np.uint64:
    return np.uint64(min(step, layers - 1))


@_loop
def sum_weights(
    lengths: IntArray,
    finished: BoolArray,
    state: Array,
    action: Array,
    reward: FloatArray,
    propensity: FloatArray,
    target: FloatArray,
    q: FloatArray,
    v: FloatArray,
    gamma: float,
    sums: FloatArray,
) -> bool:
    """Add up by step: w, w · payoff, and the w of episodes that end there. False if w is extreme.

    The payoff is r − Q + γV′, or r if `q` is empty. Tables are by (step or 0, state, action).
    """
    first = 0
    if len(lengths) == len(reward):
        weight = paid = 0.0
        for i in range(len(reward)):
            if finished[i]:
                w = target[0, state[i], action[i]] / propensity[i]
                if _extreme(w):
                    return False
                weight += w
                paid += w * (reward[i] - q[0, state[i], action[i]] if len(q) else reward[i])
        sums[0] += np.array([weight, paid, weight])
        return True
    for episode, length in enumerate(lengths):
        if finished[episode]:
            w = 1.0
            for step in range(length):
                row = np.uint64(first + step)
                w *= target[_layer(step, len(target)), state[row], action[row]] / propensity[row]
                if _extreme(w):
                    return False
                payoff = reward[row]
                if len(q):
                    payoff -= q[_layer(step, len(q)), state[row], action[row]]
                    if step + 1 < length:
                        payoff += (
                            gamma * v[_layer(step + 1, len(v)), state[np.uint64(first + step + 1)]]
                        )
                sums[step, 0] += w
                sums[step, 1] += w * payoff
            sums[length - 1, 2] += w
        first += length
    return True


@_loop
def _add_term(terms: FloatArray, term: int, total: float, start: float, weight: float) -> None:
    row = np.uint64(term)
    terms[row, 0] += total
    terms[row, 1] += start
    terms[row, 2] += 1
    terms[row, 3] += weight
    terms[row, 4] += weight * weight
    terms[row, 5] = max(terms[row, 5], weight)


@_loop
def weigh_episodes(
    lengths: IntArray,
    finished: BoolArray,
    state: Array,
    action: Array,
    reward: FloatArray,
    propensity: FloatArray,
    target: FloatArray,
    q: FloatArray,
    v: FloatArray,
    gamma: float,
    by_step: FloatArray,
    deciding_step: int,
    term: int,
    terms: FloatArray,
) -> bool:
    """Add each finished episode to its row of `terms`, from row `term` round. False if w is extreme.

    With `by_step` as (scale, mean, tail), an episode adds Σ w · scale · (payoff − mean) − w · tail
    at its end; its first V; 1; its deciding weight and that squared; and keeps the largest of those.
    """
    first = 0
    if len(lengths) == len(reward):
        scale, mean, tail = by_step[0, 0], by_step[0, 1], by_step[0, 2]
        for i in range(len(reward)):
            if finished[i]:
                w = target[0, state[i], action[i]] / propensity[i]
                if _extreme(w):
                    return False
                payoff = reward[i] - q[0, state[i], action[i]] if len(q) else reward[i]
                total = w * scale * (payoff - mean) - w * tail
                _add_term(terms, term, total, v[0, state[i]] if len(q) else 0.0, w)
            term = term + 1 if term + 1 < len(terms) else 0
        return True
    for episode, length in enumerate(lengths):
        if finished[episode]:
            w, deciding, total = 1.0, 1.0, 0.0
            for step in range(length):
                row = np.uint64(first + step)
                w *= target[_layer(step, len(target)), state[row], action[row]] / propensity[row]
                if _extreme(w):
                    return False
                payoff = reward[row]
                if len(q):
                    payoff -= q[_layer(step, len(q)), state[row], action[row]]
                    if step + 1 < length:
                        payoff += (
                            gamma * v[_layer(step + 1, len(v)), state[np.uint64(first + step + 1)]]
                        )
                total += w * by_step[step, 0] * (payoff - by_step[step, 1])
                deciding = w if step <= deciding_step else deciding
            total -= w * by_step[length - 1, 2]
            _add_term(terms, term, total, v[0, state[first]] if len(q) else 0.0, deciding)
        first += length
        term = term + 1 if term + 1 < len(terms) else 0
    return True

"""Compiled twins of the sums in weighted_sums.py, for recorded propensities and tables.

Logs of one-step episodes have loops of their own, since an inner loop would cost more than its step.
Each loop spells out the payoff: a helper that takes the arrays makes it over ten times slower.
"""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_evaluators.sample.compiling import compiled

# Within these, weights and their squares are safe as plain numbers.
_TINY, _HUGE = 1e-100, 1e100


class Tables(NamedTuple):
    """The log's columns, then tables by (step or 0, state, action). `q` and `v` may be empty."""

    lengths: IntArray
    finished: BoolArray
    state: Array
    action: Array
    reward: FloatArray
    propensity: FloatArray
    target: FloatArray
    q: FloatArray
    v: FloatArray
    gamma: float


@compiled
def _extreme(w: float) -> bool:
    return not w < _HUGE or (w <= _TINY and w != 0)


@compiled
def _layer(step: int, layers: int) -> np.uint64:
    return np.uint64(min(step, layers - 1))


@compiled
def sum_weights(tables: Tables, sums: FloatArray) -> bool:
    """Add up by step: w, w · payoff, and the w of episodes that end there. False if w is extreme.

    The payoff is r − Q + γV′, or r if `q` is empty.
    """
    lengths, finished, state, action, reward, propensity, target, q, v, gamma = tables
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
                        following = state[np.uint64(first + step + 1)]
                        payoff += gamma * v[_layer(step + 1, len(v)), following]
                sums[step, 0] += w
                sums[step, 1] += w * payoff
            sums[length - 1, 2] += w
        first += length
    return True


@compiled
def _add_term(terms: FloatArray, term: int, total: float, start: float, weight: float) -> None:
    terms[term, 0] += total
    terms[term, 1] += start
    terms[term, 2] += 1
    terms[term, 3] += weight
    terms[term, 4] += weight * weight
    terms[term, 5] = max(terms[term, 5], weight)


@compiled
def weigh_episodes(
    tables: Tables, by_step: FloatArray, deciding_step: int, term: Array, terms: FloatArray
) -> bool:
    """Add each finished episode to the row of `terms` that `term` names. False if w is extreme.

    With `by_step` as (scale, mean, tail), an episode adds Σ w · scale · (payoff − mean) − w · tail
    at its end; its first V; 1; its deciding weight and that squared; and keeps the largest of those.
    """
    lengths, finished, state, action, reward, propensity, target, q, v, gamma = tables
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
                _add_term(terms, term[i], total, v[0, state[i]] if len(q) else 0.0, w)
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
                        following = state[np.uint64(first + step + 1)]
                        payoff += gamma * v[_layer(step + 1, len(v)), following]
                total += w * by_step[step, 0] * (payoff - by_step[step, 1])
                deciding = w if step <= deciding_step else deciding
            total -= w * by_step[length - 1, 2]
            _add_term(terms, term[episode], total, v[0, state[first]] if len(q) else 0.0, deciding)
        first += length
    return True

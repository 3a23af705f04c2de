"""One round of OFUL, compiled. All of a learner's changing numbers sit in one array.

Each arm has a row: the upper triangle of A, then ŵ, Σxr, all of Σxxᵀ, and γ, Σr² and the count.
"""

import numpy as np
from numba import njit

from opegym_core.arrays import FloatArray, IntArray

LARGEST_VALUE = 1e12
REFUSED = -1
_REORDER = {"reassoc", "contract"}  # Lets sums vectorise, and still notices NaN.


@njit(cache=True)
def _usable(x: FloatArray) -> bool:
    fine = True
    for value in x:
        fine &= abs(value) <= LARGEST_VALUE
    return fine


@njit(cache=True, fastmath=_REORDER, error_model="numpy")
def choose(table: FloatArray, tuning: FloatArray, x: FloatArray, luck: FloatArray) -> int:
    """Return the arm with the best score. `luck` is empty, or one normal draw an arm for Thompson."""
    if not _usable(x):
        return REFUSED
    features, triangle = len(x), len(x) * (len(x) + 1) // 2
    noise, alpha, confidence, bias = tuning[0], tuning[1], tuning[2], tuning[3]
    products, start = np.empty(triangle), 0
    for i in range(features):
        line, rest = products[start : start + features - i], x[i:]
        for j in range(len(rest)):
            line[j] = 2 * rest[0] * rest[j]
        line[0] /= 2
        start += len(rest)
    best, best_score = 0, -np.inf
    for arm in range(len(table)):
        row, weights = table[arm], table[arm, triangle:]
        variance = mean = 0.0
        for i in range(triangle):
            variance += row[i] * products[i]
        for i in range(features):
            mean += weights[i] * x[i]
        radius = (
            0.5 * noise * luck[arm]
            if len(luck)
            else alpha * (noise * np.sqrt(confidence + row[-3]) + bias)
        )
        score = mean + radius * np.sqrt(max(variance, 0.0))
        if score > best_score:
            best, best_score = arm, score
    return best


@njit(cache=True, fastmath=_REORDER, error_model="numpy")
def update(table: FloatArray, x: FloatArray, arm: int, reward: float) -> bool:
    """Apply one observation by a rank-one update, or change nothing and return False."""
    if not (_usable(x) and abs(reward) <= LARGEST_VALUE):
        return False
    features, triangle, row = len(x), len(x) * (len(x) + 1) // 2, table[arm]
    weights, response, gram = (
        row[triangle:],
        row[triangle + features :],
        row[triangle + 2 * features :],
    )
    direction, start = np.zeros(features), 0
    for i in range(features):
        line, rest, later, total = row[start:], x[i:], direction[i:], 0.0
        for j in range(len(rest)):
            total += line[j] * rest[j]
            later[j] += line[j] * rest[0]
        direction[i] += total - line[0] * rest[0]
        start += len(rest)
    leverage, error = 0.0, reward
    for i in range(features):
        leverage += x[i] * direction[i]
        error -= x[i] * weights[i]
    leverage, start = max(leverage, 0.0), 0
    for i in range(features):
        line, later, sums, step = (
            row[start:],
            direction[i:],
            gram[i * features :],
            direction[i] / (1 + leverage),
        )
        for j in range(len(later)):
            line[j] -= step * later[j]
        for j in range(features):
            sums[j] += x[i] * x[j]
        weights[i] += step * error
        response[i] += x[i] * reward
        start += len(later)
    row[-3] += np.log1p(leverage)
    row[-2] += reward * reward
    row[-1] += 1
    return True


@njit(cache=True)
def play(
    table: FloatArray,
    tuning: FloatArray,
    contexts: FloatArray,
    rewards: FloatArray,
    luck: FloatArray,
) -> IntArray:
    """Choose and update on checked contexts. Only the chosen arm's reward is read."""
    arms = np.empty(len(contexts), np.int64)
    for t in range(len(contexts)):
        arms[t] = choose(table, tuning, contexts[t], luck[t])
        update(table, contexts[t], arms[t], rewards[t, arms[t]])
    return arms

"""One round of OFUL, compiled. All of a learner's changing numbers sit in one array.

Each arm has a row: the upper triangle of A, then ŵ, Σxr, all of Σxxᵀ, and γ, Σr² and the count.
`tuning` holds σ, α, 2 ln(K / δ) and σS. The docstring of `OFUL` defines these symbols.
"""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, lazily

LARGEST_VALUE = 1e12
REFUSED = -1
GAIN, SQUARED_REWARDS, PULLS = -3, -2, -1  # The last columns of an arm's row.
_REORDER = {"reassoc", "contract"}  # Lets sums vectorise, and still notices NaN.


@lazily()
def usable(x: FloatArray) -> bool:
    """Return whether no value is NaN or larger in size than `LARGEST_VALUE`."""
    fine = True
    for value in x:
        fine &= abs(value) <= LARGEST_VALUE
    return fine


@lazily(fastmath=_REORDER)
def _dot(short: FloatArray, long: FloatArray) -> float:
    total = 0.0
    for i in range(len(short)):
        total += short[i] * long[i]
    return total


@lazily()
def _radius(tuning: FloatArray, gain: float) -> float:
    """Return α · (σ · √(2 ln(K / δ) + γ) + σS), the radius of the confidence ellipsoid."""
    noise, alpha, confidence, bias = tuning[0], tuning[1], tuning[2], tuning[3]
    return float(alpha * (noise * np.sqrt(confidence + gain) + bias))


@lazily()
def choose(table: FloatArray, tuning: FloatArray, x: FloatArray, draws: FloatArray) -> int:
    """Return the arm with the best score. `draws` is empty, or one normal draw an arm for Thompson.

    A tie, up to rounding, goes to the first arm.
    """
    if not usable(x):
        return REFUSED
    # The terms whose dot product with A's upper triangle is xᵀAx.
    products, start = np.empty(len(x) * (len(x) + 1) // 2), 0
    for i in range(len(x)):
        line, rest = products[start:], x[i:]
        for j in range(len(rest)):
            line[j] = 2 * rest[0] * rest[j]
        line[0] /= 2
        start += len(rest)
    best, to_beat = 0, -np.inf
    for arm in range(len(table)):
        row = table[arm]
        radius = 0.5 * tuning[0] * draws[arm] if len(draws) else _radius(tuning, row[GAIN])
        score = _dot(x, row[len(products) :]) + radius * np.sqrt(max(_dot(products, row), 0.0))
        if score > to_beat:
            best, to_beat = arm, score + 1e-12 * abs(score)
    return best


@lazily()
def update(table: FloatArray, x: FloatArray, arm: int, reward: float) -> bool:
    """Return whether the observation is usable, and if so apply it."""
    if not (usable(x) and abs(reward) <= LARGEST_VALUE):
        return False
    _rank_one(table[arm], x, reward)
    return True


@lazily(fastmath=_REORDER, error_model="numpy")
def _rank_one(row: FloatArray, x: FloatArray, reward: float) -> None:
    """Apply the Sherman–Morrison update A −= uuᵀ / (1 + xᵀu), where u = Ax, and add to the sums."""
    features = len(x)
    triangle = features * (features + 1) // 2
    weights = row[triangle:]
    response = weights[features:]
    gram = response[features:]
    direction = np.zeros(features)  # u
    start = 0
    for i in range(features):
        line, rest, later = row[start:], x[i:], direction[i:]  # Each from the diagonal onwards.
        total = 0.0
        for j in range(len(rest)):
            total += line[j] * rest[j]
            later[j] += line[j] * rest[0]
        direction[i] += total - line[0] * rest[0]
        start += len(rest)
    leverage, error = 0.0, reward
    for i in range(features):
        leverage += x[i] * direction[i]
        error -= x[i] * weights[i]
    leverage = max(leverage, 0.0)
    start = 0
    for i in range(features):
        line, later = row[start:], direction[i:]
        gram_row = gram[i * features :]
        step = direction[i] / (1 + leverage)
        for j in range(len(later)):
            line[j] -= step * later[j]
        for j in range(features):
            gram_row[j] += x[i] * x[j]
        weights[i] += step * error
        response[i] += x[i] * reward
        start += len(later)
    row[GAIN] += np.log1p(leverage)
    row[SQUARED_REWARDS] += reward * reward
    row[PULLS] += 1


@lazily()
def play(
    table: FloatArray,
    tuning: FloatArray,
    contexts: FloatArray,
    rewards: FloatArray,
    draws: FloatArray,
) -> IntArray:
    """Return the arms taken in checked contexts, learning from each. No other reward is read."""
    arms = np.empty(len(contexts), np.int64)
    for t in range(len(contexts)):
        arms[t] = arm = choose(table, tuning, contexts[t], draws[t])
        _rank_one(table[arm], contexts[t], rewards[t, arm])
    return arms

"""One round of OFUL, compiled. All of a learner's changing numbers sit in one array.

Each arm has a row: the upper triangle of A, then ŵ, Σxr, all of Σxxᵀ, and γ, Σr² and the count.
`tuning` holds σ, α, 2 ln(K / δ) and σS. The docstring of `OFUL` defines these symbols.
"""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.compiling import compiled_with

LARGEST_VALUE = 1e12
REFUSED = -1
GAIN, SQUARED_REWARDS, PULLS = -3, -2, -1  # The last columns of an arm's row.
_BLOCK = 64
_REORDER = {"reassoc", "contract"}  # Lets sums vectorise, and still notices NaN.


@compiled_with()
def usable(x: FloatArray) -> bool:
    """Return whether no value is NaN or larger in size than `LARGEST_VALUE`."""
    fine = True
    for value in x:
        fine &= abs(value) <= LARGEST_VALUE
    return fine


@compiled_with(fastmath=_REORDER)
def _dot(short: FloatArray, long: FloatArray) -> float:
    total = 0.0
    for i in range(len(short)):
        total += short[i] * long[i]
    return total


@compiled_with()
def _fill_products(x: FloatArray, products: FloatArray) -> None:
    """Write the terms whose dot product with A's upper triangle is xᵀAx."""
    start = 0
    for i in range(len(x)):
        line, rest = products[start:], x[i:]
        for j in range(len(rest)):
            line[j] = 2 * rest[0] * rest[j]
        line[0] /= 2
        start += len(rest)


@compiled_with()
def _radius(tuning: FloatArray, gain: float) -> float:
    """Return α · (σ · √(2 ln(K / δ) + γ) + σS), the radius of the confidence ellipsoid."""
    noise, alpha, confidence, bias = tuning[0], tuning[1], tuning[2], tuning[3]
    return float(alpha * (noise * np.sqrt(confidence + gain) + bias))


@compiled_with()
def _sampled_radius(tuning: FloatArray, draw: float) -> float:
    return float(0.5 * tuning[0] * draw)


@compiled_with()
def _best(means: FloatArray, variances: FloatArray, radii: FloatArray) -> int:
    """A tie, up to rounding, goes to the first arm, so that `choose` and `play` agree."""
    best, to_beat = 0, -np.inf
    for arm in range(len(means)):
        score = means[arm] + radii[arm] * np.sqrt(max(variances[arm], 0.0))
        if score > to_beat:
            best, to_beat = arm, score + 1e-12 * abs(score)
    return best


@compiled_with()
def choose(table: FloatArray, tuning: FloatArray, x: FloatArray, draws: FloatArray) -> int:
    """Return the arm with the best score. `draws` is empty, or one normal draw an arm for Thompson."""
    if not usable(x):
        return REFUSED
    products = np.empty(len(x) * (len(x) + 1) // 2)
    _fill_products(x, products)
    means, variances, radii = np.empty((3, len(table)))
    for arm in range(len(table)):
        row = table[arm]
        means[arm] = _dot(x, row[len(products) :])
        variances[arm] = _dot(products, row)
        gain = row[GAIN]
        radii[arm] = _sampled_radius(tuning, draws[arm]) if len(draws) else _radius(tuning, gain)
    return _best(means, variances, radii)


@compiled_with()
def update(table: FloatArray, x: FloatArray, arm: int, reward: float) -> bool:
    """Apply one observation, or change nothing and return False."""
    if not (usable(x) and abs(reward) <= LARGEST_VALUE):
        return False
    _rank_one(table[arm], x, reward, np.empty(len(x)))
    return True


@compiled_with(fastmath=_REORDER, error_model="numpy")
def _rank_one(
    row: FloatArray, x: FloatArray, reward: float, direction: FloatArray
) -> tuple[float, float]:
    """Apply the Sherman–Morrison update A −= uuᵀ / (1 + xᵀu), where u = Ax, and add to the sums.

    Set `direction` to u. Return the multiples of u added to ŵ and of uuᵀ taken from A.
    """
    features = len(x)
    triangle = features * (features + 1) // 2
    weights = row[triangle:]
    response = weights[features:]
    gram = response[features:]
    direction[:] = 0.0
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
    return error / (1 + leverage), 1 / (1 + leverage)


@compiled_with()
def play(
    table: FloatArray,
    tuning: FloatArray,
    contexts: FloatArray,
    rewards: FloatArray,
    draws: FloatArray,
) -> IntArray:
    """Choose and update on checked contexts. Only the chosen arm's reward is read.

    Two matrix products score a block of rounds, and each update corrects its arm's later scores.
    """
    rounds, features = contexts.shape
    triangle = features * (features + 1) // 2
    arms = np.empty(rounds, np.int64)
    direction = np.empty(features)
    products = np.empty((min(rounds, _BLOCK), triangle))
    radii = np.array([_radius(tuning, gain) for gain in table[:, GAIN]])
    shapes = table[:, :triangle].copy()
    for first in range(0, rounds, _BLOCK):
        block = contexts[first : first + _BLOCK]
        for i in range(len(block)):
            _fill_products(block[i], products[i])
        means = block @ table[:, triangle : triangle + features].copy().T
        variances = products[: len(block)] @ shapes.T
        for i in range(len(block)):
            t = first + i
            for each in range(draws.shape[1]):
                radii[each] = _sampled_radius(tuning, draws[t, each])
            arms[t] = arm = _best(means[i], variances[i], radii)
            shift, shrink = _rank_one(table[arm], block[i], rewards[t, arm], direction)
            radii[arm] = _radius(tuning, table[arm, GAIN])
            for later in range(i + 1, len(block)):
                along = _dot(direction, block[later])
                means[later, arm] += shift * along
                variances[later, arm] -= shrink * along * along
        for arm in range(len(table)):
            for i in range(triangle):
                shapes[arm, i] = table[arm, i]
    return arms

"""Confidence sets that hold at all times. docs/adaptive.md has the proofs.

Everything rests on exp(λξ − ψ(λ)ξ²) ≤ 1 + λξ for ξ ≥ −1 and 0 ≤ λ < 1, and on Ville's inequality.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import gammaln, xlogy

from opegym_core.arrays import Array, BoolArray, FloatArray, ratio

_REWARD_BETS = 2.0 ** -np.arange(1, 9)
CELL_BETS = 2.0 ** -np.arange(2, 10)
GRID = np.concatenate([[0], 2 ** ((np.arange(1, 115) - 114) / 8)])
SEARCH_STEPS = 24


def psi(bet: Array) -> FloatArray:
    return np.asarray(-np.log1p(-bet) - bet)


def _least(
    function: Callable[[FloatArray], FloatArray], low: float, high: float, count: int
) -> FloatArray:
    """Return the least of each unimodal function, by golden sections. Any point that it tries is safe."""
    golden = (np.sqrt(5) - 1) / 2
    left, right = np.full(count, low), np.full(count, high)
    inner = right - golden * (right - left)
    best = function(inner)
    for _ in range(SEARCH_STEPS):
        mirror = left + right - inner
        found = function(mirror)
        better = found < best
        edge, inner, best = (
            np.where(better, inner, mirror),
            np.where(better, mirror, inner),
            np.minimum(best, found),
        )
        left, right = np.where(edge < inner, edge, left), np.where(edge < inner, right, edge)
    return best


def mean_radius(count: Array, variance: FloatArray, delta: float) -> FloatArray:
    """Return how far the mean of values in a range of width 1 can be from their sample mean."""
    cost, bet = psi(_REWARD_BETS), _REWARD_BETS
    needed = (
        cost * variance[..., None] + np.log(2 * len(bet) / delta) / np.maximum(count, 1)[..., None]
    )
    discriminant = bet**2 - 4 * cost * needed
    roots = np.where(discriminant >= 0, (bet - np.sqrt(np.abs(discriminant))) / (2 * cost), 1)
    return np.where(count > 0, np.minimum(roots.min(axis=-1), 1), 1.0)


def log_mixture(counts: Array) -> FloatArray:
    """Return the log-probability of a sequence with these counts under the Jeffreys prior."""
    size = counts.shape[-1]
    whole = gammaln(size / 2) - size * gammaln(0.5) - gammaln(counts.sum(axis=-1) + size / 2)
    return np.asarray(gammaln(counts + 0.5).sum(axis=-1) + whole)


def greatest_mean(
    counts: Array, values: FloatArray, delta: float, guessed: BoolArray | bool = False
) -> FloatArray:
    """Return, for each row of counts, the most that `values` can average in its confidence set.

    A row whose counts are partly `guessed` gets the largest radius that any counts could have,
    which is that of one outcome alone.
    """
    total, span = counts.sum(axis=1), float(np.ptp(values))
    if span == 0:
        return np.full(len(counts), values[0])
    shares, gaps = ratio(counts, total[:, None]), (values.max() - values) / span
    regret = xlogy(counts, shares).sum(axis=1) - log_mixture(counts)
    if np.any(guessed):
        regret = np.where(guessed, -log_mixture(total[:, None] * np.eye(1, len(values))), regret)
    radius = ratio(regret - np.log(delta), total)

    def dual(log_excess: FloatArray) -> FloatArray:
        excess = np.exp(log_excess)
        return np.asarray(
            excess - np.exp((shares * np.log(excess[:, None] + gaps)).sum(axis=1) - radius)
        )

    return np.asarray(
        values.max() + span * np.minimum(_least(dual, -25.0, 12.0, len(counts)), 0) * (total > 0)
    )


def log_wealth(
    count: Array, bound: float, deviation: FloatArray, error: FloatArray, spread: FloatArray
) -> FloatArray:
    """Return ln K for each cell: a mixture of bets on a mean error of `error`, charged at `spread`."""
    if bound == 0:
        return np.zeros((len(count), len(error)))
    bets = CELL_BETS[CELL_BETS * bound < 1][:, None, None]
    gain = bets * count[:, None] * error
    cost = psi(bets * bound) * count[:, None] * (deviation[:, None] ** 2 + spread**2) / bound**2
    logs = np.logaddexp.reduce(np.logaddexp(gain, -gain) - cost, axis=0) - np.log(
        2 * len(CELL_BETS)
    )
    return np.where(count[:, None] > 0, logs, 0.0)


def greatest_sum(
    weights: FloatArray, errors: FloatArray, wealth: FloatArray, budget: float
) -> FloatArray:
    """Return a bound on Σ_c weights_c · x_c for each row of weights, given Σ_c ln K_c(x_c) ≤ budget."""
    gains = np.abs(weights)[:, :, None] * errors

    def dual(log_price: FloatArray) -> FloatArray:
        price = np.exp(log_price)
        return np.asarray(
            price * budget + (gains - price[:, None, None] * wealth).max(axis=2).sum(axis=1)
        )

    return np.maximum(_least(dual, -14.0, 3.0, len(weights)), 0)

"""Families of several steps with features, for the final figures only. Tune nothing on them."""

import numpy as np
from scipy.special import expit

from opegym.studies.generator.chance import log_uniform, pick
from opegym.studies.generator.problem import Problem, Rng
from opegym.studies.generator.process import Process, pose
from opegym_core.arrays import Array, BoolArray, FloatArray

_Moved = tuple[FloatArray, FloatArray, BoolArray | bool]


def _skewed(rng: Rng, spread: float, count: int) -> FloatArray:
    """Return log-normal factors of mean 1."""
    return rng.lognormal(-(spread**2) / 2, spread, count)


def aeration(rng: Rng) -> Problem:
    """Return a sewage basin whose dose is the blower's setting. Ammonia over a limit is fined."""
    rate, half, limit = rng.uniform(0.5, 0.8), rng.uniform(0.8, 1.6), rng.uniform(2.5, 4)
    power, storms, gain = rng.uniform(0.1, 0.25), rng.uniform(0.02, 0.08), rng.uniform(0.8, 1.15)

    def start(count: int, rng: Rng) -> FloatArray:
        return np.column_stack([x * _skewed(rng, 0.35, count) for x in (3, 1.5, 1, 1)])

    def move(state: FloatArray, dose: Array, step: int, rng: Rng) -> _Moved:
        (ammonia, oxygen, inflow, sludge), count = state.T, len(state)
        air = 3 * expit(dose - 0.5)
        oxygen = 0.4 * oxygen + 1.6 * air / (0.6 + 0.25 * sludge * ammonia + 0.3 * air)
        oxygen *= _skewed(rng, 0.3, count)
        removed = 1 - np.exp(-rate * sludge * oxygen / (half + oxygen))
        ammonia = 0.9 * ammonia * (1 - removed) + inflow * _skewed(rng, 0.3, count)
        sludge = 0.85 * sludge + 0.07 + 0.3 * removed - 0.1 * sludge * (inflow > 1.8)
        sludge *= _skewed(rng, 0.08, count)
        storm = (rng.random(count) < storms) * rng.exponential(1.2, count)
        inflow = 0.7 * inflow + 0.3 * _skewed(rng, 0.4, count) + storm
        fine = 2 * np.tanh(np.maximum(ammonia - limit, 0)) * _skewed(rng, 0.6, count)
        reward = 2 - power * air**2 - 0.2 * ammonia - fine
        return np.column_stack([ammonia, oxygen, inflow, sludge]), reward, False

    def usual(shown: FloatArray, step: int) -> FloatArray:
        return 0.3 * np.tanh(1.5 - shown[:, 1:2]) + 0.3 * np.tanh(shown[:, :1] - limit)

    def proposed(shown: FloatArray, step: int) -> FloatArray:
        return 0.1 + gain * np.tanh(0.4 * (shown[:, :1] - limit) + 0.6 * shown[:, 2:3] - 0.3)

    names, horizon = ("ammonia", "oxygen", "inflow", "sludge"), pick(rng, 12, 24, 48, 96, 300)
    process = Process(names, horizon, None, start, move, usual, proposed)
    return pose(rng, process, {}, idle=pick(rng, 0, 0, 3, 8))


def collections(rng: Rng) -> Problem:
    """Return overdue accounts that get a letter, a call, a settlement offer or a court claim."""
    scores, discount = log_uniform(rng, 2, 7), rng.uniform(0.4, 0.65)
    anger, cut, fee = rng.uniform(0.4, 0.9), rng.uniform(-0.3, 0.4), rng.uniform(0.15, 0.35)
    loadings = rng.normal(size=scores) * 0.75 ** np.arange(scores)
    loadings /= np.linalg.norm(loadings)

    def start(count: int, rng: Rng) -> FloatArray:
        own = [2 * _skewed(rng, 0.7, count), rng.gamma(2, 0.8, count), rng.normal(size=count)]
        return np.column_stack([*own, rng.normal(size=(count, scores))])

    def move(state: FloatArray, action: Array, step: int, rng: Rng) -> _Moved:
        (balance, arrears, goodwill), bureau, count = state.T[:3], state[:, 3:], len(state)
        means, (call, offer, claim) = bureau @ loadings, (action == x for x in (1, 2, 3))
        willing = np.tanh(means) + call * (0.6 + np.tanh(goodwill)) - 0.3 * np.minimum(arrears, 4)
        pays = rng.random(count) < expit(willing + 0.5 * bureau[:, 0] * bureau[:, 1] - 0.3)
        settles = offer & (rng.random(count) < expit(goodwill - 0.4 * balance - means**2))
        wins = claim & (rng.random(count) < np.where(means > 0.3, 0.55, 0.08))
        part = pays * np.minimum(balance, rng.gamma(2, 0.25, count))
        paid = np.select([settles, wins], [discount * balance, 0.9 * balance], part)
        arrears = np.where(pays, 0.5 * arrears, arrears + rng.uniform(0.7, 1.3, count))
        goodwill = 0.8 * goodwill + 0.3 * offer - anger * (call * ~pays + 2 * claim)
        own = [balance - paid, arrears, goodwill + 0.3 * rng.normal(size=count)]
        bureau = 0.95 * bureau + 0.3 * rng.normal(size=bureau.shape)
        fails = rng.random(count) < 0.25 * expit(arrears - 5 - 2 * means)
        ends = settles | wins | fails | (balance - paid < 0.05)
        return np.column_stack([*own, bureau]), paid - 0.05 * call - fee * claim, ends

    def usual(shown: FloatArray, step: int) -> FloatArray:
        balance, late = np.log1p(shown[:, 0]), np.minimum(shown[:, 1], 5)
        return np.column_stack([0.6 - 0.1 * late, 0.4 * balance, 0.1 * late, 0.1 * late])

    def proposed(shown: FloatArray, step: int) -> FloatArray:
        (balance, arrears, goodwill), means = shown.T[:3], shown[:, 3:] @ loadings
        claim = 3 * np.minimum(means - 0.3, balance - 1)
        return np.column_stack([0 * means, goodwill - cut, 0.4 * arrears - 1.2 - means, claim])

    def allowed(shown: FloatArray) -> BoolArray:
        return shown[:, 1:2] >= np.array([0, 0, 0.8, 1.5])

    names = ("balance", "arrears", "goodwill", *(f"bureau{i}" for i in range(scores)))
    process = Process(names, pick(rng, 3, 6, 9, 12), 4, start, move, usual, proposed, allowed)
    return pose(rng, process, {}, idle=pick(rng, 0, 5, 15, 40 - len(names)))


def salmon_pen(rng: Rng) -> Problem:
    """Return a pen with lice. Medicated feed acts some weeks late, and each bath breeds resistance.

    The actions are to wait, to medicate and to bathe. The log shows neither the feed that has yet
    to act nor the count of baths.
    """
    lag, breeding, resistance = pick(rng, 2, 2, 3), rng.uniform(0.25, 0.45), rng.uniform(0.05, 0.2)
    limit, early, price = rng.uniform(0.8, 1.4), rng.uniform(0.65, 0.9), rng.uniform(0.08, 0.2)

    def start(count: int, rng: Rng) -> FloatArray:
        shown = [0.5 * _skewed(rng, 0.7, count), rng.uniform(0.8, 2, count)]
        return np.column_stack([*shown, rng.normal(11, 2.5, count), np.zeros((count, 1 + lag))])

    def move(state: FloatArray, action: Array, step: int, rng: Rng) -> _Moved:
        (lice, weight, warmth, baths, due), count = state.T[:5], len(state)
        feed, bath = action == 1, action == 2
        left = (1 - 0.55 * due) * (1 - 0.8 * bath * np.exp(-resistance * baths))
        bred = 2 * breeding * expit((warmth - 11) / 2) * lice / (1 + lice**2 / 2)
        lice = (0.92 * lice + bred) * left * _skewed(rng, 0.2, count) + rng.gamma(0.5, 0.16, count)
        growth = 0.12 * weight * (1 - weight / 7) * np.exp(-(((warmth - 13) / 6) ** 2)) / (1 + lice)
        losses = bath * weight * (0.04 + 0.15 * (warmth > 13)) * _skewed(rng, 0.9, count)
        reward = 8 * growth - price * feed - losses - 0.5 * (lice > limit)
        warmth = 11 + 0.9 * (warmth - 11) + rng.normal(size=count)
        shown = [lice, weight + growth * _skewed(rng, 0.3, count), warmth]
        return np.column_stack([*shown, baths + bath, state[:, 5:], feed]), reward, False

    def usual(shown: FloatArray, step: int) -> FloatArray:
        over = np.tanh(shown[:, 0] - limit)
        return np.column_stack([0.2 - 0.2 * over, 0.3 + 0.3 * over, 0.6 * over])

    def proposed(shown: FloatArray, step: int) -> FloatArray:
        lice, _, warmth = shown.T
        bath = 2.0 * ((lice > limit) & (warmth < 13))
        return np.column_stack([0 * lice, np.tanh(lice * warmth / 11 - early), bath - 1e-3])

    names, horizon = ("lice", "weight", "warmth"), pick(rng, 8, 12, 16, 26)
    process = Process(names, horizon, 3, start, move, usual, proposed)
    return pose(rng, process, {"lag": lag}, idle=pick(rng, 0, 0, 2, 10))


DRAWS = {"aeration": aeration, "collections": collections, "salmon-pen": salmon_pen}

"""Accelerated EM for several models at once, which drops each as soon as it is done.

It is L-BFGS (Liu and Nocedal, 1989) with EM's step for its first guess at the curvature. It moves
the roots of the probabilities, in which one that creeps towards 0 has an ordinary optimum.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio

_PSEUDO_COUNT = 1e-3
#: Fits whose log-likelihoods differ by less cannot be told apart.
EQUAL_LIKELIHOOD = 2.0
_PASSES_A_ROUND, _MEMORY, _FINALISTS = 3, 8, 2
#: As multiples of EM's step, and of the root that it gives.
_LONGEST_STRIDE, _LEAST_ROOT = 10, 2 / 3

#: From parameters and the numbers of their models to the log-likelihoods and the expected counts.
Expectation = Callable[[FloatArray, IntArray], tuple[FloatArray, FloatArray]]
#: From the models' counts to what each loses in a race, in log-likelihood.
Forfeit = Callable[[FloatArray], FloatArray]


class Effort(NamedTuple):
    """Rounds of three passes, and the gain in log-likelihood at which they stop.

    In a race, half of the models go on after each `heat` of so many rounds.
    """

    rounds: int
    tolerance: float
    heat: int = 1000


class _Point(NamedTuple):
    """Arrays by model, or by (parameter, model). `em` is where EM would go: `metric` × `slope` away."""

    likelihood: FloatArray
    counts: FloatArray
    objective: FloatArray
    roots: FloatArray
    slope: FloatArray
    metric: FloatArray
    em: FloatArray


def ascend(
    expectation: Expectation,
    in_group: Callable[[FloatArray], FloatArray],
    start: FloatArray,
    effort: Effort,
    forfeit: Forfeit | None,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return each model's fitted parameters, log-likelihood and counts.

    `in_group` gives each parameter the sum over its distribution. With a `forfeit` the models race,
    and one that cannot draw level with the best at its present pace is left where it stands.
    """

    def at(squares: FloatArray) -> _Point:
        chances = squares / in_group(squares)
        likelihood, counts = expectation(chances, running)
        objective = likelihood + _PSEUDO_COUNT * np.log(chances).sum(axis=0)
        sizes = in_group(counts + _PSEUDO_COUNT)
        roots, em = np.sqrt(chances), np.sqrt((counts + _PSEUDO_COUNT) / sizes)
        metric = roots / (2 * sizes * (roots + em))
        return _Point(likelihood, counts, objective, roots, (em - roots) / metric, metric, em)

    running, trust = np.arange(start.shape[1]), np.ones(start.shape[1])
    now, history = at(start), list[tuple[FloatArray, ...]]()
    found = _Point(*map(np.copy, now))
    for done in range(1, effort.rounds + 1):
        before = now.objective
        for _ in range(_PASSES_A_ROUND):
            leap = now.roots + _quasi_newton_step(now, history) - now.em
            new = at(np.maximum(now.em + trust * leap, _LEAST_ROOT * now.em) ** 2)
            move, bend = new.roots - now.roots, now.slope - new.slope
            curvature = _dot(move, bend)
            history = [(move, bend, ratio(curvature > 1e-12, curvature)), *history][:_MEMORY]
            # A leap that loses is not taken, and the next stays nearer to EM's step, which cannot.
            good = new.objective >= now.objective
            now = _Point(*(np.where(good, *pair) for pair in zip(new, now, strict=True)))
            trust = np.where(good, np.minimum(2 * trust, 1), trust / 3)
        for whole, part in zip(found, now, strict=True):
            whole[..., running] = part
        gain = np.maximum(now.objective - before, _dot(now.slope, now.em - now.roots))
        goes_on = gain >= effort.tolerance
        if forfeit:
            standing = found.objective - forfeit(found.counts)
            behind = standing.max() - standing[running]
            goes_on &= gain * (effort.rounds - done) >= behind - EQUAL_LIKELIHOOD
            rank = np.argsort(np.where(goes_on, behind - gain, np.inf), kind="stable").argsort()
            goes_on &= rank < max(start.shape[1] >> (done // effort.heat), _FINALISTS)
        if not goes_on.any():
            break
        if not goes_on.all():
            running, trust = running[goes_on], trust[goes_on]
            now = _Point(*(x.compress(goes_on, axis=-1) for x in now))
            history = [tuple(x.compress(goes_on, axis=-1) for x in pair) for pair in history]
    return found.em**2, found.likelihood, found.counts


def _quasi_newton_step(point: _Point, history: list[tuple[FloatArray, ...]]) -> FloatArray:
    """Return the step of the two-loop recursion over the latest moves and changes of slope."""
    step, shares = point.slope.copy(), []
    for move, bend, inverse in history:
        shares.append(inverse * _dot(move, step))
        step -= shares[-1] * bend
    step *= point.metric
    for _, bend, inverse in history[:1]:
        step *= ratio(1.0, inverse * _dot(bend, point.metric * bend)).clip(1, _LONGEST_STRIDE)
    for (move, bend, inverse), share in zip(history[::-1], shares[::-1], strict=True):
        step += move * (share - inverse * _dot(bend, step))
    return step


def _dot(one: FloatArray, other: FloatArray) -> FloatArray:
    return np.asarray(np.einsum("nl,nl->l", one, other))

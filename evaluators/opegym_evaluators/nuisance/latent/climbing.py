"""EM with squared extrapolation (Varadhan and Roland, 2008), which never accepts a loss."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_evaluators.nuisance.latent.family import Family
from opegym_evaluators.nuisance.latent.sweep import LANES


class Effort(NamedTuple):
    """Rounds of three passes, and the gain in log-likelihood at which they stop."""

    rounds: int
    tolerance: float


def climb(
    family: Family,
    parameters: FloatArray,
    episodes: IntArray,
    effort: Effort,
    weights: FloatArray | None = None,
) -> FloatArray:
    """Return each lane's parameters.

    With `weights`, each lane has data of its own. Without, the lanes are rival starts.
    """
    transitions = (episodes,) if weights is None else (episodes, weights)
    reach, likelihood = np.full(LANES, 4.0), np.full(LANES, -np.inf)
    for rounds_left in range(effort.rounds, 0, -1):
        _, once = family.improve(parameters, *transitions)
        plain, twice = family.improve(once, *transitions)
        first = once - parameters
        second = twice - once - first
        length = np.sqrt((first**2).sum(axis=0) / ((second**2).sum(axis=0) + 1e-300))
        length = np.clip(length, 1, reach)
        leap = np.maximum(parameters + 2 * length * first + length**2 * second, twice / 4)
        leapt, after = family.improve(family.normalised(leap), *transitions)

        good = leapt >= plain
        grown = np.where(length == reach, 3 * reach, reach)
        reach = np.where(good, grown, np.maximum(length / 3, 2))
        parameters, reached = np.where(good, after, twice), np.where(good, leapt, plain)
        gain, likelihood = reached - likelihood, reached
        settled = gain < effort.tolerance
        if weights is None:  # A start that cannot overtake the best at its present pace is done.
            settled |= gain * rounds_left < likelihood.max() - likelihood
        if settled.all():
            break
    return parameters

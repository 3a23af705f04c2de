"""How a reward scatters around its mean."""

import math
from dataclasses import dataclass

import numpy as np

from opegym.studies.generator.chance import pick
from opegym.studies.generator.problem import Rng
from opegym_core.arrays import FloatArray


@dataclass(frozen=True)
class Noise:
    """A reward is (mean + spread · error) · multiplier, which leaves its mean as it was.

    The error has variance 1 and the given `shape`. The multiplier has mean 1: it is log-normal with
    parameter `tail` in a share `paying` of the steps, and otherwise 0.
    """

    shape: str = "none"
    spread: float = 0.0
    paying: float = 1.0
    tail: float = 0.0

    @property
    def name(self) -> str:
        return "rare-heavy" if self.paying < 1 else self.shape

    def draw(self, means: FloatArray, rng: Rng) -> FloatArray:
        count = len(means)
        amounts = rng.lognormal(-(self.tail**2) / 2, self.tail, count)
        multipliers = amounts * (rng.random(count) < self.paying) / self.paying
        return (means + self.spread * self._errors(count, rng)) * multipliers

    def paying_steps(self, means: FloatArray, steps: FloatArray) -> float:
        """Return how many rewards of equal size an episode's are worth: (Σ size)² / Σ E[r²].

        `steps` is the expected number of an episode's steps that have each of the means.
        """
        sizes = np.hypot(means, self.spread)
        squares = float((steps * sizes**2).sum()) * math.exp(self.tail**2) / self.paying
        return float((steps * sizes).sum()) ** 2 / squares if squares else 0.0

    def _errors(self, count: int, rng: Rng) -> FloatArray:
        if self.shape == "skewed":
            return rng.exponential(size=count) - 1
        if self.shape == "heavy-tailed":
            return rng.standard_t(4, count) / math.sqrt(2)
        if self.shape == "two-humped":
            return rng.normal(rng.choice([-0.96, 0.96], count), 0.28, count)
        return rng.normal(size=count)


def everyday_noise(rng: Rng, exact: float = 0.7) -> Noise:
    """Return no noise with probability `exact`, and otherwise a continuous one, seldom Gaussian."""
    if rng.random() < exact:
        return Noise()
    shape = pick(rng, "gaussian", "skewed", "heavy-tailed", "two-humped")
    return Noise(shape, rng.uniform(0.2, 1))


def rare_heavy_noise(rng: Rng) -> Noise:
    """Return rewards like purchases or claims: mostly nothing, and now and then a large amount."""
    paying = pick(rng, 0.005, 0.02, 0.05, 0.1, 0.2, 0.3)
    return Noise(paying=paying, tail=pick(rng, 0.5, 1.0, 1.5, 2.0))

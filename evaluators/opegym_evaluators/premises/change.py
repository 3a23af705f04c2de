"""How far a fault would move the value. The tests of the premises that can measure it share this."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from scipy.special import ndtr

from opegym_evaluators.data import HINT, STRICT
from opegym_evaluators.results import NO_BIAS, BiasBound, towards


class Change(NamedTuple):
    """A move of the value and its standard `error`, as the clearest of so many `tests` measures it."""

    size: float = 0.0
    error: float = 0.0
    #: The standard error of the value itself, if it is known.
    noise: float = 0.0
    tests: int = 1

    @property
    def z(self) -> float:
        # A shift that is only rounding has an error that is only rounding.
        return abs(self.size) / (math.hypot(self.error, self.noise / 20) or math.inf)

    @property
    def p_value(self) -> float:
        return min(1.0, 2 * float(ndtr(-self.z)) * self.tests)

    @property
    def is_clear(self) -> bool:
        """Whether it is beyond chance, and beyond the value's noise."""
        return self.p_value < STRICT and abs(self.size) > self.noise

    @property
    def bias_bound(self) -> BiasBound:
        """The bound that reaches the shift and its own error, by degrees as a hint grows.

        A fault that a test finds only half of the time can already move the value out of its interval.
        """
        if self.p_value >= HINT:
            return NO_BIAS
        clarity = -math.log10(max(self.p_value / HINT, 0.1))
        return towards(clarity * (self.size + math.copysign(self.error, self.size)))


def clearest_change(shifts: Iterable[Change]) -> Change:
    """Return the shift that chance explains least, with the count of all their tests."""
    every = list(shifts)
    return max(every, key=lambda x: x.z)._replace(tests=sum(x.tests for x in every))

"""Intervals, and the bounds on bias that widen them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

#: A half-width below this share of the ends is only the rounding of floats.
_NO_WIDTH = 1e-12
_MOST_DECIMALS, _LARGEST_IN_FULL = 7, 1e12
_LARGEST = 1e300  # Rounding a greater number could overflow.


class Interval(NamedTuple):
    """`value in interval` tests whether it lies between the ends."""

    low: float
    high: float

    @property
    def width(self) -> float:
        return self.high - self.low

    def __contains__(self, value: Any) -> bool:
        return bool(self.low <= value <= self.high)

    def __str__(self) -> str:
        return f"[{self.show(self.low)}, {self.show(self.high)}]"

    def show(self, value: float, *, commas: bool = False, extra_digits: int = 0) -> str:
        """Return a number as text, to the place of the half-width's second significant digit."""
        half_width, size = abs(self.high / 2 - self.low / 2), max(abs(self.low), abs(self.high))
        comma = "," * commas
        if not (abs(value) < _LARGEST and half_width < _LARGEST):
            # An open interval sets no place, and warrants few digits.
            in_full = 1000 <= abs(value) < _LARGEST_IN_FULL
            return f"{float(f'{value:.3g}') + 0.0:{comma}{'.0f' if in_full else '.3g'}}"
        if half_width <= _NO_WIDTH * size:
            return f"{value + 0.0:{comma}.6g}"
        decimals = 1 - _exponent(half_width) + extra_digits
        rounded = round(float(value), decimals) + 0.0  # Adding 0 makes -0.0 plain 0.
        if decimals <= _MOST_DECIMALS and size < _LARGEST_IN_FULL:
            return f"{rounded:{comma}.{max(decimals, 0)}f}"
        digits = max(_exponent(rounded) + decimals, 0)
        return f"{rounded:.{digits}e}" if rounded else "0"


def _exponent(value: float) -> int:
    """Return the power of ten of a number's first digit, once it is rounded to two."""
    return int(f"{value:.1e}".partition("e")[2] or 0)


class BiasBound(NamedTuple):
    """How far bias could put the truth below and above an estimate."""

    below: float = 0.0
    above: float = 0.0

    def plus(self, other: "BiasBound") -> "BiasBound":
        return BiasBound(self.below + other.below, self.above + other.above)

    def times(self, factor: float) -> "BiasBound":
        below, above = self if factor >= 0 else self[::-1]
        return BiasBound(below * abs(factor), above * abs(factor))


NO_BIAS = BiasBound()


def towards(gap: float) -> BiasBound:
    """Return the bound that reaches a value `gap` above the estimate, or below if negative."""
    return BiasBound(max(-gap, 0), max(gap, 0))


def around(value: float, half_width: float, bias_bound: BiasBound = NO_BIAS) -> Interval:
    return Interval(value - half_width - bias_bound.below, value + half_width + bias_bound.above)


def intersection(intervals: Sequence[Interval]) -> Interval:
    """Return what the intervals have in common. Its width is negative if that is nothing."""
    return Interval(max(each.low for each in intervals), min(each.high for each in intervals))

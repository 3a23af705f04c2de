"""Intervals, and the room that bias adds to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple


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
        return f"[{self.low:.6g}, {self.high:.6g}]"


class Allowance(NamedTuple):
    """How far bias could put the truth below and above an estimate."""

    below: float = 0.0
    above: float = 0.0

    def plus(self, other: "Allowance") -> "Allowance":
        return Allowance(self.below + other.below, self.above + other.above)

    def less(self, other: "Allowance") -> "Allowance":
        """Return the allowance of this estimate less another, if their biases are unrelated."""
        return Allowance(self.below + other.above, self.above + other.below)


NO_ALLOWANCE = Allowance()


def towards(gap: float) -> Allowance:
    """Return the allowance that reaches a value `gap` above the estimate, or below if negative."""
    return Allowance(max(-gap, 0), max(gap, 0))


def around(value: float, half_width: float, allowance: Allowance = NO_ALLOWANCE) -> Interval:
    return Interval(value - half_width - allowance.below, value + half_width + allowance.above)


def intersection(intervals: Sequence[Interval]) -> Interval:
    """Return what the intervals have in common. Its width is negative if that is nothing."""
    return Interval(max(each.low for each in intervals), min(each.high for each in intervals))

"""What an interval is made of, and how each part shrinks as the log grows."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from opegym_evaluators.results.interval import NO_ALLOWANCE, Allowance, Interval, around


class Noise(NamedTuple):
    """A variance, which a log that is k times as long divides by k ** `rate`."""

    variance: float
    rate: float = 1.0


_NO_NOISE = Noise(0.0)


class Room(NamedTuple):
    """An allowance, which a log that is k times as long divides by k ** `rate`."""

    source: str
    allowance: Allowance
    rate: float

    def after(self, growth: float) -> Allowance:
        return self.allowance.times(growth**-self.rate)


class Gap(NamedTuple):
    """An `action` that the target takes at an `observation`, where the log never shows it.

    With features, `observation` describes a region, or is None. `steps` is how often an episode of
    the target's meets the gap. It is `lasting` if the logger will not fill it by going on.
    """

    observation: Any
    action: Any
    steps: float
    lasting: bool


@dataclass(frozen=True)
class Precision:
    """The parts of an interval at `level` about `centre`, before it is cut to what is possible."""

    episodes: int
    units: int | None
    level: float
    centre: float
    noise: tuple[Noise, ...] = ()
    #: The score's extra variance, such as that of outcomes too rare to have shown up.
    unseen: Noise = _NO_NOISE
    #: Student's degrees of freedom, which grow with the log.
    freedom: float = math.inf
    rooms: tuple[Room, ...] = ()
    gaps: tuple[Gap, ...] = ()
    #: False if the interval shows nothing of how it would shrink.
    predictable: bool = True
    #: Whether the logger changed as it went, so that its later episodes will differ.
    learner: bool = False

    def standard_error(self, growth: float) -> float:
        parts = (*self.noise, self.unseen)
        return math.sqrt(sum(part.variance * growth**-part.rate for part in parts))

    def interval(self, growth: float) -> Interval:
        """Return the interval of a log that is `growth` times as long, if the centre stays."""
        from scipy.special import stdtrit

        quantile = float(stdtrit(min(max(self.freedom * growth, 1), 1e9), (1 + self.level) / 2))
        room = reduce(Allowance.plus, (room.after(growth) for room in self.rooms), NO_ALLOWANCE)
        return around(self.centre, quantile * self.standard_error(growth), room)

    @property
    def lasting(self) -> tuple[Room, ...]:
        """The room that no number of episodes removes."""
        return tuple(room for room in self.rooms if room.rate == 0)

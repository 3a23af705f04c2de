"""What an interval is made of, and how each part shrinks as the log grows."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opegym_evaluators.results.interval import NO_BIAS, BiasBound, Interval, around

GROWTHS = (1.25, 1.6, 2.0, 3.0, 5.0, 10.0, 30.0, 1e3, 1e12)
#: A log that is k times as long divides a part by k ** rate. A tuple has a rate for each growth.
Rate = float | tuple[float, ...]


def share_left(rate: Rate, growth: float) -> float:
    """Return what remains of a part in a log that is `growth` times as long."""
    if not isinstance(rate, tuple):
        return float(growth**-rate)
    if growth <= GROWTHS[0]:
        return float(growth ** -rate[0])
    logs = np.log(GROWTHS)
    return math.exp(-np.interp(math.log(growth), logs, logs * rate))


class Noise(NamedTuple):
    """A variance, which a log that is k times as long divides by k ** `rate`."""

    variance: float
    rate: Rate = 1.0

    def after(self, growth: float) -> float:
        return self.variance * share_left(self.rate, growth)


class Room(NamedTuple):
    """An allowance, which a log that is k times as long divides by k ** `rate`."""

    source: str
    bias_bound: BiasBound
    rate: Rate

    def after(self, growth: float) -> BiasBound:
        return self.bias_bound.times(share_left(self.rate, growth))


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
    unseen: tuple[Noise, ...] = ()
    #: Student's degrees of freedom, which grow with the log.
    freedom: float = math.inf
    #: Their limit, if the noise is measured on a fixed number of blocks.
    most_freedom: float = 1e9
    rooms: tuple[Room, ...] = ()
    gaps: tuple[Gap, ...] = ()
    #: False if the interval shows nothing of how it would shrink.
    predictable: bool = True
    #: Why not, if there is more to say.
    obstacle: str = ""
    #: Whether the logger changed as it went, so that its later episodes will differ.
    learner: bool = False
    #: If `episodes` counts a whole log of which only a part was scored, that part's share.
    scored_share: float = 1.0

    def standard_error(self, growth: float) -> float:
        return math.sqrt(sum(part.after(growth) for part in self.noise + self.unseen))

    def interval(self, growth: float) -> Interval:
        """Return the interval of a log that is `growth` times as long, if the centre stays."""
        from scipy.special import stdtrit

        freedom = min(max(self.freedom * growth, 1), self.most_freedom)
        quantile = float(stdtrit(freedom, (1 + self.level) / 2))
        room = reduce(BiasBound.plus, (room.after(growth) for room in self.rooms), NO_BIAS)
        return around(self.centre, quantile * self.standard_error(growth), room)

    @property
    def lasting(self) -> tuple[Room, ...]:
        """The room that no number of episodes removes."""
        return tuple(room for room in self.rooms if room.rate == 0)

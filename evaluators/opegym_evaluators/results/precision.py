"""What an interval is made of, so that `episodes_needed` can say how it shrinks as the log grows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opegym_evaluators.results.interval import NO_BIAS, BiasBound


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
    """How far an interval reaches from its `centre`, before it is cut to what is possible."""

    episodes: int
    units: int | None
    centre: float
    standard_error: float = 0.0
    #: Noise, and bias that is measured with noise. In a log k times as long it falls as 1/√k.
    noise: BiasBound = NO_BIAS
    #: What allows for a small log, such as skew and outcomes not yet seen. It falls as 1/k.
    small_sample: BiasBound = NO_BIAS
    #: By its cause, the bias that no number of episodes removes.
    lasting: Mapping[str, BiasBound] = field(default_factory=dict)
    gaps: tuple[Gap, ...] = ()
    #: False if the interval shows nothing of how it would shrink.
    predictable: bool = True
    #: Whether the logger changed as it went, so that its later episodes will differ.
    learner: bool = False
    #: Whether the noise is measured on a few blocks, and so varies from log to log.
    in_blocks: bool = False
    #: If `episodes` counts a whole log of which only a part was scored, that part's share.
    scored_share: float = 1.0

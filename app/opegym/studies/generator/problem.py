"""What the generator hands out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:  # benchmarks/exam.py loads this into a release that keeps `Log` elsewhere.
    from opegym_core.data.log import Log

Rng = np.random.Generator
Kind = Literal["answerable", "unanswerable", "unrevealable"]
Traits = dict[str, object]


@dataclass(frozen=True)
class Problem:
    """A log, a target that `evaluate` accepts, and the target's true undiscounted value.

    `answerability.py` gives the rule for `kind`. `traits` says what was drawn.
    """

    log: "Log"
    target: object
    truth: float
    kind: Kind
    traits: Traits


@dataclass(frozen=True)
class Family:
    """Problems with one structure. Those whose `source` is "held-out" play no part in development."""

    draw: Callable[[Rng], Problem]
    source: str

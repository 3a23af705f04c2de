"""What an estimator computes, and the judged result that the runner makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opegym_core.arrays import FloatArray
from opegym_evaluators.results.check import Finding
from opegym_evaluators.results.estimate import Estimate
from opegym_evaluators.results.interval import NO_BIAS, BiasBound, Interval
from opegym_evaluators.results.warnings import Notice

#: The source of the allowance that an estimator makes itself. The other sources are checks.
ESTIMATOR = "estimator"


class WeightSummary(NamedTuple):
    """Of the episodes' importance weights. `mean_influence` has the influence terms of `mean`."""

    effective_sample_size: float
    mean: float
    mean_influence: FloatArray
    largest: float
    tail_index: float
    effective_units: float


@dataclass(frozen=True)
class Score:
    """A value, with either its `influence` terms or `bounds` on it.

    The terms come from `Units.terms`, or one from each of `Units.blocks`, and their sum is the
    value's error to first order. `extra_variance` adds what they cannot show. Each of the `bounds`
    holds by itself, and the first needs the fewest assumptions.
    """

    value: float
    influence: FloatArray | None = None
    extra_variance: float = 0.0
    bias_bound: BiasBound = NO_BIAS
    bounds: tuple[Interval, ...] = ()
    #: Whether the bounds are proven, so that no observed range may cut them.
    proven: bool = False
    #: Saves the check of overlap a pass over the log, if the estimator made that pass anyway.
    weights: WeightSummary | None = None
    notes: tuple[Notice, ...] = ()
    assumes: tuple[str, ...] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    #: Set if the estimator's allowance is for one measured bias. Two of those cancel in a difference.
    bias: float | None = None
    #: The parts of `allowance` by their source. The runner fills it in.
    bias_bounds: Mapping[str, BiasBound] = field(default_factory=dict)


class Pairing(NamedTuple):
    """What a difference needs besides its influence terms. `allowances` are by their source."""

    extra_variance: float
    bias_bounds: Mapping[str, BiasBound]


class Assessment(NamedTuple):
    """A score, and what the checks have found so far."""

    score: Score
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Result:
    """An estimate, with the typed facts behind it that decisions read."""

    estimate: Estimate
    score: Score
    standard_error: float | None
    #: The options that the user set and that no method read.
    unread: frozenset[str] = frozenset()
    #: The other methods that `auto` tried.
    alternatives: tuple[str, ...] = ()

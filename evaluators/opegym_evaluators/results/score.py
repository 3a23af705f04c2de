"""What an estimator and its checks give back, from which an `Estimate` is made."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from opegym_core.arrays import FloatArray, ratio
from opegym_evaluators.results.warnings import CHECKS, PREMISE_OF, Notice

#: A half-width below this share of the ends is only the rounding of floats.
_NO_WIDTH = 1e-12
_MOST_DECIMALS, _LARGEST_IN_FULL = 7, 1e12
_LARGEST = 1e300  # Rounding a greater number could overflow.
Outcome = Literal["passed", "failed", "untested"]
Verdict = Literal["supported", "doubtful", "unidentified"]
_BY_WEIGHT: tuple[Outcome, ...] = ("passed", "untested", "failed")
#: The cause of a bias that an estimator measures itself. The other causes are named after checks.
ESTIMATOR = "estimator"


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


@dataclass(frozen=True)
class Check:
    """One question put to the log. `name` is the code of the fault that it looks for.

    `statistic` is the number that decided the `outcome`, if one did, and `reason` says why.
    """

    name: str
    outcome: Outcome
    statistic: float | None
    reason: str

    @property
    def premise(self) -> str | None:
        """Which of the seven premises it tests, or None for an estimator's own check."""
        return PREMISE_OF.get(self.name)


@dataclass(frozen=True)
class Finding(Check):
    """A check, with what it means for the result."""

    warning: Notice | None = None
    assumes: tuple[str, ...] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    #: Widens the interval, for a fault too small to fail the check.
    bias_bound: BiasBound = NO_BIAS
    #: Takes the value's place, for a fault that leaves it unidentified.
    bound: Interval | None = None
    testable: bool = True
    #: The share of the `bias_bound`, or the width of the `bound`, that more episodes would leave.
    lasting: float = 0.0
    #: Where the target goes and the log does not.
    gaps: tuple[Gap, ...] = ()

    @property
    def check(self) -> Check:
        return Check(self.name, self.outcome, self.statistic, self.reason)


def tested(
    name: str,
    statistic: float | None,
    *,
    fails: bool,
    message: str,
    notable: bool = False,
    **effects: Any,
) -> Finding:
    """Return a check that ran. `message` is its warning if it `fails`, and a note if `notable`."""
    statistic = None if statistic is None else float(statistic)
    warning = Notice(name, message, serious=bool(fails)) if fails or notable else None
    reason = message if warning else CHECKS[name]
    return Finding(name, "failed" if fails else "passed", statistic, reason, warning, **effects)


def passed(name: str, reason: str, **effects: Any) -> Finding:
    """Return a check that the kind of log settles, such as that one step has no past."""
    return Finding(name, "passed", None, reason, **effects)


def untested(name: str, reason: str, **effects: Any) -> Finding:
    """Return a check that could not be made here. `reason` says what would settle it."""
    warning = Notice("untested", f"The check for {name} could not be made. {reason}")
    return Finding(name, "untested", None, reason, warning, **effects)


def assumed(name: str, assumption: str, **effects: Any) -> Finding:
    """Return an assumption that no log of this kind could check. It is named, and is no check."""
    return Finding(
        name, "untested", None, assumption, assumes=(assumption,), testable=False, **effects
    )


def most_telling(findings: Iterable[Finding]) -> list[Finding]:
    """Return one finding of each name, the gravest, with the widest of their bounds on bias."""
    kept: dict[str, Finding] = {}
    for finding in findings:
        if (other := kept.setdefault(finding.name, finding)) is not finding:
            widest = BiasBound(*np.maximum(other.bias_bound, finding.bias_bound).tolist())
            kept[finding.name] = replace(max(other, finding, key=_weight), bias_bound=widest)
    return list(kept.values())


def _weight(finding: Finding) -> tuple[bool, int, bool, bool]:
    """Return a finding's rank. An assumption that bears a check's name must not hide that check."""
    gravity = _BY_WEIGHT.index(finding.outcome)
    return finding.testable, gravity, finding.bound is not None, finding.warning is not None


def verdict_of(value: float, checks: Iterable[Check]) -> Verdict:
    """Return the verdict. The burden of proof is on the result: a check that did not run has not passed."""
    if math.isnan(value):
        return "unidentified"
    return "supported" if all(check.outcome == "passed" for check in checks) else "doubtful"


def unused_options(method: str, unread: frozenset[str]) -> list[Notice]:
    message = "'{}' does not read the option {} here, so it has no effect."
    return [
        Notice("unused-option", message.format(method, x), serious=False) for x in sorted(unread)
    ]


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
    """What an `Estimator` returns: a value, and how each part of the log moves it.

    Scores add, subtract and divide, and their influence follows. So a self-normalised estimate is
    `data.mean(f) / data.mean(g)`.

    Attributes
    ----------
    value : float
        The estimate.
    influence : ndarray or None
        Independent terms whose sum is the value's error to first order, as `Dataset.mean` gives
        them. Without them, opegym runs the estimator again with each of 20 blocks left out.
    extra_variance : float
        Variance that the terms cannot show.
    bias_bounds : mapping of str to (float, float)
        By its cause, how far a bias could put the truth below and above the value.
    assumes : tuple of str
        Sentences for the result's `assumptions`.
    diagnostics : mapping
        Figures for the result's `diagnostics`.
    """

    value: float
    influence: FloatArray | None = None
    extra_variance: float = 0.0
    bias_bounds: Mapping[str, BiasBound] = field(default_factory=dict)
    assumes: tuple[str, ...] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    #: By its cause, how far from the value each other account of the log puts the truth. It stands in
    #: for the bias bound of that name, and unlike one it cancels in a difference.
    shifts: Mapping[str, FloatArray] = field(default_factory=dict)
    #: The factor by which `influence` was raised, because the score is no surer than a subsample.
    inflation: float = 1.0
    #: For a counted model, the root of each cell's part in `extra_variance`.
    pseudo_terms: FloatArray | None = None
    #: Intervals that take the place of the influence. Each holds by itself, and the first assumes least.
    bounds: tuple[Interval, ...] = ()
    #: Whether the bounds are proven, so that no observed range may cut them.
    proven: bool = False
    #: Saves the check of overlap a pass over the log, if the estimator made that pass anyway.
    weights: WeightSummary | None = None
    notes: tuple[Notice, ...] = ()

    @property
    def biases(self) -> dict[str, BiasBound]:
        """The bound on the bias from each cause."""
        of_shifts = {
            cause: BiasBound(-float(shifts.min(initial=0)), float(shifts.max(initial=0)))
            for cause, shifts in self.shifts.items()
        }
        return {cause: BiasBound(*bound) for cause, bound in self.bias_bounds.items()} | of_shifts

    def with_bias(self, cause: str, bound: BiasBound) -> "Score":
        """Return the score with this bound on its bias from a cause."""
        return replace(self, bias_bounds={**self.bias_bounds, cause: bound})

    def inflated(self, factor: float) -> "Score":
        """Return the score with its influence raised by this factor, in place of any other."""
        influence = None if self.influence is None else self.influence * (factor / self.inflation)
        return replace(self, influence=influence, inflation=factor)

    def __mul__(self, factor: float) -> "Score":
        return Score(
            factor * self.value,
            None if self.influence is None else factor * self.influence,
            factor * factor * self.extra_variance,
            {cause: bound.times(factor) for cause, bound in self.biases.items()},
            self.assumes,
            shifts={cause: factor * shifts for cause, shifts in self.shifts.items()},
            inflation=self.inflation,
        )

    __rmul__ = __mul__

    def __add__(self, other: "Score | float") -> "Score":
        if not isinstance(other, Score):
            return replace(self, value=self.value + other)
        ours, theirs = self.biases, other.biases
        # Terms cancel truly only on one scale.
        inflation = max(self.inflation, other.inflation)
        left, right = self.inflated(inflation).influence, other.inflated(inflation).influence
        return Score(
            self.value + other.value,
            None if left is None or right is None else left + right,
            self.extra_variance + other.extra_variance,
            {x: ours.get(x, NO_BIAS).plus(theirs.get(x, NO_BIAS)) for x in ours | theirs},
            tuple(dict.fromkeys(self.assumes + other.assumes)),
            shifts={
                cause: shifts + other.shifts[cause]
                for cause, shifts in self.shifts.items()
                if len(other.shifts.get(cause, ())) == len(shifts)
            },
            inflation=inflation,
        )

    __radd__ = __add__

    def __sub__(self, other: "Score | float") -> "Score":
        return self + other * -1

    def __truediv__(self, other: "Score | float") -> "Score":
        if not isinstance(other, Score):
            return self * (1 / other)
        if other.value == 0:
            return Score(math.nan)
        quotient = self.value / other.value
        return replace((self - other * quotient) * (1 / other.value), value=quotient)


def mean_and_influence(sums: FloatArray, members: FloatArray) -> tuple[float, FloatArray]:
    """Return a mean over episodes and its influence, from each term's sum and its episodes."""
    mean = float(sums.sum() / members.sum())
    return mean, (sums - mean * members) / members.sum()


def effective_count(weights: FloatArray) -> float:
    """Return how many equal weights would be as precise as these (Kish, 1965)."""
    scaled = ratio(weights, np.abs(weights).max(initial=0))
    return float(ratio(scaled.sum() ** 2, float(scaled @ scaled)))


def margin(influence: FloatArray, level: float, extra_variance: float = 0.0) -> float:
    """Return the half-width for an error that is the sum of the independent terms `influence`.

    The quantile is Student's, with Satterthwaite's degrees of freedom, so it grows when a few
    terms carry the variance.
    """
    count, scale = len(influence), float(np.abs(influence).max(initial=0))
    if count < 2 or not math.isfinite(scale):
        return math.inf
    if scale < 1e-150:
        return float(stdtrit(count - 1, (1 + level) / 2)) * math.sqrt(extra_variance)
    squares = np.square(influence / scale)
    variance = float(squares.sum()) * count / (count - 1) + extra_variance / scale / scale
    unsteadiness = float(squares @ squares) - float(squares.sum()) ** 2 / count
    freedom = min(count - 1, 2 * variance * variance / max(unsteadiness, 1e-300))
    return float(stdtrit(freedom, (1 + level) / 2)) * math.sqrt(variance) * scale


def standard_error(score: Score) -> float | None:
    """Return the score's standard error, or None if it has bounds in place of influence terms."""
    if score.influence is None or score.bounds:
        return None
    return math.sqrt(score.influence @ score.influence + score.extra_variance)

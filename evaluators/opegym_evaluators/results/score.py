"""What an estimator computes: a value, and each cluster's influence on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opegym_core.arrays import FloatArray
from opegym_evaluators.results.interval import NO_BIAS, BiasBound, Interval
from opegym_evaluators.results.warnings import Notice

#: The cause of a bias that an estimator measures itself. The other causes are named after checks.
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
    #: By its cause, how far from the value each rival account of the log puts the truth. It stands in
    #: for the bias bound of that name, and unlike one it cancels in a difference.
    shifts: Mapping[str, FloatArray] = field(default_factory=dict)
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
        """Return the score with one more bound on its bias."""
        return replace(self, bias_bounds={**self.bias_bounds, cause: bound})

    def __mul__(self, factor: float) -> "Score":
        return Score(
            factor * self.value,
            None if self.influence is None else factor * self.influence,
            factor * factor * self.extra_variance,
            {cause: bound.times(factor) for cause, bound in self.biases.items()},
            self.assumes,
            shifts={cause: factor * shifts for cause, shifts in self.shifts.items()},
        )

    __rmul__ = __mul__

    def __add__(self, other: "Score") -> "Score":
        ours, theirs = self.biases, other.biases
        left, right = self.influence, other.influence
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
        )

    def __sub__(self, other: "Score") -> "Score":
        return self + other * -1

    def __truediv__(self, other: "Score") -> "Score":
        if other.value == 0:
            return Score(math.nan)
        quotient = self.value / other.value
        return replace((self - other * quotient) * (1 / other.value), value=quotient)

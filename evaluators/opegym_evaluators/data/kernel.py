"""A dose that the target fixes is never logged exactly, so it is spread over the doses near it."""

import copy
from typing import Self

import numpy as np

from opegym_core.arrays import Array, FloatArray, ratio
from opegym_core.data.log import Log

_MOST_DOSES = 3  # With more at once, too few rows lie near any target.
_DEVIATIONS = 2.0  # A little under Silverman's rule, since the interval has to hold the bias.
_OFTEN_CUT = 0.25
_EDGE = 0.02  # Of the logged range. A target further out than this is not in the log.


def can_smooth(log: Log) -> bool:
    return log.steps == len(log) and log.info.action_space.width <= _MOST_DOSES


class Kernel:
    """Epanechnikov's kernel around each `wanted` dose, cut to the range of the `logged` ones."""

    def __init__(self, logged: Array, wanted: FloatArray, bandwidth: float | None) -> None:
        self._logged, self._wanted = logged.astype(np.float64), wanted
        rows, doses = logged.shape
        usual = _DEVIATIONS * self._logged.std(axis=0) * rows ** (-1 / (4 + doses))
        #: The half-width for each part of the action.
        self.bandwidth = usual if bandwidth is None else np.full(doses, float(bandwidth))

    def widened(self, factor: float) -> Self:
        wider = copy.copy(self)
        wider.bandwidth = factor * self.bandwidth
        return wider

    @property
    def is_cut(self) -> bool:
        """Whether it often reaches past the logged doses, and so leans to one side."""
        room = np.minimum(
            self._wanted - self._logged.min(axis=0), self._logged.max(axis=0) - self._wanted
        )
        return bool((room < self.bandwidth).any(axis=1).mean() > _OFTEN_CUT)

    def densities(self) -> FloatArray:
        """Return the spread target's density at each logged dose."""
        least, most = self._logged.min(axis=0), self._logged.max(axis=0)
        below, above, logged = (
            np.clip(ratio(dose - self._wanted, self.bandwidth), -1, 1)
            for dose in (least, most, self._logged)
        )
        mass_in_range = _mass_up_to(above) - _mass_up_to(below)
        density = ratio(0.75 * (1 - logged**2), self.bandwidth * mass_in_range)
        edge = _EDGE * (most - least)
        in_range = (self._wanted >= least - edge) & (self._wanted <= most + edge)
        return np.asarray((density * in_range).prod(axis=1))


def _mass_up_to(offset: FloatArray) -> FloatArray:
    return 0.5 + 0.75 * offset - 0.25 * offset**3

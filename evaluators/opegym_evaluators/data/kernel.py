"""A dose that the target fixes is never logged exactly, so it is spread over the doses near it."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, ratio
from opegym_core.data.log import Log

_MOST_DOSES = 3  # With more at once, too few rows lie near any target.
_DEVIATIONS = 2.0  # A little under Silverman's rule, since the interval has to hold the bias.
_OFTEN_CUT = 0.25
_EDGE = 0.02  # Of the logged range. A target further out than this is not in the log.


class Kernel(NamedTuple):
    """Epanechnikov's kernel, cut to the logged range. Each field has a value for each dose."""

    bandwidth: FloatArray
    least: FloatArray
    most: FloatArray

    @classmethod
    def for_doses(cls, log: Log, rows: int, bandwidth: float | None) -> "Kernel | None":
        """Return the kernel for so many rows like the log's, or None if smoothing cannot serve."""
        doses = log.info.action_space.width
        if log.steps != len(log) or doses > _MOST_DOSES:
            return None
        logged = log.action.astype(np.float64)
        usual = _DEVIATIONS * logged.std(axis=0) * rows ** (-1 / (4 + doses))
        width = usual if bandwidth is None else np.full(doses, float(bandwidth))
        return cls(width, logged.min(axis=0), logged.max(axis=0))

    def is_cut(self, wanted: FloatArray) -> bool:
        """Return whether it often reaches past the logged doses, and so leans to one side."""
        to_the_edge = np.minimum(wanted - self.least, self.most - wanted)
        return bool((to_the_edge < self.bandwidth).any(axis=1).mean() > _OFTEN_CUT)

    def densities(self, logged: Array, wanted: FloatArray) -> FloatArray:
        """Return the density at each `logged` dose of the kernel around the `wanted` one."""
        bandwidth, least, most = self
        below, above, offset = (
            np.clip(ratio(dose - wanted, bandwidth), -1, 1) for dose in (least, most, logged)
        )
        density = ratio(0.75 * (1 - offset**2), bandwidth * (_mass(above) - _mass(below)))
        edge = _EDGE * (most - least)
        in_range = (wanted >= least - edge) & (wanted <= most + edge)
        in_range &= (logged >= least) & (logged <= most)
        return np.asarray((density * in_range).prod(axis=1))


def _mass(offset: FloatArray) -> FloatArray:
    """Return the kernel's mass up to an offset, in half-widths."""
    return 0.5 + 0.75 * offset - 0.25 * offset**3

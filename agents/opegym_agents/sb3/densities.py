"""The two ways in which Stable-Baselines3 fits a Gaussian action into its bounds."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from opegym_core.arrays import Array, FloatArray

_ROUNDING = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class BoundedGaussian:
    """Independent Gaussians, then clipped to the bounds, or squashed into them by tanh."""

    mean: FloatArray
    deviation: FloatArray
    low: FloatArray
    high: FloatArray
    squashed: bool

    def action(self, noise: FloatArray | float) -> FloatArray:
        raw = self.mean + self.deviation * noise
        if self.squashed:
            raw = self.low + (np.tanh(raw) + 1) * (self.high - self.low) / 2
        return np.clip(raw, self.low, self.high)

    def density(self, action: Array) -> FloatArray:
        value = action.reshape(self.mean.shape).astype(np.float64)
        parts = self._squashed_density(value) if self.squashed else self._clipped_density(value)
        return np.asarray(parts.prod(axis=1))

    def _clipped_density(self, value: FloatArray) -> FloatArray:
        """An action on a bound carries the mass of the whole tail beyond it."""
        z = (value - self.mean) / self.deviation
        inside = np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * self.deviation)
        tail = ndtr(np.where(value <= self.low, z, -z))
        return np.asarray(np.where((value <= self.low) | (value >= self.high), tail, inside))

    def _squashed_density(self, value: FloatArray) -> FloatArray:
        """Average over the actions that single precision cannot tell from this one.

        Near a bound these span many deviations, so the density at the rounded point means nothing.
        """
        half_range = (self.high - self.low) / 2
        reach = _ROUNDING * (half_range + np.maximum(abs(self.low), abs(self.high)))
        ends = np.clip(
            (np.stack([value - reach, value + reach]) - self.low) / half_range - 1, -1, 1
        )
        with np.errstate(divide="ignore"):
            below, above = (np.arctanh(ends) - self.mean) / self.deviation
        # Differences keep their digits only in the lower tail.
        mass = np.where(below > 0, ndtr(-below) - ndtr(-above), ndtr(above) - ndtr(below))
        return np.asarray(mass / (2 * reach))

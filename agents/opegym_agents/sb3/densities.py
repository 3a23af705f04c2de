"""The two ways in which Stable-Baselines3 fits a Gaussian action into its bounds."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from opegym_core.arrays import Array, FloatArray

_LARGEST_TANH = 1 - float(np.finfo(np.float32).eps)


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
        value, stretch = action.reshape(self.mean.shape).astype(np.float64), np.ones(1)
        if self.squashed:
            half_range = (self.high - self.low) / 2
            unit = np.clip((value - self.low) / half_range - 1, -_LARGEST_TANH, _LARGEST_TANH)
            value, stretch = np.arctanh(unit), (1 - unit**2) * half_range
        z = (value - self.mean) / self.deviation
        parts = np.exp(-(z**2) / 2) / (np.sqrt(2 * np.pi) * self.deviation * stretch)
        if not self.squashed:
            # An action on a bound carries the mass of the whole tail beyond it.
            parts = np.where(
                value <= self.low, ndtr(z), np.where(value >= self.high, ndtr(-z), parts)
            )
        return np.asarray(parts.prod(axis=1))

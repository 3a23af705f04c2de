"""Functions of some numbers, on which a linear model can bend."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray

_BANDWIDTH = 0.35


class Scale(NamedTuple):
    """What standardises some columns."""

    mean: FloatArray
    spread: FloatArray

    @classmethod
    def of(cls, values: FloatArray) -> "Scale":
        spread = values.std(axis=0)
        return cls(values.mean(axis=0), np.where(spread > 1e-12, spread, 1))

    def __call__(self, values: FloatArray) -> FloatArray:
        return np.asarray((values - self.mean) / self.spread)


def with_bends(inputs: FloatArray, columns: IntArray) -> FloatArray:
    """Return standardised inputs, and what lets a linear model bend at three places in these columns."""
    inner = inputs[:, columns].clip(-3, 3)
    # Each hinge is 0 on most rows, so the columns are nearly uncorrelated and solvers are quick.
    hinges = (2 * np.maximum(-1 - inner, 0), np.abs(inner) - 0.8, 2 * np.maximum(inner - 1, 0))
    return np.hstack([inputs, *hinges])


def radial_features(
    points: FloatArray, centres: FloatArray, radii: FloatArray | None = None
) -> FloatArray:
    """Return each standardised point's nearness to each centre, as radial basis functions."""
    steepness = 1 / (2 * (_BANDWIDTH * points.shape[1] if radii is None else radii**2))
    # One product gives all three terms of -|p - c|² = 2 p·c - |p|² - |c|².
    left = np.column_stack([points, np.vecdot(points, points), np.ones(len(points))])
    right = np.column_stack([2 * centres, -np.ones(len(centres)), -np.vecdot(centres, centres)])
    exponents: FloatArray = left @ (steepness * right.T)
    return np.exp(exponents, out=exponents)


class Basis(NamedTuple):
    """A constant, standardised inputs, and curves: bends in the `bent` ones, and more along some `axes`.

    `axes` is by (input, axis). The positions along them give products of pairs, and radial features
    of these `radii` around the `centres`.
    """

    bent: IntArray
    axes: FloatArray
    centres: FloatArray
    radii: FloatArray

    @classmethod
    def additive(cls, inputs: int, bent: IntArray) -> "Basis":
        return cls(bent, np.zeros((inputs, 0)), np.zeros((0, 0)), np.zeros(0))

    @property
    def straight(self) -> int:
        """The number of functions that come before the curves."""
        return 1 + len(self.axes)

    @property
    def width(self) -> int:
        return int(self(np.zeros((1, len(self.axes)))).shape[1])

    def __call__(self, inputs: FloatArray) -> FloatArray:
        position = inputs @ self.axes
        first, second = np.triu_indices(position.shape[1])
        inner = position.clip(-4, 4)
        # Narrow features are low, so that one penalty for all of them favours smooth functions.
        radial = radial_features(position, self.centres, self.radii) * (2 * self.radii)
        curves = (inner[:, first] * inner[:, second] / 3, radial)
        return np.column_stack([np.ones(len(inputs)), with_bends(inputs, self.bent), *curves])

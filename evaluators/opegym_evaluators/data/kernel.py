"""A fixed dose or a rare item is seldom logged exactly, so it is spread over those that are near it."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio
from opegym_core.data.log import Log
from opegym_core.data.spaces import Box
from opegym_core.policies.densities import on_bound
from opegym_evaluators.options import Options

_MOST_DOSES = 3  # With more at once, too few rows lie near any target.
_DEVIATIONS = 2.0  # A little under Silverman's rule, since the interval has to hold the bias.
_OFTEN_CUT = 0.25
_ATOM = 0.01  # The share of rows on a bound above which they can stand for it alone.
_EDGE = 0.02  # Of the logged range. A target further out than this is not in the log.


class Kernel(NamedTuple):
    """Epanechnikov's kernel, cut to the logged range. Each array has a value for each dose."""

    bandwidth: FloatArray
    least: FloatArray
    most: FloatArray
    actions: Box | None = None
    #: By (end, dose), each bound whose mass the log records, or else NaN.
    atoms: FloatArray | float = np.nan

    @classmethod
    def for_doses(cls, log: Log, rows: int, options: Options) -> "Kernel | None":
        """Return the kernel for so many rows like the log's, or None if smoothing cannot serve."""
        actions, bandwidth = log.info.action_space, options.bandwidth
        doses = actions.width
        if not isinstance(actions, Box) or log.steps != len(log) or doses > _MOST_DOSES:
            return None
        logged = log.action.astype(np.float64)
        usual = _DEVIATIONS * logged.std(axis=0) * rows ** (-1 / (4 + doses))
        width = usual if bandwidth is None else np.full(doses, float(bandwidth))
        ends = np.array([logged.min(axis=0), logged.max(axis=0)])
        is_atom = on_bound(actions, ends) & ((logged[:, None] == ends).mean(axis=0) > _ATOM)
        is_recorded = log.propensity is not None and options.propensity != "estimated"
        return cls(width, ends[0], ends[1], actions, np.where(is_atom & is_recorded, ends, np.nan))

    def is_cut(self, wanted: FloatArray) -> bool:
        """Return whether it often reaches past the logged doses, and so leans to one side."""
        to_the_edge = np.minimum(wanted - self.least, self.most - wanted)
        return bool((to_the_edge < self.bandwidth).any(axis=1).mean() > _OFTEN_CUT)

    def densities(self, logged: Array, wanted: FloatArray) -> FloatArray:
        """Return the density at each `logged` dose of the kernel around the `wanted` one."""
        bandwidth, least, most, actions, atoms = self
        below, above, offset = (
            np.clip(ratio(dose - wanted, bandwidth), -1, 1) for dose in (least, most, logged)
        )
        density = ratio(0.75 * (1 - offset**2), bandwidth * (_mass(above) - _mass(below)))
        edge = _EDGE * (most - least)
        in_range = (wanted >= least - edge) & (wanted <= most + edge)
        in_range &= (logged >= least) & (logged <= most)
        if actions is not None:
            in_range &= ~on_bound(actions, logged)
        # The logger repeats a dose that is one of its atoms, so that one is not spread.
        is_atom = (wanted[:, None] == atoms).any(axis=1)
        return np.asarray(np.where(is_atom, logged == wanted, density * in_range).prod(axis=1))


class Neighbours:
    """Each item's `nearest` by their features, which together are a `share` of those `among`."""

    def __init__(self, features: FloatArray, among: IntArray, share: float) -> None:
        self._features, count = features, int(np.clip(round(share * len(among)), 1, len(among)))
        # Items that are described alike take their turns, and each is its own nearest.
        points = features + 1e-4 * np.random.default_rng(0).normal(size=features.shape)
        others, blocks = points[among], 1 + len(points) * len(among) // 2**20
        squares = np.vecdot(others, others)
        ranked = (
            (squares - 2 * block @ others.T).argpartition(count - 1)
            for block in np.array_split(points, blocks)
        )
        self.nearest = np.vstack([among[each[:, :count]] for each in ranked])

    def spread(self, chances: FloatArray, masks: BoolArray | None, rows: IntArray) -> FloatArray:
        """Return chances by (row, item), with each shared out among that item's allowed nearest."""
        from scipy.sparse import csr_array

        (items, count), near = self.nearest.shape, self.nearest.ravel()
        entries = np.full(len(near), 1 / count), near, count * np.arange(items + 1)
        found: FloatArray = (csr_array(chances) @ csr_array(entries, (items, items))).toarray()
        if masks is None:
            return found
        found = np.where(masks[rows], found, chances)  # What the target may not do stays in sight.
        return ratio(found, found.sum(axis=1, keepdims=True))

    def distances(self, logged: IntArray, wanted: IntArray) -> FloatArray:
        """Return how far each logged item is from the wanted one, where its last neighbour is at 1.

        It is NaN for an item that is no neighbour.
        """
        features, nearest = self._features, self.nearest
        radius = np.linalg.norm(features[nearest[:, -1]] - features, axis=1)
        apart = np.linalg.norm(features[logged] - features[wanted], axis=1)
        pairs = nearest + len(nearest) * np.arange(len(nearest))[:, None]
        is_near = np.isin(logged + len(nearest) * wanted, pairs)
        return np.where(is_near, ratio(apart, radius[wanted]), np.nan)


def _mass(offset: FloatArray) -> FloatArray:
    """Return the kernel's mass up to an offset, in half-widths."""
    return 0.5 + 0.75 * offset - 0.25 * offset**3

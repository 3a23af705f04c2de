"""The logger's density of one dose: a fitted centre and spread, and the shape of what is left."""

from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, cached, effective_count
from opegym_evaluators.nuisance.regression.choice import candidates, least_loss, linear
from opegym_evaluators.nuisance.regression.design import Design
from opegym_evaluators.nuisance.regression.task import Task
from opegym_evaluators.options import Options

_GRID, _BANDS = 1024, 8
_LEAST_SPREAD = 0.3  # Of the average one.
_LEAST_NOISE = 1e-3  # Of the doses' deviation.


class Densities:
    """Each row's dose is its centre plus its spread times a draw from one kernel-smoothed shape."""

    def __init__(self, data: Batch, folds: int, seed: int) -> None:
        log = data.log
        self._dose, weight = log.action[:, 0].astype(np.float64), data.weights[log.episode]
        task = Task(data, Options(folds=folds, seed=seed), Design(data), self._dose, weight)
        self._centre = least_loss(candidates(task), weight).held_out
        distance = np.abs(self._dose - self._centre)
        if distance.mean() <= _LEAST_NOISE * self._dose.std():
            raise NotApplicableError(
                "The logged dose is a function of the observation, so the log shows no other dose "
                "there. Log with some variation in the dose."
            )
        spread = linear(replace(task, response=distance)).held_out
        self._spread = np.maximum(spread, _LEAST_SPREAD * distance.mean())

        offset = self._offset(self._dose[:, None])[:, 0]
        smoothing = 1.06 * offset.std() * effective_count(weight) ** -0.2  # Silverman's rule.
        ends = (offset.min() - 4 * smoothing, offset.max() + 4 * smoothing)
        heights, edges = np.histogram(offset, _GRID, ends, density=True, weights=weight)
        self._grid, gap = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
        from scipy.ndimage import gaussian_filter1d

        self._shape = gaussian_filter1d(heights, smoothing / gap, mode="constant")

    def _offset(self, doses: FloatArray) -> FloatArray:
        return np.asarray((doses - self._centre[:, None]) / self._spread[:, None])

    def on_rows(self, part: Batch) -> FloatArray:
        offset = self._offset(self._dose[:, None])[:, 0]
        return np.asarray(np.interp(offset, self._grid, self._shape) / self._spread)

    def in_bands(self) -> tuple[FloatArray, IntArray]:
        """Return each row's probability of each band of doses, and the band of its logged dose."""
        edges = np.unique(np.quantile(self._dose, np.arange(1, _BANDS) / _BANDS))
        below = np.interp(self._offset(edges), self._grid, self._shape.cumsum() / self._shape.sum())
        return np.diff(below, prepend=0, append=1), np.searchsorted(edges, self._dose)


_densities = cached(Densities)


def fitted_densities(data: Batch, options: Options) -> Densities:
    one_dose = data.info.action_space.width == 1
    if not one_dose or not (data.info.from_table or data.summary.longest == 1):
        raise NotApplicableError(
            "Continuous actions need recorded densities for weights, except for one dose in a "
            "table of your own. Use 'fqe'."
        )
    if options.propensity_model is not None:
        raise NotApplicableError(
            "propensity_model is for discrete actions. Leave it out for a dose."
        )
    return _densities(data, options.folds, options.seed)

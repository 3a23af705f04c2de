"""The logger's density of one dose: a fitted centre and spread, and the shape of what is left."""

from dataclasses import replace

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, cached, effective_count
from opegym_evaluators.nuisance.cross_fit import OnBatch, predictions
from opegym_evaluators.nuisance.regression.choice import candidates, least_loss, linear
from opegym_evaluators.nuisance.regression.design import Design, Task
from opegym_evaluators.options import Options

_GRID = 1024
_LEAST_SPREAD = 0.3  # Of the average one.
_LEAST_NOISE = 1e-3  # Of the doses' deviation.


class _LocationScale:
    """Each row's dose is its centre plus its spread times a draw from one kernel-smoothed shape.

    It leaves out the rows with any of the doses `apart`.
    """

    def __init__(self, data: Batch, folds: int, seed: int, apart: tuple[float, ...]) -> None:
        from scipy.ndimage import gaussian_filter1d

        dose, weight = data.log.action[:, 0].astype(np.float64), data.weights[data.log.episode]
        kept = ~np.isin(dose, apart)
        weight = weight * kept
        task = Task(data, Options(folds=folds, seed=seed), Design(data), dose, weight)
        centre = least_loss(candidates(task), weight)
        distance = np.abs(dose - centre.held_out)
        if distance[kept].mean() <= _LEAST_NOISE * dose.std():
            raise NotApplicableError(
                "The logged dose is a function of the observation, so the log shows no other dose "
                "there. Log with some variation in the dose."
            )
        self._centre, self._spread = centre.model, linear(replace(task, response=distance)).model
        self._least_spread = _LEAST_SPREAD * distance[kept].mean()

        offset, weight = self.offset(data, dose[:, None])[kept, 0], weight[kept]
        smoothing = 1.06 * offset.std() * effective_count(weight) ** -0.2  # Silverman's rule.
        ends = (offset.min() - 4 * smoothing, offset.max() + 4 * smoothing)
        heights, edges = np.histogram(offset, _GRID, ends, density=True, weights=weight)
        self.grid, gap = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
        self.shape = gaussian_filter1d(heights, smoothing / gap, mode="constant")
        #: No dose of another batch is less likely than the rarest of these.
        self.least = np.interp(offset, self.grid, self.shape).min()

    def spread(self, batch: Batch) -> FloatArray:
        return predictions(batch, self._spread).clip(self._least_spread)

    def offset(self, batch: Batch, doses: FloatArray) -> FloatArray:
        """Return how many spreads these doses are from each row's centre."""
        centre = predictions(batch, self._centre)
        return np.asarray((doses - centre[:, None]) / self.spread(batch)[:, None])

    def between(self, batch: Batch, edges: FloatArray) -> FloatArray:
        """Return the chance of each bin between these doses, given one of them, by (row, bin)."""
        offsets, below = self.offset(batch, edges[None]), np.cumsum(self.shape) - self.shape / 2
        chances = np.diff(np.interp(offsets, self.grid, below / self.shape.sum()))
        chances = np.maximum(chances, self.least * np.diff(offsets))
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))


location_scale = cached(_LocationScale)


class Densities(OnBatch[_LocationScale]):
    def on_rows(self, batch: Batch) -> FloatArray:
        """Return the density of each logged dose."""
        model, offset = self.model, self.model.offset(batch, batch.log.action)[:, 0]
        density = np.maximum(np.interp(offset, model.grid, model.shape), model.least)
        return np.asarray(density / model.spread(batch))


def fitted_densities(data: Batch, options: Options) -> Densities:
    """Return the model of the logger's doses, which is fitted once for each batch."""
    one_dose = data.info.action_space.width == 1
    if not one_dose or not (data.info.from_table or data.longest == 1):
        raise NotApplicableError(
            "Continuous actions need recorded densities for weights, except for one dose in a "
            "table of your own. Use 'drl'."
        )
    if options.propensity_model is not None:
        raise NotApplicableError(
            "propensity_model is for discrete actions. Leave it out for a dose."
        )
    return Densities(location_scale(data, options.folds, options.seed, ()), data)

"""The models that a target is valued in: the best fit, near-optimal ones, and refits for its noise."""

from functools import cached_property

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_evaluators.nuisance.latent.ascent import EQUAL_LIKELIHOOD, Effort
from opegym_evaluators.nuisance.latent.candidates import Candidate
from opegym_evaluators.nuisance.latent.counts import design_effect, sums
from opegym_evaluators.nuisance.latent.family import STARTS
from opegym_evaluators.nuisance.latent.search import Choice
from opegym_evaluators.nuisance.latent.tables import Layout, Tables

_BLOCKS = 5 * STARTS
_PERTURBATION = 0.65  # The design's entries reach √2, and weights must stay positive.
_REFIT = Effort(15, 0.002)  # Refits that stop early understate the noise.
_JITTER = 0.01  # Lets a probability that was fitted as 0 grow again.


class Models:
    """The refits are Fay's balanced replication (Judkins, 1990).

    Each reweights blocks of clusters by one row of an orthogonal design, which moves the data about
    as much as a new log would. Unlike the delta method, that holds up where probabilities are near 0.
    """

    def __init__(self, choice: Choice, seed: int) -> None:
        self._choice, self._seed, self._family = choice, seed, choice.candidate.family
        self._steps, self.layout = self._family.steps, Layout(self._family)
        angles = 2 * np.pi * np.outer(np.arange(_BLOCKS), np.arange(_BLOCKS)) / _BLOCKS
        signs = np.random.default_rng(seed).choice([-1, 1], _BLOCKS)
        self._design = signs * (np.cos(angles) + np.sin(angles))  # By (block, refit): Hartley's.
        self.best, *self._other_starts = self._likeliest(choice.candidate, self.layout)

    def _likeliest(self, candidate: Candidate, layout: Layout) -> list[Tables]:
        """Return the starts that fit as well as the best. A spare state may wander, so it gets one."""
        as_likely = int((candidate.likelihood > candidate.likelihood[0] - EQUAL_LIKELIHOOD).sum())
        count = as_likely if candidate.structure.states <= self._family.states else 1
        family, starts = candidate.family, candidate.parameters[:, :count]
        if count > 1 and candidate is not self._choice.candidate:  # Rough fits differ by chance.
            starts = family.fitted(starts, family.sweeps(), _REFIT)[0]
        return layout.tables(starts, self._steps.data.weights[:, None].repeat(count, axis=1))

    @cached_property
    def near_optimal(self) -> list[Tables]:
        """The fits from other starts, and of other structures, that the log cannot tell from the best."""
        others = [self._likeliest(c, Layout(c.family)) for c in self._choice.near_optimal]
        return self._other_starts + [tables for starts in others for tables in starts]

    @property
    def refit_weights(self) -> FloatArray:
        """By (episode, refit)."""
        data = self._steps.data
        replicates = 1 + _PERTURBATION * self._design[data.clusters.blocks(_BLOCKS)]
        return np.asarray(data.weights[:, None] * replicates)

    @cached_property
    def refits(self) -> list[Tables]:
        family, rng = self._family, np.random.default_rng(self._seed)
        sweeps, best, refits = family.sweeps(), self._choice.candidate.parameters[:, :1], []
        # A model that misfits is doubtful whatever its interval, so its refits stop early.
        effort = _REFIT if self._choice.is_adequate else _REFIT._replace(rounds=1)
        for weights in np.split(self.refit_weights, _BLOCKS // STARTS, axis=1):
            noise = family.normalised(rng.exponential(size=(family.size, STARTS)))
            start = (1 - _JITTER) * best + _JITTER * noise
            scaled = weights / design_effect(self._steps.data).total
            refits += self.layout.tables(family.fitted(start, sweeps, effort, scaled)[0], weights)
        return refits

    def influence(self, changes: FloatArray) -> FloatArray:
        """Return each block's influence on a quantity, from how far each refit moves that."""
        block = np.arange(_BLOCKS) % self._steps.data.clusters.term_count  # A tiny log has fewer.
        return totals(block, self._design @ changes / (_BLOCKS * _PERTURBATION), 0)

    def bias(self, changes: FloatArray) -> float:
        """Return a quantity's second-order bias. The refits' first-order changes cancel."""
        return float(changes.mean()) / _PERTURBATION**2

    @cached_property
    def visits(self) -> FloatArray:
        """The effective number of complete rows known to be in each (observed, hidden state, action).

        A row counts by its belief². A faint belief on many rows would add up to some visits, even
        where the true count is 0.
        """
        steps, observed = self._steps, self._steps.columns["observed"]
        shape, weights = (int(observed.max()) + 1, steps.actions), steps.row_weights[:, None]
        known = self._choice.predictions.smoothed**2 * weights * steps.arrived[:, None]
        cell = observed * steps.actions + steps.columns["action"]
        total, squares = (sums(cell, x, shape[0] * shape[1]) for x in (known, known * weights))
        visits = ratio(total**2, squares) / design_effect(steps.data).clusters
        return visits.reshape(*shape, -1).swapaxes(-1, -2)

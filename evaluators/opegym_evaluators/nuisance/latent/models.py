"""The models that a target is valued in: the best fit, its rivals, and refits that show its noise."""

import itertools
from functools import cached_property

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.data import indicator
from opegym_evaluators.nuisance.latent.candidates import Candidate
from opegym_evaluators.nuisance.latent.choice import Choice
from opegym_evaluators.nuisance.latent.climbing import Effort, climb
from opegym_evaluators.nuisance.latent.family import Family, spans
from opegym_evaluators.nuisance.latent.rewards import state_means
from opegym_evaluators.nuisance.latent.sweep import LANES
from opegym_evaluators.nuisance.latent.tables import Layout, Tables

_BLOCKS = 5 * LANES
_PERTURBATION = 0.65  # The design's entries reach √2, and weights must stay positive.
_REFIT = Effort(60, 0.002)  # Refits that stop early understate the noise.
_JITTER = 0.01  # Lets a probability that was fitted as 0 grow again.
_EQUAL_LIKELIHOOD = 2.0


class Models:
    """The refits are Fay's balanced replication (Judkins, 1990).

    Each reweights blocks of episodes by one row of an orthogonal design, which moves the data about
    as much as a new log would. Unlike the delta method, that holds up where probabilities are near 0.
    """

    def __init__(self, choice: Choice, seed: int) -> None:
        self._choice, self._seed, self._family = choice, seed, choice.candidate.family
        self._steps, self.layout = self._family.steps, Layout(choice.candidate.family)
        self._block = self._steps.data.clusters.blocks(_BLOCKS)
        angles = 2 * np.pi * np.outer(np.arange(_BLOCKS), np.arange(_BLOCKS)) / _BLOCKS
        signs = np.random.default_rng(seed).choice([-1, 1], _BLOCKS)
        self._design = signs * (np.cos(angles) + np.sin(angles))  # By (block, refit): Hartley's.
        self._equal = np.ones((len(self._block), LANES))
        self.best, *self._other_starts = self._likeliest(choice.candidate, self.layout)

    def _likeliest(self, candidate: Candidate, layout: Layout) -> list[Tables]:
        """The starts that fit as well as the best. A spare state is free to wander, so it gets one."""
        likelihood = candidate.likelihood
        as_likely = int((likelihood > likelihood[0] - _EQUAL_LIKELIHOOD).sum())
        lanes = as_likely if candidate.structure.states <= self._family.states else 1
        return _tables(layout, candidate.parameters, self._equal, lanes)

    @cached_property
    def rivals(self) -> list[Tables]:
        """The fits from other starts, and of other structures, that the log cannot tell from the best."""
        others = (self._likeliest(rival, Layout(rival.family)) for rival in self._choice.rivals)
        return [*self._other_starts, *itertools.chain(*others)]

    @property
    def refit_weights(self) -> FloatArray:
        """By (episode, refit)."""
        return np.asarray(1 + _PERTURBATION * self._design[self._block])

    @cached_property
    def refits(self) -> list[Tables]:
        family, rng = self._family, np.random.default_rng(self._seed)
        episodes = spans(self._steps, np.arange(len(self._block)), self._block)
        refits = []
        for design in np.split(self._design, _BLOCKS // LANES, axis=1):
            weights = 1 + _PERTURBATION * design
            start = _jittered(family, self._choice.candidate.best, rng)
            parameters = climb(family, start, episodes, _REFIT, weights)
            refits += _tables(self.layout, parameters, weights[self._block], LANES)
        return refits

    def influence(self, changes: FloatArray) -> FloatArray:
        """Return each block's influence on a quantity, from how far each refit moves that."""
        return np.asarray(self._design @ changes / (_BLOCKS * _PERTURBATION))

    def bias(self, changes: FloatArray) -> float:
        """Return a quantity's second-order bias. The refits' first-order changes cancel."""
        return float(changes.mean()) / _PERTURBATION**2

    @cached_property
    def visits(self) -> FloatArray:
        """The rows that are known to be in each (place, state, action), as Σ belief².

        A faint belief on many rows adds up to some visits, even where the true count is 0.
        """
        place, action = self._steps.columns["place"], self._steps.columns["action"]
        shape = (int(place.max()) + 1, self._steps.actions)
        collect = indicator(place * shape[1] + action, shape[0] * shape[1])
        return np.asarray(
            (collect @ self._choice.forecasts.smoothed**2).reshape(*shape, -1).swapaxes(-1, -2)
        )


def _jittered(family: Family, model: FloatArray, rng: np.random.Generator) -> FloatArray:
    noise = family.normalised(rng.exponential(size=(family.size, LANES)))
    return (1 - _JITTER) * model[:, None] + _JITTER * noise


def _tables(
    layout: Layout, parameters: FloatArray, weights: FloatArray, lanes: int
) -> list[Tables]:
    means = state_means(layout.family, parameters, weights)
    return [layout.tables(parameters[:, lane], means[lane]) for lane in range(lanes)]

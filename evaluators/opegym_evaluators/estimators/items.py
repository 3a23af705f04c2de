"""`similar-items`: weights that go through the items' features, where single items are too rare."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, ratio
from opegym_core.data import spaces
from opegym_evaluators.data import Dataset, Estimand, cached, margin
from opegym_evaluators.data.kernel import Neighbours
from opegym_evaluators.estimators.base import Estimator, Nuisances
from opegym_evaluators.estimators.weighted import ASSUMES, weighted_score
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.cross_fit import predictions
from opegym_evaluators.nuisance.outcomes import Outcomes
from opegym_evaluators.nuisance.propensities import fit_propensities, propensity_source
from opegym_evaluators.nuisance.q_functions import RegressedQ
from opegym_evaluators.nuisance.regression.choice import through_features
from opegym_evaluators.nuisance.regression.items import item_features
from opegym_evaluators.nuisance.td_sums import Scheme
from opegym_evaluators.premises.items import check_own_effects
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.results import Finding, Score

_ROOTS_NEARBY = 4  # Of n rows, 4√n show an item near the target's.


class SimilarItems(Estimator):
    """`wdr`, with Q through the features, and each of the target's chances spread over like items.

    These are marginalised importance weights (Saito and Joachims, 2022). V is still that of the
    target's own items, so the weights only have to correct Q's error, from that of their neighbours.
    A target seeks out the items that are best, or that a model overrates, so that error grows towards
    them. The estimate follows its trend to a distance of 0.
    """

    name, options = "similar-items", ("propensity", "propensity_model", "folds", "dropout_model")
    premises = (Premise.KNOWN_PROPENSITIES, Premise.OVERLAP)
    doubly_robust = allows_for_drop_out = True

    def restated(self, estimand: Estimand) -> Estimand:
        return _spread(estimand)

    def estimate(self, data: Dataset, nuisances: Nuisances) -> Score:
        estimand, options = nuisances.estimand, nuisances.estimand.options
        model = through_features(estimand.data, options.folds, options.seed)
        q = RegressedQ(Outcomes(model, None))
        score = weighted_score(
            estimand, Scheme(nuisances.propensities, nuisances.censoring, q), True
        )
        change, variance = _trend(
            nuisances, estimand.log.reward - predictions(estimand.data, model)
        )
        return replace(
            score,
            value=score.value + change,
            extra_variance=score.extra_variance + variance,
            assumes=(ASSUMES[propensity_source(estimand)],),
        )

    def check(self, data: Dataset, nuisances: Nuisances, score: Score) -> Iterator[Finding]:
        yield check_own_effects(nuisances.estimand, score)


def _trend(nuisances: Nuisances, residual: FloatArray) -> tuple[float, float]:
    """Return the move from the neighbours' mean residual to its line's at 0, and the move's variance.

    A few rows carry it, so its variance is raised to Student's, and to what the noise of all the
    neighbours would give.
    """
    estimand, data, kernel = (
        nuisances.estimand,
        nuisances.estimand.data,
        nuisances.estimand.target.kernel,
    )
    assert isinstance(kernel, Neighbours)
    drawn = estimand.target.draw(estimand.rng_for_actions()).astype(np.int64)
    distance = kernel.distances(
        *(spaces.to_index(data.info.action_space, x) for x in (data.log.action, drawn))
    )
    weight = fit_weights(data, estimand.options) * ~np.isnan(distance) / nuisances.propensity(data)
    weight, distance = ratio(weight, weight.sum()), np.nan_to_num(distance)
    mean, residual = weight @ distance, residual - weight @ residual
    if (spread := weight @ (distance - mean) ** 2) < 1e-9:
        return 0.0, float(weight @ residual**2) * bool(mean > 1e-9)
    leverage = weight * mean * (mean - distance) / spread
    change = float(leverage @ residual)
    residual = residual + change * (distance - mean) / mean
    level = estimand.options.level
    error = margin(data.clusters.sums(leverage * residual), level) / ndtri((1 + level) / 2)
    return change, float(max(error**2, (leverage @ leverage) * (weight @ residual**2)))


@cached
def _spread(estimand: Estimand) -> Estimand:
    """Return the estimand with its target spread over the items that the logger might have shown."""
    data, described = estimand.data, item_features(estimand.data)
    logged = np.unique(spaces.to_index(data.info.action_space, data.log.action))
    # The mean inverse propensity counts those.
    possible = np.average(1 / fit_propensities(estimand).on_rows(data), weights=data.weights)
    among = np.arange(len(described)) if 2 * possible > len(logged) + len(described) else logged
    kernel = Neighbours(described, among, _ROOTS_NEARBY / np.sqrt(data.steps))
    return Estimand(data, estimand.policy, estimand.options, kernel)

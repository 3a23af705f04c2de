"""The logger's probabilities from a cross-fitted classifier."""

import warnings
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.fits.features import fit_copy, inputs_for
from opegym_evaluators.options import Options
from opegym_evaluators.sample import Sample, cached

_LEAST_PROPENSITY = 1e-4
_MOST_ACTIONS_FOR_TREES = 10  # Boosting grows a tree for each action.


def fitted_probabilities(sample: Sample, options: Options) -> FloatArray:
    """Return every action's probability on each row. By default the better of two models gives them."""
    model, actions = options.propensity_model, sample.info.action_space
    if actions.counts is None:
        raise NotApplicableError(
            "Continuous actions need recorded densities for weights. Use 'fqe'."
        )
    if model is not None and not hasattr(model, "predict_proba"):
        raise OpegymError(
            f"propensity_model must be a classifier with predict_proba; found {model!r}."
        )
    entries = sample.log.steps * spaces.size(actions)
    limits.check_table("The fitted propensities", entries, "Record the propensities.")
    return _fit(sample, model, options.folds, options.seed)


@cached
def _fit(sample: Sample, model: Any, folds: int, seed: int) -> FloatArray:
    from sklearn import ensemble, exceptions, linear_model, pipeline, preprocessing

    action = spaces.to_index(sample.info.action_space, sample.log.action)
    if model is not None:
        return _cross_fit(model, sample, action, folds, seed)
    logistic = linear_model.LogisticRegression(max_iter=300)
    candidates = [pipeline.make_pipeline(preprocessing.StandardScaler(), logistic)]
    if spaces.size(sample.info.action_space) <= _MOST_ACTIONS_FOR_TREES and folds > 1:
        trees = ensemble.HistGradientBoostingClassifier(
            max_depth=3, max_iter=60, min_samples_leaf=40, l2_regularization=5, early_stopping=False
        )
        candidates.append(trees)
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        fits = [_cross_fit(candidate, sample, action, folds, seed) for candidate in candidates]
    return max(fits, key=lambda fit: np.log(fit[np.arange(len(action)), action]).sum())


def _cross_fit(model: Any, sample: Sample, action: IntArray, folds: int, seed: int) -> FloatArray:
    log, inputs = sample.log, inputs_for(model, sample)
    if sample.census.longest > 1:
        inputs = inputs.assign(step=log.step)
    probabilities = np.zeros((log.steps, spaces.size(log.info.action_space)))
    for train, test in sample.units.splits(folds, seed):
        train, test = train[log.episode], test[log.episode]
        seen = np.unique(action[train])
        if len(seen) < 2:
            probabilities[np.ix_(test, seen)] = 1
        else:
            classifier = fit_copy(model, inputs[train], action[train], seed)
            probabilities[np.ix_(test, seen)] = classifier.predict_proba(inputs[test])
    return np.maximum(probabilities, _LEAST_PROPENSITY)

"""The logger's probabilities from a cross-fitted classifier."""

import itertools
import warnings
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.fits.features import fit_copy, inputs_for
from opegym_evaluators.options import Options
from opegym_evaluators.sample import Sample, cached

_LEAST_PROPENSITY = 1e-4
_MOST_VERSIONS, _FEWEST_ROWS_A_VERSION = 10, 300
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
def rough_probabilities(sample: Sample) -> FloatArray:
    """Return them from one logistic regression on all rows, which is quick."""
    from sklearn.exceptions import ConvergenceWarning

    action = spaces.to_index(sample.info.action_space, sample.log.action)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return _cross_fit(_logistic(), sample, action, folds=1, seed=0)


def _logistic() -> Any:
    from sklearn import linear_model, pipeline, preprocessing

    logistic = linear_model.LogisticRegression(max_iter=300)
    return pipeline.make_pipeline(preprocessing.StandardScaler(), logistic)


@cached
def _fit(sample: Sample, model: Any, folds: int, seed: int) -> FloatArray:
    from sklearn import ensemble, exceptions

    action = spaces.to_index(sample.info.action_space, sample.log.action)
    if model is not None:
        return _cross_fit(model, sample, action, folds, seed)
    candidates = [_logistic()]
    if spaces.size(sample.info.action_space) <= _MOST_ACTIONS_FOR_TREES and folds > 1:
        trees = ensemble.HistGradientBoostingClassifier(
            max_depth=3, max_iter=60, min_samples_leaf=40, l2_regularization=5, early_stopping=False
        )
        candidates.append(trees)
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        fits = [_cross_fit(candidate, sample, action, folds, seed) for candidate in candidates]
    return max(fits, key=lambda fit: np.log(fit[np.arange(len(action)), action]).sum())


def batches(sample: Sample) -> list[BoolArray] | None:
    """Return the rows of each version of the logger, if there are a few, each large enough to fit."""
    if sample.log.policy_version is None:
        return None
    versions, sizes = np.unique(sample.log.policy_version, return_counts=True)
    if not 1 < len(versions) <= _MOST_VERSIONS or sizes.min() < _FEWEST_ROWS_A_VERSION:
        return None
    return [sample.log.policy_version == version for version in versions]


def _cross_fit(model: Any, sample: Sample, action: IntArray, folds: int, seed: int) -> FloatArray:
    log, inputs = sample.log, inputs_for(model, sample)
    if sample.census.longest > 1:
        inputs = inputs.assign(step=log.step)
    probabilities = np.zeros((log.steps, spaces.size(log.info.action_space)))
    parts = batches(sample) or [np.ones(log.steps, dtype=bool)]
    for (train, test), batch in itertools.product(sample.units.splits(folds, seed), parts):
        train, test = train[log.episode] & batch, test[log.episode] & batch
        if not test.any():
            continue
        seen = np.unique(action[train])
        if len(seen) < 2:
            probabilities[np.ix_(test, seen)] = 1
        else:
            classifier = fit_copy(model, inputs[train], action[train], seed)
            probabilities[np.ix_(test, seen)] = classifier.predict_proba(inputs[test])
    return np.maximum(probabilities, _LEAST_PROPENSITY)

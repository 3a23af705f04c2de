"""Propensities from a cross-fitted classifier, and the check that they are calibrated."""

import warnings
from typing import Any

import numpy as np
from scipy.special import ndtri
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.estimate import Notice
from opegym_evaluators.evidence import Evidence
from opegym_evaluators.features.inputs import fitted, inputs_for
from opegym_evaluators.options import Options

_LEAST_PROPENSITY = 1e-4
_TOLERATED_RATIO = 1.25


def fitted_chances(evidence: Evidence, options: Options) -> FloatArray:
    """Return every action's probability on each row. By default the better of two models gives them."""
    log, model = evidence.log, options.propensity_model
    if log.info.action_space.counts is None:
        raise NotApplicableError(
            "Continuous actions need recorded densities for weights. Use 'fqe'."
        )
    if model is not None and not hasattr(model, "predict_proba"):
        raise OpegymError(
            f"propensity_model must be a classifier with predict_proba; found {model!r}."
        )
    action, actions = (
        spaces.to_index(log.info.action_space, log.action),
        spaces.size(log.info.action_space),
    )
    limits.check_table("The fitted propensities", log.steps * actions, "Record the propensities.")

    def fit() -> FloatArray:
        if model is not None:
            return _cross_fit(model, evidence, action, actions, options)
        trees = HistGradientBoostingClassifier(
            max_depth=3, max_iter=60, min_samples_leaf=40, l2_regularization=5, early_stopping=False
        )
        candidates = [make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))] + [
            trees
        ] * (actions <= 10 and options.folds > 1)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            found = [
                _cross_fit(candidate, evidence, action, actions, options)
                for candidate in candidates
            ]
        return max(found, key=lambda chances: np.log(chances[np.arange(log.steps), action]).sum())

    return evidence.once(("propensities", id(model), options.folds, options.seed), fit)


def _cross_fit(
    model: Any, evidence: Evidence, action: IntArray, actions: int, options: Options
) -> FloatArray:
    log, inputs = evidence.log, inputs_for(model, evidence)
    if evidence.longest > 1:
        inputs = inputs.assign(step=log.step)
    chances = np.zeros((log.steps, actions))
    for train, test in evidence.splits(options.folds, options.seed):
        train, test = train[log.episode], test[log.episode]
        if len(seen := np.unique(action[train])) < 2:
            chances[np.ix_(test, seen)] = 1
        else:
            chances[np.ix_(test, seen)] = fitted(
                model, inputs[train], action[train], options.seed
            ).predict_proba(inputs[test])
    return np.maximum(chances, _LEAST_PROPENSITY)


def miscalibration(chances: FloatArray, action: IntArray) -> Notice | None:
    """Compare how often each action was taken with its forecast, in bands of that forecast."""
    band = np.searchsorted(
        [0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9], chances
    ) + 10 * np.arange(chances.shape[1])
    size = 10 * chances.shape[1]
    expected, variance = (
        totals(band.ravel(), x.ravel(), size) for x in (chances, chances * (1 - chances))
    )
    found = np.bincount(band[np.arange(len(action)), action], minlength=size)
    tolerated = np.clip(found, expected / _TOLERATED_RATIO, expected * _TOLERATED_RATIO)
    z = np.abs(found - tolerated) / np.sqrt(variance + 1)
    if z.max() < -ndtri(0.005 / np.count_nonzero(expected)):
        return None
    return Notice(
        "miscalibrated-propensities",
        f"Where the propensity model expects an action {expected[z.argmax()]:.0f} times, it was taken "
        f"{found[z.argmax()]} times. Pass a better propensity_model=, or record the propensities.",
    )

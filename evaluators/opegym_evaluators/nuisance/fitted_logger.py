"""The logger's probabilities from a cross-fitted classifier."""

import itertools
import warnings
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.data import Batch, cached
from opegym_evaluators.nuisance.classification import Classification, logistic
from opegym_evaluators.nuisance.features import Encoding, context, inputs_for
from opegym_evaluators.options import Options

LEAST_PROPENSITY = 1e-4
_MOST_VERSIONS, _FEWEST_ROWS_A_VERSION = 10, 300


def fitted_probabilities(data: Batch, options: Options) -> FloatArray:
    """Return every action's probability on each row."""
    require_classifier(data, options.propensity_model)
    return _fit(data, options.propensity_model, options.folds, options.seed)


def require_classifier(data: Batch, model: Any) -> None:
    actions = data.info.action_space
    if actions.counts is None:
        raise NotApplicableError("A classifier of the logger needs discrete actions.")
    if model is not None and not hasattr(model, "predict_proba"):
        raise OpegymError(
            f"propensity_model must be a classifier with predict_proba; found {model!r}."
        )
    entries = data.log.steps * spaces.size(actions)
    limits.check_table(
        "The fitted propensities", entries, "Record the propensities.", bytes_each=72
    )


@cached
def rough_probabilities(data: Batch) -> FloatArray:
    """Return them from one logistic regression on all rows, which is quick."""
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        found = logged_actions(data, context(data), folds=1, seed=0).cross_fitted(logistic())
    return np.maximum(found, LEAST_PROPENSITY)


@cached
def _fit(data: Batch, model: Any, folds: int, seed: int) -> FloatArray:
    task = logged_actions(data, logger_inputs(data, model), folds, seed)
    found = task.by_best_default() if model is None else task.cross_fitted(model)
    return np.maximum(found, LEAST_PROPENSITY)


def share_logger_fits(source: Batch, data: Batch) -> None:
    """Give `sample` the fits of a `source` that has the same rows, with other rewards."""
    for key, found in source.cache.items():
        if isinstance(key, tuple) and key[0] in (_fit, rough_probabilities):
            data.cache[key] = found


def logger_inputs(data: Batch, model: Any, like: Encoding | None = None) -> Any:
    """Return what the user's model, or else a default one, learns the logger's actions from."""
    if model is None:
        return context(data) if like is None else like.context(data)
    inputs = inputs_for(model, data) if like is None else like.inputs_for(model, data)
    has_steps = data.summary.longest > 1 if like is None else like.has_steps
    return inputs.assign(step=data.log.step) if has_steps else inputs


def batches(data: Batch) -> list[BoolArray] | None:
    """Return the rows of each version of the logger, if there are a few, each large enough to fit."""
    if data.log.policy_version is None:
        return None
    versions, sizes = np.unique(data.log.policy_version, return_counts=True)
    if not 1 < len(versions) <= _MOST_VERSIONS or sizes.min() < _FEWEST_ROWS_A_VERSION:
        return None
    return [data.log.policy_version == version for version in versions]


def logged_actions(data: Batch, inputs: Any, folds: int, seed: int) -> Classification:
    log, actions = data.log, data.info.action_space
    parts = batches(data) or [np.ones(log.steps, dtype=bool)]
    splits = [
        (train[log.episode] & batch, test[log.episode] & batch)
        for (train, test), batch in itertools.product(data.clusters.splits(folds, seed), parts)
    ]
    return Classification(
        inputs,
        spaces.to_index(actions, log.action),
        spaces.size(actions),
        [(train, test) for train, test in splits if test.any()],
        seed,
        weight=data.weights[log.episode] if data.is_weighted else None,
        allowed=log.action_mask if log.info.from_table else None,
    )

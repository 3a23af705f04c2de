"""The logger's probabilities on shards, from classifiers that were fitted on an excerpt."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_evaluators.data import Batch, cached
from opegym_evaluators.data.excerpt import excerpt
from opegym_evaluators.nuisance.classification import Calibration, logistic
from opegym_evaluators.nuisance.features import PREDICTING, Encoding, encoding, fit_copy
from opegym_evaluators.nuisance.fitted_logger import (
    LEAST_PROPENSITY,
    batches,
    logged_actions,
    logger_inputs,
    require_classifier,
)


@dataclass(frozen=True, eq=False)
class Classifiers:
    """One for each fold, and for each of the logger's `versions` if those are fitted apart."""

    given: Any  # The user's model, which decides the form of the inputs.
    encoding: Encoding
    folds: int
    seed: int
    versions: IntArray
    actions: int
    #: By (fold, version): the actions that it saw, and the model, unless that was a single one.
    fitted: dict[tuple[int, int], tuple[IntArray, Any]]
    calibration: Calibration | None

    def probabilities(self, part: Batch, fold: int | None = None) -> FloatArray:
        """Return every action's on each row, by the model that left out its own fold, or `fold`."""
        log = part.log
        limits.check_table(
            "A shard's fitted propensities", log.steps * self.actions, "Use smaller shards.", 72
        )
        inputs = logger_inputs(part, self.given, self.encoding)
        left_out = part.clusters.folds(self.folds, self.seed)[log.episode] if fold is None else fold
        batch = np.zeros(log.steps, dtype=np.int64)
        if len(self.versions) and log.policy_version is not None:
            # A version too rare to be in the excerpt counts as the one before it.
            batch = np.searchsorted(self.versions[1:], log.policy_version, side="right")
        found = np.zeros((log.steps, self.actions))
        for (its_fold, its_batch), (seen, model) in self.fitted.items():
            if (rows := (left_out == its_fold) & (batch == its_batch)).any():
                with PREDICTING:
                    forecast = 1 if model is None else model.predict_proba(inputs[rows])
                found[np.ix_(rows, seen)] = forecast
        allowed = log.action_mask if log.info.from_table else None
        if allowed is not None:
            found = ratio(found * allowed, (found * allowed).sum(axis=1, keepdims=True))
        if self.calibration is not None:
            found = self.calibration.adjusted(found, allowed)
        return np.maximum(found, LEAST_PROPENSITY)


@cached
def fit_classifiers(data: Batch, given: Any, folds: int, seed: int) -> Classifiers:
    """Choose and fit as in memory, and keep the models."""
    from sklearn.exceptions import ConvergenceWarning

    rows = excerpt(data)
    require_classifier(rows, given)
    log, task = rows.log, logged_actions(rows, logger_inputs(rows, given), folds, seed)
    model, calibration = given, None
    if given is None and folds == 1:
        model = logistic()
    elif given is None:
        model, _, calibration = task.best_default()
    in_batches, versions, fitted = batches(rows), np.arange(0), {}
    if in_batches and log.policy_version is not None:
        versions = np.unique(log.policy_version)
    for fold, (episodes, _) in enumerate(rows.clusters.splits(folds, seed)):
        for batch, in_batch in enumerate(in_batches or [np.ones(log.steps, dtype=bool)]):
            train = episodes[log.episode] & in_batch
            seen, fit = np.unique(task.label[train]), None
            weight = None if task.weight is None else task.weight[train]
            with warnings.catch_warnings():
                if given is None:
                    warnings.simplefilter("ignore", ConvergenceWarning)
                if len(seen) > 1:
                    fit = fit_copy(model, task.inputs[train], task.label[train], seed, weight)
            fitted[fold, batch] = seen, fit
    return Classifiers(
        given, encoding(rows), folds, seed, versions, task.classes, fitted, calibration
    )

"""The logger's probabilities of discrete actions, from a cross-fitted classifier or from the user."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, cached
from opegym_evaluators.nuisance.classification import Cases, Classifier, fit_classifier
from opegym_evaluators.nuisance.cross_fit import OnBatch, folds_of, predictions
from opegym_evaluators.nuisance.features import Encoding, context, encoding
from opegym_evaluators.nuisance.item_logger import ItemLogger, fit_item_logger
from opegym_evaluators.nuisance.own_models import OwnModel
from opegym_evaluators.nuisance.regression.items import items_are_rare
from opegym_evaluators.options import Options

LEAST_PROPENSITY = 1e-4
_NEVER, _NEVER_OF_UNIFORM = 0.01, 0.1
_MOST_VERSIONS, _FEWEST_ROWS_A_VERSION = 10, 300


@dataclass(frozen=True, eq=False)
class _Logger:
    own: OwnModel
    encoding: Encoding
    #: Those of the logger's versions that are fitted apart.
    versions: IntArray
    #: None if the user's predictions come ready made.
    classifier: Classifier | ItemLogger | None = None

    def cases(self, batch: Batch) -> Cases:
        log = batch.log
        shape = (log.steps, spaces.size(log.info.action_space))
        instead = "Record the propensities."
        limits.check_table("The fitted propensities", shape[0] * shape[1], instead, bytes_each=72)
        if self.own.learns:
            frame = self.encoding.for_model(self.own.value, log)
            inputs: Any = frame.assign(step=log.step) if self.encoding.has_steps else frame
        else:
            inputs = context(batch, self.encoding)
        # A version too rare to be in the subsample counts as the one before it.
        version = np.zeros(log.steps) if log.policy_version is None else log.policy_version
        stratum = np.searchsorted(self.versions[1:], version, side="right")
        mask = log.action_mask if log.info.from_table else None
        return Cases(batch, inputs, stratum, np.broadcast_to(True if mask is None else mask, shape))

    def predict(self, batch: Batch) -> FloatArray:
        cases = self.cases(batch)
        if isinstance(self.classifier, ItemLogger):
            return np.asarray(
                np.exp(self.classifier.log_chances(cases.inputs, cases.allowed)), float
            )
        if self.classifier is None:
            found = self.own.by_action(batch.log, chances=True) * cases.allowed
            found = ratio(found, found.sum(axis=1, keepdims=True))
        else:
            found = self.classifier.predict(cases, np.arange(batch.log.steps))
        return np.maximum(found, LEAST_PROPENSITY)


class OfOneAction(NamedTuple):
    """The logger, if the recorded propensities are those of this one of two actions on every row."""

    action: int

    def predict(self, batch: Batch) -> FloatArray:
        assert batch.log.propensity is not None
        both = np.column_stack([batch.log.propensity, 1 - batch.log.propensity])
        return np.maximum(both[:, ::-1] if self.action else both, LEAST_PROPENSITY)


class Fitted(OnBatch[_Logger | OfOneAction]):
    """A model of the logger. Its properties are of the rows that it was fitted on."""

    def all_actions(self, batch: Batch) -> FloatArray:
        """Return the probability of every action on each row."""
        return predictions(batch, self.model)

    def on_rows(self, batch: Batch) -> FloatArray:
        """Return the probability of each logged action."""
        action = spaces.to_index(batch.info.action_space, batch.log.action)
        return self.all_actions(batch)[np.arange(len(action)), action]

    @property
    def probabilities(self) -> FloatArray:
        return self.all_actions(self.data)

    @property
    def never(self) -> float:
        """The probability below which the logger counts as avoiding an action."""
        return avoided_below(self.probabilities.shape[1])

    @property
    def avoided(self) -> BoolArray:
        return self.probabilities < self.never


def avoided_below(actions: int) -> float:
    """Return the chance under which a logger counts as avoiding one of so many actions."""
    return min(_NEVER, _NEVER_OF_UNIFORM / actions)


def fit_logger(data: Batch, options: Options) -> Fitted:
    """Return the model of the logger, which is fitted once for each batch."""
    if data.info.action_space.counts is None:
        raise NotApplicableError("A classifier of the logger needs discrete actions.")
    own = OwnModel(options, "propensity_model")
    return Fitted(_fit(data, own, options.folds, options.seed), data)


@cached
def _fit(data: Batch, own: OwnModel, folds: int, seed: int) -> _Logger:
    logger, log = _Logger(own, encoding(data), _versions(data)), data.log
    if own.is_fitted:
        return logger
    if items_are_rare(data) and not own.learns:
        _, inputs, _, allowed = logger.cases(data)
        return replace(logger, classifier=fit_item_logger(data, inputs, allowed))
    action, rows = spaces.to_index(log.info.action_space, log.action), np.arange(log.steps)
    found = fit_classifier(logger.cases(data), action, rows, folds_of(data, folds, seed), own)
    return replace(logger, classifier=found)


def fitted_probabilities(data: Batch, options: Options) -> FloatArray:
    """Return every action's probability on each row."""
    return fit_logger(data, options).probabilities


def rough_probabilities(data: Batch) -> FloatArray:
    """Return them from one logistic regression on all rows, which is quick."""
    return fitted_probabilities(data, Options(folds=1))


def share_logger_fits(source: Batch, data: Batch) -> None:
    """Give `data` the fits of a `source` that has the same rows, with other rewards."""
    for key, found in source.cache.items():
        if isinstance(found, _Logger) or (isinstance(key, tuple) and isinstance(key[-1], _Logger)):
            data.cache[key] = found


def batches(data: Batch) -> list[BoolArray] | None:
    """Return the rows of each version of the logger, if those are fitted apart."""
    return [data.log.policy_version == version for version in _versions(data)] or None


def _versions(data: Batch) -> IntArray:
    """Return the logger's versions, if there are a few and each is large enough to fit."""
    if data.log.policy_version is not None:
        versions, sizes = np.unique(data.log.policy_version, return_counts=True)
        if 1 < len(versions) <= _MOST_VERSIONS and sizes.min() >= _FEWEST_ROWS_A_VERSION:
            return versions
    return np.arange(0)

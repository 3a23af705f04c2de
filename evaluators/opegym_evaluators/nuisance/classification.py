"""Cross-fitted probabilities of a class, from a user's classifier or the best default one."""

import functools
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.cross_fit import CrossFit, Folds
from opegym_evaluators.nuisance.features import fit_copy
from opegym_evaluators.nuisance.own_models import OwnModel, predicted, probabilities

_STRENGTHS = (0.01, 0.1, 1.0, 100.0)  # Logistic regression's C, from the most regularised.
_MOST_CLASSES_FOR_TREES = 10  # Boosting grows a tree for each class.
_FEWEST_ROWS_FOR_TREES, _ROWS_TO_JUDGE_BY = 500, 500
_CALIBRATING_ENTRIES = 200_000
_TINY = 1e-6


class Cases(NamedTuple):
    """By row of a batch: the `inputs`, a `stratum` with its own models, and the `allowed` classes."""

    batch: Batch
    inputs: Any
    stratum: IntArray
    allowed: BoolArray


class _Calibration(NamedTuple):
    """How far to trust a model over the plain frequencies, and a share of uniform choices.

    That share is the floor of a logger that explores, which a softmax cannot represent.
    """

    frequency: FloatArray
    trust: float
    floor: float

    def adjusted(self, chances: FloatArray, allowed: BoolArray) -> FloatArray:
        possible, usual = (self.frequency > 0) & allowed, np.log(self.frequency + _TINY)
        scores = usual + self.trust * (np.log(chances + _TINY) - usual)
        preferred = softmax(np.where(possible, scores, -1e9), axis=1)
        return np.asarray((1 - self.floor) * preferred + self.floor * _normalised(possible))


@dataclass(frozen=True, eq=False)
class Classifier:
    """For each fold and stratum: the classes that it saw, and a model if there were several."""

    option: str
    fits: CrossFit[list[tuple[IntArray, Any]]]
    calibration: _Calibration | None = None

    def predict(self, cases: Cases, rows: IntArray) -> FloatArray:
        """Return the probability of every class on these rows."""
        allowed = cases.allowed[rows]

        def in_fold(by_stratum: list[tuple[IntArray, Any]], some: IntArray) -> FloatArray:
            chances, stratum = np.zeros((len(some), allowed.shape[1])), cases.stratum[rows[some]]
            for number in np.unique(stratum):
                (seen, model), here = by_stratum[number], stratum == number
                inputs = cases.inputs.take(rows[some[here]], axis=0)
                chances[np.ix_(here, seen)] = self._chances(model, inputs, len(seen))
            return chances

        found = self.fits.predict(cases.batch, rows, in_fold, allowed.shape[1])
        found = _normalised(found * allowed)
        return found if self.calibration is None else self.calibration.adjusted(found, allowed)

    def _chances(self, model: Any, inputs: Any, classes: int) -> FloatArray:
        if model is None:
            return np.ones(classes)
        found = np.asarray(
            predicted(getattr(model, "predict_proba", None) or model.predict, inputs)
        )
        if not hasattr(model, "predict_proba") and found.dtype.kind != "f":  # These are classes.
            raise OpegymError(
                f"{self.option} must be a classifier with predict_proba, or one whose predict gives "
                f"probabilities; found {model!r}."
            )
        return probabilities(self.option, found, (len(inputs), classes))


def fit_classifier(
    cases: Cases, label: IntArray, rows: IntArray, folds: Folds, own: OwnModel
) -> Classifier:
    """Return a classifier of `label`, learned on `rows`.

    The default is chosen by held-out log loss on the first folds, and then calibrated.
    """
    from scipy.optimize import minimize
    from sklearn.exceptions import ConvergenceWarning

    weight, classes = cases.batch.weights[cases.batch.log.episode], cases.allowed.shape[1]

    def fit(model: Any, fold: int) -> list[tuple[IntArray, Any]]:
        fits, training = [], rows[folds.train(fold)[rows]]
        for stratum in range(cases.stratum.max() + 1):
            train = training[cases.stratum[training] == stratum]
            seen, code = np.unique(label[train], return_inverse=True)
            examples = (cases.inputs.take(train, axis=0), code, folds.seed, weight[train])
            fits.append((seen, fit_copy(model, *examples) if len(seen) > 1 else None))
        return fits

    if own.learns:
        return Classifier(own.option, folds.fit(functools.partial(fit, own.value)))
    fit_once, first = functools.cache(fit), folds.first_holding(rows, _ROWS_TO_JUDGE_BY)

    def classifier(model: Any, first: int | None = None) -> Classifier:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return Classifier(own.option, folds.fit(functools.partial(fit_once, model), first))

    def loss(chances: FloatArray, some: IntArray) -> float:
        right = chances[np.arange(len(some)), label[some]]
        return float(np.average(-np.log(right + _TINY), weights=weight[some]))

    if folds.count == 1:  # No rows are held out to choose or calibrate by.
        return classifier(_logistic(1.0))
    losses, judged = dict[Any, float](), rows[folds.of_row[rows] < first]
    for model in map(_logistic, _STRENGTHS):
        losses[model] = loss(classifier(model, first).predict(cases, judged), judged)
        if losses[model] > min(losses.values()):  # Less regularised fits are also slower.
            break
    if classes <= _MOST_CLASSES_FOR_TREES and len(rows) >= _FEWEST_ROWS_FOR_TREES:
        trees = _trees()
        losses[trees] = loss(classifier(trees, first).predict(cases, judged), judged)
    best = classifier(min(losses, key=losses.__getitem__))

    frequency = totals(label[rows], weight[rows], classes) / weight[rows].sum()
    some = rows[:: 1 + len(rows) * classes // _CALIBRATING_ENTRIES]
    held_out = best.predict(cases, some), cases.allowed[some]
    found = minimize(
        lambda x: loss(_Calibration(frequency, *x).adjusted(*held_out), some),
        (1.0, 0.01),
        bounds=[(0, 3), (0, 0.9)],
        options={"ftol": 1e-6, "maxiter": 20},
    )
    return replace(best, calibration=_Calibration(frequency, *found.x))


def _normalised(rows: Any) -> FloatArray:
    return ratio(rows, rows.sum(axis=1, keepdims=True))


def _logistic(strength: float) -> Any:
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=strength, max_iter=300)


def _trees() -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier

    return HistGradientBoostingClassifier(
        learning_rate=0.2,
        max_depth=3,
        max_iter=30,
        min_samples_leaf=40,
        l2_regularization=5,
        early_stopping=False,
    )

"""Cross-fitted probabilities of a class, from a user's classifier or an average of default ones."""

import functools
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.errors import OpegymError
from opegym_core.models.basis import with_bends
from opegym_evaluators.data import Batch, effective_count
from opegym_evaluators.nuisance.cross_fit import CrossFit, Folds, shares_of, splits_of
from opegym_evaluators.nuisance.features import amounts, fit_copy
from opegym_evaluators.nuisance.own_models import OwnModel, predicted, probabilities

_STRENGTHS = (0.001, 0.01, 0.1, 1.0, 100.0)  # Logistic regression's C, from the most regularised.
_MOST_CLASSES_FOR_TREES = 10  # Boosting grows a tree for each class.
_FEWEST_ROWS_FOR_TREES, _ROWS_TO_JUDGE_BY = 500, 2000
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
    """An average of `fits`, with these `shares`.

    For each fold and stratum, a fit has the classes that it saw, and a model if there were several.
    """

    option: str
    fits: list[CrossFit[list[tuple[IntArray, Any]]]]
    shares: FloatArray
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

        found = sum(
            share * fits.predict(cases.batch, rows, in_fold, allowed.shape[1])
            for share, fits in zip(self.shares, self.fits, strict=True)
        )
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


class _Training:
    """The task of learning `label` on some `rows`."""

    def __init__(self, cases: Cases, label: IntArray, rows: IntArray, option: str) -> None:
        self.cases, self.label, self.rows, self.option = cases, label, rows, option
        self.weight, self.classes = (
            cases.batch.weights[cases.batch.log.episode],
            cases.allowed.shape[1],
        )
        self._fits: dict[tuple[int, Folds, int], tuple[Any, list[tuple[IntArray, Any]]]] = {}

    def classifier(self, model: Any, splits: list[Folds], first: int | None = None) -> Classifier:
        """Return the model's average over the splits, of which the `first` so many folds are fitted."""
        fits = [each.fit(functools.partial(self._fit, model, each), first) for each in splits]
        return Classifier(self.option, fits, np.full(len(fits), 1 / len(fits)))

    def _fit(self, model: Any, folds: Folds, fold: int) -> list[tuple[IntArray, Any]]:
        if (key := (id(model), folds, fold)) not in self._fits:
            cases, fits, training = self.cases, [], self.rows[folds.train(fold)[self.rows]]
            for stratum in range(cases.stratum.max() + 1):
                train = training[cases.stratum[training] == stratum]
                seen, code = np.unique(self.label[train], return_inverse=True)
                examples = (cases.inputs.take(train, axis=0), code, folds.seed, self.weight[train])
                fits.append((seen, fit_copy(model, *examples) if len(seen) > 1 else None))
            self._fits[key] = model, fits  # A user's model need not be hashable.
        return self._fits[key][1]

    def loss(self, chances: FloatArray, some: IntArray) -> float:
        right = chances[np.arange(len(some)), self.label[some]]
        return float(np.average(-np.log(right + _TINY), weights=self.weight[some]))

    def calibrated(self, classifier: Classifier) -> Classifier:
        from scipy.optimize import minimize

        rows, weight = self.rows, self.weight[self.rows]
        frequency = totals(self.label[rows], weight, self.classes) / weight.sum()
        some = rows[:: 1 + len(rows) * self.classes // _CALIBRATING_ENTRIES]
        held_out = classifier.predict(self.cases, some), self.cases.allowed[some]
        found = minimize(
            lambda x: self.loss(_Calibration(frequency, *x).adjusted(*held_out), some),
            (1.0, 0.01),
            bounds=[(0, 3), (0, 0.9)],
            options={"ftol": 1e-9, "maxiter": 20},
        )
        return replace(classifier, calibration=_Calibration(frequency, *found.x))


def fit_classifier(
    cases: Cases, label: IntArray, rows: IntArray, folds: Folds, own: OwnModel
) -> Classifier:
    """Return a classifier of `label`, learned on `rows` and calibrated on those that it held out."""
    from sklearn.exceptions import ConvergenceWarning

    training = _Training(cases, label, rows, own.option)
    if own.learns:
        found = training.classifier(own.value, [folds])
    else:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            found = _default(training, folds)
    return found if folds.count == 1 else training.calibrated(found)


def _default(training: _Training, folds: Folds) -> Classifier:
    """Return the average of the default models whose held-out log loss is about the least."""
    cases, rows, trees = training.cases, training.rows, _trees()
    if folds.count == 1:  # No rows are held out to choose by.
        return training.classifier(_logistic(1.0), [folds])

    splits = splits_of(cases.batch, folds, cases.inputs.shape[1])[: 1 + 20 // training.classes]
    first = folds.first_holding(rows, _ROWS_TO_JUDGE_BY) if len(splits) == 1 else folds.count
    judged = rows[folds.of_row[rows] < first]

    def loss(model: Any, some: list[Folds]) -> float:
        chances = training.classifier(model, some, first).predict(cases, judged)
        return training.loss(chances, judged)

    def shares(losses: dict[Any, float]) -> dict[Any, float]:
        size = effective_count(training.weight[rows])
        found = shares_of(list(losses.values()), [model is trees for model in losses], size)
        return {model: share for model, share in zip(losses, found, strict=True) if share}

    losses, bent = dict[Any, float](), amounts(cases.inputs)
    for columns in [None, bent][: 1 + bool(len(bent))]:
        path = dict[Any, float]()
        for model in (_logistic(strength, columns) for strength in _STRENGTHS):
            path[model] = loss(model, [folds])
            if path[model] > min(path.values()):  # Less regularised fits are also slower.
                break
        losses[min(path, key=path.__getitem__)] = min(path.values())
    if training.classes <= _MOST_CLASSES_FOR_TREES and len(rows) >= _FEWEST_ROWS_FOR_TREES:
        losses[trees] = loss(trees, [folds])
    kept = shares({model: loss(model, splits) for model in shares(losses)})
    fits = [fit for model in kept for fit in training.classifier(model, splits).fits]
    return Classifier(training.option, fits, np.repeat([*kept.values()], len(splits)) / len(splits))


def _normalised(rows: Any) -> FloatArray:
    return ratio(rows, rows.sum(axis=1, keepdims=True))


def _logistic(strength: float, bent: IntArray | None = None) -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    model = LogisticRegression(C=strength, max_iter=300)
    if bent is None:
        return model
    return make_pipeline(FunctionTransformer(_curved, kw_args={"columns": bent}), model)


def _curved(inputs: FloatArray, columns: IntArray) -> FloatArray:
    """Return inputs that level off, since a line through an outlier would give it a huge weight."""
    return with_bends(inputs.clip(-3, 3), columns).astype(np.float32)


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

"""Cross-fitted probabilities of a class, from a user's classifier or an average of default ones."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.errors import OpegymError
from opegym_core.progress import progress
from opegym_evaluators.data import Batch, effective_count
from opegym_evaluators.nuisance.cross_fit import CrossFit, Folds, shares_of, splits_of
from opegym_evaluators.nuisance.features import amounts, fit_copy
from opegym_evaluators.nuisance.logistic import FittedLogistic, Logistic
from opegym_evaluators.nuisance.own_models import OwnModel, predicted, probabilities

_STRENGTHS = (0.001, 0.01, 0.1, 1.0, 100.0)  # Logistic regression's C, from the most regularised.
_MOST_CLASSES_FOR_TREES = 10  # Boosting grows a tree for each class.
_FEWEST_ROWS_FOR_TREES, _ROWS_TO_JUDGE_BY = 500, 2000
_BLENDS = (0.0, 0.3, 0.5, 0.7, 1.0)  # The trees' share.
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
        if isinstance(model, FittedLogistic):
            return model.predict_proba(inputs)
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
        wanted = [(folds, fold) for folds in splits for fold in range(first or folds.count)]
        if new := [each for each in wanted if (id(model), *each) not in self._fits]:
            stratum = self.cases.stratum
            strata = (self.rows[stratum[self.rows] == x] for x in range(stratum.max() + 1))
            fits = zip(*(self._fit(model, rows, new) for rows in strata), strict=True)
            for each, by_stratum in zip(new, fits, strict=True):
                self._fits[id(model), *each] = model, list(by_stratum)  # It may not be hashable.
        found = [
            CrossFit(
                [self._fits[id(model), x, k][1] for k in range(first or x.count)], x.count, x.seed
            )
            for x in splits
        ]
        return Classifier(self.option, found, np.full(len(found), 1 / len(found)))

    def _fit(
        self, model: Any, rows: IntArray, wanted: list[tuple[Folds, int]]
    ) -> Iterator[tuple[IntArray, Any]]:
        """Yield, for each fold, the classes that it saw in these rows and their model."""
        inputs, label, weight = self.cases.inputs, self.label[rows], self.weight[rows]
        trains = np.array([folds.train(fold)[rows] for folds, fold in wanted])
        present, code = np.unique(label, return_inverse=True)
        if isinstance(model, Logistic) and len(present) > 1:
            coefficients = model.fit(inputs[rows], code, trains * weight)
        for place in progress(range(len(wanted)), "Cross-fitting"):
            train = trains[place]
            seen, outputs = np.unique(code[train], return_inverse=True)
            if len(seen) < 2:
                yield present[seen], None
            elif isinstance(model, Logistic):
                yield present[seen], FittedLogistic(model, coefficients[place, seen])
            else:
                examples = (inputs.take(rows[train], axis=0), outputs, wanted[place][0].seed)
                yield present[seen], fit_copy(model, *examples, weight[train])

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
    training = _Training(cases, label, rows, own.option)
    found = training.classifier(own.value, [folds]) if own.learns else _default(training, folds)
    return found if folds.count == 1 else training.calibrated(found)


def _default(training: _Training, folds: Folds) -> Classifier:
    """Return the logistic models whose held-out log loss is about the least, blended with trees."""
    cases, rows = training.cases, training.rows
    if folds.count == 1:  # No rows are held out to choose by.
        return training.classifier(Logistic(1.0), [folds])

    splits = splits_of(cases.batch, folds, cases.inputs.shape[1])[: 1 + 20 // training.classes]
    first = folds.first_holding(rows, _ROWS_TO_JUDGE_BY) if len(splits) == 1 else folds.count
    judged = rows[folds.of_row[rows] < first]

    def held_out(model: Any) -> FloatArray:
        return training.classifier(model, [folds], first).predict(cases, judged)

    lines = dict[Logistic, FloatArray]()
    for columns in dict.fromkeys([(), tuple(amounts(cases.inputs))]):
        least = np.inf
        for model in (Logistic(strength, columns) for strength in _STRENGTHS):
            lines[model] = held_out(model)
            if (loss := training.loss(lines[model], judged)) > least:
                break  # Less regularised fits are also slower.
            least = loss
    losses = [training.loss(chances, judged) for chances in lines.values()]
    shares = shares_of(losses, [False] * len(losses), effective_count(training.weight[rows]))
    parts = [(x, model, splits) for x, model in zip(shares, lines, strict=True) if x]
    if training.classes <= _MOST_CLASSES_FOR_TREES and len(rows) >= _FEWEST_ROWS_FOR_TREES:
        # Trees err otherwise than lines do, so a blend can beat both. It also has no tiny chances.
        line, trees = np.tensordot(shares, np.array([*lines.values()]), 1), _trees()
        step = held_out(trees) - line
        blend = min(_BLENDS, key=lambda share: training.loss(line + share * step, judged))
        parts = [((1 - blend) * x, *rest) for x, *rest in parts] + [(blend, trees, [folds])]
    kept = [
        (share / len(some), fit)
        for share, model, some in parts
        if share
        for fit in training.classifier(model, some).fits
    ]
    return Classifier(training.option, [fit for _, fit in kept], np.array([x for x, _ in kept]))


def _normalised(rows: Any) -> FloatArray:
    return ratio(rows, rows.sum(axis=1, keepdims=True))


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

"""Cross-fitted probabilities of a class, from a given classifier or the best default one."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.progress import progress
from opegym_evaluators.nuisance.features import fit_copy

_STRENGTHS = (0.01, 0.1, 1.0, 100.0)  # Logistic regression's C, from the most regularised.
_MOST_CLASSES_FOR_TREES = 10  # Boosting grows a tree for each class.
_FEWEST_ROWS_FOR_TREES = 500
_ROWS_TO_JUDGE_BY = 500
_CALIBRATING_ENTRIES = 200_000
_TINY = 1e-6

Split = tuple[BoolArray, BoolArray]


class Calibration(NamedTuple):
    """How far to trust a model over the plain frequencies, and a share of uniform choices.

    That share is the floor of a logger that explores, which a softmax cannot represent.
    """

    frequency: FloatArray
    trust: float
    floor: float

    def adjusted(self, probabilities: FloatArray, allowed: BoolArray | None) -> FloatArray:
        possible = (self.frequency > 0) & (True if allowed is None else allowed)
        possible = np.broadcast_to(possible, probabilities.shape)
        usual = np.log(self.frequency + _TINY)
        scores = usual + self.trust * (np.log(probabilities + _TINY) - usual)
        preferred = softmax(np.where(possible, scores, -1e9), axis=1)
        return np.asarray((1 - self.floor) * preferred + self.floor * _normalised(possible))


@dataclass(frozen=True, eq=False)
class Classification:
    """Predict each row's `label` from its `inputs`. Each split is rows to learn from and to forecast."""

    inputs: Any
    label: IntArray
    classes: int
    splits: Sequence[Split]
    seed: int
    weight: FloatArray | None = None
    #: Which classes were possible on each row.
    allowed: BoolArray | None = None

    def cross_fitted(self, model: Any) -> FloatArray:
        return self._forecasts(model, self.splits)

    def by_best_default(self) -> FloatArray:
        """Choose a model by held-out log loss on the first splits, then calibrate its forecasts."""
        from sklearn.exceptions import ConvergenceWarning

        in_sample = any((train & test).any() for train, test in self.splits)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if in_sample:
                return self.cross_fitted(logistic())
        _, forecasts, calibration = self.best_default()
        return calibration.adjusted(forecasts, self.allowed)

    def best_default(self) -> tuple[Any, FloatArray, Calibration]:
        """Return the chosen model, unfitted, with its held-out forecasts and their calibration."""
        from sklearn.exceptions import ConvergenceWarning

        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            judged = np.cumsum([test.sum() for _, test in self.splits])
            count = int(np.searchsorted(judged, _ROWS_TO_JUDGE_BY)) + 1
            first, rest = self.splits[:count], self.splits[count:]
            model, forecasts = self._best(first)
            forecasts = forecasts + self._forecasts(model, rest)
            return model, forecasts, self._calibration(forecasts)

    def _best(self, splits: Sequence[Split]) -> tuple[Any, FloatArray]:
        rows = np.flatnonzero(np.any([test for _, test in splits], axis=0))
        tried: list[tuple[float, Any, FloatArray]] = []

        def loss_of(model: Any) -> float:
            forecasts = self._forecasts(model, splits)
            tried.append((self._loss(forecasts[rows], rows), model, forecasts))
            return tried[-1][0]

        # Less regularised fits are slower, so stop at the first that is worse.
        for earlier, later in itertools.pairwise(map(loss_of, map(logistic, _STRENGTHS))):
            if later > earlier:
                break
        if self.classes <= _MOST_CLASSES_FOR_TREES and len(self.label) >= _FEWEST_ROWS_FOR_TREES:
            loss_of(_trees())
        return min(tried, key=lambda each: each[0])[1:]

    def _forecasts(self, model: Any, splits: Sequence[Split]) -> FloatArray:
        """Return the probabilities on the splits' own rows, and 0 on the others."""
        probabilities = np.zeros((len(self.label), self.classes))
        for train, test in progress(splits, "Fitting a classifier"):
            seen = np.unique(self.label[train])
            if len(seen) < 2:
                probabilities[np.ix_(test, seen)] = 1
                continue
            weight = None if self.weight is None else self.weight[train]
            fitted = fit_copy(model, self.inputs[train], self.label[train], self.seed, weight)
            probabilities[np.ix_(test, seen)] = fitted.predict_proba(self.inputs[test])
        return probabilities if self.allowed is None else _normalised(probabilities * self.allowed)

    def _loss(self, probabilities: FloatArray, rows: IntArray) -> float:
        right = probabilities[np.arange(len(rows)), self.label[rows]]
        weight = None if self.weight is None else self.weight[rows]
        return float(np.average(-np.log(right + _TINY), weights=weight))

    def _calibration(self, probabilities: FloatArray) -> Calibration:
        from scipy.optimize import minimize

        weight = np.ones(len(self.label)) if self.weight is None else self.weight
        frequency = totals(self.label, weight, self.classes) / weight.sum()
        every = np.arange(len(self.label))
        some = every[:: 1 + probabilities.size // _CALIBRATING_ENTRIES]
        rows = probabilities[some], None if self.allowed is None else self.allowed[some]
        best = minimize(
            lambda x: self._loss(Calibration(frequency, *x).adjusted(*rows), some),
            (1.0, 0.01),
            bounds=[(0, 3), (0, 0.9)],
            options={"ftol": 1e-6, "maxiter": 20},
        )
        return Calibration(frequency, *best.x)


def _normalised(rows: Any) -> FloatArray:
    return ratio(rows, rows.sum(axis=1, keepdims=True))


def logistic(strength: float = 1.0) -> Any:
    """Return a model for standardised inputs."""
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

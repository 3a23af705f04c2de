"""Cross-fitting: each row is predicted by a model that never saw its fold (Chernozhukov and others, 2018).

Folds follow clusters, and are the same in every batch of a log. So models that were fitted on a
subsample can predict every shard.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.progress import progress
from opegym_evaluators.data import Batch, cached

Model = TypeVar("Model")


class Folds:
    """The fold `of_row` for each row of a batch. With a `count` of 1, models are fitted in sample."""

    def __init__(self, data: Batch, count: int, seed: int) -> None:
        self.count, self.seed = min(count, data.clusters.term_count), seed
        self.of_row = data.clusters.folds(count, seed)[data.log.episode]

    def train(self, fold: int) -> BoolArray:
        """Return the rows that the model for this fold may learn from."""
        return np.asarray((self.of_row != fold) | (self.count == 1))

    def training_sums(self, by_fold: FloatArray) -> FloatArray:
        """Return sums over each fold's training rows, written over those of its own rows."""
        return by_fold if self.count == 1 else np.subtract(by_fold.sum(0), by_fold, out=by_fold)

    def first_holding(self, rows: IntArray, enough: int) -> int:
        """Return how many of the first folds it takes to hold enough of these rows."""
        held = np.cumsum(np.bincount(self.of_row[rows], minlength=self.count))
        return min(int(np.searchsorted(held, enough)) + 1, self.count)

    def fit(self, fit: Callable[[int], Model], first: int | None = None) -> "CrossFit[Model]":
        """Return the model that `fit` gives for each fold, or for the `first` so many."""
        folds = progress(range(first or self.count), "Cross-fitting")
        return CrossFit([fit(fold) for fold in folds], self.count, self.seed)


@dataclass(frozen=True, eq=False)
class CrossFit(Generic[Model]):
    """A model for each fold, which left that fold out. It holds no rows."""

    models: Sequence[Model]
    count: int
    seed: int

    def predict(
        self, batch: Batch, rows: IntArray, predict: Callable[[Model, IntArray], Any], *shape: int
    ) -> FloatArray:
        """Return a prediction of this `shape` for each of the batch's `rows`, by its fold's model.

        `predict` gets a model, and the positions among `rows` that it must predict.
        """
        fold = folds_of(batch, self.count, self.seed).of_row[rows]
        predicted = np.zeros((len(rows), *shape))
        for number, model in enumerate(self.models):
            for some in in_blocks(np.flatnonzero(fold == number)):
                predicted[some] = predict(model, some)
        return predicted


folds_of = cached(Folds)


def in_blocks(rows: IntArray, size: int = 8192) -> list[IntArray]:
    """Return the rows in blocks, so that their features need not all be in memory together."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class Nuisance(Protocol):
    def predict(self, batch: Any, /) -> FloatArray:
        """Return the out-of-fold predictions for a batch, or for an estimand on one."""


@cached
def predictions(batch: Any, model: Nuisance) -> FloatArray:
    """Return the model's predictions, which the batch keeps so that the model need not."""
    return model.predict(batch)


@dataclass(frozen=True)
class OnBatch(Generic[Model]):
    """A fitted model, beside a batch to apply it to. Only the model is pickled for a worker."""

    model: Model
    data: Batch = field(compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model}

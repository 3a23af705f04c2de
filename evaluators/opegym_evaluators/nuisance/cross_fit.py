"""Cross-fitting: each row is predicted by a model that never saw its fold (Chernozhukov and others, 2018).

Folds follow clusters, and are the same in every batch of a log. So models that were fitted on a
subsample can predict every shard. So that the seed does not decide, the default models are averaged
over several splits, and over the kinds of model that fit about equally well.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from scipy.special import softmax

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.cores import in_turn, on_cores
from opegym_evaluators.data import Batch, cached

Model = TypeVar("Model")
# One split adds a variance of about 1.5 · columns / rows squared standard errors.
_ROWS_A_COLUMN, _MOST_SPLITS, _OPERATIONS = 600, 10, 800_000_000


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

    def fit(
        self, fit: Callable[[int], Model], first: int | None = None, *, threads: bool = False
    ) -> "CrossFit[Model]":
        """Return the model that `fit` gives for each fold, or for the `first` so many.

        It may run in `threads` if it calls no user's model or policy.
        """
        each = on_cores if threads else in_turn
        return CrossFit(
            each(fit, range(first or self.count), "Cross-fitting"), self.count, self.seed
        )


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


def splits_of(data: Batch, first: Folds, columns: int) -> list[Folds]:
    """Return the splits to average over: `first`, and more where rows are few for their columns."""
    if first.count == 1 or data.resampled_from is not None:
        return [first]
    wanted = round(_ROWS_A_COLUMN * columns / data.steps)
    cost = (data.steps + 20 * columns) * columns**2  # To sum over the rows, and then to solve.
    count = min(wanted, _OPERATIONS // (cost + 1), _MOST_SPLITS)
    seeds = np.random.default_rng(first.seed).integers(2**31, size=max(count - 1, 0))
    return [first, *(folds_of(data, first.count, int(seed)) for seed in seeds)]


def shares_of(losses: Sequence[float], are_trees: Sequence[bool], rows: float) -> FloatArray:
    """Return each model's share of an average, from its held-out log loss a row.

    A loss that is worse by δ can bias a doubly robust value by about δ, and the standard error is
    about 1/√rows, so that sets the scale. Trees vary most from split to split, and must win clearly.
    """
    shares = softmax(-16 * (np.multiply(losses, np.sqrt(rows)) + np.asarray(are_trees)))
    shares = np.maximum(shares - shares.max() / 10, 0)  # A small share would not repay its time.
    return np.asarray(shares / shares.sum())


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

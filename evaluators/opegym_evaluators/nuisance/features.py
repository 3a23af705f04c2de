"""Observations and actions as the inputs of a model."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame
from opegym_core.data.log import Log
from opegym_core.data.spaces import in_seconds
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.models.basis import Scale
from opegym_evaluators.data import Batch, cached, common

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_CATEGORIES = 50
_INDICATOR_ENTRIES = 30_000_000  # For one column of labels, in all rows.
_MOST_CODES, _MOST_STEPS = 12, 12  # So few whole numbers may well be labels.


class Encoding:
    """The columns that one batch's observations become, which any other batch then gets too.

    scikit-learn's encoders would do, but importing them takes longer than evaluating a small log.
    """

    def __init__(self, data: Batch) -> None:
        log, masks = data.log, data.masks
        if (width := log.info.observation_space.width) > limits.FEATURES:
            instead = "Use 'wpdis' with recorded propensities."
            raise limits.too_many("features", width, limits.FEATURES, instead)
        varies = False if masks is None else masks.any(axis=0) & ~masks.all(axis=0)
        self._masked = np.flatnonzero(varies)[:_MOST_CATEGORIES]
        frame = self.labelled(log)
        numbers = frame.select_dtypes(["number", "bool"])
        self._means, self._has_gaps = (
            numbers.mean().fillna(0).to_dict(),
            numbers.isna().any().to_dict(),
        )
        most = np.clip(_INDICATOR_ENTRIES // log.steps, _MOST_CATEGORIES, limits.FEATURES // 2)
        self._labels = {
            name: _commonest(frame[name], most)
            for name in frame.columns.difference(numbers.columns)
        }
        #: For each column of whole numbers that may be labels, those that get an indicator.
        self._codes = {
            name: _commonest(column, most)
            for name, column in frame.select_dtypes("integer").items()
            if column.nunique() > 2 and (data.discrete or _may_be_labels(column.to_numpy(), log))
        }
        self.has_steps = data.longest > 1
        self._steps = np.arange(min(data.longest, _MOST_STEPS + 1))
        values = self._unscaled(log)
        #: The number of `context`'s columns that come before those of the step.
        self.width = values.shape[1] - self.has_steps * (1 + len(self._steps))
        mean, spread = Scale.of(values)
        # A label's effect is no larger for being rare, so its indicator must not escape the penalty.
        is_indicator = ((values == 0) | (values == 1)).all(axis=0)
        self._scale = Scale(mean, np.maximum(spread, is_indicator / 3))

    def labelled(self, log: Log) -> "DataFrame":
        """Return the observations as the user wrote them but for times, and the masks that vary."""
        frame: DataFrame = as_frame(in_seconds(log.info.observation_space), log.observation)
        if (masks := log.action_mask) is None:
            return frame
        return frame.assign(
            **{f"action {each} is allowed": masks[:, each] for each in self._masked}
        )

    def numeric(self, log: Log) -> "DataFrame":
        """Return numbers: indicators for text, and for a gap the mean beside an indicator."""
        import pandas as pd

        columns: dict[str, Any] = {}
        for name, column in self.labelled(log).items():
            if name in self._labels:
                columns |= {f"{name}={_escaped(x)}": column == x for x in self._labels[name]}
                continue
            columns[str(name)] = column.astype(np.float64).fillna(self._means[name])
            if self._has_gaps[name]:
                columns[f"{name} is missing"] = column.isna()
        return pd.DataFrame(columns, dtype=np.float64)

    def for_model(self, model: Any, log: Log) -> "DataFrame":
        """Return the table that a user's model learns from."""
        return self.labelled(log) if reads_labels(model) else self.numeric(log)

    def context(self, log: Log) -> FloatArray:
        """Return the default models' standardised inputs: `numeric`, likely labels and the step."""
        return self._scale(self._unscaled(log))

    def _unscaled(self, log: Log) -> FloatArray:
        columns, frame = [self.numeric(log).to_numpy()], self.labelled(log)
        columns += [frame[name].to_numpy()[:, None] == x for name, x in self._codes.items()]
        if self.has_steps:
            step = log.step[:, None]
            columns += [step, np.minimum(step, _MOST_STEPS) == self._steps]
        return np.hstack(columns)


encoding = cached(Encoding)


def _commonest(column: Any, most: int) -> list[Any]:
    """Return the labels that get an indicator. The balance test answers for any that do not."""
    counts = column.value_counts()
    if len(counts) > _MOST_CATEGORIES:
        # No other row could learn from a label that occurs once, but a model needs some column.
        counts = counts.iloc[: max((counts > 1).sum(), 1)]
    return sorted(counts.index[:most])


def _may_be_labels(column: Array, log: Log) -> bool:
    """Return whether whole numbers are few, or neighbours differ as hospitals do and ages do not."""
    _, code, sizes = np.unique(column, return_inverse=True, return_counts=True)
    if len(sizes) <= _MOST_CODES:
        return True
    for response in (log.reward, log.action.reshape(log.steps, -1)[:, 0]):
        means = totals(code, response, 0) / sizes
        within = np.sum((response - means[code]) ** 2) / max(log.steps - len(sizes), 1)
        jumps = np.diff(means) ** 2 / (1 / sizes[1:] + 1 / sizes[:-1])
        # By chance each has the mean `within`, and their mean the relative variance 3 / count.
        # Heart rates that are rounded by habit reach 1.6 times that.
        if jumps.mean() > within * (2 + 3 * np.sqrt(3 / len(jumps))) and sizes.mean() >= 2:
            return True
    return False


def observed_columns(log: Log, rows: Any = slice(None)) -> dict[str, tuple[spaces.Space, Array]]:
    """Return the space and the encoded values of each of the observation's columns, by name."""

    def parts(space: spaces.Space, values: Array, name: str) -> Iterator[tuple[str, Any]]:
        if isinstance(space, spaces.Product):
            names = space.names or [f"{name}_{index}" for index in range(len(space.parts))]
            for part in zip(space.parts, space.split(values), names, strict=True):
                yield from parts(*part)
        elif space != spaces.CONSTANT:
            for index, column in enumerate(values.reshape(len(values), -1).T):
                yield name if space.width == 1 else f"{name}_{index}", (space, column)

    return dict(parts(log.info.observation_space, log.observation[rows], log.info.observation_name))


def cells_of(values: Array, labels: bool) -> IntArray:
    """Return each row's cell, from 0: its label, or its number's quantile. Lone labels share one.

    Whole numbers that recur count as `labels` too.
    """
    distinct, cell, sizes = np.unique(values, return_inverse=True, return_counts=True)
    recur = 4 * len(distinct) <= len(values) and not (distinct % 1 > 0).any()
    if labels or recur or len(distinct) <= _MOST_CODES:
        keys = np.where(sizes > 1, np.arange(len(sizes)), -1)
    else:
        below = np.cumsum(sizes) - sizes
        keys = np.where(np.isnan(distinct), -1, 8 * below // len(values))
    return np.asarray(np.unique(keys, return_inverse=True)[1][cell])


def _escaped(label: object) -> str:
    """Return the label without the signs that LightGBM and XGBoost refuse in a column's name."""
    return re.sub(r'[][<{}",:]', lambda sign: f"%{ord(sign[0]):X}", str(label))


@cached
def numeric(data: Batch) -> "DataFrame":
    """Return a batch's observations as numbers, in its own encoding."""
    return encoding(data).numeric(data.log)


@cached
def context(batch: Batch, like: Encoding) -> FloatArray:
    """Return a batch's `Encoding.context`, which several models share."""
    return like.context(batch.log)


def encoder_for(frame: "DataFrame") -> Any:
    """Return `numeric`'s recipe as a transformer, which a policy can save and apply to new rows."""
    from pandas.api.types import is_numeric_dtype
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder

    numbers = [index for index, kind in enumerate(frame.dtypes) if is_numeric_dtype(kind)]
    text = [index for index, kind in enumerate(frame.dtypes) if not is_numeric_dtype(kind)]
    imputer = SimpleImputer(add_indicator=True, keep_empty_features=True)
    one_hot = OneHotEncoder(
        handle_unknown="ignore", max_categories=_MOST_CATEGORIES, sparse_output=False
    )
    return ColumnTransformer([("numbers", imputer, numbers), ("labels", one_hot, text)])


def reads_labels(model: Any) -> bool:
    """Return whether the model is a pipeline that begins by encoding columns."""
    from sklearn.compose import ColumnTransformer
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

    encoders = (ColumnTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder)
    return isinstance(model, Pipeline) and isinstance(model[0], encoders)


def indicators(classes: IntArray) -> FloatArray:
    return np.asarray(classes[:, None] == np.unique(classes), dtype=np.float64)


def standardised(values: FloatArray, like: FloatArray | None = None) -> FloatArray:
    return Scale.of(values if like is None else like)(values)


def amounts(inputs: FloatArray) -> IntArray:
    """Return the first of the columns that take enough values for a curve."""
    some = np.sort(inputs[:: 1 + len(inputs) // 1000], axis=0)
    values = 1 + np.count_nonzero(np.diff(some, axis=0), axis=0)
    return np.flatnonzero(values > _MOST_CODES)[:_MOST_CATEGORIES]


def fit_copy(
    model: Any, inputs: Any, outputs: Any, seed: int, weight: FloatArray | None = None
) -> Any:
    """Return a fitted copy of the model, seeded wherever the user left it unseeded."""
    from sklearn import config_context
    from sklearn.base import clone

    weighting = {}
    if weight is not None and np.ptp(weight):
        if (keyword := weight_keyword(model)) is None:
            raise NotApplicableError(
                f"{model!r} takes no sample_weight, so it cannot honour the log's weight= or "
                "drop-out. Give another model, or leave the default."
            )
        weighting[keyword] = weight
    try:
        copy = clone(model, safe=False)
        settings = copy.get_params() if hasattr(copy, "set_params") else {}
        for name, value in settings.items():
            if name.endswith("random_state") and value is None:
                copy.set_params(**{name: seed})
        # Metadata routing would refuse weights that the user had not requested step by step.
        with config_context(enable_metadata_routing=False if weighting else None):
            copy.fit(inputs, outputs, **weighting)
    except Exception as error:
        raise OpegymError(f"Cannot fit {model!r} on the log: {error}") from error
    return copy


def weight_keyword(model: Any) -> str | None:
    """Return the keyword by which the model's `fit` takes weights, if it does."""
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.ensemble import (
        StackingClassifier,
        StackingRegressor,
        VotingClassifier,
        VotingRegressor,
    )
    from sklearn.feature_selection import RFE
    from sklearn.model_selection._search import BaseSearchCV
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import has_fit_parameter

    # These take any keyword, and hand it on to the models inside them.
    if isinstance(model, BaseSearchCV) or type(model) is RFE:
        return weight_keyword(model.estimator)
    if isinstance(model, TransformedTargetRegressor):
        return "sample_weight" if model.regressor is None else weight_keyword(model.regressor)
    if isinstance(
        model, StackingClassifier | StackingRegressor | VotingClassifier | VotingRegressor
    ):
        inner = {weight_keyword(each) for _, each in model.estimators if each != "drop"}
        return "sample_weight" if inner == {"sample_weight"} else None
    if isinstance(model, Pipeline):
        name, last = model.steps[-1]
        return (keyword := weight_keyword(last)) and f"{name}__{keyword}"
    return "sample_weight" if has_fit_parameter(model, "sample_weight") else None


class ActionColumns:
    """Standardised doses, or an indicator for the item in each slot, where the rarest share one."""

    def __init__(self, log: Log, most: int) -> None:
        slots, self._classes = log.action.reshape(log.steps, -1), []
        self._scale = Scale.of(slots.astype(np.float64))
        for slot, count in enumerate(log.info.action_space.counts or ()):
            every = np.append(np.arange(count), slots[:, slot]).astype(np.int64)
            self._classes.append(common(every, most)[:count])

    def __call__(self, action: Array) -> FloatArray:
        if not self._classes:
            return self._scale(action)
        slots = zip(self._classes, action.reshape(len(action), -1).astype(np.int64).T, strict=True)
        shown = [kind[item][:, None] == np.arange(kind.max() + 1) for kind, item in slots]
        return np.hstack(shown, dtype=np.float64)


def products(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the product of each column on the left with each on the right."""
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)

"""Observations as the inputs of a scikit-learn model."""

import threading
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, vecdot
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.data import Batch, cached, common

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_CATEGORIES = 50
_MOST_CODES, _MOST_STEPS = 12, 12  # So few whole numbers may well be labels.
_BANDWIDTH = 0.35
#: Held by a shard's thread while scikit-learn predicts, which swaps the process's warning filters.
PREDICTING = threading.Lock()


@cached
def labelled(data: Batch) -> "DataFrame":
    space = data.info.observation_space
    if space.width > limits.FEATURES:
        instead = "Use 'wpdis' with recorded propensities."
        raise limits.too_many("features", space.width, limits.FEATURES, instead)
    frame: DataFrame = as_frame(space, data.log.observation)
    if (masks := data.masks) is not None:
        varying = np.flatnonzero(masks.any(axis=0) & ~masks.all(axis=0))[:_MOST_CATEGORIES]
        frame = frame.assign(**{f"action {place} is allowed": masks[:, place] for place in varying})
    return frame


class Scale(NamedTuple):
    """What standardises some columns."""

    mean: FloatArray
    spread: FloatArray

    @classmethod
    def of(cls, values: FloatArray) -> "Scale":
        spread = values.std(axis=0)
        return cls(values.mean(axis=0), np.where(spread > 1e-12, spread, 1))

    def __call__(self, values: FloatArray) -> FloatArray:
        return np.asarray((values - self.mean) / self.spread)


class _Numbers:
    """Text becomes indicators. A missing number becomes the mean, beside an indicator of that."""

    def __init__(self, data: Batch) -> None:
        from pandas.api.types import is_numeric_dtype

        self._labels: dict[Any, list[Any]] = {}
        self._means: dict[Any, float] = {}
        self._has_gaps: set[Any] = set()
        for name, column in labelled(data).items():
            if not is_numeric_dtype(column):
                self._labels[name] = sorted(column.value_counts().index[:_MOST_CATEGORIES])
                continue
            self._means[name] = column.mean()
            if column.isna().any():
                self._has_gaps.add(name)

    def of(self, data: Batch) -> "DataFrame":
        import pandas as pd

        columns: dict[str, Any] = {}
        for name, column in labelled(data).items():
            if name in self._labels:
                columns |= {f"{name}={label}": column == label for label in self._labels[name]}
                continue
            columns[str(name)] = column.astype(np.float64).fillna(self._means[name]).fillna(0)
            if name in self._has_gaps:
                columns[f"{name} is missing"] = column.isna()
        return pd.DataFrame(columns, dtype=np.float64)


_numbers = cached(_Numbers)


@cached
def _numbers_like(data: Batch, numbers: _Numbers) -> "DataFrame":
    return numbers.of(data)


def numeric(data: Batch) -> "DataFrame":
    return _numbers_like(data, _numbers(data))


def encoder_for(frame: "DataFrame") -> Any:
    """Return `numeric`'s recipe as a transformer, which a policy can save and apply to new rows."""
    from pandas.api.types import is_numeric_dtype
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder

    numbers = [place for place, kind in enumerate(frame.dtypes) if is_numeric_dtype(kind)]
    text = [place for place, kind in enumerate(frame.dtypes) if not is_numeric_dtype(kind)]
    imputer = SimpleImputer(add_indicator=True, keep_empty_features=True)
    one_hot = OneHotEncoder(
        handle_unknown="ignore", max_categories=_MOST_CATEGORIES, sparse_output=False
    )
    return ColumnTransformer([("numbers", imputer, numbers), ("labels", one_hot, text)])


class Encoding:
    """How one sample's observations became inputs, so that other rows can get the same columns."""

    def __init__(self, data: Batch) -> None:
        self._numbers = _numbers(data)
        #: For each column of likely labels: those that occur, and the class of each.
        self._codes: dict[Any, tuple[Array, IntArray]] = {}
        most_codes = _MOST_CATEGORIES if data.discrete else _MOST_CODES
        for name, column in labelled(data).select_dtypes("integer").items():
            codes, code = np.unique(column, return_inverse=True)
            if len(codes) > 2 and (data.discrete or len(codes) <= most_codes):
                classes = np.zeros(len(codes), dtype=np.int64)
                classes[code] = common(code, most_codes)
                self._codes[name] = codes, classes
        self.has_steps = data.summary.longest > 1
        self._steps = np.arange(min(data.summary.longest, _MOST_STEPS + 1))
        self._scale = Scale.of(self._unscaled(data))

    def numeric(self, data: Batch) -> "DataFrame":
        return _numbers_like(data, self._numbers)

    def inputs_for(self, model: Any, data: Batch) -> "DataFrame":
        return labelled(data) if reads_labels(model) else self.numeric(data)

    def context(self, data: Batch) -> FloatArray:
        return self._scale(self._unscaled(data))

    def _unscaled(self, data: Batch) -> FloatArray:
        columns = [self.numeric(data).to_numpy()]
        for name, (codes, classes) in self._codes.items():
            place = np.searchsorted(codes[:-1], labelled(data)[name].to_numpy())
            columns.append(classes[place][:, None] == np.unique(classes))
        if self.has_steps:
            step = data.log.step[:, None]
            columns += [step, np.minimum(step, _MOST_STEPS) == self._steps]
        return np.hstack(columns)


encoding = cached(Encoding)


@cached
def context(data: Batch) -> FloatArray:
    """Return the default models' standardised inputs: `numeric`, the step, and likely labels."""
    return encoding(data).context(data)


def action_columns(data: Batch) -> FloatArray:
    """Return the logged actions as numbers: a dose as it is, and the commonest labels' indicators."""
    log = data.log
    if not spaces.is_finite(log.info.action_space):
        return log.action.astype(np.float64)
    slots = log.action.reshape(log.steps, -1).astype(np.int64).T
    return np.hstack([indicators(common(slot, _MOST_CODES)) for slot in slots])


def indicators(classes: IntArray) -> FloatArray:
    return np.asarray(classes[:, None] == np.unique(classes), dtype=np.float64)


def radial_features(
    points: FloatArray, centres: FloatArray, out: FloatArray | None = None
) -> FloatArray:
    """Return each standardised point's nearness to each centre, as radial basis functions."""
    steepness = 1 / (2 * _BANDWIDTH * points.shape[1])
    # One product gives all three terms of -|p - c|² = 2 p·c - |p|² - |c|².
    left = np.column_stack([points, vecdot(points, points), np.ones(len(points))])
    right = np.column_stack([2 * centres, -np.ones(len(centres)), -vecdot(centres, centres)])
    exponents: FloatArray = np.matmul(left, steepness * right.T, out=out)
    return np.exp(exponents, out=exponents)


def inputs_for(model: Any, data: Batch) -> "DataFrame":
    return labelled(data) if reads_labels(model) else numeric(data)


def reads_labels(model: Any) -> bool:
    """A pipeline that begins by encoding columns gets the labels themselves."""
    from sklearn.compose import ColumnTransformer
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

    encoders = (ColumnTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder)
    return isinstance(model, Pipeline) and isinstance(model[0], encoders)


def standardised(values: FloatArray, like: FloatArray | None = None) -> FloatArray:
    return Scale.of(values if like is None else like)(values)


def fit_copy(
    model: Any, inputs: Any, outputs: Any, seed: int, weight: FloatArray | None = None
) -> Any:
    """Fit a copy of the model, seeded wherever the user left it unseeded."""
    from sklearn.base import clone

    weighting = {} if weight is None else {_weight_keyword(model): weight}
    try:
        copy = clone(model)
        unset = [name for name, value in copy.get_params().items() if value is None]
        seeds = {name: seed for name in unset if name.endswith("random_state")}
        return copy.set_params(**seeds).fit(inputs, outputs, **weighting)
    except (TypeError, ValueError) as error:
        raise OpegymError(f"Cannot fit {model!r} on the log: {error}") from error


def _weight_keyword(model: Any) -> str:
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import has_fit_parameter

    if isinstance(model, Pipeline):
        name, last = model.steps[-1]
        return f"{name}__{_weight_keyword(last)}"
    if not has_fit_parameter(model, "sample_weight"):
        raise NotApplicableError(
            f"{model!r} takes no sample_weight, so it cannot honour the log's weight=. Give "
            "another model, or leave the default."
        )
    return "sample_weight"

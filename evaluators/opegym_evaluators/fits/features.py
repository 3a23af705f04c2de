"""Observations as the inputs of a scikit-learn model."""

from typing import TYPE_CHECKING, Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.columns import as_frame
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.sample import Sample, cached, common

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_CATEGORIES = 50
_MOST_CODES, _MOST_STEPS = 12, 12  # So few whole numbers may well be labels.
_BANDWIDTH = 0.35


@cached
def labelled(sample: Sample) -> "DataFrame":
    space = sample.info.observation_space
    if space.width > limits.FEATURES:
        instead = "Use 'wpdis' with recorded propensities."
        raise limits.too_many("features", space.width, limits.FEATURES, instead)
    frame: DataFrame = as_frame(space, sample.log.observation)
    if (masks := sample.masks) is not None:
        varying = np.flatnonzero(masks.any(axis=0) & ~masks.all(axis=0))[:_MOST_CATEGORIES]
        frame = frame.assign(**{f"action {place} is allowed": masks[:, place] for place in varying})
    return frame


@cached
def numeric(sample: Sample) -> "DataFrame":
    """Text becomes indicators. A missing number becomes the mean, beside an indicator of that."""
    import pandas as pd

    columns: dict[str, Any] = {}
    for name, column in labelled(sample).items():
        if pd.api.types.is_numeric_dtype(column):
            columns[str(name)] = column.astype(np.float64).fillna(column.mean()).fillna(0)
            if column.isna().any():
                columns[f"{name} is missing"] = column.isna()
        else:
            labels = sorted(column.value_counts().index[:_MOST_CATEGORIES])
            columns |= {f"{name}={label}": column == label for label in labels}
    return pd.DataFrame(columns, dtype=np.float64)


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


@cached
def context(sample: Sample) -> FloatArray:
    """Return the default models' standardised inputs: `numeric`, the step, and likely labels."""
    columns = [numeric(sample).to_numpy()]
    most_codes = _MOST_CATEGORIES if sample.discrete else _MOST_CODES
    for _, column in labelled(sample).select_dtypes("integer").items():
        codes, code = np.unique(column, return_inverse=True)
        if len(codes) > 2 and (sample.discrete or len(codes) <= most_codes):
            columns.append(indicators(common(code, most_codes)))
    if sample.census.longest > 1:
        step = sample.log.step
        columns += [step[:, None], indicators(np.minimum(step, _MOST_STEPS))]
    return standardised(np.hstack(columns))


def action_columns(sample: Sample) -> FloatArray:
    """Return the logged actions as numbers: a dose as it is, and the commonest labels' indicators."""
    log = sample.log
    if not spaces.is_finite(log.info.action_space):
        return log.action.astype(np.float64)
    slots = log.action.reshape(log.steps, -1).astype(np.int64).T
    return np.hstack([indicators(common(slot, _MOST_CODES)) for slot in slots])


def indicators(classes: IntArray) -> FloatArray:
    return np.asarray(classes[:, None] == np.unique(classes), dtype=np.float64)


def bumps(points: FloatArray, centres: FloatArray) -> FloatArray:
    """Return each standardised point's nearness to each centre, as radial basis functions."""
    distances = (points**2).sum(axis=1)[:, None] - 2 * points @ centres.T + (centres**2).sum(axis=1)
    return np.asarray(np.exp(-distances / (2 * _BANDWIDTH * points.shape[1])))


def inputs_for(model: Any, sample: Sample) -> "DataFrame":
    return labelled(sample) if reads_labels(model) else numeric(sample)


def reads_labels(model: Any) -> bool:
    """A pipeline that begins by encoding columns gets the labels themselves."""
    from sklearn.compose import ColumnTransformer
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

    encoders = (ColumnTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder)
    return isinstance(model, Pipeline) and isinstance(model[0], encoders)


def standardised(values: FloatArray, like: FloatArray | None = None) -> FloatArray:
    like = values if like is None else like
    spread = like.std(axis=0)
    return np.asarray((values - like.mean(axis=0)) / np.where(spread > 1e-12, spread, 1))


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

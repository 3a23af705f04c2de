"""Observations as the inputs of a scikit-learn model."""

from typing import TYPE_CHECKING, Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray
from opegym_core.data.columns import as_frame
from opegym_core.errors import OpegymError
from opegym_evaluators.sample import Sample, cached

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_CATEGORIES = 50
_MOST_FEATURES = 2000


@cached
def labelled(sample: Sample) -> "DataFrame":
    space = sample.info.observation_space
    if space.width > _MOST_FEATURES:
        instead = "Use 'wpdis' with recorded propensities."
        raise limits.too_many("features", space.width, _MOST_FEATURES, instead)
    frame: DataFrame = as_frame(space, sample.log.observation)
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
            common = sorted(column.value_counts().index[:_MOST_CATEGORIES])
            columns |= {f"{name}={label}": column == label for label in common}
    return pd.DataFrame(columns, dtype=np.float64)


def inputs_for(model: Any, sample: Sample) -> "DataFrame":
    """A pipeline that begins by encoding columns gets the labels themselves."""
    from sklearn.compose import ColumnTransformer
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

    encoders = (ColumnTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder)
    encodes = isinstance(model, Pipeline) and isinstance(model[0], encoders)
    return labelled(sample) if encodes else numeric(sample)


def standardised(values: FloatArray, like: FloatArray | None = None) -> FloatArray:
    like = values if like is None else like
    spread = like.std(axis=0)
    return np.asarray((values - like.mean(axis=0)) / np.where(spread > 1e-12, spread, 1))


def fit_copy(model: Any, inputs: Any, outputs: Any, seed: int) -> Any:
    """Fit a copy of the model, seeded wherever the user left it unseeded."""
    from sklearn.base import clone

    try:
        copy = clone(model)
        unset = [name for name, value in copy.get_params().items() if value is None]
        seeds = {name: seed for name in unset if name.endswith("random_state")}
        return copy.set_params(**seeds).fit(inputs, outputs)
    except (TypeError, ValueError) as error:
        raise OpegymError(f"Cannot fit {model!r} on the log: {error}") from error

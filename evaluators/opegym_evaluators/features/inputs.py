"""Observations as a model's inputs."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

from opegym_core import limits
from opegym_core.arrays import FloatArray
from opegym_core.data.columns import as_frame
from opegym_core.errors import OpegymError
from opegym_evaluators.evidence import Evidence

_MOST_CATEGORIES = 50
_MOST_FEATURES = 2000


def labelled(evidence: Evidence) -> pd.DataFrame:
    log = evidence.log
    if log.info.observation_space.width > _MOST_FEATURES:
        raise limits.too_many(
            "features",
            log.info.observation_space.width,
            _MOST_FEATURES,
            "Use 'wpdis' with recorded propensities.",
        )
    frame: pd.DataFrame = evidence.once(
        "labelled", lambda: as_frame(log.info.observation_space, log.observation)
    )
    return frame


def numeric(evidence: Evidence) -> pd.DataFrame:
    """Text becomes indicators. A missing number becomes the mean, beside an indicator of that."""

    def build() -> pd.DataFrame:
        columns: dict[str, Any] = {}
        for name, column in labelled(evidence).items():
            if pd.api.types.is_numeric_dtype(column):
                columns[str(name)] = column.astype(np.float64).fillna(column.mean()).fillna(0)
                if column.isna().any():
                    columns[f"{name} is missing"] = column.isna()
            else:
                common = sorted(column.value_counts().index[:_MOST_CATEGORIES])
                columns |= {f"{name}={label}": column == label for label in common}
        return pd.DataFrame(columns, dtype=np.float64)

    return evidence.once("numeric", build)


def inputs_for(model: Any, evidence: Evidence) -> pd.DataFrame:
    """A pipeline that begins by encoding columns gets the labels themselves."""
    encoders = (ColumnTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder)
    return (
        labelled(evidence)
        if isinstance(model, Pipeline) and isinstance(model[0], encoders)
        else numeric(evidence)
    )


def standardised(values: FloatArray, like: FloatArray | None = None) -> FloatArray:
    like = values if like is None else like
    spread = like.std(axis=0)
    return np.asarray((values - like.mean(axis=0)) / np.where(spread > 1e-12, spread, 1))


def fitted(model: Any, inputs: Any, outputs: Any, seed: int) -> Any:
    """Fit a copy, seeded wherever the user left it unseeded."""
    try:
        copy = clone(model)
        unseeded = [
            name
            for name, value in copy.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        return copy.set_params(**dict.fromkeys(unseeded, seed)).fit(inputs, outputs)
    except (TypeError, ValueError) as error:
        raise OpegymError(f"Cannot fit {model!r} on the log: {error}") from error

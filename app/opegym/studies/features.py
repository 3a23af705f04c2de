"""The doubly robust estimate with features, when either of its two models is wrong."""

from typing import Any

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from opegym import api, plots
from opegym.studies.problems import feature_log
from opegym.studies.runner import Case, Study
from opegym.studies.scoring import Row, accuracy, scored


def _with_square(model: Any) -> Any:
    return make_pipeline(FunctionTransformer(lambda x: np.column_stack([x, x["x0"] ** 2])), model)


def replicate(case: Case, rng: np.random.Generator) -> list[Row]:
    log, truth = feature_log(rng, case["rows"])
    propensity, outcome = LogisticRegression(C=1e4), LinearRegression()
    models: dict[str, dict[str, Any]] = {
        "default": {},
        "wrong outcome": {"propensity_model": _with_square(propensity), "q_model": outcome},
        "wrong propensity": {"propensity_model": propensity, "q_model": _with_square(outcome)},
        "both wrong": {"propensity_model": propensity, "q_model": outcome},
    }
    found = {name: api.evaluate(log, "treat", method="dr", **x) for name, x in models.items()}
    return [{"models": name, "method": "dr", **scored(x, truth)} for name, x in found.items()]


STUDY = Study(
    [{"rows": 2000}],
    300,
    replicate,
    lambda table: accuracy(table, ["models", "method"]),
    lambda summary: plots.dots(summary, "models", ["bias", "coverage"], "method"),
)

"""Fitted scikit-learn models as text, in the format of skops, which builds only types that we trust.

scikit-learn does not promise that a model from one version works in another. So a model is saved
with probes: made-up rows and its ratings of them.
"""

import base64
import contextlib
import warnings
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.errors import NotApplicableError, OpegymError, listing
from opegym_core.policies.learned.schema import Schema

# Inner parts of scikit-learn's own models, which skops leaves to its caller to trust.
_PARTS = {
    "_loss.link": "IdentityLink Interval LogitLink LogLink MultinomialLogit",
    "_loss.loss": "AbsoluteError HalfBinomialLoss HalfMultinomialLoss HalfSquaredError "
    "HalfTweedieLossIdentity HuberLoss PinballLoss",
    "calibration": "_CalibratedClassifier _SigmoidCalibration",
    "compose._column_transformer": "_RemainderColsList make_column_selector",
    "ensemble._hist_gradient_boosting.binning": "_BinMapper",
    "ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "gaussian_process._gpc": "_BinaryGaussianProcessClassifierLaplace",
    "gaussian_process.kernels": "ConstantKernel DotProduct Matern Product RBF Sum WhiteKernel",
    "metrics._dist_metrics": "EuclideanDistance64 ManhattanDistance64",
    "neighbors._ball_tree": "BallTree",
    "neighbors._kd_tree": "KDTree",
    "neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "tree._tree": "Tree",
    "utils._bunch": "Bunch",
}
_TRUSTED = [
    "numpy.dtype",
    *(f"sklearn.{module}.{name}" for module, names in _PARTS.items() for name in names.split()),
]
Rate = Callable[[Array], FloatArray]
# The schema does not know a column's scale, so the numbers span many.
_NUMBERS = (0.0, 0.013, 0.37, 0.81, 2.3, 7.9, 31.0, 67.0, 430.0, 52_000.0, -0.59, -17.0)
_TOLERANCE = 1e-5


def to_text(models: Any) -> str:
    """Return the models as text, or refuse now what could not be loaded later."""
    from skops import io
    from skops.io.exceptions import UnsupportedTypeException

    instead = "Build the model from scikit-learn's own parts, or use the policy without saving it."
    try:
        data = io.dumps(models, compression=zipfile.ZIP_DEFLATED)
    except (TypeError, UnsupportedTypeException) as error:
        raise OpegymError(f"The policy's model cannot be saved: {error}. {instead}") from error
    _require_trusted(data, instead)
    return base64.b64encode(data).decode()


def from_text(text: str) -> Any:
    from skops import io

    data = base64.b64decode(text, validate=True)
    try:
        _require_trusted(data, "Learn the policy again.")
        return io.loads(data, trusted=_TRUSTED)
    except zipfile.BadZipFile as error:
        raise ValueError(f"its model is unreadable: {error}") from error


def _require_trusted(data: bytes, instead: str) -> None:
    from skops import io

    if others := [name for name in io.get_untrusted_types(data=data) if name not in _TRUSTED]:
        raise OpegymError(
            f"The policy's model holds {listing(others)}. A policy's file holds only known parts "
            f"of scikit-learn and NumPy, since others could run any code. {instead}"
        )


def probes_of(schema: Schema, rate: Rate) -> dict[str, Any]:
    """Return those of the made-up rows that the model takes, with their ratings."""
    import sklearn

    rows, ratings = [], []
    for probe, number in enumerate(_NUMBERS):
        row = [
            number if labels is None else (probe + column * (probe // 2)) % len(labels)
            for column, (_, labels) in enumerate(schema.columns)
        ]
        with contextlib.suppress(OpegymError):
            if np.isfinite(rated := _rated(rate, row)).all():
                rows.append(row)
                ratings.append(rated.tolist())
    return {"scikit_learn": sklearn.__version__, "rows": rows, "ratings": ratings}


def require_same_ratings(probes: Mapping[str, Any], rate: Rate, scale: float) -> None:
    """Refuse a model that rates the probes otherwise. Ratings differ by about `scale`."""
    import sklearn

    if not probes["rows"] and probes["scikit_learn"] != sklearn.__version__:
        raise changed(probes, "cannot be checked")
    for row, saved in zip(probes["rows"], probes["ratings"], strict=True):
        try:
            rated = _rated(rate, row)
        except (OpegymError, AttributeError, LookupError) as error:
            raise changed(probes, f"no longer runs ({error})") from error
        if not np.allclose(rated, saved, rtol=_TOLERANCE, atol=_TOLERANCE * scale):
            raise changed(probes, "no longer gives the ratings that it gave when it was saved")


def changed(probes: Mapping[str, Any], problem: str) -> NotApplicableError:
    import sklearn

    return NotApplicableError(
        f"Its model {problem}. It was saved with scikit-learn {probes['scikit_learn']}, and this "
        f"is {sklearn.__version__}. Load it with the libraries that saved it, or learn it again."
    )


def _rated(rate: Rate, row: list[float]) -> FloatArray:
    with warnings.catch_warnings(action="ignore"):  # The row may lie far outside the log.
        return np.asarray(rate(np.array([row], dtype=np.float64))[0])

"""Fitted scikit-learn models as text, in the format of skops, which builds only types that we trust."""

import base64
import zipfile
from typing import Any

from opegym_core.errors import OpegymError, listing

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


def to_text(models: Any) -> str:
    """Refuse now what could not be loaded later."""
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

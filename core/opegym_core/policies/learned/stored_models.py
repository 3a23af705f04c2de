"""Fitted scikit-learn models as text, in the format of skops, which builds only trusted types.

scikit-learn does not promise that a model from one version works in another. So a model is saved
with probes: made-up rows and its ratings of them.
"""

import base64
import contextlib
import warnings
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.errors import NotApplicableError, OpegymError, listing
from opegym_core.policies.learned.model import Fitted, Gaps, ModelPolicy
from opegym_core.policies.learned.schema import Features

# Parts in plain Python, which skops leaves to its caller to trust. Trees of any kind are not among
# them: their compiled code follows a file's indices without checking them.
_PARTS = {
    "calibration": "_CalibratedClassifier _SigmoidCalibration",
    "compose._column_transformer": "_RemainderColsList make_column_selector",
    "gaussian_process._gpc": "_BinaryGaussianProcessClassifierLaplace",
    "gaussian_process.kernels": "ConstantKernel DotProduct Matern Product RBF Sum WhiteKernel",
    "neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "utils._bunch": "Bunch",
}
_HARMLESS = {f"sklearn.{module}.{name}" for module, x in _PARTS.items() for name in x.split()}
# The schema does not know a column's scale, so the numbers span many.
_NUMBERS = (0.0, 0.013, 0.37, 0.81, 2.3, 7.9, 31.0, 67.0, 430.0, 52_000.0, -0.59, -17.0)
_TOLERANCE = 1e-5


def saved(policy: ModelPolicy) -> dict[str, Any]:
    """Return the policy's models as text, with probes. Refuse now what may not load later."""
    from skops import io

    instead = "Build the model from scikit-learn's own parts, or use the policy without saving it."
    models, encoder, guard = policy.fitted
    try:
        data = io.dumps([models, encoder, guard and list(guard)], compression=zipfile.ZIP_DEFLATED)
    except TypeError as error:
        raise OpegymError(f"The policy's model cannot be saved: {error}. {instead}") from error
    parts = io.get_untrusted_types(data=data)
    if others := [name for name in parts if not name.startswith(("sklearn.", "numpy."))]:
        raise OpegymError(f"The policy's model holds {listing(others)}. {instead}")
    return {"skops": base64.b64encode(data).decode(), "probes": _probes(policy)}


def loaded(contents: Mapping[str, Any], trust: bool) -> Fitted:
    """Return the models that `saved` gave. Without `trust`, no doubtful part is even imported."""
    from skops import io

    try:
        data = base64.b64decode(contents["skops"], validate=True)
        parts = io.get_untrusted_types(data=data)
        doubtful = sorted(set(parts) - _HARMLESS - {"numpy.dtype"})
        if trust or not doubtful:
            models, encoder, guard = io.loads(data, trusted=parts)
            # Formats 1 and 2 hold the guard as a tree and what it avoids.
            return Fitted(models, encoder, guard and (Gaps.of if len(guard) == 2 else Gaps)(*guard))
    except (
        ImportError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        zipfile.error,
    ) as error:
        raise _changed(contents["probes"], f"cannot be loaded ({error})") from error
    raise NotApplicableError(
        f"Its model holds {listing(doubtful)}, by which a crafted file could run code or crash "
        "Python. If you trust the file, give trust=True (--trust on the command line)."
    )


def _probes(policy: ModelPolicy) -> dict[str, Any]:
    """Return those of the made-up rows that the model takes, with their ratings."""
    rows, ratings = [], []
    for probe, number in enumerate(_NUMBERS):
        row = [
            number if labels is None else (probe + column * (probe // 2)) % len(labels)
            for column, (_, labels, _) in enumerate(policy.schema.columns)
        ]
        with contextlib.suppress(OpegymError):
            if np.isfinite(rated := _rated(policy, row)).all():
                rows.append(row)
                ratings.append(rated.tolist())
    return {"scikit_learn": version("scikit-learn"), "rows": rows, "ratings": ratings}


def require_same_ratings(policy: ModelPolicy, probes: Mapping[str, Any]) -> None:
    """Refuse a model that rates the probes otherwise than when it was saved."""
    if not probes["rows"] and probes["scikit_learn"] != version("scikit-learn"):
        raise _changed(probes, "cannot be checked")
    try:
        ratings = [_rated(policy, row) for row in probes["rows"]]
    except (OpegymError, AttributeError, LookupError) as error:
        raise _changed(probes, f"no longer runs ({error})") from error
    if not np.allclose(ratings, probes["ratings"], _TOLERANCE, _TOLERANCE * policy.penalty):
        raise _changed(probes, "no longer gives the ratings that it gave when it was saved")


def _changed(probes: Mapping[str, Any], problem: str) -> NotApplicableError:
    return NotApplicableError(
        f"Its model {problem}. It was saved with scikit-learn {probes['scikit_learn']}, and this is "
        f"{version('scikit-learn')}. Load it with the libraries that saved it, or learn it again."
    )


def _rated(policy: ModelPolicy, row: list[float]) -> FloatArray:
    frame = Features(policy.schema, np.array([row], dtype=np.float64)).to_frame()
    with warnings.catch_warnings(action="ignore"):  # The row may lie far outside the log.
        return np.asarray(policy.ratings(frame)[0])

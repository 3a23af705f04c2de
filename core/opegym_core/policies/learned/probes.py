"""Made-up rows that are saved with a model's ratings, to show that it still rates alike.

scikit-learn does not promise that a model from one version works in another.
"""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.policies.learned.schema import Schema

Rate = Callable[[Array], FloatArray]
# The schema does not know a column's scale, so the numbers span many.
_NUMBERS = (0.0, 0.013, 0.37, 0.81, 2.3, 7.9, 31.0, 67.0, 430.0, 52_000.0, -0.59, -17.0)
_TOLERANCE = 1e-5


def probes_of(schema: Schema, rate: Rate) -> dict[str, Any]:
    """Return those of the made-up rows that the model takes, with their ratings."""
    import sklearn

    rows, ratings = [], []
    for probe, number in enumerate(_NUMBERS):
        row = [
            number if labels is None else (probe + place * (probe // 2)) % len(labels)
            for place, (_, labels) in enumerate(schema.columns)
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

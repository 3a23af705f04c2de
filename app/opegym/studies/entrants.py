"""Running any kind of estimator on a log, so that no result or crash of its own stops a study."""

import math
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from opegym import api
from opegym.studies.scoring import Row, scored
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError, unknown
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.evaluation import AUTO, evaluate
from opegym_evaluators.results import Estimate, Interval

Entrant = str | Estimator | Callable[[Log, Any], Any]
REFUSED = Estimate(math.nan, Interval(-math.inf, math.inf), "refused", "unidentified", 0.95)
_FAILED = Estimate(math.nan, REFUSED.interval, "failed", "unidentified", 0.95)


def check_entrant(given: object) -> None:
    if isinstance(given, str) and given not in (AUTO, *METHODS):
        raise unknown("method", given, [AUTO, *METHODS])
    if isinstance(given, type) or not (isinstance(given, str | Estimator) or callable(given)):
        raise OpegymError(
            "An estimator must be a method's name, an instance of Estimator or a function of "
            f"(log, policy); found {given!r}."
        )


def attempts(
    entrant: Entrant, log: Log, targets: Mapping[str, object], truths: Mapping[str, float]
) -> list[Row]:
    """Return a scored row for each target. `message` says why it was refused, or how it failed."""
    estimands = cache(lambda: api.estimands(log, targets, {}))  # The targets share their fits.
    rows = []
    for name, target in targets.items():
        start, message = time.perf_counter(), ""
        try:
            if isinstance(entrant, str | Estimator):
                found = evaluate(estimands()[name], entrant).estimate
            else:
                found = _as_estimate(entrant(log, api.target_policy(log, target)))
        except OpegymError as refusal:
            found, message = REFUSED, str(refusal)
        except (Exception, SystemExit) as crash:
            found, message = _FAILED, f"{type(crash).__name__}: {crash}"
        costs = {"seconds": time.perf_counter() - start, "message": message}
        rows.append({"target": name} | scored(found, truths[name]) | costs)
    return rows


def _as_estimate(found: Any) -> Estimate:
    """Return a function's result. It has no checks, so any finite number passes as supported."""
    if found is None or isinstance(found, Estimate):
        return found or REFUSED
    numbers = np.hstack(found if isinstance(found, tuple | list) else [found]).astype(float)
    if numbers.shape not in ((1,), (3,)) or (np.diff(numbers[1:]) < 0).any():
        raise TypeError(
            f"Expected value, (value, (low, high)) with low first, an Estimate or None; found {found!r}."
        )
    value, low, high = [*numbers.tolist(), math.nan, math.nan][:3]
    estimate = Estimate(value, Interval(low, high), "function", "supported", 0.95)
    return estimate if math.isfinite(value) else REFUSED

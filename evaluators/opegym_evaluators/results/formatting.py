"""Results as short text and as plain data."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opegym_evaluators.results.interval import Interval


def short(value: float) -> str:
    """Return a number with about three significant digits, and no needless exponent."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def plain(value: Any) -> Any:
    """Return results as dicts, lists, text and finite numbers."""
    if isinstance(value, Interval):
        return plain(value._asdict())
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

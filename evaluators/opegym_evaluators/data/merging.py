"""Adding up what a function found in each batch of a log."""

from typing import Any

import numpy as np


def merged(a: Any, b: Any) -> Any:
    """Return a + b: tuples item by item, lists end to end, and arrays padded with zeros."""
    if isinstance(a, tuple):
        return getattr(type(a), "_make", tuple)(map(merged, a, b))
    if isinstance(a, np.ndarray) and a.ndim and len(a) != len(b):
        short, total = (a, b.copy()) if len(a) < len(b) else (b, a.copy())
        total[: len(short)] += short
        return total
    return None if a is None else a + b


def share(logs: Any, log_total: Any) -> Any:
    """Return exp(logs − log_total). It is about to be deleted."""
    return np.exp(logs - np.where(np.isfinite(log_total), log_total, 0))

"""What the compiled loops share. Each reads its inputs once and builds nothing of their size."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.compiling import lazily

compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = lazily(
    nogil=True, error_model="numpy"
)


def read_only(array: Array | None, dtype: type = np.float64) -> Array:
    """Return an array in the one form that the loops are compiled for. None becomes empty."""
    view: Array = np.ascontiguousarray(() if array is None else array, dtype=dtype).view()
    view.flags.writeable = False
    return view


def unsigned(array: Array | None) -> Array:
    """Unsigned indices save a test for negative ones at each use."""
    return read_only(array, np.int64).view(np.uint64)

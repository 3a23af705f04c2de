"""Whether a function that works on one observation is really a rule that compares rows.

A NumPy number has a mean, so `df["x"] > df["x"].mean()` runs on one observation and is never true.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data.columns import as_frame
from opegym_core.data.log import Log
from opegym_core.data.spaces import Product
from opegym_core.policies.densities import is_frozen

_ROWS_COMPARED = 256
# Distributions are slow to freeze, and their parameters show a difference on almost any row.
_DISTRIBUTIONS_COMPARED = 4


def answers_if_comparing(function: Callable[[Any], Any], log: Log) -> Array | None:
    """Return its answers for single observations, if in a frame they depend on the other rows."""
    space = log.info.observation_space
    has_columns = isinstance(space, Product) and space.form == "dict"
    # The mean of a vector means something, so a function of one is taken at its word.
    if not has_columns and (space.width > 1 or log.info.environment is not None):
        return None
    rows = np.unique(np.linspace(0, log.steps - 1, _ROWS_COMPARED).astype(np.int64))
    observation = log.observation[rows]
    frame = as_frame(space, observation, log.info.observation_name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _compared(function, frame, space.unstack(space.decode(observation)))
    except Exception:  # Most functions of one observation fail on a frame, in any way.
        return None


def _compared(function: Callable[[Any], Any], frame: Any, values: list[Any]) -> Array | None:
    first, second = function(frame.copy()), function(frame.copy())
    together, again = _by_row(first, len(frame)), _by_row(second, len(frame))
    if together is None or again is None or not same(together, again).all():
        return None  # A random function differs from itself too.
    if is_frozen(first):
        together, values = together[:_DISTRIBUTIONS_COMPARED], values[:_DISTRIBUTIONS_COMPARED]
    alone = np.array([_flat(function(value)) for value in values])
    if alone.shape != together.shape or (agree := same(alone, together).all(axis=1)).all():
        return None
    # Python and pandas also differ on a single row, as in True + True.
    row = int(agree.argmin())
    if same(_flat(function(frame.iloc[[row]])), together[row]).all():
        return None
    return alone


def _parts(result: Any) -> list[Array]:
    if is_frozen(result):
        return [np.asarray(part) for part in (*result.args, *result.kwds.values())]
    if isinstance(result, Mapping | tuple):
        parts = result.values() if isinstance(result, Mapping) else result
        return [np.asarray(part) for part in parts]
    return [np.asarray(result)]


def _flat(result: Any) -> Array:
    return np.concatenate([part.ravel() for part in _parts(result)])


def _by_row(result: Any, rows: int) -> Array | None:
    """Return a rule's result by (row, entry), or None if no part of it has a value for each row."""
    parts = _parts(result)
    if not any(part.shape[:1] == (rows,) for part in parts):
        return None
    return np.hstack(
        [
            part.reshape(rows, -1)
            if part.shape[:1] == (rows,)
            else np.tile(part.ravel(), (rows, 1))
            for part in parts
        ]
    )


def same(a: Array, b: Array) -> Array:
    """Return which entries are equal as numbers, or else as text."""
    try:
        return np.asarray(np.isclose(a.astype(np.float64), b.astype(np.float64), equal_nan=True))
    except (TypeError, ValueError):
        return np.asarray(a.astype(str) == b.astype(str))

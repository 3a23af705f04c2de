"""Array types, the few operations that every layer needs, and loops that Numba compiles."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from opegym_core.errors import OpegymError, whole_number

Array = NDArray[Any]
FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]

# Float32 rows from a network miss 1 by about 1e-7 for each action.
SUM_TOLERANCE = 1e-5
Function = TypeVar("Function", bound=Callable[..., Any])

#: A loop runs uncompiled for this many rows in a process, which takes about as long as loading Numba.
_UNCOMPILED_ROWS = 100_000


def row_keys(rows: Array) -> Array:
    """Return one sortable value for each row of a matrix. Only equal rows of one type share one."""
    if rows.shape[1] == 1:
        return rows[:, 0]
    rows = np.ascontiguousarray(rows + 0 if rows.dtype.kind == "f" else rows)  # -0.0 becomes 0.0.
    return rows.view(f"S{rows.itemsize * rows.shape[1]}")[:, 0]


def numbers(what: str, values: object) -> FloatArray:
    """Return a copy of `values` as finite floats, or raise."""
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise OpegymError(f"{what} must be numbers in rows of one length: {error}") from error
    if not np.isfinite(array).all():
        raise OpegymError(f"{what} must be finite; found {array[~np.isfinite(array)][0]}.")
    return array


def distributions(what: str, values: object) -> FloatArray:
    """Return `values` as probabilities whose last axis sums to 1, or raise."""
    array = numbers(what, values)
    if array.ndim == 0 or array.size == 0:
        raise OpegymError(f"{what} must be rows of probabilities; found {values!r}.")
    if array.min() < 0:
        raise OpegymError(f"{what} must be probabilities; found {array.min():g}.")
    sums = array.sum(axis=-1, keepdims=True)
    wrong = np.abs(sums - 1) > SUM_TOLERANCE
    if wrong.any():
        row = tuple(np.argwhere(wrong)[0][:-1].tolist())
        where = f"row {list(row)}" if sums.size > 1 else "it"
        raise OpegymError(f"{what} must sum to 1 in each row; {where} sums to {sums[row][0]:.6g}.")
    array /= sums
    return array


def is_distribution(values: Any) -> bool:
    """Return whether the values are numbers that could be one row of probabilities."""
    row = np.asarray(values)
    if row.dtype.kind not in "biuf" or row.ndim != 1 or not len(row):
        return False
    return bool(row.min() >= 0 and abs(row.sum() - 1) <= SUM_TOLERANCE)


def outside(values: Array, low: float, high: float) -> BoolArray:
    """Return which values leave a range by more than rounding to single precision can explain."""
    slack = float(np.finfo(np.float32).eps)
    return np.asarray((values < low - slack * abs(low)) | (values > high + slack * abs(high)))


def ratio(top: Array | float, bottom: Array | float) -> FloatArray:
    """Return top / bottom, and 0 where bottom is 0."""
    result = np.zeros(np.broadcast_shapes(np.shape(top), np.shape(bottom)))
    np.divide(top, bottom, out=result, where=np.not_equal(bottom, 0))
    return result


def matvec(matrices: Array, vectors: Array) -> FloatArray:
    """Return each matrix times its vector, as `np.matvec` does from NumPy 2.2."""
    return np.asarray((matrices @ vectors[..., None])[..., 0])


def totals(groups: Array, values: Array, size: int) -> FloatArray:
    """Return the sum of `values` in each of `size` groups."""
    return np.asarray(np.bincount(groups, values, size), dtype=np.float64)


def renumber(keys: Array) -> tuple[IntArray, IntArray]:
    """Return the distinct non-negative keys in order, and each key's index among them."""
    if len(keys) and keys.max() < 4 * len(keys) + 1024:
        present = np.bincount(keys) > 0  # Counting is several times as fast as sorting.
        return np.flatnonzero(present), (np.cumsum(present) - 1)[keys]
    distinct, index = np.unique(keys, return_inverse=True)
    return distinct, index


def generator(seed: int | np.random.Generator | None) -> np.random.Generator:
    """Return the generator for a user's seed."""
    if seed is None or isinstance(seed, np.random.Generator):
        return np.random.default_rng(seed)
    return np.random.default_rng(whole_number("seed", seed, 0))


class Categorical:
    """Draws from any rows of a table of probabilities, by binary search on all draws at once."""

    def __init__(self, probabilities: FloatArray) -> None:
        rows = probabilities.reshape(-1, probabilities.shape[-1])
        self._width = 1 << (rows.shape[1] - 1).bit_length()
        edges = np.ones((len(rows), self._width))
        np.cumsum(rows, axis=1, out=edges[:, : rows.shape[1]])
        # Dividing by the total puts the last possible outcome's edge at exactly 1.
        edges[:, : rows.shape[1]] /= edges[:, rows.shape[1] - 1, None].copy()
        # A level holds the middle edge of each row, then of each half row, and so on.
        halves = (self._width >> depth for depth in range(1, self._width.bit_length()))
        self._levels = [edges[:, half - 1 :: 2 * half].ravel() for half in halves]

    def draw(self, rows: IntArray, rng: np.random.Generator) -> IntArray:
        """Return one outcome for each of the given rows."""
        uniform, node = rng.random(len(rows)), rows
        for level in self._levels:
            above = uniform >= level.take(node)
            node = node + node
            node += above
        return node & (self._width - 1)


def draw_each(probabilities: FloatArray, rng: np.random.Generator) -> IntArray:
    """Return one outcome from each row."""
    edges = np.cumsum(probabilities, axis=1)
    passed = rng.random((len(edges), 1)) >= edges / edges[:, -1:]
    return np.asarray(passed.sum(axis=1), dtype=np.int64)


def lazily(**options: Any) -> Callable[[Function], Function]:
    """Return `numba.njit` with these options, which loads Numba only when the loop is called."""

    def decorate(function: Function) -> Function:
        return cast(Function, _LazyLoop(function, options))

    return decorate


def for_rows(loop: Function, rows: int) -> Function:
    """Return a lazy loop's plain Python function, or the compiled one once it is worth loading.

    Loading Numba takes longer than all the work on a small log, and compiling several times that.
    Both give the same digits, as long as the loop uses plain arithmetic and no `fastmath`.
    """
    lazy = cast(_LazyLoop, loop)
    lazy.rows += rows
    return loop if lazy.rows >= _UNCOMPILED_ROWS else cast(Function, lazy.function)


def read_only(array: NDArray[Any], dtype: type = np.float64) -> NDArray[Any]:
    """Return an array in one form, so that a loop is compiled once for all that it may be given."""
    view: NDArray[Any] = np.ascontiguousarray(array, dtype=dtype).view()
    view.flags.writeable = False
    return view


class _LazyLoop:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self.function, self._options = function, options
        self.rows = 0

    @functools.cached_property
    def _compiled(self) -> Any:
        import numba

        try:
            return numba.njit(cache=True, **self._options)(self.function)
        except RuntimeError:
            # Neither the install nor the home folder is writable, so each process compiles anew.
            # A shared temporary folder would let other users plant code in the cache.
            return numba.njit(**self._options)(self.function)

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """Numba asks for this when one compiled loop calls another."""
        return self._compiled._numba_type_

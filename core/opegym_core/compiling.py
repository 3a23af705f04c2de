"""Compiled loops, and the rule by which small inputs do without them.

Loading Numba takes longer than all the work on a small log, and compiling takes several times that.
So a loop that small logs reach is compiled `lazily`, and `for_rows` runs its source as it stands
until the process has given it enough work to repay that.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

#: A loop runs uncompiled for this many rows in a process, which takes about as long as loading Numba.
_UNCOMPILED_ROWS = 100_000
_LOADING = threading.Lock()


def compiled_with(**options: Any) -> Callable[[Function], Function]:
    """Return `numba.njit` with these options, caching on disk wherever that is possible."""
    import numba

    def decorate(function: Function) -> Function:
        try:
            loop = numba.njit(cache=True, **options)(function)
        except RuntimeError:
            # Neither the install nor the home folder is writable, so each process compiles anew.
            # A shared temporary folder would let other users plant code in the cache.
            loop = numba.njit(**options)(function)
        return cast(Function, loop)

    return decorate


def lazily(**options: Any) -> Callable[[Function], Function]:
    """Return a decorator like `compiled_with`, which loads Numba only when the loop is called."""

    def decorate(function: Function) -> Function:
        return cast(Function, _LazyLoop(function, options))

    return decorate


def for_rows(loop: Function, rows: int) -> Function:
    """Return a lazy loop's plain Python function, or the compiled one once it is worth loading.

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
        self._loop: Any = None
        self.rows = 0

    def _loaded(self) -> Any:
        with _LOADING:
            if self._loop is None:
                self._loop = compiled_with(**self._options)(self.function)
        return self._loop

    def __call__(self, *arguments: Any) -> Any:
        return (self._loop or self._loaded())(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """Numba asks for this when one compiled loop calls another."""
        return self._loaded()._numba_type_

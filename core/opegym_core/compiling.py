"""The one decorator for compiled loops. Importing this file loads Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled_with(**options: Any) -> Callable[[Function], Function]:
    """Return `numba.njit` with these options, caching on disk wherever that is possible."""

    def decorate(function: Function) -> Function:
        try:
            loop = numba.njit(cache=True, **options)(function)
        except RuntimeError:
            # Neither the install nor the home folder is writable, so each process compiles anew.
            # A shared temporary folder would let other users plant code in the cache.
            loop = numba.njit(**options)(function)
        return cast(Function, loop)

    return decorate

"""Working a thing out once for each log or question."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def cached(compute: Function) -> Function:
    """Keep each result in the `cache` of the first argument, so that both are freed together."""

    @functools.wraps(compute)
    def look_up(owner: Any, *arguments: Any) -> Any:
        # Results can be pickled only if the key is what its name stands for in its module.
        key = (compute if isinstance(compute, type) else look_up, *arguments)
        if key not in owner.cache:
            owner.cache[key] = compute(owner, *arguments)
        return owner.cache[key]

    return cast(Function, look_up)


def cached_on_population(test: Function) -> Function:
    """Like `cached`, for a test that counts rows: it sees the sample's `thinned` episodes."""

    @functools.wraps(test)
    def on_thinned(sample: Any, *arguments: Any) -> Any:
        return test(sample.thinned, *arguments)

    return cached(cast(Function, on_thinned))


def share_result(compute: Callable[[Any], Any], source: Any, owner: Any) -> None:
    """Make a `cached` function of one argument answer for `owner` as it does for `source`."""
    owner.cache[compute,] = compute(source)

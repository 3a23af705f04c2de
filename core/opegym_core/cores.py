"""Sharing the independent pieces of one computation among threads."""

import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from operator import length_hint
from typing import Any, TypeVar

import numpy as np

from opegym_core.progress import progress_bar

Piece = TypeVar("Piece")
T = TypeVar("T")
_WORTH_A_THREAD = 0.005  # Seconds. Shorter pieces would mostly wait for the interpreter's lock.
_ALL_CORES = threading.Lock()


def on_cores(
    work: Callable[[Piece], T], pieces: Iterable[Piece], description: str, total: int | None = None
) -> list[T]:
    """Return `work` of each piece, in order, and show progress.

    It uses as many threads as NumPy's linear algebra may, and meanwhile gives that only one, so
    results do not depend on their number. `work` must not call a user's policy or model, which need
    not be safe in threads. `pieces` is read in order by the calling thread, so it may draw from a
    generator. A call within a call runs in its own thread alone.
    """
    results = []
    with ExitStack() as stack:
        advance = stack.enter_context(
            progress_bar(description, total or length_hint(pieces) or None)
        )
        threads = 1
        if _ALL_CORES.acquire(blocking=False):
            stack.callback(_ALL_CORES.release)
            threads = _allowed_threads()
            stack.enter_context(_linear_algebra().limit(limits=1))
        for result in stack.enter_context(closing(_results(work, iter(pieces), threads))):
            results.append(result)
            advance()
    return results


@functools.cache
def _linear_algebra() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _allowed_threads() -> int:
    """Follow OMP_NUM_THREADS and `threadpool_limits`, by which users and workers limit a process."""
    return min((library["num_threads"] for library in _linear_algebra().info()), default=1)


def _results(
    work: Callable[[Piece], T], pieces: Iterator[Piece], threads: int
) -> Generator[T, None, None]:
    """The first piece runs alone. It fills the caches that all share, and shows how long one takes."""
    start = time.perf_counter()
    yield from map(work, itertools.islice(pieces, 1))
    if threads == 1 or time.perf_counter() - start < _WORTH_A_THREAD:
        yield from map(work, pieces)
        return
    on_errors = np.geterr()

    def as_the_caller_would(piece: Piece) -> T:
        with np.errstate(**on_errors):
            return work(piece)

    with ThreadPoolExecutor(threads) as pool:
        running = deque[Future[T]]()
        for piece in pieces:
            running.append(pool.submit(as_the_caller_would, piece))
            if len(running) > threads:
                yield running.popleft().result()
        for future in running:
            yield future.result()

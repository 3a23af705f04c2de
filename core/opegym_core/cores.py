"""Sharing the independent tasks of one computation among threads."""

import functools
import itertools
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from operator import length_hint
from typing import Any, TypeVar

from opegym_core.progress import progress

Task = TypeVar("Task")
T = TypeVar("T")
_WORTH_A_THREAD = 0.005  # Seconds. Shorter tasks would mostly wait for the interpreter's lock.
_ALL_CORES, _FINDING_A_LOCK = threading.Lock(), threading.Lock()
_FREE_THREADS = ContextVar("free_threads", default=1)
_LOCKS = weakref.WeakValueDictionary[Hashable, Any]()


def on_cores(
    work: Callable[[Task], T], tasks: Iterable[Task], description: str, total: int | None = None
) -> list[T]:
    """Return `work` of each task, in order, and show progress.

    It uses as many threads as NumPy's linear algebra may, and meanwhile gives that only one, so
    results do not depend on their number. `work` must not call a user's policy or model, which need
    not be safe in threads. `tasks` is read in order by the calling thread, so it may draw from a
    generator. A call within a task gets threads only while that task runs alone.
    """
    total = total or length_hint(tasks) or None
    if not _ALL_CORES.acquire(blocking=False):
        return list(progress(_results(work, iter(tasks), total), description, total))
    try:
        context = copy_context()
        context.run(_FREE_THREADS.set, _allowed_threads())
        with _linear_algebra().limit(limits=1):
            results = progress(_results(work, iter(tasks), total), description, total)
            return context.run(lambda: list(results))
    finally:
        _ALL_CORES.release()


def in_turn(work: Callable[[Task], T], tasks: Iterable[Task], description: str) -> list[T]:
    """Return the same from the calling thread alone, for work that calls a user's code."""
    return [work(task) for task in progress(tasks, description)]


def lock_for(key: Hashable) -> Any:
    """Return the lock that all threads get for this key, so that only one computes what they share."""
    with _FINDING_A_LOCK:
        return _LOCKS.setdefault(key, threading.RLock())


@functools.cache
def _linear_algebra() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _allowed_threads() -> int:
    """Return the threads that OMP_NUM_THREADS and `threadpool_limits` leave to this process."""
    if libraries := _linear_algebra().info():
        return min(int(library["num_threads"]) for library in libraries)
    import joblib  # threadpoolctl does not see Accelerate, which NumPy uses on macOS.

    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return (int(asked) if asked.isdecimal() else 0) or int(joblib.cpu_count())


def _results(work: Callable[[Task], T], tasks: Iterator[Task], total: int | None) -> Iterator[T]:
    """Yield the results. The first task runs alone: it fills shared caches, and is timed."""
    threads, start = _FREE_THREADS.get(), time.perf_counter()
    yield from map(work, itertools.islice(tasks, 1))
    # Of two tasks only one is left, which needs no thread.
    if threads == 1 or total == 2 or time.perf_counter() - start < _WORTH_A_THREAD:
        yield from map(work, tasks)
        return
    # joblib polls for results, which costs a short computation more than its threads gain.
    with ThreadPoolExecutor(threads, initializer=_without_openmp) as pool:
        running = deque[Future[T]]()
        for task in tasks:
            context = copy_context()  # It holds `np.errstate`.
            context.run(_FREE_THREADS.set, 1)
            running.append(pool.submit(context.run, work, task))
            if len(running) > threads:
                yield running.popleft().result()
        yield from map(Future.result, running)


def _without_openmp() -> None:
    """Keep this thread's boosted trees from starting a thread for each core of their own."""
    if "sklearn.ensemble" in sys.modules:
        from threadpoolctl import threadpool_limits

        threadpool_limits(1, "openmp")

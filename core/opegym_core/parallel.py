"""Running jobs on local cores or on a Dask cluster. Results come in the jobs' order."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from opegym_core.errors import OpegymError

T = TypeVar("T")
_RESTARTS = 3
_WORKERS_A_CORE = 4  # More would only take memory.
_JOBS_A_THREAD = 8  # Keeps a cluster busy without gathering all results at once.


def ordered_map(
    work: Callable[..., T],
    jobs: Sequence[tuple[Any, ...]],
    scheduler: str | None,
    workers: int | None,
    threads: bool = False,
) -> Iterator[T]:
    """Yield `work(*job)` for each job. Jobs that a killed worker held are run again."""
    if scheduler is not None:
        yield from _on_cluster(work, jobs, scheduler)
        return
    import joblib
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    done, workers = 0, workers and min(workers, _WORKERS_A_CORE * joblib.cpu_count())
    for restarts_left in range(_RESTARTS, -1, -1):
        pool = joblib.Parallel(
            workers or -1, return_as="generator", prefer="threads" if threads else None
        )
        try:
            for result in pool(joblib.delayed(work)(*job) for job in jobs[done:]):
                done += 1
                yield result
            return
        except TerminatedWorkerError:
            if not restarts_left:
                raise OpegymError(
                    "Workers keep being killed, perhaps for memory. Use fewer workers."
                ) from None


def _on_cluster(
    work: Callable[..., T], jobs: Sequence[tuple[Any, ...]], scheduler: str
) -> Iterator[T]:
    try:
        from distributed import Client
    except ImportError as error:
        raise OpegymError(
            "A scheduler needs Dask: install opegym with its 'dask' extra."
        ) from error
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise OpegymError(f"Cannot reach a Dask scheduler at {scheduler!r}: {error}") from error
    with client:
        ahead = _JOBS_A_THREAD * max(sum(client.nthreads().values()), 1)
        futures: list[Any] = []
        for job in jobs:
            # A partial keeps Dask from reading the arguments as parts of a task graph.
            futures.append(client.submit(functools.partial(work, *job), pure=False))
            if len(futures) >= ahead:
                yield futures.pop(0).result()
        for future in futures:
            yield future.result()

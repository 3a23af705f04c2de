"""A progress bar for work that turns out to be slow, on standard error."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")
_QUIET_SECONDS = 2.0
_ONE_BAR = threading.Lock()


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and count each on a bar once the loop has dealt with it.

    The bar shows only in a terminal or a notebook, and only once the work has taken a while. Of
    nested loops, the outermost with more than one item has it.
    """
    total = total or length_hint(items) or None
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if total == 1 or not is_watched or not _ONE_BAR.acquire(blocking=False):
        yield from items
        return
    done, finished = 0, threading.Event()
    # A thread draws it, so that it also appears while the first item is still at work.
    bar = threading.Thread(
        target=_draw, args=(description, total, lambda: done, finished), daemon=True
    )
    bar.start()
    try:
        for item in items:
            yield item
            done += 1
    finally:
        finished.set()
        bar.join()
        _ONE_BAR.release()


def _draw(
    description: str, total: int | None, done: Callable[[], int], finished: threading.Event
) -> None:
    if finished.wait(_QUIET_SECONDS):
        return
    from rich.console import Console  # Rich is slow to import.
    from rich.progress import Progress

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return
    bar = Progress(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    task = bar.add_task(description, total=total, completed=done())
    with bar:
        while not finished.wait(0.2):
            bar.update(task, completed=done(), refresh=True)

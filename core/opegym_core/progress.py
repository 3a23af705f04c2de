"""A progress bar for work that turns out to be slow, on standard error."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")
_QUIET_SECONDS = 2.0
_ONE_BAR = threading.Lock()


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and count each on a `progress_bar` once the loop has dealt with it."""
    with progress_bar(description, total or length_hint(items) or None) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Give a function to call after each piece of work.

    The bar shows only in a terminal or a notebook, and only once the work has taken a while. Of
    nested loops, the outermost with more than one piece has it.
    """
    if total == 1 or not _is_watched() or not _ONE_BAR.acquire(blocking=False):
        yield lambda: None
        return
    with ExitStack() as stack:
        stack.callback(_ONE_BAR.release)
        bar = _Bar(description, total)
        bar.start()
        stack.callback(bar.finish)
        yield bar.advance


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class _Bar(threading.Thread):
    """A thread draws it, so that it also appears while the first piece is still at work."""

    def __init__(self, description: str, total: int | None) -> None:
        super().__init__(daemon=True)
        self._description, self._total, self._done = description, total, 0
        self._finished = threading.Event()

    def advance(self) -> None:
        self._done += 1

    def finish(self) -> None:
        self._finished.set()
        self.join()

    def run(self) -> None:
        if self._finished.wait(_QUIET_SECONDS):
            return
        from rich.console import Console  # Rich is slow to import.
        from rich.progress import Progress

        console = Console(stderr=True)
        if not (console.is_terminal or console.is_jupyter):
            return
        bar = Progress(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
        task = bar.add_task(self._description, total=self._total, completed=self._done)
        with bar:
            while not self._finished.wait(0.2):
                bar.update(task, completed=self._done, refresh=True)

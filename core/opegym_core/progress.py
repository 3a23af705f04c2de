"""Progress bars for slow work."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Show a progress bar on standard error, if that is a terminal or a notebook."""
    from rich.console import Console  # Rich is slow to import.
    from rich.progress import track

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return items
    return track(items, description, total, console=console, transient=True)

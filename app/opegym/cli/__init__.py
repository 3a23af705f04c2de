"""The command line. Results go to standard output, and bad input exits with status 2."""

import atexit
import contextlib
import gc
import sys
import warnings
from collections.abc import Iterator

from opegym.cli.output import printable
from opegym_core.errors import OpegymError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {printable(str(message))}", file=sys.stderr)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Imports make many objects that last, and searching them for garbage is much of a short run."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Spares one more search as the process ends.
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def main() -> None:
    try:
        with _collecting_seldom():
            # Imported first, since leaving the block below undoes the filters that libraries set.
            from opegym.cli.commands import app

            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                app(prog_name="opegym")
    except OpegymError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)

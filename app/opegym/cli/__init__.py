"""The command line. Results go to standard output, and bad input exits with status 2."""

import atexit
import functools
import gc
import sys
import warnings
from collections.abc import Callable

from opegym.cli.output import printable
from opegym_core.errors import OpegymError


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {printable(str(message))}", file=sys.stderr)


@functools.cache
def _commands() -> Callable[..., object]:
    """Import the commands without searching for garbage, which would be much of a short run.

    A command itself needs the collector, since a few cycles can hold a whole log's arrays.
    """
    atexit.register(gc.freeze)  # Spares one more search as the process ends.
    gc.disable()
    try:
        from opegym.cli.commands import app
    finally:
        gc.freeze()
        gc.enable()
    return app


def main() -> None:
    try:
        # Imported first, since leaving the block below undoes the filters that libraries set.
        app = _commands()
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="opegym")
    except OpegymError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)

"""The command line. Results go to standard output, and bad input exits with status 2."""

import atexit
import functools
import gc
import importlib.metadata
import io
import sys
import warnings
from typing import Annotated

import typer

from opegym.cli.output import printable
from opegym_core.errors import OpegymError

#: Each is the function of its name in the module of its name.
_COMMANDS = {
    "demo": "See naive evaluation fail on a confounded log, and ours work.",
    "collect": "Run a policy in an environment and save the log.",
    "inspect": "Show how a log was understood, and what its checks find.",
    "evaluate": "Estimate a policy's value from a log.",
    "compare": "Rank policies and the logger, and say which is safe to deploy.",
    "improve": "Learn a policy from a log, and estimate what it gains on the logger.",
    "oful": "Learn a linear bandit online, helped by a confounded log.",
    "benchmark": "Score estimators on the frozen problems, whose answers are known.",
    "study": "Run a seeded experiment, and write a tidy table and a plot.",
}


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {printable(str(message))}", file=sys.stderr)


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("opegym"))
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """What a policy is worth before you run it."""


@functools.cache
def _program(chosen: str | None) -> typer.Typer:
    """Return the program, in which only the chosen command is imported. The others are just listed."""
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    # Searching for garbage among imports, and again at the end, would be much of a short run.
    atexit.register(gc.freeze)
    gc.disable()
    try:
        for name, summary in _COMMANDS.items():
            module = importlib.import_module(f"opegym.cli.{name}") if name == chosen else None
            app.command(name, help=summary)(getattr(module, name, lambda: None))
    finally:
        gc.freeze()
        gc.enable()  # A command needs the collector, since a few cycles can hold a whole log.
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has a code page, which may lack some of a user's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Imported first, since leaving the block below undoes the filters that libraries set.
        app = _program(next((word for word in sys.argv[1:] if word in _COMMANDS), None))
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="opegym")
    except OpegymError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)

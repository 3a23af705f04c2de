"""The commands, gathered into one program."""

import importlib.metadata
from typing import Annotated

import typer

from opegym.cli import collect, compare, demo, evaluate, improve, inspect, oful, study

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    demo.demo,
    collect.collect,
    inspect.inspect,
    evaluate.evaluate,
    compare.compare,
    improve.improve,
    oful.oful,
    study.study,
):
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("opegym"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """What a policy is worth before you run it."""

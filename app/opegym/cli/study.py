"""`opegym study`."""

from typing import Annotated

import typer

from opegym import studies
from opegym.cli import flags
from opegym.cli.output import progress, say, say_frame

_NAMES = "; ".join(f"{name} ({about})" for name, about in studies.STUDIES.items())


def study(
    name: Annotated[str, typer.Argument(help=f"One of: {_NAMES}.")],
    output: Annotated[
        str, typer.Option("--output", "--out", "-o", help="The folder for tables and plot.")
    ] = ".",
    replications: Annotated[
        int | None, typer.Option(help="Per case. Each study has a default.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same table.")] = 0,
    workers: Annotated[
        int | None, typer.Option(help="Processes. By default, one for each core.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Run only matching cases.")
    ] = None,
) -> None:
    """Run a seeded experiment, and write a tidy table and a plot."""
    from opegym.studies.runner import run

    chosen = studies.find(name)
    result = run(chosen, replications, seed, workers, flags.keywords(only), progress)
    say_frame(chosen.headline(result.summary))
    say("\nSaved " + ", ".join(map(str, result.save(output, name))))

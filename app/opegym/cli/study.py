"""`opegym study`."""

import pkgutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from opegym import studies
from opegym.cli import flags
from opegym.cli.output import say, say_frame
from opegym.cli.paths import check_outputs
from opegym_core.errors import OpegymError
from opegym_core.progress import progress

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
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run on.")
    ] = None,
    estimator: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="For trust: your own estimator.")
    ] = None,
) -> None:
    """Run a seeded experiment, and write a tidy table and a plot."""
    from opegym.studies.runner import run

    chosen = studies.find(name, None if estimator is None else _imported(estimator))
    check_outputs(Path(output, name + end) for end in (".csv", "-summary.csv", ".png"))
    result = run(chosen, replications, seed, workers, flags.keywords(only), progress, scheduler)
    say_frame(chosen.headline(result.summary))
    say("\nSaved " + ", ".join(map(str, result.save(output, name))))


def _imported(name: str) -> Any:
    sys.path.insert(0, "")  # A user's module is usually in the working folder.
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise OpegymError(f"Cannot import the estimator {name!r}: {error}") from error

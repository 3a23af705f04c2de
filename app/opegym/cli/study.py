"""`opegym study`."""

from pathlib import Path
from typing import Annotated

import typer

from opegym.cli import flags, inputs
from opegym.cli.output import say, say_table
from opegym.cli.paths import check_outputs
from opegym.studies import STUDIES, runner
from opegym_evaluators.results import short

_NAMES = "; ".join(f"{name} ({about})" for name, (_, about) in STUDIES.items())
Output = Annotated[str, typer.Option("--output", "--out", "-o", help="The folder to write to.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same table.")]
Workers = Annotated[int | None, typer.Option(help="Processes. By default, one for each core.")]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run on.")
]


def study(
    name: Annotated[str, typer.Argument(help=f"One of: {_NAMES}.")],
    output: Output = ".",
    replications: Annotated[
        int | None, typer.Option(help="Per case. Each study has a default.")
    ] = None,
    seed: Seed = 0,
    workers: Workers = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Run only matching cases.")
    ] = None,
    scheduler: Scheduler = None,
    estimator: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="For trust: your Estimator or function."),
    ] = None,
) -> None:
    chosen = runner.find(name, None if estimator is None else inputs.imported_estimator(estimator))
    check_outputs(Path(output, name + end) for end in runner.ENDINGS)
    result = runner.run(chosen, replications, seed, workers, flags.keywords(only), scheduler)
    headline = chosen.headline(result.summary).astype(object)
    cells = headline.where(headline.notna(), "").map(
        lambda x: short(x) if isinstance(x, float) else str(x)
    )
    say_table(list(cells.columns.str.replace("_", " ")), cells.to_numpy().tolist())
    say("\nSaved " + ", ".join(map(str, result.save(output, name))))

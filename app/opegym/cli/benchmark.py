"""`opegym benchmark`."""

from pathlib import Path
from typing import Annotated

import typer

from opegym.cli import inputs, study
from opegym.cli.output import say, say_table
from opegym.cli.paths import check_outputs
from opegym.studies import benchmarking, runner, suite


def benchmark(
    estimators: Annotated[
        list[str] | None, typer.Argument(help="Methods, or MODULE:NAME. The default is auto.")
    ] = None,
    problem: Annotated[list[str] | None, typer.Option(help="A track or problem to run.")] = None,
    output: study.Output = ".",
    replications: Annotated[int, typer.Option(help="Logs of each problem.")] = 10,
    seed: study.Seed = 0,
    workers: study.Workers = None,
    scheduler: study.Scheduler = None,
    resume: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Keeps finished work for the next run.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="Only list the problems.")] = False,
    export: Annotated[bool, typer.Option("--export", help="Only save them as Parquet.")] = False,
) -> None:
    chosen = list(suite.benchmark_problems(problem or None).values())
    if listing or export:
        for each in chosen if export else ():
            each.save(Path(output, each.name), seed)
        rows = [(x.track, x.name, f"{x.episodes:,}", ", ".join(x.policies)) for x in chosen]
        say_table(["track", f"problem (version {suite.VERSION})", "episodes", "targets"], rows)
        return
    entrants = {x: inputs.imported_estimator(x) if ":" in x else x for x in estimators or ["auto"]}
    check_outputs(Path(output, "benchmark" + end) for end in runner.ENDINGS)
    result = benchmarking.benchmark(
        entrants,
        chosen,
        replications=replications,
        seed=seed,
        workers=workers,
        scheduler=scheduler,
        resume=resume,
    )
    say(f"{result}\n\nSaved " + ", ".join(map(str, result.save(output, "benchmark"))))

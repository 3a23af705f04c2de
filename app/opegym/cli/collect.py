"""`opegym collect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from opegym.cli import flags, inputs
from opegym.cli.output import say
from opegym.cli.paths import check_outputs
from opegym_agents import collecting
from opegym_agents.learners.tabular import LEARNERS
from opegym_core.errors import OpegymError
from opegym_core.files import storage
from opegym_envs import describe


@flags.with_flags(model=flags.MODEL)
def collect(
    model: dict[str, Any],
    environment: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id.")],
    output: Annotated[
        str, typer.Option("--output", "--out", "-o", help="The Parquet file to write.")
    ],
    policy: Annotated[
        str,
        typer.Option(
            "--policy", "--agent", help=f"{flags.POLICY_HELP} Or a learner: {', '.join(LEARNERS)}."
        ),
    ] = "uniform",
    episodes: Annotated[int, typer.Option(help="How many episodes to run.")] = 1000,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same log.")] = None,
    oracle: Annotated[
        bool, typer.Option("--oracle", help="Also log what the agent saw in secret.")
    ] = False,
    propensities: Annotated[
        bool | None, typer.Option(help="Log the true propensities, or leave them out.")
    ] = None,
    settings: flags.Settings = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing file.")
    ] = False,
) -> None:
    check_outputs([output], inputs=[inputs.policy_file(policy), model.get("normalize")])
    if Path(output).expanduser().resolve().exists() and not overwrite:
        raise OpegymError(
            f"{output} already exists. Choose another name, or pass --overwrite to replace a file."
        )
    storage.check_name(output)
    with inputs.make_env(environment, flags.keywords(settings)) as env:
        agent = inputs.open_policy(policy, describe.log_info(env), **model)
        log = collecting.collect(
            env, agent, episodes, seed=seed, oracle=oracle, propensities=propensities
        )
    log.save(output)
    say(
        f"Saved {len(log):,} episodes ({log.steps:,} steps) to {output}. "
        f"Mean return {log.returns().mean():.6g}."
    )

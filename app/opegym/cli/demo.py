"""`opegym demo`."""

from typing import Annotated

import gymnasium as gym
import typer

from opegym import api
from opegym.cli.output import progress, say, say_table
from opegym_agents.collecting import collect

_POLICIES = ("always-fix", "fix-if-hot", "uniform", "never-fix")


def demo(
    episodes: Annotated[int, typer.Option(help="How many episodes the expert logs.")] = 10_000,
    seed: Annotated[int, typer.Option(help="The same seed gives the same log.")] = 0,
) -> None:
    """See standard evaluation go wrong on a confounded log."""
    env = gym.make("Maintenance-POMDP-v0")
    log = collect(env, "expert", episodes, seed=seed)
    rows = []
    for name in progress(_POLICIES, "Evaluating"):
        naive, ours = api.evaluate(log, name, method="pdis"), api.evaluate(log, name)
        rows.append((name, f"{api.true_value(env, name):.2f}", f"{naive.value:.2f}", ours.verdict))
    say(
        f"An expert maintained a machine for {episodes:,} episodes. The expert could see whether it"
    )
    say("was broken; the log shows only whether it ran hot. What are other policies worth?\n")
    say_table(("policy", "truth", "naive estimate", "verdict"), rows)

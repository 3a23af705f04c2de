"""`opegym demo`."""

from typing import Annotated

import gymnasium as gym
import typer

from opegym import api
from opegym.cli.output import say, say_table
from opegym.cli.paths import check_outputs
from opegym_agents.collecting import collect
from opegym_core.progress import progress
from opegym_evaluators.results.estimate import Estimate

_POLICIES = ("always-fix", "fix-if-hot", "uniform", "never-fix")


def demo(
    episodes: Annotated[int, typer.Option(help="How many episodes the expert logs.")] = 10_000,
    seed: Annotated[int, typer.Option(help="The same seed gives the same log.")] = 0,
    plot: Annotated[
        str | None, typer.Option("--plot", "--save", metavar="FILE", help="Save the picture.")
    ] = None,
) -> None:
    """See naive evaluation fail on a confounded log, and ours work."""
    from opegym_evaluators import evaluation

    if plot is not None:
        from opegym import plots

        plots.picture_format(plot)
        check_outputs([plot])
    env = gym.make("Maintenance-POMDP-v0")
    log = collect(env, "expert", episodes, seed=seed)
    say(
        f"An expert maintained a machine for {episodes:,} episodes. The expert could see whether it"
    )
    say("was broken; the log shows only whether it ran hot. What are other policies worth?\n")
    estimands = api.estimands(log, {name: name for name in _POLICIES}, {})
    rows = [
        (
            name,
            api.true_value(env, name),
            evaluation.evaluate(estimand, "pdis").estimate.value,
            evaluation.evaluate(estimand, "auto").estimate,
        )
        for name, estimand in progress(estimands.items(), "Fitting", len(estimands))
    ]
    say_table(
        ("policy", "truth", "naive", "opegym", "95% interval", "verdict", "method"),
        (
            (
                name,
                f"{truth:.2f}",
                f"{naive:.2f}",
                f"{e.value:.2f}",
                "[{:.2f}, {:.2f}]".format(*e.interval),
                e.verdict,
                e.method,
            )
            for name, truth, naive, e in rows
        ),
    )
    favourite = max(rows, key=lambda row: row[2])
    say(
        f"\nNaive importance sampling ranks {favourite[0]} first, at {favourite[2]:.1f}. "
        f"It is worth {favourite[1]:.1f}."
    )
    if plot is not None:
        _draw(rows, plot)
        say(f"Saved {plot}")


def _draw(rows: list[tuple[str, float, float, Estimate]], path: str) -> None:
    from opegym import plots

    figure, (axes,) = plots.panels(1, 7.5, 3.2)
    for place, (_, truth, naive, ours) in enumerate(rows):
        axes.plot([truth] * 2, [place - 0.35, place + 0.35], color="black", label="truth")
        axes.plot(naive, place - 0.12, "X", ms=9, color=plots.RED, label="naive estimate")
        axes.plot(ours.interval, [place + 0.12] * 2, color=plots.BLUE, lw=2)
        axes.plot(
            ours.value, place + 0.12, "o", ms=5, color=plots.BLUE, label="opegym, with 95% interval"
        )
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.set(
        xlabel="value (higher is better)",
        title="Four policies, valued from an expert's confounded log",
    )
    plots.legend(figure)
    plots.save(figure, path)

"""`opegym demo`."""

from collections.abc import Sequence
from typing import Annotated

import gymnasium as gym
import typer

import opegym
from opegym import api
from opegym.cli.output import say, say_table
from opegym.cli.paths import check_outputs, check_picture
from opegym_core.progress import progress
from opegym_evaluators.evaluation import evaluate

_POLICIES = ("always-fix", "fix-if-hot", "uniform", "never-fix")
_HEADINGS = ("policy", "truth", "naive", "opegym", "95% interval", "verdict", "method")


def demo(
    episodes: Annotated[int, typer.Option(help="How many episodes the expert logs.")] = 10_000,
    seed: Annotated[int, typer.Option(help="The same seed gives the same log.")] = 0,
    plot: Annotated[
        str | None, typer.Option("--plot", "--save", metavar="FILE", help="Save the picture.")
    ] = None,
) -> None:
    check_picture(plot)
    check_outputs([plot])
    env = gym.make("Maintenance-POMDP-v0")
    log = opegym.collect(env, "expert", episodes, seed=seed)
    say(
        f"An expert maintained a machine for {episodes:,} episodes. The expert could see whether it\n"
        "was broken; the log shows only whether it ran hot. What are other policies worth?\n"
    )
    rows, table = [], []
    estimands = api.estimands(log, {name: name for name in _POLICIES}, {})
    for name, estimand in progress(estimands.items(), "Fitting", len(estimands)):
        truth, naive = opegym.true_value(env, name), evaluate(estimand, "pdis").estimate.value
        ours = evaluate(estimand, "auto").estimate
        rows.append((name, truth, naive, ours))
        values = (f"{value:.2f}" for value in (truth, naive, ours.value))
        interval = "[{:.2f}, {:.2f}]".format(*ours.interval)
        table.append((name, *values, interval, ours.verdict, ours.method))
    say_table(_HEADINGS, table)
    name, truth, naive, _ = max(rows, key=lambda row: row[2])
    say(f"\nNaive importance sampling ranks {name} first, at {naive:.1f}. It is worth {truth:.1f}.")
    if plot is not None:
        _draw(rows, plot)
        say(f"Saved {plot}")


def _draw(rows: Sequence[tuple[str, float, float, opegym.Estimate]], path: str) -> None:
    from opegym import plots  # Loads Matplotlib.

    figure, (axes,) = plots.panels(1, 7.5, 3.2)
    for y, (_, truth, naive, ours) in enumerate(rows):
        axes.plot([truth] * 2, [y - 0.35, y + 0.35], color="black", label="truth")
        axes.plot(naive, y - 0.12, "X", ms=9, color=plots.RED, label="naive estimate")
        axes.plot(ours.interval, [y + 0.12] * 2, color=plots.BLUE, lw=2)
        label = "opegym, with 95% interval"
        axes.plot(ours.value, y + 0.12, "o", ms=5, color=plots.BLUE, label=label)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("value (higher is better)")
    axes.set_title("Four policies, valued from an expert's confounded log")
    plots.legend(figure)
    plots.save(figure, path)

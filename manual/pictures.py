"""The pictures of the page on the ideas. Each is saved in the current folder."""

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

import opegym
from opegym.plots import BLUE, GREY, RED, legend, panels

ENVIRONMENT, TARGET = "Maintenance-POMDP-v0", "fix-if-hot"
COLOURS = {"supported": BLUE, "doubtful": RED, "unidentified": GREY}


def draw_ideas() -> None:
    draw_reversal()
    draw_more_data()
    draw_verdicts()


def draw_reversal() -> None:
    """A treatment that helps everyone by 1, and that goes mostly to severe cases."""
    rng = np.random.default_rng(0)
    severe = rng.random(4000) < 0.4
    treated = rng.random(4000) < np.where(severe, 0.85, 0.15)
    visits = pd.DataFrame({"treated": treated, "outcome": rng.normal(6 - 4 * severe + treated)})
    groups = {"All patients": visits, "Mild cases": visits[~severe], "Severe cases": visits[severe]}
    figure, grid = panels(3, 2.7, 2.8, sharey=True)
    for axes, (title, group) in zip(grid, groups.items(), strict=True):
        outcomes = group.groupby("treated").outcome
        untreated_count, treated_count = outcomes.size()
        labels = [f"untreated\n({untreated_count:,})", f"treated\n({treated_count:,})"]
        axes.bar_label(axes.bar(labels, outcomes.mean(), color=[GREY, BLUE]), fmt="%.1f")
        axes.set(title=title, ylim=(0, 8))
    grid[0].set_ylabel("mean outcome")
    figure.savefig("reversal.png")


def draw_more_data() -> None:
    env = gym.make(ENVIRONMENT)
    sizes = [300, 1000, 3000, 10_000]
    log = opegym.collect(env, "expert", sizes[-1], seed=0)
    figure, (axes,) = panels(1, 8, 3.2)
    axes.axhline(opegym.true_value(env, TARGET), color="black", lw=1, label="truth")
    for method, label, style in [
        ("model", "ignoring the hidden state", {"color": RED, "fmt": "X"}),
        ("latent", "allowing for it", {"color": BLUE, "fmt": "o"}),
    ]:
        estimates = [opegym.evaluate(log[:size], TARGET, method=method) for size in sizes]
        values = np.array([estimate.value for estimate in estimates])
        ends = np.array([estimate.interval for estimate in estimates]).T
        axes.errorbar(sizes, values, abs(ends - values), label=label, **style)
    axes.set(xscale="log", xlabel="episodes in the log", ylabel="value, with 95% interval")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    legend(figure)
    figure.savefig("more-data.png")


def draw_verdicts() -> None:
    env = gym.make(ENVIRONMENT)
    log = opegym.collect(env, "expert", 1000, seed=0)
    figure, (axes,) = panels(1, 8, 2.4)
    axes.axvline(opegym.true_value(env, TARGET), color="black", lw=1, label="truth")
    for method in ("bounds", "model", "latent"):
        _draw_estimate(axes, opegym.evaluate(log, TARGET, method=method))
    axes.set(xlabel="value, with 95% interval", ylim=(-0.5, 2.5))
    axes.legend(frameon=False, loc="upper left")
    figure.savefig("verdicts.png")


def _draw_estimate(axes: Axes, estimate: opegym.Estimate) -> None:
    row, colour = f"{estimate.verdict}\n({estimate.method})", COLOURS[estimate.verdict]
    axes.plot(estimate.interval, [row, row], color=colour, lw=3)
    axes.plot([estimate.value], [row], "o", color=colour)

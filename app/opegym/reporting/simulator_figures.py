"""The report's figures of a learned simulator."""

import math

import numpy as np
from matplotlib.figure import Figure

from opegym import plots
from opegym_core.arrays import IntArray
from opegym_core.data.spaces import Product, Space
from opegym_evaluators.nuisance.simulator.fit import SimulatorFit
from opegym_evaluators.nuisance.simulator.rollouts import SHOWN_ROLLOUTS
from opegym_evaluators.nuisance.simulator.value import SimulatedValue

_WIDTH = 5.6
_MOST_COLUMNS, _MOST_POINTS = 4, 2000


def trajectories(found: SimulatedValue, label: str) -> Figure:
    """Return a figure of the first few features by step, in logged and in simulated episodes."""
    transitions, visits = found.fit.transitions, found.rollouts.visits
    names = _column_names(found.fit.data.info.observation_space)[:_MOST_COLUMNS]
    figure, panels = plots.panels(len(names), _WIDTH, 1.5 + 1 / len(names), columns=1, sharex=True)
    sources = (
        ("logged", plots.GREY, transitions.episode, transitions.step, transitions.state),
        (f"simulated:{label}", plots.BLUE, visits.episode, visits.step, visits.state),
    )
    for column, (name, axes) in enumerate(zip(names, panels, strict=True)):
        for source, colour, episode, step, observation in sources:
            style = "-" if step.any() else "o"
            for shown in _spread_out(np.unique(episode)):
                rows = episode == shown
                axes.plot(
                    step[rows], observation[rows, column], style, color=colour, lw=0.8, label=source
                )
        axes.set(ylabel=plots.literal(name))
    panels[-1].set(xlabel="step")
    plots.legend(figure, 2)
    return figure


def backtest(fit: SimulatorFit) -> Figure:
    """Return a figure of held-out episodes' returns and endings, as replayed against as logged."""
    test = fit.backtest
    has_endings = bool(test.logged_endings.any())
    figure, panels = plots.panels(1 + has_endings, _WIDTH, 2.8, columns=1)
    shown = slice(None, None, 1 + len(test.logged_returns) // _MOST_POINTS)
    returns = (test.logged_returns[shown], test.replayed_returns[shown])
    panels[0].plot(*returns, "o", ms=3, alpha=0.5, color=plots.BLUE)
    panels[0].axline((test.logged_returns.mean(),) * 2, slope=1, color="black", ls="--", lw=1)
    panels[0].set(xlabel="logged return", ylabel="replayed return")
    if has_endings:
        panels[1].plot(np.cumsum(test.logged_endings), color=plots.GREY, lw=3, label="logged")
        panels[1].plot(np.cumsum(test.predicted_endings), color=plots.BLUE, lw=1, label="predicted")
        panels[1].set(xlabel="episode", ylabel="endings so far")
        plots.legend(figure, 2)
    return figure


def _spread_out(episodes: IntArray) -> IntArray:
    return episodes[:: math.ceil(len(episodes) / SHOWN_ROLLOUTS)]


def _column_names(space: Space) -> list[str]:
    if not isinstance(space, Product) or not space.names:
        return [f"part {column}" for column in range(space.width)]
    return [
        name[:16] + f" {column}" * (part.width > 1)
        for name, part in zip(space.names, space.parts, strict=True)
        for column in range(part.width)
    ]

"""The picture of value against training step."""

import os
import re
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from opegym import plots
from opegym_core.errors import OpegymError, listing
from opegym_evaluators.decisions.comparison import Comparison
from opegym_evaluators.results import Estimate, Interval

Run = Mapping[int, Estimate]
_NAME = re.compile(r"(?P<run>.*)_(?P<step>[0-9]+)_steps")


def plot_checkpoints(comparison: Comparison, path: str | os.PathLike[str] | None = None) -> Figure:
    """Return a figure of the value of each checkpoint in a comparison against its training step.

    A supported value is a dot with a solid interval, and a doubtful one a cross with a dashed
    interval. A bound without a value is a pale bar. The logger and any other policies are level
    lines.

    Parameters
    ----------
    comparison : Comparison
        The result of `compare`. Its checkpoints are the policies with names like
        "rl_model_1000_steps", as `load_checkpoints` gives them.
    path : path, optional
        A .png, .svg or .pdf file to save the picture in.

    Returns
    -------
    matplotlib.figure.Figure
        The picture, with one curve for each run.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Nonstationary-MDP-v0"), "uniform", 1000, seed=0)
    >>> policies = {"run_100_steps": "always-0", "run_200_steps": "optimal"}
    >>> figure = opegym.plot_checkpoints(opegym.compare(log, policies))
    >>> figure.axes[0].get_xlabel()
    'training step'
    """
    if not isinstance(comparison, Comparison):
        raise OpegymError(f"Expected the result of compare; found {type(comparison).__name__}.")
    runs: dict[str, dict[int, Estimate]] = {}
    others = {}
    for name, estimate in comparison.estimates.items():
        if match := _NAME.fullmatch(name):
            runs.setdefault(match["run"], {})[int(match["step"])] = estimate
        else:
            others[name] = estimate
    if not runs:
        raise OpegymError(
            f"None of {listing(others)} is named like a checkpoint, such as 'rl_model_1000_steps'."
        )
    figure = _draw(runs, others, comparison.level, comparison.minimize)
    if path is not None:
        plots.save(figure, path)
    return figure


def _draw(
    runs: Mapping[str, Run], others: Mapping[str, Estimate], level: float, minimize: bool = False
) -> Figure:
    """Return a curve for each run's estimates by step, and a level line for each other policy."""
    figure, (axes,) = plots.panels(1, 7.2, 4.4)
    checkpoints = [estimate for run in runs.values() for estimate in run.values()]
    trusted = [x for x in checkpoints if x.verdict == "supported"] or checkpoints
    values = [x.value for x in (*checkpoints, *others.values())]
    limits = Interval(*plots.limits([*values, *(end for x in trusted for end in x.interval)]))
    for number, (name, run) in enumerate(runs.items()):
        colour = plots.COLOURS[number % len(plots.COLOURS)]
        steps = sorted(run)
        label = plots.label(name) if len(runs) > 1 else None
        axes.plot(steps, [run[x].value for x in steps], color=colour, lw=1, alpha=0.5, label=label)
        for step in steps:
            # Colour tells runs apart. With one run it is free to mark doubt as the report does.
            doubt_colour = colour if len(runs) > 1 else plots.RED
            _checkpoint(axes, step, run[step], limits, colour, doubt_colour)
    for number, (name, estimate) in enumerate(others.items()):
        _level_line(axes, name, estimate, plots.COLOURS[(-1 - number) % len(plots.COLOURS)])
    value = f"value{' (lower is better)' * minimize}, with {100 * level:g}% interval"
    axes.set(xlabel="training step", ylabel=value, ylim=limits)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    plots.legend(figure, 4)
    return figure


def _checkpoint(
    axes: Axes, step: int, estimate: Estimate, limits: Interval, colour: str, doubt_colour: str
) -> None:
    low, high = np.clip(estimate.interval, *limits)
    if estimate.verdict == "unidentified":
        axes.vlines(step, low, high, color=colour, lw=6, alpha=0.25, label="bound only")
    elif estimate.verdict == "doubtful":
        axes.vlines(step, low, high, color=doubt_colour, lw=1.2, linestyle="--")
        axes.plot(step, estimate.value, "X", color=doubt_colour, ms=8, label="doubtful")
    else:
        axes.vlines(step, low, high, color=colour, lw=2)
        axes.plot(step, estimate.value, "o", color=colour, label="supported")


def _level_line(axes: Axes, name: str, estimate: Estimate, colour: str) -> None:
    if estimate.verdict == "supported":
        axes.axhline(estimate.value, color=colour, lw=1.2, label=plots.label(name))
        axes.axhspan(*estimate.interval, color=colour, alpha=0.15, lw=0)
    else:  # Without a value, only the legend shows it.
        label = f"{plots.label(name)} ({estimate.verdict})"
        axes.axhline(estimate.value, color=colour, lw=1.2, linestyle="--", label=label)

"""The picture of value against training step."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from opegym import plots
from opegym_evaluators.results import Estimate, Interval

Run = Mapping[int, Estimate]
_LONGEST_LABEL = 28


def draw(
    runs: Mapping[str, Run], others: Mapping[str, Estimate], level: float, minimize: bool = False
) -> Figure:
    """Draw a curve for each run's estimates by step, and a level line for each other policy."""
    figure, (axes,) = plots.panels(1, 7.2, 4.4)
    checkpoints = [estimate for run in runs.values() for estimate in run.values()]
    limits = _limits(checkpoints, others.values())
    for number, (name, run) in enumerate(runs.items()):
        colour = plots.COLOURS[number % len(plots.COLOURS)]
        steps = sorted(run)
        label = _label(name) if len(runs) > 1 else None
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


def _limits(checkpoints: list[Estimate], others: Iterable[Estimate]) -> Interval:
    """Follow the values and the supported intervals, so that a wild interval flattens nothing."""
    anchors = [estimate.value for estimate in (*checkpoints, *others)]
    trusted = [estimate for estimate in checkpoints if estimate.verdict == "supported"]
    anchors += [end for estimate in trusted or checkpoints for end in estimate.interval]
    finite = [anchor for anchor in anchors if math.isfinite(anchor)] or [0.0]
    room = 0.08 * (max(finite) - min(finite) or 1.0)
    return Interval(min(finite) - room, max(finite) + room)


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
        axes.axhline(estimate.value, color=colour, lw=1.2, label=_label(name))
        axes.axhspan(*estimate.interval, color=colour, alpha=0.15, lw=0)
    else:
        label = f"{_label(name)} ({estimate.verdict})"
        axes.plot([], [], color=colour, lw=1.2, linestyle="--", label=label)
        if not math.isnan(estimate.value):
            axes.axhline(estimate.value, color=colour, lw=1.2, linestyle="--")


def _label(name: str) -> str:
    # A leading underscore would hide a label from the legend.
    return plots.literal(name.lstrip("_")[:_LONGEST_LABEL])

"""The look of every figure, and the two kinds of chart that the studies share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opegym_core.errors import OpegymError
from opegym_core.files.atomic import atomic_write

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#8c6d31",
    "#999999",
)
BLUE, RED, GREEN, GREY = *COLOURS[:3], COLOURS[-1]
_MARKERS = "osD^vP*X"


def panels(
    count: int, width: float, height: float, columns: int = 3, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` plain panels, each of the given size in inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    for spare in grid[count:]:
        spare.remove()
    return figure, grid[:count]


def literal(text: object) -> str:
    """Keep a user's dollar signs from being read as mathematics."""
    return str(text).replace("$", r"\$")


def legend(figure: Figure, columns: int = 5) -> None:
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(), entries.keys(), loc="outside lower center", ncols=columns, frameon=False
    )


def lines(
    summary: pd.DataFrame,
    x: str,
    y: str,
    series: str,
    by: list[str],
    label: str,
    *,
    log_x: bool = True,
    log_y: bool = False,
) -> Figure:
    """Draw y against x, in a panel for each value of `by`, with a band if there is a `standard_error`."""
    groups = list(summary.groupby(by, sort=False))
    figure, grid = panels(len(groups), 4.6, 3.4)
    for axes, (key, group) in zip(grid, groups, strict=True):
        for number, name in enumerate(summary[series].unique()):
            line, colour = (
                group[group[series] == name].sort_values(x),
                COLOURS[number % len(COLOURS)],
            )
            axes.plot(
                line[x],
                line[y],
                marker=_MARKERS[number % len(_MARKERS)],
                ms=4,
                color=colour,
                label=name,
            )
            if "standard_error" in line:
                band = 2 * line.standard_error
                axes.fill_between(
                    line[x], line[y] - band, line[y] + band, color=colour, alpha=0.2, lw=0
                )
        title = ", ".join(
            f"{name.replace('_', ' ')}: {value}" for name, value in zip(by, key, strict=True)
        )
        axes.set(
            xlabel=x,
            ylabel=label,
            xscale="log" if log_x else "linear",
            yscale="log" if log_y else "linear",
        )
        axes.set_title(title, fontsize=10)
    legend(figure, 2 * min(len(groups), 2) + 1)
    return figure


def dots(summary: pd.DataFrame, name: str, measures: Sequence[str], series: str) -> Figure:
    """Draw a row for each name and a panel for each measure."""
    names = list(summary[name].unique())
    figure, grid = panels(
        len(measures), 3.4 + 2.5 / len(measures), 1.4 + 0.32 * len(names), 4, sharey=True
    )
    kinds = summary[series].unique()
    for axes, measure in zip(grid, measures, strict=True):
        for number, (kind, shift) in enumerate(
            zip(kinds, np.linspace(-0.2, 0.2, len(kinds)), strict=True)
        ):
            rows = summary[summary[series] == kind]
            style: dict[str, Any] = {
                "color": COLOURS[number % 8],
                "marker": _MARKERS[number % 8],
                "label": literal(kind),
            }
            axes.scatter(rows[measure], rows[name].map(names.index) + shift, s=22, **style)
        axes.set(
            xlabel=measure.replace("_", " "),
            xscale="log" if measure in ("rmse", "width") else "linear",
        )
    grid[0].set_yticks(range(len(names)), names)
    grid[0].invert_yaxis()
    legend(figure)
    return figure


def picture_format(path: str | os.PathLike[str]) -> str:
    kind = Path(path).suffix.lower().lstrip(".")
    if kind not in ("png", "svg", "pdf"):
        raise OpegymError(f"A picture's name must end in .png, .svg or .pdf; found {path}.")
    return kind


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    kind = picture_format(path)
    with atomic_write(path) as file:
        figure.savefig(file, format=kind, dpi=130)

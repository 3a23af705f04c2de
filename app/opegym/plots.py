"""The look of every figure, and the two kinds of chart that the studies share."""

import math
import os
from collections.abc import Iterable, Sequence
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
BLUE, RED, GREY = *COLOURS[:2], COLOURS[-1]
_MARKERS = "osD^vP*X"
_LONGEST_LABEL = 28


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
    """Return a user's text, with dollar signs that are not read as mathematics."""
    return str(text).replace("$", r"\$")


def label(name: object) -> str:
    """Return a user's name, cut to fit. A leading underscore would hide it from a legend."""
    text = str(name)
    shown = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
    return " " * text.startswith("_") + literal(shown)


def limits(shown: Iterable[float]) -> tuple[float, float]:
    """Return the ends of an axis that holds these numbers, so that wilder ones run off it."""
    finite = [x for x in shown if math.isfinite(x)] or [0.0]
    margin = 0.1 * (max(finite) - min(finite) or 1.0)
    return min(finite) - margin, max(finite) + margin


def _style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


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
    log_y: bool = False,
) -> Figure:
    """Return a panel of y against x for each value of `by`, with a band for any `standard_error`."""
    groups = list(summary.groupby(by, sort=False))
    figure, grid = panels(len(groups), 4.6, 3.4)
    for axes, (key, group) in zip(grid, groups, strict=True):
        for number, name in enumerate(summary[series].unique()):
            line, style = group[group[series] == name].sort_values(x), _style(number)
            axes.plot(line[x], line[y], ms=4, label=name, **style)
            if "standard_error" in line:
                low, high = (line[y] + times * line.standard_error for times in (-2, 2))
                axes.fill_between(line[x], low, high, color=style["color"], alpha=0.2, lw=0)
        settings = (f"{x.replace('_', ' ')}: {value}" for x, value in zip(by, key, strict=True))
        axes.set_title(", ".join(settings), fontsize=10)
        axes.set(xlabel=x, ylabel=label, xscale="log", yscale="log" if log_y else "linear")
    legend(figure, 2 * min(len(groups), 2) + 1)
    return figure


def dots(
    summary: pd.DataFrame, name: str | list[str], measures: Sequence[str], series: str
) -> Figure:
    """Return a row for each value of the `name` columns, and a panel for each measure.

    Any `standard_error`, or a measure's own in a column that ends in "_se", gives bars of twice its size.
    """
    keys = pd.DataFrame(summary[name])
    named = keys.astype(str).agg(", ".join, axis=1)
    names, kinds = list(named.unique()), summary[series].unique()
    width, height = 3.4 + 2.5 / len(measures), 1.4 + max(0.32, 0.07 * len(kinds)) * len(names)
    figure, grid = panels(len(measures), width, height, 4, sharey=True)
    shifts = np.linspace(-1, 1, len(kinds)) * (0.2 if len(kinds) < 6 else 0.33)
    for axes, measure in zip(grid, measures, strict=True):
        for number, kind in enumerate(kinds):
            shown = summary[series] == kind
            rows, y = summary[shown], named[shown].map(names.index) + shifts[number]
            error = rows.get(f"{measure}_se", rows.get("standard_error"))
            bars = None if error is None else 2 * error
            style = {"ms": 4.5, "ls": "", "label": literal(kind), **_style(number)}
            axes.errorbar(rows[measure], y, xerr=bars, **style)
        axes.set_xlabel(measure.replace("_", " "))
        # Within one decade, a logarithmic axis has labels that overprint.
        spans = summary[measure].max() > 10 * summary[measure].min()
        axes.set_xscale("log" if spans and measure in ("rmse", "width", "seconds") else "linear")
    grid[0].set_yticks(range(len(names)), names)
    grid[0].set_ylabel(", ".join(keys.columns))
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

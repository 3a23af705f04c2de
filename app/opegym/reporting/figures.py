"""The report's figures. Each is None where the log cannot give it."""

import contextlib
import math
import textwrap
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from opegym import plots
from opegym_core.arrays import Array, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_evaluators import evaluation
from opegym_evaluators.data.estimand import Estimand
from opegym_evaluators.estimators.logger import LOGGERS_MEAN
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.inference.sensitivity import Sensitivity
from opegym_evaluators.nuisance.propensities import fit_propensities
from opegym_evaluators.nuisance.weights import log_weights, plain_weights
from opegym_evaluators.options import Options
from opegym_evaluators.results.estimate import Estimate
from opegym_evaluators.running import run

_WIDTH = 5.6
_VERDICT_STYLES = {
    "supported": (plots.BLUE, "o"),
    "doubtful": (plots.RED, "X"),
    "unidentified": (plots.GREY, ""),
}
_ODDS_RATIOS = np.geomspace(1, 8, 10)
_MOST_LINES = 8
#: Past this, a figure that goes through every action on every row costs more than the result.
_MOST_ACTIONS = 50


def label(name: object) -> str:
    # A leading underscore would hide a label from a legend.
    return " " + plots.literal(
        textwrap.shorten(str(name)[:60], 28, placeholder="…")
        if " " in str(name)
        else str(name)[:28]
    )


def value_label(estimand: Estimand) -> str:
    outcome = label(estimand.data.info.outcome).strip()
    return outcome + " (lower is better)" * estimand.options.minimize


def _has_many_actions(estimand: Estimand) -> bool:
    counts = estimand.data.info.action_space.counts
    return counts is not None and math.prod(counts) > _MOST_ACTIONS


def intervals(rows: list[tuple[str, Estimate]], value: str) -> Figure:
    """The axis follows the values and the supported intervals, and wild intervals run off it."""
    figure, (axes,) = plots.panels(1, _WIDTH, 1.3 + 0.3 * len(rows))
    anchors = np.array(
        [
            x
            for _, e in rows
            for x in (e.interval if e.verdict != "doubtful" or len(rows) < 3 else [e.value])
        ]
    )
    anchors = anchors[np.isfinite(anchors)] if np.isfinite(anchors).any() else np.zeros(1)
    room = 0.1 * (np.ptp(anchors) or 1.0)
    axes.set_xlim(limits := (anchors.min() - room, anchors.max() + room))
    for place, (_, estimate) in enumerate(rows):
        colour, marker = _VERDICT_STYLES[estimate.verdict]
        axes.plot(
            np.clip(estimate.interval, *limits),
            [place] * 2,
            color=colour,
            lw=2,
            label=None if marker else "bound only",
        )
        if marker:
            axes.plot(estimate.value, place, marker, color=colour, label=estimate.verdict)
    axes.set_yticks(range(len(rows)), [name for name, _ in rows])
    axes.set(xlabel=value, ylim=(len(rows) - 0.5, -0.5))
    plots.legend(figure)
    return figure


def estimates(found: Mapping[str, Estimate], estimand: Estimand) -> Figure:
    rows = [(label(name), estimate) for name, estimate in found.items()]
    return intervals(rows, value_label(estimand))


def agreement(estimands: Mapping[str, Estimand], asked: evaluation.Method) -> Figure:
    rows = []
    for name, estimand in list(estimands.items())[:_MOST_LINES]:
        chosen = evaluation.evaluate(estimand, asked)
        usual = ["wpdis"]
        if not _has_many_actions(estimand):
            usual += ["wdr", "model" if estimand.has_tables else "fqe"]
        tried = (chosen.estimator, *chosen.alternatives)
        methods = {x.name or type(x).__name__: x for x in (*tried, *(METHODS[x] for x in usual))}
        for shown, method in methods.items():
            with contextlib.suppress(NotApplicableError):
                row = f"{label(name)}: " * (len(estimands) > 1) + shown
                rows.append((row, evaluation.evaluate(estimand, method).estimate))
    return intervals(rows, value_label(estimand))


def weights(estimands: Mapping[str, Estimand]) -> Figure | None:
    # With one step, the sample size by step would be a single dot.
    sequential = next(iter(estimands.values())).data.summary.longest > 1
    figure, (spread, *by_step) = plots.panels(1 + sequential, _WIDTH, 2.5, columns=1)
    for (name, estimand), colour in zip(
        estimands.items(), plots.COLOURS[:_MOST_LINES], strict=False
    ):
        with contextlib.suppress(NotApplicableError):
            log, propensities = estimand.log, fit_propensities(estimand)
            found = plain_weights(log_weights(estimand, propensities, estimand.options.clip))
            final = np.sort(found[log.last_rows])[::-1]
            shown = np.unique(np.geomspace(1, len(final), 200).astype(int))
            spread.plot(
                shown,
                ratio(np.cumsum(final), final.sum())[shown - 1],
                color=colour,
                label=label(name),
            )
            if sequential:
                _sample_sizes(by_step[0], log, found, colour)
    if not spread.lines:
        return None
    spread.set(
        xscale="log", xlabel="heaviest episodes", ylabel="share of all weight", ylim=(0, 1.03)
    )
    plots.legend(figure, 2)
    return figure


def _sample_sizes(axes: Axes, log: Log, weight: Array, colour: str) -> None:
    """An episode that has ended keeps its last weight."""
    steps = int(log.lengths.max())
    first, second = (
        totals(log.step, w, steps)
        + np.cumsum(totals(log.lengths, w[log.last_rows], steps + 1))[:-1]
        for w in (weight, weight**2)
    )
    sizes = np.maximum(ratio(first**2, second), 1)
    axes.plot(sizes, "o-" if steps < 30 else "-", ms=3, color=colour)
    axes.set(yscale="log", xlabel="step", ylabel="effective sample size", ylim=(0.8, 2 * len(log)))
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]


def sensitivity(estimands: Mapping[str, Estimand]) -> Figure | None:
    figure, (axes,) = plots.panels(1, _WIDTH, 3.4)
    for (name, estimand), colour in zip(
        estimands.items(), plots.COLOURS[:_MOST_LINES], strict=False
    ):
        if estimand.data.info.action_space.counts is None or _has_many_actions(estimand):
            return None
        with contextlib.suppress(NotApplicableError):
            bounds = Sensitivity(estimand)
            if (bound := bounds.bound(estimand.options.confounder)) is not None:
                low, high = np.transpose([bounds.both_ends(bound, odds) for odds in _ODDS_RATIOS])
                axes.fill_between(_ODDS_RATIOS, low, high, color=colour, alpha=0.12, lw=0)
                axes.plot(_ODDS_RATIOS, low, _ODDS_RATIOS, high, color=colour, label=label(name))
    if not axes.lines:
        return None
    logger = estimand.with_options(Options(estimand.gamma))
    axes.axhline(
        run(logger, LOGGERS_MEAN).estimate.value,
        color="black",
        ls="--",
        lw=1,
        label="logger's mean return",
    )
    axes.set(
        xscale="log",
        xlabel="odds ratio of an unseen confounder",
        ylabel=f"{estimand.options.confounder} bound on\n{value_label(estimand)}",
    )
    axes.set_xticks([1, 1.5, 2, 3, 5, 8], ["1", "1.5", "2", "3", "5", "8"])
    axes.minorticks_off()
    plots.legend(figure, 2)
    return figure


def drift(estimand: Estimand) -> Figure:
    log, data = estimand.log, estimand.data
    figure, (returns, actions) = plots.panels(2, _WIDTH, 2.3, columns=1, sharex=True)
    parts = int(np.clip(len(log) // 20, 1, 20))
    part = np.arange(len(log)) * parts // len(log)
    middles = (np.arange(parts) + 0.5) * len(log) / parts

    earned = data.discounted_sums(log.reward, estimand.gamma)
    known = data.analysis_weights * ~np.logical_or.reduceat(data.incomplete, log.first_rows)
    counts = totals(part, known, parts)
    means = ratio(totals(part, known * earned, parts), counts)
    errors = ratio(np.sqrt(totals(part, (known * (earned - means[part])) ** 2, parts)), counts)
    # Bars would overstate the precision where a person has many episodes.
    bars = 2 * errors if log.unit is None else None
    means = np.where(counts > 0, means, np.nan)
    returns.errorbar(middles, means, bars, color="black", marker="o", ms=3, lw=1)
    returns.set(ylabel="mean of known returns" if data.is_censored else "mean return")

    series, continuous = _action_series(log), log.info.action_space.counts is None
    rows, weight = part[log.episode], data.weights[log.episode]
    for (action, values), colour in zip(series.items(), plots.COLOURS, strict=False):
        actions.plot(
            middles,
            totals(rows, weight * values, parts) / totals(rows, weight, parts),
            "o-",
            ms=3,
            color=colour,
            label="action" + label(action),
        )
    actions.set(xlabel="episode", ylabel="mean action" if continuous else "share of steps")
    if not continuous:
        highest = max(np.max(line.get_ydata()) for line in actions.lines)
        actions.set_ylim(0, min(1.03, 1.6 * highest))
    plots.legend(figure, 3)
    return figure


def _action_series(log: Log) -> dict[str, Array]:
    """Return each part of a continuous action, or else where each of the commonest was taken."""
    space, action = log.info.action_space, log.action
    if space.counts is None:
        return {f"part {i}": column for i, column in enumerate(action.T[:_MOST_LINES])}
    prefix = ""
    if isinstance(space, spaces.Product) and math.prod(space.counts) > _MOST_ACTIONS:
        # Whole slates seldom repeat, so the first slot stands for them.
        prefix, action = f"{space.keys[0]}: ", space.split(action)[0]
        space = space.parts[0]
        action = action.ravel() if isinstance(space, spaces.Finite) else action
    index = spaces.to_index(space, action)
    seen, times = np.unique(index, return_counts=True)
    common = np.sort(seen[np.argsort(-times)[:_MOST_LINES]])
    labels = space.unstack(spaces.values_at(space, common))
    return {f"{prefix}{name}": index == place for name, place in zip(labels, common, strict=True)}

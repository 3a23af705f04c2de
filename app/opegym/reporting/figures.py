"""The report's figures. Each is None where the log cannot give it."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import astuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from opegym import plots
from opegym.plots import label
from opegym_core.arrays import Array, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_evaluators import evaluation
from opegym_evaluators.data import Estimand, mean_and_influence
from opegym_evaluators.data.history import recalling
from opegym_evaluators.decisions.gain import loggers_value
from opegym_evaluators.estimators.base import Result
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.improve.result import Improvement
from opegym_evaluators.inference.sensitivity import Sensitivity
from opegym_evaluators.nuisance.linear.pooling import fit_linear
from opegym_evaluators.nuisance.propensities import fit_propensities
from opegym_evaluators.nuisance.weights import log_weights, plain_weights
from opegym_evaluators.results.estimate import Estimate

_WIDTH = 5.6
_VERDICT_STYLES = {
    "supported": (plots.BLUE, "o"),
    "doubtful": (plots.RED, "X"),
    "unidentified": (plots.GREY, ""),
}
_ODDS_RATIOS = np.geomspace(1, 8, 10)
MOST_LINES = 8
_COLOURS = plots.COLOURS[:MOST_LINES]
#: Past this, a figure that goes through every action on every row costs more than the result.
_MOST_ACTIONS = 50


def value_label(estimand: Estimand) -> str:
    outcome = label(estimand.data.info.outcome)
    return outcome + " (lower is better)" * estimand.options.minimize


def _has_many_actions(estimand: Estimand) -> bool:
    counts = estimand.data.info.action_space.counts
    return counts is not None and math.prod(counts) > _MOST_ACTIONS


def intervals(rows: list[tuple[str, Estimate]], value: str) -> Figure:
    """Return a row for each estimate. Among several, a doubtful interval may run off the axis."""
    figure, (axes,) = plots.panels(1, _WIDTH, 1.3 + 0.3 * len(rows))
    whole = [e for _, e in rows if e.verdict != "doubtful" or len(rows) < 3]
    limits = plots.limits([*(e.value for _, e in rows), *(x for e in whole for x in e.interval)])
    for y, (_, estimate) in enumerate(rows):
        colour, marker = _VERDICT_STYLES[estimate.verdict]
        ends = np.clip(estimate.interval, *limits)
        axes.plot(ends, [y, y], color=colour, lw=2, label=None if marker else "bound only")
        if marker:
            axes.plot(estimate.value, y, marker, color=colour, label=estimate.verdict)
    axes.set_yticks(range(len(rows)), [name for name, _ in rows])
    axes.set(xlabel=value, xlim=limits, ylim=(len(rows) - 0.5, -0.5))
    plots.legend(figure)
    return figure


def estimates(found: Mapping[str, Estimate], estimand: Estimand) -> Figure:
    rows = [(label(name), estimate) for name, estimate in found.items()]
    return intervals(rows, value_label(estimand))


def budget(found: Improvement) -> Figure:
    """Return the gain against the budget with its band, beside spending the same at random."""
    figure, (axes,) = plots.panels(1, _WIDTH, 3.4)
    spent, gain, low, high, at_random = np.array([astuple(point) for point in found.curve]).T
    band = f"{100 * found.gain.level:g}% band"
    axes.plot(spent, gain, color=plots.BLUE, label="targeted")
    axes.fill_between(spent, low, high, color=plots.BLUE, alpha=0.15, linewidth=0, label=band)
    axes.plot(spent, at_random, color=plots.GREY, linestyle="--", label="at random")
    cap, asked = found._caps[0], sum(each.total for each in found._caps)
    if asked <= spent[-1]:
        axes.axvline(asked, color=plots.RED, linestyle=":", label="yours")
    if cap.is_share:
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel(
        "budget, as a share of the rows" if cap.is_share else f"budget for {cap.rows:,} rows"
    )
    axes.set_ylabel(f"gain in {label(found._outcome)} per row,\nover spending nothing")
    plots.legend(figure)
    return figure


def agreement(results: Mapping[str, Result]) -> Figure:
    """Return each policy's value by its own method, by those that `auto` tried, and by the usual ones."""
    rows = []
    for name, chosen in list(results.items())[:MOST_LINES]:
        estimand, usual = chosen.estimand, ["wpdis"]
        if not _has_many_actions(estimand):
            usual += ["wdr", "model" if estimand.has_tables else "drl"]
        found = {chosen.estimate.method: chosen.estimate}
        for method in (*chosen.alternatives, *(METHODS[x] for x in usual)):
            if method.name not in found:
                with contextlib.suppress(NotApplicableError):
                    found[method.name] = evaluation.evaluate(estimand, method).estimate
        prefix = f"{label(name)}: " * (len(results) > 1)
        rows += [(prefix + label(method), estimate) for method, estimate in found.items()]
    return intervals(rows, value_label(estimand))


def weights(results: Mapping[str, Result]) -> Figure | None:
    """Return how the importance weight is spread, and the effective sample size by step."""
    data = next(iter(results.values())).estimand.data
    log, sequential = data.log, data.longest > 1  # One step's sample size would be a single dot.
    figure, (spread, *by_step) = plots.panels(1 + sequential, _WIDTH, 2.5, columns=1)
    for (name, result), colour in zip(results.items(), _COLOURS, strict=False):
        with contextlib.suppress(NotApplicableError):
            found, by_episode = _weights_used(result)
            final = np.sort(np.bincount(data.clusters.of_episodes, by_episode))[::-1]
            shown = np.unique(np.geomspace(1, len(final), 200).astype(int))
            shares = ratio(np.cumsum(final), final.sum())
            spread.plot(shown, shares[shown - 1], color=colour, label=label(name))
            if sequential:
                _sample_sizes(by_step[0], log, found, colour)
    if not spread.lines:
        return None
    heaviest = "heaviest episodes" if log.unit is None else "heaviest units"
    spread.set(xscale="log", xlabel=heaviest, ylabel="share of all weight", ylim=(0, 1.03))
    plots.legend(figure, 2)
    return figure


def _weights_used(result: Result) -> tuple[Array, Array]:
    """Return a weight for each row and for each episode: marginal ratios if the result rests on those."""
    estimand = recalling(result.estimand, result.history)
    if "effective_steps" in result.estimate.diagnostics:
        found = np.abs(fit_linear(estimand).terms.weight)
        return found, estimand.data.discounted_sums(found, 1)
    found = plain_weights(log_weights(estimand, fit_propensities(estimand), estimand.options.clip))
    return found, found[estimand.log.last_rows]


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
    """Return the bounds on each value against the strength of an unseen confounder."""
    figure, (axes,) = plots.panels(1, _WIDTH, 3.4)
    for (name, estimand), colour in zip(estimands.items(), _COLOURS, strict=False):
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
    if logger := loggers_value(estimand):
        mean = logger.estimate.value
        axes.axhline(mean, color="black", ls="--", lw=1, label="logger's mean return")
    axes.set(xscale="log", xlabel="odds ratio of an unseen confounder")
    axes.set_ylabel(f"{estimand.options.confounder} bound on\n{value_label(estimand)}")
    axes.set_xticks([1, 1.5, 2, 3, 5, 8], ["1", "1.5", "2", "3", "5", "8"])
    axes.minorticks_off()
    plots.legend(figure, 2)
    return figure


def drift(estimand: Estimand) -> Figure:
    """Return the mean return, ± 2 standard errors, and the actions, in stretches of the log."""
    log, data = estimand.log, estimand.data
    figure, (returns, actions) = plots.panels(2, _WIDTH, 2.3, columns=1, sharex=True)
    bins = int(np.clip(len(log) // 20, 1, 20))
    stretch = np.arange(len(log)) * bins // len(log)
    middles = (np.arange(bins) + 0.5) * data.whole.episodes / bins

    earned = data.discounted_sums(log.reward, estimand.gamma)
    known = data.analysis_weights * ~np.logical_or.reduceat(data.incomplete, log.first_rows)
    means, errors = np.full((2, bins), np.nan)
    for number in np.unique(stretch[known > 0]):
        counted = known * (stretch == number)
        sums = map(data.clusters.sums, (counted * earned, counted))
        means[number], influence = mean_and_influence(*sums)
        errors[number] = np.linalg.norm(influence)
    returns.errorbar(middles, means, 2 * errors, color="black", marker="o", ms=3, lw=1)
    returns.set(ylabel="mean of known returns" if data.is_censored else "mean return")

    series, continuous = _action_series(log), log.info.action_space.counts is None
    rows, weight = stretch[log.episode], data.weights[log.episode]
    for (action, values), colour in zip(series.items(), _COLOURS, strict=False):
        means = totals(rows, weight * values, bins) / totals(rows, weight, bins)
        actions.plot(middles, means, "o-", ms=3, color=colour, label=f"action {label(action)}")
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
        return {f"part {i}": column for i, column in enumerate(action.T[:MOST_LINES])}
    prefix = ""
    if isinstance(space, spaces.Product) and math.prod(space.counts) > _MOST_ACTIONS:
        # Whole slates seldom repeat, so the first slot stands for them.
        prefix, action = f"{space.keys[0]}: ", space.split(action)[0]
        space = space.parts[0]
        action = action.ravel() if isinstance(space, spaces.Finite) else action
    index = spaces.to_index(space, action)
    seen, times = np.unique(index, return_counts=True)
    common = np.sort(seen[np.argsort(-times)[:MOST_LINES]])
    labels = space.unstack(spaces.values_at(space, common))
    return {f"{prefix}{name}": index == code for name, code in zip(labels, common, strict=True)}

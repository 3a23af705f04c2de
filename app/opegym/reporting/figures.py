"""The report's figures. Each is None where the log cannot give it."""

import contextlib
import textwrap
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from opegym import plots
from opegym_core.arrays import ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators import evaluation
from opegym_evaluators.fits.propensities import fit_propensities
from opegym_evaluators.fits.weights import log_weights, plain_weights
from opegym_evaluators.intervals.sensitivity import Sensitivity
from opegym_evaluators.results.estimate import Estimate
from opegym_evaluators.sample.question import Question

_WIDTH = 5.6
_VERDICT_STYLES = {
    "supported": (plots.BLUE, "o"),
    "doubtful": (plots.RED, "X"),
    "unidentified": (plots.GREY, ""),
}
_ODDS_RATIOS = np.geomspace(1, 8, 10)
_MOST_LINES = 8


def label(name: object) -> str:
    # A leading underscore would hide a label from a legend.
    return " " + plots.literal(
        textwrap.shorten(str(name)[:60], 28, placeholder="…")
        if " " in str(name)
        else str(name)[:28]
    )


def intervals(rows: list[tuple[str, Estimate]]) -> Figure:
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
    axes.set(xlabel="value", ylim=(len(rows) - 0.5, -0.5))
    plots.legend(figure)
    return figure


def estimates(found: Mapping[str, Estimate]) -> Figure:
    return intervals([(label(name), estimate) for name, estimate in found.items()])


def agreement(questions: Mapping[str, Question], asked: str) -> Figure:
    rows = []
    for name, question in list(questions.items())[:_MOST_LINES]:
        chosen = evaluation.evaluate(question, asked)
        usual = ["wpdis", "wdr", "model" if question.has_tables else "fqe"]
        for method in dict.fromkeys([chosen.estimate.method, *chosen.alternatives, *usual]):
            with contextlib.suppress(NotApplicableError):
                row = f"{label(name)}: " * (len(questions) > 1) + method
                rows.append((row, evaluation.evaluate(question, method).estimate))
    return intervals(rows)


def weights(questions: Mapping[str, Question]) -> Figure | None:
    figure, (spread, sizes) = plots.panels(2, _WIDTH, 2.5, columns=1)
    for (name, question), colour in zip(
        questions.items(), plots.COLOURS[:_MOST_LINES], strict=False
    ):
        with contextlib.suppress(NotApplicableError):
            log, propensities = question.log, fit_propensities(question)
            found = plain_weights(log_weights(question, propensities, question.options.clip))
            final = np.sort(found[log.last_rows])[::-1]
            shown = np.unique(np.geomspace(1, len(final), 200).astype(int))
            spread.plot(
                shown,
                ratio(np.cumsum(final), final.sum())[shown - 1],
                color=colour,
                label=label(name),
            )
            steps = int(log.lengths.max())
            first, second = (
                totals(log.step, w, steps)
                + np.cumsum(totals(log.lengths, w[log.last_rows], steps + 1))[:-1]
                for w in (found, found**2)
            )
            sizes.plot(
                np.maximum(ratio(first**2, second), 1),
                "o-" if steps < 30 else "-",
                ms=3,
                color=colour,
            )
    if not spread.lines:
        return None
    spread.set(
        xscale="log", xlabel="heaviest episodes", ylabel="share of all weight", ylim=(0, 1.03)
    )
    sizes.set(yscale="log", xlabel="step", ylabel="effective sample size", ylim=(0.8, 2 * len(log)))
    sizes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)  # type: ignore[call-arg]
    plots.legend(figure, 2)
    return figure


def sensitivity(questions: Mapping[str, Question]) -> Figure | None:
    figure, (axes,) = plots.panels(1, _WIDTH, 3.4)
    for (name, question), colour in zip(
        questions.items(), plots.COLOURS[:_MOST_LINES], strict=False
    ):
        if question.sample.info.action_space.counts is None:
            return None
        with contextlib.suppress(NotApplicableError):
            bounds = Sensitivity(question)
            if (bound := bounds.bound(question.options.confounder)) is not None:
                low, high = np.transpose([bounds.both_ends(bound, odds) for odds in _ODDS_RATIOS])
                axes.fill_between(_ODDS_RATIOS, low, high, color=colour, alpha=0.12, lw=0)
                axes.plot(_ODDS_RATIOS, low, _ODDS_RATIOS, high, color=colour, label=label(name))
    if not axes.lines:
        return None
    axes.axhline(
        question.log.returns(question.gamma).mean(),
        color="black",
        ls="--",
        lw=1,
        label="logger's mean return",
    )
    axes.set(
        xscale="log",
        xlabel="odds ratio of an unseen confounder",
        ylabel=f"{question.options.confounder} bound",
    )
    axes.set_xticks([1, 1.5, 2, 3, 5, 8], ["1", "1.5", "2", "3", "5", "8"])
    axes.minorticks_off()
    plots.legend(figure, 2)
    return figure


def drift(question: Question) -> Figure:
    log, space = question.log, question.log.info.action_space
    figure, (returns, actions) = plots.panels(2, _WIDTH, 2.3, columns=1, sharex=True)
    parts = int(np.clip(len(log) // 20, 1, 20))
    part, middles = (
        np.arange(len(log)) * parts // len(log),
        (np.arange(parts) + 0.5) * len(log) / parts,
    )
    done, earned = part[log.finished], log.returns(question.gamma)
    counts = np.bincount(done, minlength=parts)
    means = np.where(counts > 0, ratio(totals(done, earned, parts), counts), np.nan)
    errors = ratio(np.sqrt(totals(done, (earned - means[done]) ** 2, parts)), counts)
    returns.errorbar(middles, means, 2 * errors, color="black", marker="o", ms=3, lw=1)
    returns.set(ylabel="mean return")
    if space.counts is None:
        series = {f"part {i}": column for i, column in enumerate(log.action.T[:_MOST_LINES])}
    else:
        index = spaces.to_index(space, log.action)
        seen, times = np.unique(index, return_counts=True)
        common = np.sort(seen[np.argsort(-times)[:_MOST_LINES]])
        labels = space.unstack(spaces.values_at(space, common))
        series = {str(name): index == action for name, action in zip(labels, common, strict=True)}
        actions.set_ylim(0, min(1.03, 2 * times.max() / log.steps))
    rows = part[log.episode]
    for (action, values), colour in zip(series.items(), plots.COLOURS, strict=False):
        actions.plot(
            middles,
            totals(rows, values, parts) / np.bincount(rows),
            "o-",
            ms=3,
            color=colour,
            label="action" + label(action),
        )
    actions.set(
        xlabel="episode", ylabel="mean action" if space.counts is None else "share of steps"
    )
    plots.legend(figure, 3)
    return figure

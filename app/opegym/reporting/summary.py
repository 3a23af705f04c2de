"""The report's first screen: what to do, what it gains, and for whom, in plain words."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from opegym.reporting.premises import adjustment, case, doubts, premises
from opegym_evaluators.decisions.comparison import Comparison
from opegym_evaluators.decisions.gain import is_real
from opegym_evaluators.decisions.guardrails import GuardrailResult
from opegym_evaluators.estimators.base import Result
from opegym_evaluators.results import Estimate, Interval
from opegym_evaluators.results.formatting import percent, span

Tone = Literal["good", "bad", "open"]


class Line(NamedTuple):
    """A finding about one `subject`: a `word` that judges it, and the figures behind that."""

    subject: str
    word: str
    tone: Tone
    text: str


class Bar(NamedTuple):
    """Positions along a picture's width, in percent."""

    low: float
    value: float
    high: float
    zero: float


class GroupLine(NamedTuple):
    line: Line
    share: str
    bar: Bar | None


class Summary:
    """All but the `recommendation` is about one `policy`: the one with the best claim."""

    def __init__(self, comparison: Comparison, results: Mapping[str, Result]) -> None:
        self.policy = name = max(comparison.policies, key=lambda x: _claim(comparison, x))
        estimand = results[name].estimand
        per = f"per {case(estimand.data.whole)}" + (", discounted" if estimand.gamma < 1 else "")
        self.tone, self.recommendation = _recommendation(comparison, name)
        self.gain, self.gain_range = _gain(comparison, name, per)
        self.doubts = doubts(comparison.gain(name))
        self.premises = premises(results[name], comparison.gain(name))
        self.adjustment = adjustment(results[name])
        #: Why each of the other policies' figures is not supported, where one is not.
        self.other_doubts = {
            other: found
            for other in comparison.policies
            if other != name and (found := doubts(comparison.gain(other))) and found != self.doubts
        }
        self.guardrails = [_guardrail(x, by[name], per) for x, by in comparison.guardrails.items()]
        self.groups = _groups(comparison, name)
        #: The groups that are shown to do worse, which an average would hide.
        self.losers = [group.line.subject for group in self.groups if group.line.tone == "bad"]


def _claim(comparison: Comparison, name: str) -> tuple[bool, ...]:
    """Return how near a policy comes to a switch. Ties go to the higher in the ranking."""
    gain = comparison.gain(name)
    still_open = not _is_ruled_out(comparison, name)
    return name == comparison.deploy, still_open, is_real(gain), gain.verdict == "supported"


def _is_ruled_out(comparison: Comparison, name: str) -> bool:
    return _is_no_gain(comparison.gain(name)) or bool(comparison.guardrails_with(name, "broken"))


def _is_no_gain(gain: Estimate) -> bool:
    return gain.verdict == "supported" and gain.interval.high <= 0


def _recommendation(comparison: Comparison, name: str) -> tuple[Tone, str]:
    """Return what to do. Only `deploy`, which is never doubtful, reads as a switch."""
    gain, outcome = comparison.gain(name), comparison.outcome
    if name == comparison.deploy:
        return "good", f"Switch to “{name}”."
    if _is_ruled_out(comparison, name):
        if len(comparison.policies) > 1:
            unless = " without breaking a guardrail" if comparison.guardrails else ""
            why = f"none of the others improves {outcome}{unless}"
        elif _is_no_gain(gain):
            why = f"“{name}” does {'worse' if gain.interval.high < 0 else 'no better'}"
        else:
            columns = " and ".join(comparison.guardrails_with(name, "broken"))
            why = f"“{name}” breaks the guardrail on {columns}"
        return "bad", f"Keep the current policy: {why}."
    if gain.verdict == "unidentified":
        why = "it does not show what would happen"
    elif gain.verdict == "doubtful":
        why = "the evidence did not pass its checks"
    elif is_real(gain):
        columns = " and ".join(comparison.guardrails_with(name, "not shown"))
        return "open", f"This log cannot tell whether “{name}” is safe: {columns} may get worse."
    else:
        why = "the difference could be chance"
    return "open", f"This log cannot tell whether “{name}” is better: {why}."


def _gain(comparison: Comparison, name: str, per: str) -> tuple[str, str]:
    """Return a sentence on the change in the outcome, and one on its interval."""
    gain, outcome = comparison.gain(name), comparison.outcome
    if gain.verdict == "unidentified":
        return f"There is no figure for what “{name}” would do to {outcome}.", ""
    change = comparison.difference(name, comparison.baseline)
    if change.interval == (0, 0):
        return f"“{name}” leaves {outcome} as it is.", ""
    verb = "raise" if change.value > 0 else "lower"
    amount = f"{outcome} by {_size(change)} {per}"
    likely = f"{100 * comparison.level:g}% range: {_range(change.interval)}."
    if gain.verdict == "doubtful":
        return f"The figure for {outcome} cannot be relied on: {_figures(change, per)}.", ""
    now = comparison.estimates[comparison.baseline]
    likely += f" The current policy averages {now.interval.show(now.value, commas=True)}."
    if _rounds_to_nothing(change):
        return f"The best guess is that “{name}” leaves {outcome} as it is.", likely
    if 0 in change.interval:
        return f"The best guess is that “{name}” {verb}s {amount}.", likely
    subject = "It" if name == comparison.deploy else f"“{name}”"
    broken = " and ".join(comparison.guardrails_with(name, "broken"))
    but = f", and breaks the guardrail on {broken}" if broken else ""
    return f"{subject} {verb}s {amount}{but}.", likely


def _size(change: Estimate) -> str:
    return change.interval.show(abs(change.value), commas=True)


def _rounds_to_nothing(change: Estimate) -> bool:
    return not _size(change).strip("0.")


def _range(change: Interval) -> str:
    """Return a change's interval without minus signs."""
    low, high = change
    if not math.isfinite(change.width):
        return "too wide to state"
    if low >= 0:
        return f"{span(change, commas=True)} higher"
    if high <= 0:
        return f"{span(Interval(-high, -low), commas=True)} lower"
    fall, rise = (change.show(end, commas=True) for end in (-low, high))
    return f"{fall} lower to {rise} higher"


def _change(change: Estimate, per: str = "") -> str:
    """Return a supported change with its range, and for any other the reason that it is not."""
    return f"{_figures(change, per)}." if change.verdict == "supported" else doubts(change)[0]


def _figures(change: Estimate, per: str) -> str:
    direction = "higher" if change.value > 0 else "lower"
    ends = _range(change.interval)
    if _rounds_to_nothing(change):
        return f"about no change ({ends})"
    if 0 not in change.interval:
        ends = ends.removesuffix(f" {direction}")
    return f"{_size(change)} {direction} {per}".rstrip() + f" ({ends})"


def _guardrail(column: str, result: GuardrailResult, per: str) -> Line:
    tones: dict[str, Tone] = {"held": "good", "broken": "bad", "not shown": "open"}
    text = _change(result.difference, per)
    return Line(f"{column} {result.limit}", result.status, tones[result.status], text)


def _groups(comparison: Comparison, name: str) -> list[GroupLine]:
    gains = {label: group.gain[name] for label, group in comparison.groups.items()}
    drawn = {
        label: gain
        for label, gain in gains.items()
        if gain.verdict == "supported" and math.isfinite(gain.interval.width)
    }
    ends = [0.0, *(end for gain in drawn.values() for end in gain.interval)]
    axis = Interval(min(ends), max(ends))
    return [
        GroupLine(
            _group(str(label), gain, comparison.minimize),
            percent(comparison.groups[label].share),
            _bar(gain, axis) if label in drawn else None,
        )
        for label, gain in gains.items()
    ]


def _group(label: str, gain: Estimate, minimize: bool) -> Line:
    if gain.verdict != "supported":
        return Line(label, "cannot tell", "open", _change(gain))
    low, high = gain.interval
    change = replace(gain, value=-gain.value, interval=Interval(-high, -low)) if minimize else gain
    if is_real(gain):
        return Line(label, "gains", "good", _change(change))
    if high < 0:
        return Line(label, "loses", "bad", _change(change))
    return Line(label, "unclear", "open", _change(change))


def _bar(gain: Estimate, axis: Interval) -> Bar:
    points = (gain.interval.low, gain.value, gain.interval.high, 0.0)
    # The margins leave space for the dot.
    return Bar(*(round(3 + 94 * (x - axis.low) / (axis.width or 1), 2) for x in points))

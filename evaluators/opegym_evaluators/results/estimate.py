"""The result of an evaluation."""

import html
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from opegym_evaluators.results.formatting import INTERNAL, aligned, labelled, percent, plain, short
from opegym_evaluators.results.score import Check, Finding, Interval, Precision, Verdict, verdict_of
from opegym_evaluators.results.warnings import Notice

T = TypeVar("T")


@dataclass(frozen=True)
class Group(Generic[T]):
    """Some of a log's episodes: their weighted `share`, the `value` there, and the `gain`.

    The gain is the improvement on the logger, so positive is good. Both are an `Estimate`, or in
    a comparison a dict of them by policy.
    """

    share: float
    value: T
    gain: T


@dataclass(frozen=True, repr=False)
class Estimate:
    """A policy's value, with an interval and a verdict.

    Attributes
    ----------
    value : float
        The expected discounted return. It is NaN if the verdict is `unidentified`.
    interval : Interval
        `low` and `high`. If the verdict is `unidentified`, it is a bound.
    method : str
        The method that gave the value.
    verdict : str
        `supported` if every check passed, given the `assumptions`. `doubtful` if one
        failed or could not be made, and a warning says which. `unidentified` if the log cannot give a value.
    level : float
        How often such an interval holds the truth.
    family : int
        If it is more than 1, `level` is how often all of so many intervals hold their truths at once.
    warnings : tuple
        Each has a stable `code`, a `message` that says what to do, and whether it is `serious`.
    assumptions : tuple of str
        What the result rests on, in words.
    diagnostics : mapping
        Figures for an analyst, such as the effective sample size.
    explanation : str
        Why `auto` chose this method.
    checks : tuple
        Each has a `name`, an `outcome` ("passed", "failed" or "untested"), the `statistic` that
        decided it, if one did, and a `reason`.
    by : str or None
        The column that `groups` come from, if `evaluate` was given one.
    groups : mapping
        By label, each group's `share` of the episodes, and its `value` and its `gain` on the logger
        as estimates. All their intervals hold together at `level`.

    Examples
    --------
    >>> import gymnasium as gym
    >>> import opegym
    >>> log = opegym.collect(gym.make("Maintenance-POMDP-v0"), "expert", 1000, seed=0)
    >>> naive = opegym.evaluate(log, "fix-if-hot", method="model")
    >>> naive.verdict
    'doubtful'
    >>> {check.name: check.outcome for check in naive.checks}["hidden-state"]
    'failed'
    """

    value: float
    interval: Interval
    method: str
    verdict: Verdict
    level: float
    warnings: tuple[Notice, ...] = ()
    assumptions: tuple[str, ...] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    explanation: str = ""
    checks: tuple[Check, ...] = ()
    by: str | None = None
    groups: Mapping[Hashable, Group["Estimate"]] = field(default_factory=dict)
    family: int = 1
    #: The parts of the interval, which `episodes_needed` reads.
    precision: Precision | None = field(default=None, compare=False, metadata=INTERNAL)

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that is valid JSON: NaN and infinity become None."""
        return dict(plain(self))

    def headline(self) -> str:
        """Return the verdict, value, interval and method on one line."""
        return summary(self, "value")

    def rounded(self) -> str:
        """Return the value as text, with as many digits as its interval warrants."""
        return "unknown" if math.isnan(self.value) else self.interval.show(self.value)

    def _group_lines(self) -> list[str]:
        if self.by is None:
            return []
        return ["", groups_heading(self.by, self.level), *aligned(group_rows(self.by, self.groups))]

    def _details(self) -> list[tuple[str, str]]:
        details = [("why", self.explanation)] if self.explanation else []
        details += [
            ("warning" if w.serious else "note", f"{w.code}: {w.message}") for w in self.warnings
        ]
        if passed := dict.fromkeys(x.name for x in self.checks if x.outcome == "passed"):
            details.append(("passed", f"the checks for {', '.join(passed)}"))
        details += [("assumes", assumption) for assumption in self.assumptions]
        numbers = [
            f"{name.replace('_', ' ')} {value if isinstance(value, Interval) else short(value)}"
            for name, value in self.diagnostics.items()
            if isinstance(value, int | float | Interval)
        ]
        return [*details, ("figures", "; ".join(numbers))]

    def __str__(self) -> str:
        return "\n".join([self.headline(), *labelled(self._details()), *self._group_lines()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{label}</th><td style="text-align:left">{html.escape(text)}</td></tr>'
            for label, text in self._details()
        )
        groups = html.escape("\n".join(self._group_lines()))
        heading = f"<p><strong>{html.escape(self.headline())}</strong></p>"
        return f"{heading}<table>{rows}</table>" + f"<pre>{groups}</pre>" * bool(groups)


def with_finding(estimate: Estimate, finding: Finding) -> Estimate:
    """Return an estimate with one more check, and the verdict that follows."""
    checks = (*estimate.checks, finding.check)
    warnings = (*estimate.warnings, *filter(None, [finding.warning]))
    return replace(
        estimate, checks=checks, warnings=warnings, verdict=verdict_of(estimate.value, checks)
    )


def summary(estimate: Estimate, noun: str | None = None) -> str:
    """Return an estimate on one line. Beside a label that says what it is of, it needs no `noun`."""
    interval, method = estimate.interval, f"(method {estimate.method})"
    if estimate.verdict == "unidentified":
        return f"unidentified: {f'the {noun}' if noun else 'it'} lies in {interval} {method}"
    number = f"{noun} {estimate.rounded()}" if noun else estimate.rounded()
    level = f"{100 * estimate.level:g}%"
    if estimate.family > 1:
        joint = f"one of {estimate.family:,} that hold together at {level}"
        return f"{estimate.verdict}: {number}, interval {interval}, {joint} {method}"
    return f"{estimate.verdict}: {number}, {level} interval {interval} {method}"


def groups_heading(by: str, level: float, baseline: str = "the logger") -> str:
    return (
        f"Groups by {by!r} at each episode's first step. A positive gain is better than {baseline}. "
        f"The intervals hold together at {100 * level:g}%."
    )


def group_rows(by: str, groups: Mapping[Hashable, Group[Estimate]]) -> list[tuple[str, ...]]:
    """Return one policy's groups as text, under a row of headings."""
    rows: list[tuple[str, ...]] = [
        (by, "share", "value", "interval", "gain", "interval", "verdict")
    ]
    for label, group in groups.items():
        numbers = (x for e in (group.value, group.gain) for x in (e.rounded(), str(e.interval)))
        rows.append((str(label), percent(group.share), *numbers, verdict_and_cause(group.gain)))
    return rows


def verdict_and_cause(estimate: Estimate) -> str:
    """Return the verdict, with the code of the first warning that is against it."""
    causes = (f" ({warning.code})" for warning in estimate.warnings if warning.serious)
    return estimate.verdict + next(causes, "")

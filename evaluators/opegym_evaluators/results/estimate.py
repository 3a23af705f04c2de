"""The result of an evaluation."""

import html
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from opegym_evaluators.results.check import Check
from opegym_evaluators.results.formatting import plain, short
from opegym_evaluators.results.interval import Interval
from opegym_evaluators.results.warnings import Notice

Verdict = Literal["supported", "doubtful", "unidentified"]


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

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that is valid JSON: NaN and infinity become None."""
        return dict(plain(self))

    def headline(self) -> str:
        """Return the verdict, value, interval and method on one line."""
        if self.verdict == "unidentified":
            return f"unidentified: the value lies in {self.interval} (method {self.method})"
        return (
            f"{self.verdict}: value {self.value:.6g}, {100 * self.level:g}% interval "
            f"{self.interval} (method {self.method})"
        )

    def _details(self) -> list[tuple[str, str]]:
        details = [("why", self.explanation)] if self.explanation else []
        details += [
            ("warning" if w.serious else "note", f"{w.code}: {w.message}") for w in self.warnings
        ]
        if passed := [check.name for check in self.checks if check.outcome == "passed"]:
            details.append(("passed", f"the checks for {', '.join(passed)}"))
        details += [("assumes", assumption) for assumption in self.assumptions]
        numbers = [
            f"{name.replace('_', ' ')} {value if isinstance(value, Interval) else short(value)}"
            for name, value in self.diagnostics.items()
            if isinstance(value, int | float | Interval)
        ]
        return [*details, ("figures", "; ".join(numbers))]

    def __str__(self) -> str:
        lines = [
            textwrap.fill(
                text,
                100,
                initial_indent=f"  {label:<8} ",
                subsequent_indent=" " * 11,
                break_on_hyphens=False,
            )
            for label, text in self._details()
        ]
        return "\n".join([self.headline(), *lines])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{label}</th><td style="text-align:left">{html.escape(text)}</td></tr>'
            for label, text in self._details()
        )
        return f"<p><strong>{html.escape(self.headline())}</strong></p><table>{rows}</table>"

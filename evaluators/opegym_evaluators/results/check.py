"""Checks. One that did not run is `untested`, and never looks like one that passed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from opegym_evaluators.results.interval import NO_BIAS, BiasBound, Interval
from opegym_evaluators.results.precision import Gap
from opegym_evaluators.results.warnings import CHECKS, Notice

Outcome = Literal["passed", "failed", "untested"]
_BY_WEIGHT: tuple[Outcome, ...] = ("passed", "untested", "failed")


@dataclass(frozen=True)
class Check:
    """One question put to the log. `name` is the code of the fault that it looks for.

    `statistic` is the number that decided the `outcome`, if one did, and `reason` says why.
    """

    name: str
    outcome: Outcome
    statistic: float | None
    reason: str


@dataclass(frozen=True)
class Finding(Check):
    """A check, with what it means for the result."""

    warning: Notice | None = None
    assumes: tuple[str, ...] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    #: Widens the interval, for a fault too small to fail the check.
    bias_bound: BiasBound = NO_BIAS
    #: Takes the value's place, for a fault that leaves it unidentified.
    bound: Interval | None = None
    testable: bool = True
    #: The share of the `bias_bound`, or the width of the `bound`, that more episodes would leave.
    lasting: float = 0.0
    #: Where the target goes and the log does not.
    gaps: tuple[Gap, ...] = ()

    @property
    def check(self) -> Check:
        return Check(self.name, self.outcome, self.statistic, self.reason)


def tested(
    name: str,
    statistic: float | None,
    *,
    fails: bool,
    message: str,
    notable: bool = False,
    **effects: Any,
) -> Finding:
    """Return a check that ran. `message` is its warning if it `fails`, and a note if `notable`."""
    statistic = None if statistic is None else float(statistic)
    warning = Notice(name, message, serious=bool(fails)) if fails or notable else None
    reason = message if warning else CHECKS[name]
    return Finding(name, "failed" if fails else "passed", statistic, reason, warning, **effects)


def passed(name: str, reason: str, **effects: Any) -> Finding:
    """Return a check that the kind of log settles, such as that one step has no past."""
    return Finding(name, "passed", None, reason, **effects)


def untested(name: str, reason: str, **effects: Any) -> Finding:
    """Return a check that could not be made here. `reason` says what would settle it."""
    warning = Notice("untested", f"The check for {name} could not be made. {reason}")
    return Finding(name, "untested", None, reason, warning, **effects)


def assumed(name: str, assumption: str, **effects: Any) -> Finding:
    """Return an assumption that no log of this kind could check. It is named, and is no check."""
    return Finding(
        name, "untested", None, assumption, assumes=(assumption,), testable=False, **effects
    )


def most_telling(findings: Iterable[Finding]) -> list[Finding]:
    """Return one finding of each name: a failure, or else one that is untested."""
    kept: dict[str, Finding] = {}
    for finding in findings:
        rivals = (kept.get(finding.name, finding), finding)
        kept[finding.name] = max(rivals, key=_weight)
    return list(kept.values())


def _weight(finding: Finding) -> tuple[bool, int]:
    """Return a finding's rank. An assumption that bears a check's name must not hide that check."""
    return finding.testable, _BY_WEIGHT.index(finding.outcome)

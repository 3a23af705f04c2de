"""From a score and its checks to an `Estimate`."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

from opegym_evaluators.checks.episodes import check_episode_count
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.intervals.reported import Reported
from opegym_evaluators.results import (
    Allowance,
    Assessment,
    Check,
    Estimate,
    Finding,
    Interval,
    Notice,
    Result,
    Score,
    Verdict,
    most_telling,
    tested,
)
from opegym_evaluators.sample import Question


def allow_for(assessment: Assessment) -> Score:
    """Return the score with the room that its checks ask for, or with the bound that replaces it."""
    score, findings = assessment.score, most_telling(assessment.findings)
    if bounds := tuple(finding.bound for finding in findings if finding.bound is not None):
        return replace(score, value=math.nan, bounds=bounds)
    allowances = (finding.allowance for finding in findings)
    return replace(score, allowance=reduce(Allowance.plus, allowances, score.allowance))


def conclude(
    question: Question,
    method: Method,
    reported: Reported,
    found: Iterable[Finding],
    unread: Iterable[str],
) -> Result:
    score, interval, _, standard_error = reported
    every = [*found, *reported.findings, check_episode_count(question.sample)]
    if question.options.learned and not method.allows_learned_target:
        message = "The target was trained on this log, which flatters it. Use 'adaptive', or other episodes."
        every.append(tested("learned-target", None, fails=True, message=message))
    findings = sorted(most_telling(every), key=lambda finding: finding.bound is None)
    warnings = [*(finding.warning for finding in findings if finding.warning), *score.notes]
    for name in sorted(unread):
        message = f"'{method.name}' does not read the option {name} here, so it has no effect."
        warnings.append(Notice("unused-option", message, serious=False))
    assumptions = [*score.assumes, *(text for finding in every for text in finding.assumes)]
    assumptions += filter(None, [question.target.policy.description])
    estimate = Estimate(
        value=float(score.value),
        interval=Interval(float(interval.low), float(interval.high)),
        method=method.name,
        verdict=verdict_of(score.value, findings),
        level=question.options.level,
        warnings=tuple(warnings),
        assumptions=tuple(dict.fromkeys(assumptions)),
        diagnostics=_diagnostics(question, reported, every),
        checks=tuple(finding.check for finding in findings),
    )
    return Result(estimate, score, standard_error)


def verdict_of(value: float, checks: Iterable[Check]) -> Verdict:
    if math.isnan(value):
        return "unidentified"
    return "doubtful" if any(check.outcome == "failed" for check in checks) else "supported"


def with_finding(estimate: Estimate, finding: Finding) -> Estimate:
    """Return an estimate with one more check, and the verdict that follows."""
    checks = (*estimate.checks, finding.check)
    warnings = (*estimate.warnings, *filter(None, [finding.warning]))
    return replace(
        estimate, checks=checks, warnings=warnings, verdict=verdict_of(estimate.value, checks)
    )


def _diagnostics(question: Question, reported: Reported, findings: list[Finding]) -> dict[str, Any]:
    sample = question.sample
    diagnostics: dict[str, Any] = {"episodes": sample.episodes, "steps": sample.steps}
    if unfinished := sample.episodes - sample.census.finished:
        diagnostics["unfinished_episodes"] = unfinished
    diagnostics |= reported.score.diagnostics
    for finding in findings:
        diagnostics |= finding.diagnostics
    if reported.standard_error is not None:
        diagnostics["standard_error"] = reported.standard_error
    return diagnostics

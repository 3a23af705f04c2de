"""From a score and its checks to an `Estimate`."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

from opegym_evaluators.data import Estimand
from opegym_evaluators.decisions.shrinking import precision_of
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.inference.reported import Reported
from opegym_evaluators.premises.episodes import check_episode_count
from opegym_evaluators.premises.tables import check_table
from opegym_evaluators.premises.target import check_target
from opegym_evaluators.results import (
    ESTIMATOR,
    Assessment,
    BiasBound,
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
    untested,
)

#: Any check of a group settles it.
_ALWAYS_AT_STAKE = (
    ("logger-saw-more", "wrong-propensities", "poor-fit", "too-few-states"),
    ("no-overlap", "low-sample-size", "unvisited-cells", "extrapolation", "weak-proxy"),
)


def allow_for(assessment: Assessment) -> Score:
    """Return the score with the room that its checks ask for, or with the bound that replaces it."""
    score, findings = assessment.score, most_telling(assessment.findings)
    if bounds := tuple(finding.bound for finding in findings if finding.bound is not None):
        return replace(score, value=math.nan, bounds=bounds)
    parts = {ESTIMATOR: score.bias_bound} | {
        finding.name: finding.bias_bound for finding in findings
    }
    return replace(score, bias_bound=reduce(BiasBound.plus, parts.values()), bias_bounds=parts)


def conclude(
    estimand: Estimand,
    method: Method,
    reported: Reported,
    found: Iterable[Finding],
    unread: frozenset[str],
) -> Result:
    score, interval, _, standard_error = reported
    every = [*found, *reported.findings, check_episode_count(estimand.data)]
    every += check_table(estimand, method.allows_for_drop_out or method.gives_bounds)
    if estimand.options.learned and not method.allows_learned_target:
        message = "The target was trained on this log, which flatters it. Use 'adaptive', or other episodes."
        every.append(tested("learned-target", None, fails=True, message=message))
    if method.off_policy:
        every += check_target(estimand)
    if method.off_policy and not method.gives_bounds:
        every += _omitted({finding.name for finding in every})
    findings = sorted(most_telling(every), key=lambda finding: finding.bound is None)
    warnings = [*(finding.warning for finding in findings if finding.warning), *score.notes]
    warnings += unused_options(method.name, unread)
    warnings += [Notice(*note, serious=False) for note in estimand.target.policy.notes]
    assumptions = [*score.assumes, *(text for finding in every for text in finding.assumes)]
    assumptions += filter(None, [estimand.target.policy.description])
    checks = tuple(finding.check for finding in findings if finding.testable)
    estimate = Estimate(
        value=float(score.value),
        interval=Interval(float(interval.low), float(interval.high)),
        method=method.name,
        verdict=verdict_of(score.value, checks),
        level=estimand.options.level,
        warnings=tuple(warnings),
        assumptions=tuple(dict.fromkeys(assumptions)),
        diagnostics=_diagnostics(estimand, reported, every),
        checks=checks,
        precision=precision_of(estimand, method, score, interval, findings),
    )
    return Result(estimate, score, standard_error, unread)


def _omitted(made: set[str]) -> list[Finding]:
    """A record that leaves out confounding or overlap gets no benefit of the doubt."""
    reason = "The method's record lists no assumption that makes it."
    return [untested(names[0], reason) for names in _ALWAYS_AT_STAKE if made.isdisjoint(names)]


def unused_options(method: str, unread: frozenset[str]) -> list[Notice]:
    message = "'{}' does not read the option {} here, so it has no effect."
    return [
        Notice("unused-option", message.format(method, x), serious=False) for x in sorted(unread)
    ]


def verdict_of(value: float, checks: Iterable[Check]) -> Verdict:
    """The burden of proof is on the result: a check that did not run has not passed."""
    if math.isnan(value):
        return "unidentified"
    return "supported" if all(check.outcome == "passed" for check in checks) else "doubtful"


def with_finding(estimate: Estimate, finding: Finding) -> Estimate:
    """Return an estimate with one more check, and the verdict that follows."""
    checks = (*estimate.checks, finding.check)
    warnings = (*estimate.warnings, *filter(None, [finding.warning]))
    return replace(
        estimate, checks=checks, warnings=warnings, verdict=verdict_of(estimate.value, checks)
    )


def _diagnostics(estimand: Estimand, reported: Reported, findings: list[Finding]) -> dict[str, Any]:
    data = estimand.data
    diagnostics: dict[str, Any] = {"episodes": data.episodes, "steps": data.steps}
    if unfinished := data.episodes - data.summary.finished:
        diagnostics["unfinished_episodes"] = unfinished
    diagnostics |= reported.score.diagnostics
    for finding in findings:
        diagnostics |= finding.diagnostics
    if reported.standard_error is not None:
        diagnostics["standard_error"] = reported.standard_error
    return diagnostics

"""A learned policy's value and gain on the episodes that it never saw."""

from dataclasses import replace
from typing import NamedTuple

from opegym_core.errors import NotApplicableError
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.decisions import auto
from opegym_evaluators.decisions.gain import (
    Evaluator,
    values_and_gains_as_asked,
)
from opegym_evaluators.decisions.rules import Plan
from opegym_evaluators.decisions.shrinking import for_whole_log
from opegym_evaluators.decisions.verdict import verdict_of, with_finding
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.improve.rule_gains import ScoredRule, gains_of_rules
from opegym_evaluators.improve.splitting import Split
from opegym_evaluators.options import Options
from opegym_evaluators.results import Check, Estimate, Notice, Result, tested, untested
from opegym_evaluators.results.warnings import OF_THE_LOG

_NAME = "the policy"
#: The same checks of the log, without the cost of an outcome model.
_CHEAPER_TWIN = {"wdr": "wpdis", "dr": "pdis"}
_MISSED_CONFOUNDING = (
    "The logger acted on the hidden state, which the fit to the scored half misses. "
    "Collect more episodes."
)


class HeldOut(NamedTuple):
    value: Estimate
    gain: Estimate
    rules: tuple[ScoredRule, ...]


def score(
    policy: LearnedPolicy,
    whole: Batch,
    parts: Split,
    options: Options,
    steps: Plan,
    evaluator: Evaluator,
) -> HeldOut:
    """Evaluate on the scoring part, by the methods that `steps` allows for the whole log."""
    if evaluator.method == "auto" and whole.summary.longest > 1 and whole.discrete:
        evaluator = _following(steps, evaluator)
    on_the_whole = Estimand(whole, policy, options)
    held_out = Estimand(parts.scoring, policy, options)
    value, gain = values_and_gains_as_asked({_NAME: held_out}, options.level, evaluator)[_NAME]
    rules = gains_of_rules(policy, held_out, evaluator)
    estimates = [value, *(rule.value for rule in rules)]
    supported = next((each for each in estimates if each.verdict == "supported"), None)
    audit = None if supported is None else _audit(on_the_whole, supported.method, evaluator)
    faults = _faults_of(audit, value) if isinstance(audit, Estimate) else []

    def finished(estimate: Estimate, *also: str) -> Estimate:
        estimate = for_whole_log(estimate, whole)
        if isinstance(audit, NotApplicableError):
            estimate = with_finding(estimate, untested("faults of the whole log", str(audit)))
        assumptions = (*estimate.assumptions, *parts.assumes, *also)
        return replace(_with_faults(faults, estimate), assumptions=assumptions)

    against = f"The logger's value is its mean over the {parts.scoring.episodes:,} scored episodes"
    against += ", which came last in the log." if parts.by_time else "."
    rules = [replace(r, value=finished(r.value), gain=finished(r.gain)) for r in rules]
    return HeldOut(finished(value), finished(gain, against), tuple(rules))


def _following(steps: Plan, evaluator: Evaluator) -> Evaluator:
    def evaluate(estimand: Estimand, _: str) -> Result:
        return auto.choose(estimand, evaluator.run, steps)

    return replace(evaluator, evaluate=evaluate)


def _audit(
    on_the_whole: Estimand, method: str, evaluator: Evaluator
) -> Estimate | NotApplicableError:
    """Run the method on the whole log for its checks. Its value is flattered, and goes unused."""
    try:
        return evaluator.run(on_the_whole, METHODS[_CHEAPER_TWIN.get(method, method)]).estimate
    except NotApplicableError as refusal:
        return refusal


def _faults_of(audit: Estimate, on_the_part: Estimate) -> list[Check]:
    """Return the faults of the log that the audit shows."""
    failed = [c for c in audit.checks if c.outcome == "failed" and c.name in OF_THE_LOG]
    in_whole, in_part = (e.diagnostics.get("logger_sees_state") for e in (audit, on_the_part))
    if in_whole and not in_part:
        failed.append(tested("poor-fit", None, fails=True, message=_MISSED_CONFOUNDING).check)
    return [replace(check, reason=f"In the whole log: {check.reason}") for check in failed]


def _with_faults(faults: list[Check], estimate: Estimate) -> Estimate:
    """Return an estimate that also fails these checks."""
    if not faults:
        return estimate
    failed = {fault.name for fault in faults}
    checks = (*(check for check in estimate.checks if check.name not in failed), *faults)
    warnings = (*estimate.warnings, *(Notice(fault.name, fault.reason) for fault in faults))
    return replace(
        estimate, checks=checks, warnings=warnings, verdict=verdict_of(estimate.value, checks)
    )

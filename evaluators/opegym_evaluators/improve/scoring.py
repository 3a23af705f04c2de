"""A learned policy's value and gain on the episodes that it never saw."""

from dataclasses import replace
from typing import NamedTuple

from opegym_core.errors import NotApplicableError
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_evaluators.auto.table import Plan
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.decisions.gain import (
    values_and_gains,
)
from opegym_evaluators.estimators.base import Estimator
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.estimators.weighted import Weighted
from opegym_evaluators.evaluation import AUTO, Method
from opegym_evaluators.improve.rule_gains import ScoredRule, gains_of_rules
from opegym_evaluators.improve.splitting import Split
from opegym_evaluators.options import Options
from opegym_evaluators.results import Check, Estimate, Notice, tested, untested
from opegym_evaluators.results.warnings import OF_THE_LOG
from opegym_evaluators.running import run, verdict_of, with_finding

_NAME = "the policy"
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
    method: Method,
) -> HeldOut:
    """Evaluate on the scoring part, by the methods that `steps` allows for the whole log."""
    if method == AUTO and whole.summary.longest > 1 and whole.discrete:
        method = steps
    on_the_whole = Estimand(whole, policy, options)
    held_out = Estimand(parts.scoring, policy, options)
    value, gain = values_and_gains({_NAME: held_out}, method)[_NAME]
    rules = gains_of_rules(policy, held_out, method)
    estimates = [value, *(rule.value for rule in rules)]
    supported = next((each for each in estimates if each.verdict == "supported"), None)
    audit = None if supported is None else _audit(on_the_whole, supported.method, method)
    faults = _faults_of(audit, value) if isinstance(audit, Estimate) else []

    def finished(estimate: Estimate, *also: str) -> Estimate:
        estimate = _for_whole_log(estimate, whole)
        if isinstance(audit, NotApplicableError):
            estimate = with_finding(estimate, untested("faults of the whole log", str(audit)))
        assumptions = (*estimate.assumptions, *parts.assumes, *also)
        return replace(_with_faults(faults, estimate), assumptions=assumptions)

    against = f"The logger's value is its mean over the {parts.scoring.episodes:,} scored episodes"
    against += ", which came last in the log." if parts.by_time else "."
    rules = [replace(r, value=finished(r.value), gain=finished(r.gain)) for r in rules]
    return HeldOut(finished(value), finished(gain, against), tuple(rules))


def _for_whole_log(estimate: Estimate, whole: Batch) -> Estimate:
    """Return an estimate from a part of a log, whose precision counts the `whole` that it grows with."""
    if (precision := estimate.precision) is None:
        return estimate
    precision = replace(
        precision,
        episodes=whole.episodes,
        units=None if whole.clusters.declared is None else whole.clusters.count,
        scored_share=precision.episodes / whole.episodes,
    )
    return replace(estimate, precision=precision)


def _audit(on_the_whole: Estimand, name: str, asked: Method) -> Estimate | NotApplicableError:
    """Return a method's result on the whole log, for its checks. Its value is flattered and unused."""
    method = asked if isinstance(asked, Estimator) else METHODS[name]
    if isinstance(
        method, Weighted
    ):  # It makes the same checks without the cost of an outcome model.
        method = replace(method, doubly_robust=False)
    try:
        return run(on_the_whole, method).estimate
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

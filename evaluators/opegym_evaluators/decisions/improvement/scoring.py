"""A learned policy's value and gain on the episodes that it never saw."""

from dataclasses import replace
from typing import NamedTuple

from opegym_core.errors import NotApplicableError
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_evaluators.decisions import auto
from opegym_evaluators.decisions.gain import (
    AVERAGED_LOGGER,
    Evaluator,
    values_and_gains,
)
from opegym_evaluators.decisions.improvement.one_step import gains_of_rules
from opegym_evaluators.decisions.improvement.splitting import Split
from opegym_evaluators.decisions.rules import Plan
from opegym_evaluators.decisions.shrinking import for_whole_log
from opegym_evaluators.decisions.verdict import verdict_of
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.options import Options
from opegym_evaluators.results import Estimate, Notice, Result
from opegym_evaluators.results.estimate import Group
from opegym_evaluators.sample import Question, Sample

_NAME = "the policy"
#: Faults of a log or of its model, which more episodes show better. Overlap is the part's own.
_OF_THE_LOG = frozenset(
    {"hidden-state", "logger-saw-more", "logger-remembers", "changing-dynamics", "adaptive-log"}
    | {"wrong-propensities", "miscalibrated-propensities", "contradicted-propensities"}
    | {"mean-weight", "drop-out", "repeated-units", "reward-drift", "too-few-states", "poor-fit"}
    | {"logger-follows-reading"}
)
#: The same checks of the log, without the cost of an outcome model.
_CHEAPER_TWIN = {"wdr": "wpdis", "dr": "pdis"}


class HeldOut(NamedTuple):
    value: Estimate
    gain: Estimate
    rules: dict[str, Group[Estimate]]


def score(
    policy: LearnedPolicy,
    whole: Sample,
    parts: Split,
    options: Options,
    steps: Plan,
    evaluator: Evaluator,
) -> HeldOut:
    """Evaluate on the scoring part, by the methods that `steps` allows for the whole log."""
    if evaluator.method == "auto" and whole.census.longest > 1 and whole.discrete:
        evaluator = _following(steps, evaluator)
    on_the_whole = Question(whole, policy, options)
    value, gain = values_and_gains({_NAME: on_the_whole}, parts.scoring, options, evaluator)[_NAME]
    rules = gains_of_rules(policy, parts.scoring, options, evaluator)
    estimates = [value, *(rule.value for rule in rules.values())]
    supported = next((each for each in estimates if each.verdict == "supported"), None)
    audit = None if supported is None else _audit(on_the_whole, supported.method, evaluator)

    def finished(estimate: Estimate, *also: str) -> Estimate:
        estimate = for_whole_log(estimate, whole)
        kept = [text for text in estimate.assumptions if text != AVERAGED_LOGGER]
        return replace(_with_faults_of(audit, estimate), assumptions=(*kept, *parts.assumes, *also))

    against = f"The logger's value is its mean over the {parts.scoring.episodes:,} scored episodes"
    against += ", which came last in the log." if parts.by_time else "."
    rules = {name: Group(r.share, finished(r.value), finished(r.gain)) for name, r in rules.items()}
    return HeldOut(finished(value), finished(gain, against), rules)


def _following(steps: Plan, evaluator: Evaluator) -> Evaluator:
    def evaluate(question: Question, _: str) -> Result:
        return auto.choose(question, evaluator.run, steps)

    return replace(evaluator, evaluate=evaluate)


def _audit(on_the_whole: Question, method: str, evaluator: Evaluator) -> Estimate | None:
    """Run the method on the whole log for its checks. Its value is flattered, and goes unused."""
    try:
        return evaluator.run(on_the_whole, METHODS[_CHEAPER_TWIN.get(method, method)]).estimate
    except NotApplicableError:
        return None


def _with_faults_of(audit: Estimate | None, estimate: Estimate) -> Estimate:
    """Return an estimate that also fails whatever check of the log the audit failed."""
    checks = () if audit is None else audit.checks
    faults = [
        replace(check, reason=f"In the whole log: {check.reason}")
        for check in checks
        if check.outcome == "failed" and check.name in _OF_THE_LOG
    ]
    if not faults:
        return estimate
    failed = {fault.name for fault in faults}
    checks = (*(check for check in estimate.checks if check.name not in failed), *faults)
    warnings = (*estimate.warnings, *(Notice(fault.name, fault.reason) for fault in faults))
    return replace(
        estimate, checks=checks, warnings=warnings, verdict=verdict_of(estimate.value, checks)
    )

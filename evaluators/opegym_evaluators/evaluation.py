"""The whole path: sample → checks → choice → fits → score → interval → verdict."""

from dataclasses import replace

from opegym_core.errors import unknown
from opegym_evaluators.data import Estimand, cached
from opegym_evaluators.decisions import auto, verdict
from opegym_evaluators.decisions.agenda import Agenda
from opegym_evaluators.decisions.comparison import Comparison
from opegym_evaluators.decisions.confirmation import confirm
from opegym_evaluators.decisions.gain import Evaluator
from opegym_evaluators.decisions.groups import evaluate_groups, of_policy
from opegym_evaluators.decisions.rules import method_of_fit
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.inference.reported import report_interval
from opegym_evaluators.premises.tails import check_tail
from opegym_evaluators.results import Assessment, Estimate, Result


@cached
def evaluate(estimand: Estimand, name: str) -> Result:
    """Answer by the named method, or by the one that the log's checks point to."""
    if name not in ["auto", *METHODS]:
        raise unknown("method", name, ["auto", *METHODS])
    if name == "auto" and estimand.options.fit is not None:
        name = method_of_fit(estimand.options.fit)
    return auto.choose(estimand, run) if name == "auto" else run(estimand, METHODS[name])


def compare(agenda: Agenda, name: str) -> Comparison:
    return Comparison(agenda, Evaluator(name, evaluate, run))


def estimate(agenda: Agenda, name: str) -> Estimate:
    """Answer an agenda's one question, for the whole log and for each of its groups."""
    ((policy, estimand),) = agenda.estimands.items()
    whole = evaluate(estimand, name).estimate
    if agenda.grouping is None:
        return whole
    groups = evaluate_groups(agenda.estimands, agenda.grouping, Evaluator(name, evaluate, run))
    return replace(whole, by=agenda.grouping.column, groups=of_policy(groups, policy))


@cached
def run(estimand: Estimand, method: Method) -> Result:
    """Hold a method to its record: it sees only its options, and each of its assumptions is checked."""
    method = method.for_estimand(estimand)
    unread = method.unread(estimand.options)
    if unread:
        estimand = estimand.with_options(estimand.options.without(unread))
    assessment = _assess(estimand, method)
    reported = report_interval(estimand, verdict.allow_for(assessment), method.estimator)
    return verdict.conclude(estimand, method, reported, assessment.findings, unread)


@cached
def _assess(estimand: Estimand, method: Method) -> Assessment:
    score = method.estimator(estimand)  # It asks for the fits, which are shared.
    findings = (finding for check in method.assumptions for finding in check(estimand, score))
    assessment = Assessment(score, tuple(findings))
    if (reference := method.confirmed_by) is not None:
        assessment = confirm(estimand, assessment, lambda: _assess(estimand, reference))
    if assessment.score.influence is not None and not assessment.score.bounds:
        tail = check_tail(estimand, assessment.score)
        return Assessment(assessment.score, (*assessment.findings, tail))
    return assessment

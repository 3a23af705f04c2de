"""The whole path: sample → checks → choice → fits → score → interval → verdict."""

from dataclasses import replace

from opegym_core.errors import unknown
from opegym_evaluators.checks.tails import check_tail
from opegym_evaluators.decisions import auto, verdict
from opegym_evaluators.decisions.agenda import Agenda
from opegym_evaluators.decisions.comparison import Comparison
from opegym_evaluators.decisions.confirmation import confirm
from opegym_evaluators.decisions.gain import Evaluator
from opegym_evaluators.decisions.groups import evaluate_groups, of_policy
from opegym_evaluators.decisions.rules import method_of_fit
from opegym_evaluators.estimators.method import Method
from opegym_evaluators.estimators.methods import METHODS
from opegym_evaluators.intervals.reported import report_interval
from opegym_evaluators.results import Assessment, Estimate, Result
from opegym_evaluators.sample import Question, cached


@cached
def evaluate(question: Question, name: str) -> Result:
    """Answer by the named method, or by the one that the log's checks point to."""
    if name not in ["auto", *METHODS]:
        raise unknown("method", name, ["auto", *METHODS])
    if name == "auto" and question.options.fit is not None:
        name = method_of_fit(question.options.fit)
    return auto.choose(question, run) if name == "auto" else run(question, METHODS[name])


def compare(agenda: Agenda, name: str) -> Comparison:
    return Comparison(agenda, Evaluator(name, evaluate, run))


def estimate(agenda: Agenda, name: str) -> Estimate:
    """Answer an agenda's one question, for the whole log and for each of its groups."""
    ((policy, question),) = agenda.questions.items()
    whole = evaluate(question, name).estimate
    if agenda.grouping is None:
        return whole
    groups = evaluate_groups(agenda.questions, agenda.grouping, Evaluator(name, evaluate, run))
    return replace(whole, by=agenda.grouping.column, groups=of_policy(groups, policy))


@cached
def run(question: Question, method: Method) -> Result:
    """Hold a method to its record: it sees only its options, and each of its assumptions is checked."""
    method = method.for_question(question)
    unread = method.unread(question.options)
    if unread:
        question = question.with_options(question.options.without(unread))
    assessment = _assess(question, method)
    reported = report_interval(question, verdict.allow_for(assessment), method.estimator)
    return verdict.conclude(question, method, reported, assessment.findings, unread)


@cached
def _assess(question: Question, method: Method) -> Assessment:
    score = method.estimator(question)  # It asks for the fits, which are shared.
    findings = (finding for check in method.assumptions for finding in check(question, score))
    assessment = Assessment(score, tuple(findings))
    if (reference := method.confirmed_by) is not None:
        assessment = confirm(question, assessment, lambda: _assess(question, reference))
    if assessment.score.influence is not None and not assessment.score.bounds:
        tail = check_tail(question, assessment.score)
        return Assessment(assessment.score, (*assessment.findings, tail))
    return assessment

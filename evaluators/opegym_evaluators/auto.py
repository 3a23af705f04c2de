"""`auto`: the most precise method that is valid for this log."""

import dataclasses

from opegym_core.errors import NotApplicableError
from opegym_evaluators.judging import Result, run_method
from opegym_evaluators.question import Question


def valid_methods(question: Question) -> tuple[list[str], str]:
    """Return the methods to try, most precise first, and the reason for them."""
    evidence = question.evidence
    if not evidence.discrete:
        return ["wpdis"], "The observations or actions are continuous, so only weights apply."
    if not (evidence.hides_state or evidence.logger_saw_more):
        return [
            "model",
            "wdr",
        ], "Nothing suggests that the observation is less than the whole state."
    if evidence.has_true_propensities:
        return [
            "wdr",
            "wpdis",
        ], "The log hides part of the state, but true propensities keep weights valid."
    return [
        "model"
    ], "The log hides part of the state and has no true propensities, so no method is valid."


def choose(question: Question) -> Result:
    methods, reason = valid_methods(question)
    results, refusals = [], []
    for method in methods:
        try:
            results.append(run_method(question, method))
        except NotApplicableError as refusal:
            refusals.append(refusal)
    if not results:
        raise refusals[0]
    best = next((r for r in results if r.estimate.verdict == "supported"), results[0])
    return Result(dataclasses.replace(best.estimate, explanation=reason), best.answer)

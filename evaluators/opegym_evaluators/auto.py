"""`auto`: the most precise method that is valid for this log, checked against the others."""

import dataclasses
from collections.abc import Iterator

from opegym_core import spaces
from opegym_core.errors import NotApplicableError
from opegym_evaluators.adaptive import certified
from opegym_evaluators.judging import Result, run_method
from opegym_evaluators.question import Question

_CHEAP_CERTIFICATE = 1e8


def valid_methods(question: Question) -> tuple[list[str], str]:
    """Return the methods to try, most precise first, and the reason for them."""
    evidence = question.evidence
    if not question.has_tables:
        return [
            "wdr",
            "wpdis",
            "fqe",
        ], "The observations are features, or the actions are continuous."
    if not (evidence.hides_state or evidence.logger_saw_more):
        if evidence.adapts or question.options.learned:
            return ["adaptive"], "The logger or the target learned from these episodes."
        return [
            "model",
            "wdr",
        ], "Nothing suggests that the observation is less than the whole state."
    if evidence.has_true_propensities:
        return ["wdr", "latent"], "The log hides part of the state, but has true propensities."
    several_parts = isinstance(question.log.info.observation_space, spaces.Product)
    return [
        "latent",
        "decoupled" if several_parts else "proximal-history",
    ], "The log hides part of the state."


def _results(question: Question, methods: list[str]) -> Iterator[Result]:
    for method in methods:
        try:
            yield run_method(question, method)
        except NotApplicableError:
            continue


def choose(question: Question) -> Result:
    methods, reason = valid_methods(question)
    results = list(_results(question, methods)) or [run_method(question, "bounds")]
    best = next((r for r in results if r.estimate.verdict == "supported"), results[0])
    if best.estimate.method == "adaptive" and certified.work(question) < _CHEAP_CERTIFICATE:
        for proven in _results(question, ["certified"]):
            diagnostics = {
                **best.estimate.diagnostics,
                "certified_interval": proven.estimate.interval,
            }
            best = Result(dataclasses.replace(best.estimate, diagnostics=diagnostics), best.answer)
    return Result(dataclasses.replace(best.estimate, explanation=reason), best.answer)

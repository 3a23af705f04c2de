"""The evaluators' entry point."""

from opegym_core.errors import unknown
from opegym_evaluators import auto
from opegym_evaluators.judging import Result, run_method
from opegym_evaluators.methods import METHODS
from opegym_evaluators.question import Question


def answer(question: Question, method: str) -> Result:
    if method not in ["auto", *METHODS]:
        raise unknown("method", method, ["auto", *METHODS])
    if method == "auto" and question.options.fit is not None:
        method = "latent"
    return auto.choose(question) if method == "auto" else run_method(question, method)

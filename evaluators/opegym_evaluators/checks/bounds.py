"""Does a limit on the confounding help, and does the log allow it?"""

from collections.abc import Iterator

from opegym_evaluators.checks.drift import check_drift
from opegym_evaluators.fits.propensities import estimated_source, fit_propensities
from opegym_evaluators.fits.support import MOST_UNCOVERED_FOR_BOUNDS, uncovered_share
from opegym_evaluators.results import Finding, Score, intersection, tested
from opegym_evaluators.sample import Question


def limited_confounding(question: Question, score: Score) -> Iterator[Finding]:
    kind = question.options.confounder
    if kind == "persistent":
        share = uncovered_share(
            question, fit_propensities(question, estimated_source(question.sample))
        )
        message = "The log never shows some of the target's actions, so no odds ratio helps. Explore more."
        yield tested("no-overlap", share, fails=share > MOST_UNCOVERED_FOR_BOUNDS, message=message)
    if question.options.odds_ratio is not None:  # The logged odds are those of one fixed logger.
        yield check_drift(question.sample)
    width = intersection(score.bounds).width
    message = (
        f"The {kind} bound contradicts the assumption-free one, which is shown. Raise odds_ratio."
    )
    yield tested("empty-bound", width, fails=width < 0, message=message)

"""Does a limit on the confounding help, and does the log allow it?"""

from collections.abc import Iterator

from opegym_evaluators.data import Estimand
from opegym_evaluators.nuisance.propensities import estimated_source, fit_propensities
from opegym_evaluators.nuisance.support import MOST_UNCOVERED_FOR_BOUNDS, uncovered_share
from opegym_evaluators.premises.drift import check_drift
from opegym_evaluators.results import Finding, Score, intersection, tested


def limited_confounding(estimand: Estimand, score: Score) -> Iterator[Finding]:
    kind = estimand.options.confounder
    if kind == "persistent":
        share = uncovered_share(
            estimand, fit_propensities(estimand, estimated_source(estimand.data))
        )
        message = "The log never shows some of the target's actions, so no odds ratio helps. Explore more."
        yield tested("no-overlap", share, fails=share > MOST_UNCOVERED_FOR_BOUNDS, message=message)
    if estimand.options.odds_ratio is not None:  # The logged odds are those of one fixed logger.
        yield check_drift(estimand.data)
    width = intersection(score.bounds).width
    message = (
        f"The {kind} bound contradicts the assumption-free one, which is shown. Raise odds_ratio."
    )
    yield tested("empty-bound", width, fails=width < 0, message=message)

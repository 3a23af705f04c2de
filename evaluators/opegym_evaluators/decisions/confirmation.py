"""A model's value, confirmed by a doubly robust estimate."""

from collections.abc import Callable
from dataclasses import replace

from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Estimand
from opegym_evaluators.estimators.weighted import reaching
from opegym_evaluators.results import Assessment, tested

_UNCONFIRMED = (
    "Weights cannot check this regressor here, and the interval cannot show all of its bias. "
    "Use the value to rank policies, and confirm it with a log nearer the target."
)


def confirm(
    estimand: Estimand, model: Assessment, assess_reference: Callable[[], Assessment]
) -> Assessment:
    """The correction measures the model's bias, and the interval must allow for its noise."""
    unconfirmed = tested("unchecked-model", None, fails=True, message=_UNCONFIRMED)
    try:
        robust, findings = assess_reference()
    except NotApplicableError:
        return Assessment(model.score, (*model.findings, unconfirmed))
    if all(finding.outcome == "passed" for finding in findings if finding.testable):
        score = reaching(replace(model.score, influence=robust.influence), robust.value)
        confirmed = tested("unchecked-model", robust.value - score.value, fails=False, message="")
        # The interval now holds by the weights alone, so their checks replace any that did not run.
        settled = (finding for finding in model.findings if finding.outcome != "untested")
        return Assessment(score, (*settled, *findings, confirmed))
    # With one step there is no later state to extrapolate from, so the weights' bound stands.
    bounds = [f for f in findings if f.bound is not None and estimand.data.summary.longest == 1]
    return Assessment(model.score, (*model.findings, *(bounds or [unconfirmed])))

"""`fqe`: on tables it is `model`. With features, weights check the regressor wherever they can."""

from opegym_core.errors import NotApplicableError
from opegym_evaluators.classical.model import estimate_model
from opegym_evaluators.classical.weighted import allow_for_gap, estimate_weighted
from opegym_evaluators.estimate import Notice
from opegym_evaluators.question import Answer, Question


def estimate_fqe(question: Question) -> Answer:
    if question.has_tables and question.options.q_model is None:
        return estimate_model(question)
    _ = question.log  # Refuses shards.
    from opegym_evaluators.features.fitted_q import estimate_with_features  # Loads scikit-learn.

    answer = estimate_with_features(question)
    try:
        corrected = estimate_weighted(question, normalised=True, doubly_robust=True)
    except NotApplicableError:
        corrected = None
    if corrected is not None and not any(warning.serious for warning in corrected.warnings):
        # The correction measures the regressor's bias, and the interval must allow for its noise.
        answer.influence, answer.blocks, answer.slack = corrected.influence, None, (0.0, 0.0)
        allow_for_gap(answer, corrected.value)
    elif (
        corrected is not None and corrected.interval is not None and question.evidence.longest == 1
    ):
        answer.diagnostics["uncovered_share"] = corrected.diagnostics["uncovered_share"]
        answer.give_up(corrected.interval, corrected.warnings[0])
    else:
        answer.warnings.append(
            Notice(
                "unchecked-model",
                "Weights cannot check this regressor here, and the interval cannot show all of its bias. "
                "Use the value to rank policies, and confirm it with a log nearer the target.",
            )
        )
    return answer

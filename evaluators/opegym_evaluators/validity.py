"""The warnings and assumptions that several methods share."""

import dataclasses

from opegym_evaluators.estimate import Notice
from opegym_evaluators.question import Answer, Question

UNTESTABLE = "No log can rule out a confounder without memory."
NO_CONFOUNDER = (
    "The logger acted on nothing that affects outcomes and is missing from the observation. "
    + UNTESTABLE
)
NO_OTHER_CONFOUNDER = "Nothing else moved both the logger and the outcomes. " + UNTESTABLE
WHOLE_STATE = "The observation is the whole state."
SAME_EVERY_STEP = "The dynamics are the same at every step."
TRUE_PROPENSITIES = "The recorded propensities are the probabilities that the logger really used."


def require_no_confounding(question: Question, answer: Answer) -> None:
    """Add the checks for a method that takes the observation for all that the logger saw."""
    evidence = question.evidence
    if evidence.discrete and evidence.longest > 1:
        answer.diagnostics["hidden_state_p"] = evidence.hidden_state_p
    if evidence.hides_state:
        answer.warnings.append(
            Notice(
                "hidden-state",
                "The step before predicts what happens next, so the observation is not the whole "
                f"state (p = {evidence.hidden_state_p:.2g}), and this estimate may be far off with "
                "any amount of data. Try 'latent', or record the logger's propensities.",
            )
        )
    if evidence.logger_saw_more:
        answer.warnings.append(
            Notice(
                "logger-saw-more",
                "Propensities differ within one step, observation, action and policy version, so "
                "the logger saw more than the log shows. Use a weighted method with the recorded "
                "propensities, or add what it saw to the observation.",
            )
        )
    if not evidence.has_true_propensities:
        answer.assumptions.append(NO_CONFOUNDER)
    if evidence.propensity_problem is not None:
        answer.warnings.append(dataclasses.replace(evidence.propensity_problem, serious=False))


def require_markov(question: Question, answer: Answer) -> None:
    """Add the checks for a method that models the dynamics of the observation."""
    evidence = question.evidence
    require_no_confounding(question, answer)
    if evidence.longest == 1:
        return
    answer.assumptions.append(WHOLE_STATE)
    if evidence.discrete:
        answer.diagnostics |= {"pooled": question.pooled, "homogeneity_p": evidence.homogeneity_p}
        if question.pooled:
            answer.assumptions.append(SAME_EVERY_STEP)
        if question.pooled and not evidence.homogeneous:
            answer.warnings.append(changing_dynamics("Use pool=False."))


def changing_dynamics(advice: str) -> Notice:
    return Notice(
        "changing-dynamics",
        f"Rewards or transitions change with the step, and this estimate pools the steps. {advice}",
    )


def require_fixed_logger(question: Question, answer: Answer) -> None:
    """Add the check for a method that takes the episodes for independent."""
    if question.evidence.adapts:
        answer.warnings.append(
            Notice(
                "adaptive-log",
                "The logger changed as it went, and a learner abandons what looked unlucky, so this "
                "interval may be too narrow. Use 'adaptive' or 'certified'.",
            )
        )


def unvisited_cells(mass: float, serious: bool) -> Notice:
    return Notice(
        "unvisited-cells",
        f"The target would take {mass:.2g} steps an episode on observations and actions that "
        "the log never shows together. The interval allows for them; explore more to narrow it.",
        serious,
    )

"""What a result rests on and what is against it, for a reader who is no statistician."""

from opegym_core.data.log import NO_TIME_LIMIT
from opegym_evaluators.data import Batch, Dataset
from opegym_evaluators.estimators.base import Result
from opegym_evaluators.nuisance import own_models
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.results import Estimate
from opegym_evaluators.results.formatting import percent

_FAULTS_BY_SENTENCE = {
    "Something that the log does not show seems to affect the choices or their results.": (
        "hidden-state",
        "logger-saw-more",
        "logger-remembers",
        "logger-follows-reading",
        "target-saw-more",
    ),
    "The log's record of how likely each choice was is incomplete or looks wrong.": (
        "wrong-propensities",
        "missing-propensities",
        "placeholder-propensities",
        "contradicted-propensities",
        "mean-weight",
    ),
    "The way in which past choices were made could not be worked out well.": (
        "miscalibrated-propensities",
    ),
    "The new policy makes choices that the log seldom or never tried.": (
        "no-overlap",
        "unvisited-cells",
        "improbable-actions",
        "extrapolation",
    ),
    "Too few of the logged cases resemble what the new policy would do.": (
        "low-sample-size",
        "heavy-tailed-weights",
    ),
    "The model behind the figure does not match the log, or could not be confirmed.": (
        "unchecked-model",
        "diverged",
        "endless-episodes",
        "failed-backtest",
        "poor-fit",
        "too-few-states",
        "impossible-value",
    ),
    "The log fits several explanations, which give different answers.": (
        "weak-proxy",
        "ambiguous-fit",
        "empty-bound",
        "methods-disagree",
    ),
    "Some of the log's files lack a column that the others have.": ("absent-column",),
    "The log has too few cases.": ("few-episodes", "thin-tail"),
    "The log has too few separate people.": ("few-units",),
    "The same people seem to appear many times, yet were counted as different people.": (
        "repeated-units",
    ),
    "A handful of large results decides the figure.": ("few-rewards",),
    "The outcome never varies in the log, so nothing shows how much it could.": ("no-variation",),
    "The current policy changed while the log was being kept.": ("adaptive-log",),
    "The same choice has different effects at different steps.": ("changing-dynamics",),
    "Results drift from the start of the log to its end. The latest may be incomplete.": (
        "reward-drift",
    ),
    "Some cases are missing or cut short, and the others cannot stand in for them.": ("drop-out",),
    "The new policy was trained on this same log, which flatters it.": ("learned-target",),
    "The new policy needs information that it was not given.": (
        "missing-masks",
        "missing-normalization",
        "new-observations",
    ),
    "The items that were shown together were not chosen separately.": ("slots-depend",),
    "The items that are shown together seem to affect each other's results.": ("slots-interact",),
    "The figure leans on nearby doses, whose results may differ too much.": ("smoothing",),
    "The log can only set limits on the result.": ("bound-only",),
}
#: What it means that a check failed, by its code.
FAULTS = {code: text for text, codes in _FAULTS_BY_SENTENCE.items() for code in codes}
#: What a result takes on trust if it has the check or note at all, by its code.
PREMISES = {
    "new-observations": "The new policy is meant to use its default on cases that it never met.",
    "smoothing": "Doses close to the new policy's have much the same effect as its own.",
    "slots-interact": "Each item that is shown adds its own effect, whatever is beside it.",
    "slots-depend": "The items that were shown together were chosen separately.",
}
_UNTESTED = "One of the checks could not be made on this log."
_OTHER_FAULT = "The check “{}” found a problem, which the detail below describes."
_OTHER_NOTE = "A check found something too small to change the verdict: see the detail below."
_NOT_ABOUT_THE_LOG = ("unused-option", "rows")


def doubts(estimate: Estimate) -> list[str]:
    """Return why a result is not supported, with failed checks before those that did not run."""
    if estimate.verdict == "supported":
        return []
    if not estimate.checks:  # No method could take the question.
        return ["The log has too little to go on."]
    codes = [w.code for w in estimate.warnings if w.serious or w.code == "bound-only"]
    failed = {check.name for check in estimate.checks if check.outcome == "failed"}
    # An estimator's own check may bear any name, and its warning has that name even if untested.
    known = [code for code in codes if code in FAULTS or code in failed]
    found = [FAULTS.get(code, _OTHER_FAULT.format(code)) for code in known]
    found += [_UNTESTED] * (len(known) < len(codes) or not known)
    return list(dict.fromkeys(found))


def premises(result: Result) -> list[str]:
    """Return what must be true for one policy's result to hold."""
    estimand, estimate = result.estimand, result.estimate
    data, whole = estimand.data, estimand.data.whole
    notes = [w.code for w in estimate.warnings if not w.serious]
    codes = [*(check.name for check in estimate.checks), *notes]
    if estimand.target.kernel and Premise.KNOWN_PROPENSITIES in result.estimator.premises:
        codes.append("smoothing")
    found = [_about_choices(result), _about_people(data), *_about_gaps(whole, estimate)]
    found += [PREMISES[code] for code in codes if code in PREMISES]
    if own_models.assumptions(estimand.options.without(result.unread)):
        found.append("The models that were supplied had not seen the cases that they predict.")
    if data.episodes < whole.episodes:
        found.append(
            f"A random {data.episodes:,} of the {case(whole)}s stand for them all in the checks, "
            "and in any model."
        )
    found.append("The future will be like the period that the log covers.")
    told = (*PREMISES, *_NOT_ABOUT_THE_LOG, "drop-out", "bound-only")
    if estimate.verdict == "supported" and any(code not in told for code in notes):
        found.append(_OTHER_NOTE)
    return list(dict.fromkeys(found))


def case(data: Dataset) -> str:
    """Return the word for what a value is a mean over."""
    return "row" if data.steps == data.episodes else "episode"


def _about_choices(result: Result) -> str:
    data, options, method = result.estimand.data, result.estimand.options, result.estimator
    if "odds_ratio" in method.options:
        return "Whatever the log does not show had no more influence than was allowed for."
    if method.allows_for_confounding and data.log.slot_propensity is None:
        return "What the log does not show behaves as a model that was fitted to it says."
    replaced = {"propensity_model", "propensity"} & (options.given - result.unread)
    recorded = has_true_propensities(data) and (options.propensity == "recorded" or not replaced)
    if recorded or method.allows_for_confounding:  # The second has a record for each slot.
        return "The log records correctly how likely each past choice was."
    return (
        "Past choices depended on nothing outside the log that also affects the result. "
        "No log can prove this."
    )


def _about_people(data: Batch) -> str:
    episodes = data.whole.episodes
    cases = f"{episodes:,} {case(data.whole)}{'s' * (episodes != 1)}"
    if data.clusters.declared is not None:
        column = f" ({data.info.unit_name})" if data.info.unit_name else ""
        return (
            f"The log's {cases} come from {data.clusters.count:,} people or other "
            f"units{column}, who do not affect each other. The range allows for the repeats."
        )
    if data.info.from_table and not data.info.independent:
        return (
            f"The log's {cases} are unrelated to each other. If the same person is in several, "
            "the true range is wider."
        )
    return f"The log's {cases} do not affect each other."


def _about_gaps(data: Dataset, estimate: Estimate) -> list[str]:
    """Return what stands in for cases that were not sampled, or whose end is not known."""
    found = []
    if data.is_weighted:
        column = f" ({data.info.weight_name})" if data.info.weight_name else ""
        found.append(f"Each {case(data)} stands for as many as its weight{column} says.")
    elif data.info.from_table:
        found.append("No cases were left out of the log because of their choice or result.")
    if NO_TIME_LIMIT in data.info.notes:
        found.append("Every episode's end is marked in the log. None was stopped by a time limit.")
    if lost := estimate.diagnostics.get("lost_share"):
        pending = data.summary.pending > 0
        fate = "have no result yet" if pending else "dropped out before the end"
        if pending and data.has_drop_out:
            fate = "dropped out or have no result yet"
        found.append(
            f"{percent(lost).capitalize()} of {case(data)}s {fate}. They are taken to fare as "
            "similar ones did whose results are known."
        )
    return found

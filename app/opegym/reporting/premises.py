"""What a result rests on and what is against it, for a reader who is no statistician."""

from typing import Literal, NamedTuple

from opegym_core.data.log import NO_TIME_LIMIT
from opegym_evaluators.data import Batch, Dataset
from opegym_evaluators.data.history import in_words
from opegym_evaluators.estimators.base import Result
from opegym_evaluators.nuisance import own_models
from opegym_evaluators.nuisance.propensities import has_true_propensities, is_reread
from opegym_evaluators.premises.premise import Premise
from opegym_evaluators.premises.unused_columns import adjusted_for
from opegym_evaluators.results import Estimate
from opegym_evaluators.results.formatting import percent
from opegym_evaluators.results.warnings import PREMISE_OF

Status = Literal["failed", "untested", "passed", "assumed"]


class _Wording(NamedTuple):
    title: str
    #: What it means that one of the premise's checks failed.
    fault: str


#: The seven premises.
WORDING = {
    "state": _Wording(
        "The model fits",
        "The model behind the figure misses something in the log, such as an effect that comes late.",
    ),
    "adjustment": _Wording(
        "Like is compared with like",
        "The cases that got each choice differ in ways that the figure does not make up for.",
    ),
    "independence": _Wording(
        "Cases are separate",
        "The log has too few separate cases, or counts related ones as separate.",
    ),
    "overlap": _Wording(
        "The log covers the new policy",
        "Too few of the logged cases show what the new policy would do and earn.",
    ),
    "completeness": _Wording(
        "No case is missing or cut",
        "Some cases are missing or cut short, and the others cannot stand in for them.",
    ),
    "environment": _Wording(
        "Conditions are steady",
        "The results or the current policy changed while the log was being kept.",
    ),
    "target": _Wording(
        "The new policy was fixed beforehand",
        "The new policy seems trained on this same log, or needs what it will not know in use.",
    ),
}
#: What a result takes on trust if it has the check or note at all, by its code.
_ON_TRUST = {
    "new-observations": "The new policy is meant to use its default on cases that it never met.",
    "slots-interact": "Each item that is shown adds its own effect, whatever is beside it.",
    "items-differ": "Items that are described alike do about as well as each other.",
    "slots-depend": "The items that were shown together were chosen separately.",
}
_UNTESTED = "One of the checks could not be made on this log."
_OTHER_FAULT = "The check “{}” found a problem, which the detail below describes."
_NOTE = "A check left a note: see the detail below."


class Standing(NamedTuple):
    """How one premise stands for a result, and what it takes to be true."""

    title: str
    status: Status
    sentences: list[str]


def status_of(premise: str, estimate: Estimate) -> Status:
    """Return the worst outcome of a premise's checks. It is assumed if there were none."""
    outcomes = {check.outcome for check in estimate.checks if check.premise == premise}
    if any(w.code == "bound-only" and PREMISE_OF.get(w.code) == premise for w in estimate.warnings):
        outcomes.add("untested")
    worst_first: tuple[Status, ...] = ("failed", "untested", "passed")
    return next((outcome for outcome in worst_first if outcome in outcomes), "assumed")


def doubts(estimate: Estimate) -> list[str]:
    """Return why a result is not supported, with failed premises before untested ones."""
    if estimate.verdict == "supported":
        return []
    if not estimate.checks:  # No method could take the question.
        return ["The log has too little to go on."]
    statuses = [(status_of(premise, estimate), words) for premise, words in WORDING.items()]
    own = [check for check in estimate.checks if check.premise is None]
    found = [words.fault for status, words in statuses if status == "failed"]
    found += [_OTHER_FAULT.format(check.name) for check in own if check.outcome == "failed"]
    found += [
        f"The log could not show that {words.title[0].lower()}{words.title[1:]}."
        for status, words in statuses
        if status == "untested"
    ]
    found += [_UNTESTED] * (any(check.outcome == "untested" for check in own) or not found)
    return list(dict.fromkeys(found))


def premises(result: Result, gain: Estimate) -> list[Standing]:
    """Return how each premise stands for one policy's gain, with those that are in doubt first."""
    sentences, estimate = _sentences(result), result.estimate
    notes = [w.code for w in estimate.warnings if not w.serious]
    for code in (*(check.name for check in estimate.checks), *notes):
        if code in PREMISE_OF and (code in _ON_TRUST or code in notes):
            sentences[PREMISE_OF[code]].append(_ON_TRUST.get(code, _NOTE))
    found = [
        Standing(words.title, status_of(premise, gain), list(dict.fromkeys(sentences[premise])))
        for premise, words in WORDING.items()
    ]
    found.sort(key=lambda x: (x.status != "failed", x.status != "untested"))
    return [x for x in found if x.sentences or x.status != "assumed"]


def adjustment(result: Result) -> str:
    """Return what the figure was adjusted for, and which columns that matter it leaves out."""
    if _rests_on_record(result):
        return "The figure is adjusted by the log's own record of how likely each choice was."
    said = f"The figure is adjusted for {adjusted_for(result.estimand.log)}."
    unused = result.estimate.diagnostics.get("unused_confounders", ())
    names = ["the record of each choice's chance" if x == "propensity" else repr(x) for x in unused]
    if names:
        said += (
            f" It leaves out {', '.join(names)}, which go{'es' * (len(names) == 1)} with both the "
            "choice and the result. That matters only if it was known before the choice."
        )
    return said


def _sentences(result: Result) -> dict[str, list[str]]:
    """Return what each premise takes to be true of this log and method."""
    estimand, data, whole = result.estimand, result.estimand.data, result.estimand.data.whole
    found: dict[str, list[str]] = {
        "state": [],
        "adjustment": [_about_choices(result)],
        "independence": [_about_people(data)],
        "overlap": [],
        "completeness": _about_gaps(whole, result.estimate),
        "environment": ["The future will be like the period that the log covers."],
        "target": ["It was not tuned on the cases that score it."],
    }
    if result.method.allows_learned_target:
        found["target"] = []
    is_model = Premise.OBSERVED_STATE in result.method.premises or result.method.tests_its_state
    if is_model and data.longest > 1:
        recalled = f", with {in_words(result.history)}," * bool(result.history)
        found["state"].append(
            f"What the log shows at each step{recalled} is all that matters from the past."
        )
    if own_models.assumptions(estimand.options.without(result.unread)):
        found["state"].append("The supplied models had not seen the cases that they predict.")
    if estimand.target.kernel and Premise.KNOWN_PROPENSITIES in result.method.premises:
        found["overlap"].append("Doses close to the new policy's have much the same effect.")
    if data.episodes < whole.episodes:
        found["completeness"].append(
            f"A random {data.episodes:,} of the {case(whole)}s stand for them all in the checks, "
            "and in any model."
        )
    return found


def case(data: Dataset) -> str:
    """Return the word for what a value is a mean over."""
    return "row" if data.steps == data.episodes else "episode"


def _rests_on_record(result: Result) -> bool:
    data, options = result.estimand.data, result.estimand.options
    if result.method.allows_for_confounding or "odds_ratio" in result.method.options:
        return data.log.slot_propensity is not None
    if options.propensity_model is not None and "propensity_model" not in result.unread:
        return False
    is_estimated = options.propensity == "estimated" and "propensity" not in result.unread
    return not is_estimated and (has_true_propensities(data) or is_reread(result.estimand))


def _about_choices(result: Result) -> str:
    if _rests_on_record(result):
        return "The log records correctly how likely each past choice was."
    if "odds_ratio" in result.method.options:
        return "Whatever the log does not show had no more influence than was allowed for."
    if result.method.allows_for_confounding:
        return "What the log does not show behaves as a model that was fitted to it says."
    return (
        "Past choices depended on nothing that was not adjusted for and also affects the result. "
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

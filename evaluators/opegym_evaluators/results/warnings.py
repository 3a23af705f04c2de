"""Warnings, and the table of their codes. docs/warnings.md says what to do about each."""

from dataclasses import dataclass

#: The checks of each of the seven premises, which docs/warnings.md explains. A check bears the code of
#: the fault that it looks for, and this is what it says if it finds none.
PREMISES = {
    "state": {
        "hidden-state": "There is no sign that the past predicts what happens next.",
        "changing-dynamics": "Rewards and transitions do not change with the step.",
        "poor-fit": "The fitted model forecasts the log well.",
        "too-few-states": "The hidden states explain how the past predicts the future.",
        "ambiguous-fit": "Models that fit equally well agree on the value.",
        "failed-backtest": "The simulator reproduces held-out episodes' returns and endings.",
        "diverged": "The fitted Q-values are possible ones, and the fit is stable.",
        "endless-episodes": "The target's episodes end in the fitted model.",
        "impossible-value": "The value is a possible return.",
        "slots-interact": "There is no sign that the target's items earn otherwise together than apart.",
        "items-differ": "There is no sign that items earn much otherwise than their features say.",
        "methods-disagree": "The valid methods agree.",
    },
    "adjustment": {
        "imbalance": "After weighting, each action's rows resemble the whole log.",
        "unused-confounder": "No unused column predicts both the action and the reward.",
        "wrong-propensities": "No action is more frequent than its propensities allow.",
        "contradicted-propensities": "The fitted logger agrees with the recorded propensities.",
        "logger-saw-more": "There is no sign that the logger acted on anything that the log omits.",
        "logger-remembers": "There is no sign that the past predicts the logger's action.",
        "logger-follows-reading": "The logger acted on neither the reading nor the step before.",
        "weak-proxy": "The proxy tells the hidden states apart.",
        "slots-depend": "There is no sign that one slot's item limits another's.",
        "empty-bound": "The bounds agree with each other.",
    },
    "independence": {
        "repeated-units": "Nothing that the log shows groups episodes with like outcomes.",
        "few-units": "Enough units carry the estimate.",
        "few-episodes": "There are enough episodes to judge an interval by.",
    },
    "overlap": {
        "no-overlap": "The log shows nearly all that the target does.",
        "low-sample-size": "Enough episodes carry the estimate.",
        "few-rewards": "No handful of rewards carries the estimate.",
        "no-variation": "The rewards' spread or range is known.",
        "thin-tail": "Enough episodes lie in the tail.",
    },
    "completeness": {
        "drop-out": "There is no sign that an episode is missing or cut.",
        "absent-column": "Every file has the columns that the log uses.",
    },
    "environment": {
        "reward-drift": "The value does not drift from the log's first episodes to its last.",
        "adaptive-log": "The logger did not change as it went.",
    },
    "target": {
        "learned-target": "There is no sign that the target was fitted to this log.",
        "target-saw-more": "The target acts on nothing that the method cannot allow for.",
        "missing-masks": "The log has the masks that the target obeys.",
        "missing-normalization": "The target sees observations on the scale that it learned.",
    },
}
CHECKS = {code: passing for checks in PREMISES.values() for code, passing in checks.items()}
_NOTES = {"bound-only": "adjustment", "new-observations": "target"}
PREMISE_OF = {code: premise for premise, checks in PREMISES.items() for code in checks} | _NOTES
CODES = (*PREMISE_OF, "untested", "unused-option")


@dataclass(frozen=True)
class Notice:
    """A warning: a stable `code`, and a `message` that says what to do.

    A `serious` one comes from a check that did not pass, and makes the result doubtful.
    """

    code: str
    message: str
    serious: bool = True

"""Warnings, and the table of their codes. docs/warnings.md says what to do about each."""

from dataclasses import dataclass

# A check bears the code of the fault that it looks for. This is what it says if it finds none.
#: Faults of a log or of its model. One that the whole log shows is in every part of it too.
OF_THE_LOG = {
    "hidden-state": "There is no sign that the past predicts what happens next.",
    "logger-saw-more": "There is no sign that the logger acted on anything that the log omits.",
    "logger-remembers": "There is no sign that the past predicts the logger's action.",
    "changing-dynamics": "Rewards and transitions do not change with the step.",
    "adaptive-log": "The logger did not change as it went.",
    "wrong-propensities": "No action is more frequent than its propensities allow.",
    "imbalance": "After weighting, each action's rows resemble the whole log.",
    "unused-confounder": "No unused column predicts both the action and the reward.",
    "failed-backtest": "The simulator reproduces held-out episodes' returns and endings.",
    "drop-out": "There is no sign that an episode is missing or cut.",
    "repeated-units": "Nothing that the log shows groups episodes with like outcomes.",
    "reward-drift": "The value does not drift from the log's first episodes to its last.",
    "absent-column": "Every file has the columns that the log uses.",
    "slots-depend": "There is no sign that one slot's item limits another's.",
    "contradicted-propensities": "The fitted logger agrees with the recorded propensities.",
    "logger-follows-reading": "The logger acted on neither the reading nor the step before.",
    "too-few-states": "The hidden states explain how the past predicts the future.",
    "poor-fit": "The fitted model forecasts the log well.",
}
#: Faults of one estimate, which depend on the episodes that it used.
OF_THE_ESTIMATE = {
    "low-sample-size": "Enough episodes carry the estimate.",
    "no-overlap": "The log shows nearly all that the target does.",
    "unchecked-model": "Weights confirm the regressor, and the interval allows for its bias.",
    "diverged": "The fitted Q-values are possible ones.",
    "endless-episodes": "The target's episodes end in the fitted model.",
    "few-units": "Enough units carry the estimate.",
    "slots-interact": "There is no sign that the target's items earn otherwise together than apart.",
    "few-rewards": "No handful of rewards carries the estimate.",
    "target-saw-more": "The target's probabilities follow from the observation and the step.",
    "learned-target": "There is no sign that the target was fitted to this log.",
    "few-episodes": "There are enough episodes to judge an interval by.",
    "no-variation": "The rewards' spread or range is known.",
    "impossible-value": "The value is a possible return.",
    "weak-proxy": "The proxy tells the hidden states apart.",
    "ambiguous-fit": "Models that fit equally well agree on the value.",
    "empty-bound": "The bounds agree with each other.",
    "thin-tail": "Enough episodes lie in the tail.",
    "methods-disagree": "The intervals of the valid methods overlap.",
}
CHECKS = OF_THE_LOG | OF_THE_ESTIMATE
_OF_THE_TARGET = ("missing-masks", "missing-normalization", "new-observations")
CODES = (*CHECKS, "untested", *_OF_THE_TARGET, "bound-only", "unused-option")

#: The codes of the checks of each of the seven premises. docs/premises.md explains those.
PREMISES = {
    "state": "hidden-state changing-dynamics poor-fit too-few-states ambiguous-fit failed-backtest "
    "unchecked-model diverged endless-episodes impossible-value slots-interact methods-disagree",
    "adjustment": "imbalance unused-confounder wrong-propensities "
    "contradicted-propensities logger-saw-more "
    "logger-remembers logger-follows-reading weak-proxy slots-depend bound-only empty-bound",
    "independence": "repeated-units few-units few-episodes",
    "overlap": "no-overlap low-sample-size few-rewards no-variation thin-tail",
    "completeness": "drop-out absent-column",
    "environment": "reward-drift adaptive-log",
    "target": "learned-target target-saw-more missing-masks missing-normalization new-observations",
}
PREMISE_OF = {code: premise for premise, codes in PREMISES.items() for code in codes.split()}


@dataclass(frozen=True)
class Notice:
    """A warning: a stable `code`, and a `message` that says what to do.

    A `serious` one comes from a check that did not pass, and makes the result doubtful.
    """

    code: str
    message: str
    serious: bool = True

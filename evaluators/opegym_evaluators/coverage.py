"""When a target leaves the log altogether, only a bound is left."""

import numpy as np

from opegym_core.arrays import Array, BoolArray
from opegym_evaluators.estimate import Interval, Notice
from opegym_evaluators.question import Answer, Question

#: Up to this share of the target's episodes, a wider interval serves instead.
MOST_UNCOVERED = 0.05


def is_shunned(visits: Array, target: Array) -> BoolArray:
    """Return where an action's absence is no accident: the target would have taken it often."""
    return np.asarray((visits >= 30) & (visits * target >= 5))


def give_up(question: Question, answer: Answer, bound: Interval, share: float) -> None:
    answer.diagnostics["uncovered_share"] = share
    answer.assumptions += question.range_assumptions()
    answer.warnings = [warning for warning in answer.warnings if warning.code != "unvisited-cells"]
    reason = (
        f"In {share:.0%} of its episodes the target takes an action that the logger never takes "
        "there, so the log gives only a bound. Let the logger try those actions."
    )
    answer.give_up(bound, Notice("no-overlap", reason))

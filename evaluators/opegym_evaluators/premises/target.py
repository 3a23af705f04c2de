"""The target: was it fixed before the log was seen?"""

from collections.abc import Iterator

from opegym_core.policies.base import Policy
from opegym_evaluators.data import Estimand
from opegym_evaluators.results import (
    Finding,
    Score,
    tested,
)

_NO_MASKS = (
    "The target obeys action masks, but the log has none, so it is valued as if every action were "
    "allowed. Record the masks, or name their column with action_mask=."
)


def check_target(estimand: Estimand, score: Score, allows_learned: bool) -> Iterator[Finding]:
    """Yield any sign that the target will not act on this log as its owner means it to."""
    policy = estimand.target.policy
    if estimand.options.learned and not allows_learned:
        message = "The target was trained on this log, which flatters it. Use 'adaptive', or other episodes."
        yield tested("learned-target", None, fails=True, message=message)
    for code, message in policy.doubts:
        yield tested(code, None, fails=True, message=message)
    obeys_masks = isinstance(policy, Policy) and policy.obeys_masks
    if obeys_masks and "action_mask" in estimand.data.whole.summary.lacks:
        yield tested("missing-masks", None, fails=True, message=_NO_MASKS)

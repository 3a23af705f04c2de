"""What a target would do on each logged row, at a cost that does not grow with the actions."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.policies.base import Policy
from opegym_evaluators.data.dataset import cached
from opegym_evaluators.data.estimand import Estimand

_LISTED_PAIRS, _LISTED_A_ROW = 500_000, 8


class TargetActions(NamedTuple):
    """On `row[i]` the target takes `action[i]` with probability `chance[i]`."""

    row: IntArray
    action: Array
    chance: FloatArray


@cached
def target_choices(estimand: Estimand, draws: int = _LISTED_A_ROW) -> TargetActions:
    """Return every action if they are few, and otherwise some draws.

    The draws' noise is independent from row to row, so influence terms include it.
    """
    target, steps, actions = estimand.target, estimand.log.steps, estimand.data.info.action_space
    if isinstance(target.policy, Policy) and spaces.is_finite(actions) and not target.kernel:
        count = spaces.size(actions)
        if count <= draws or estimand.data.steps * count <= _LISTED_PAIRS:
            row, index = np.nonzero(target.probabilities)
            return TargetActions(
                row, spaces.from_index(actions, index), target.probabilities[row, index]
            )
    rng = estimand.rng_for_actions()
    drawn = [target.draw(rng), target.draw(rng)]
    if np.array_equal(drawn[0], drawn[1]):
        drawn.pop()
    else:
        drawn += [target.draw(rng) for _ in range(draws - 2)]
    row = np.tile(np.arange(steps), len(drawn))
    return TargetActions(row, np.concatenate(drawn), np.full(len(row), 1 / len(drawn)))

"""How much less rows tell when they come in groups that are alike."""

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_evaluators.sample.groups import common
from opegym_evaluators.sample.sample import Sample

_MOST_ACTIONS = 10


def design_effect(group: IntArray, deviations: FloatArray) -> float:
    """Return the variance of the deviations' sum by groups, over that by rows (Kish, 1965)."""
    by_group, by_row = totals(group, deviations, 0), float(deviations @ deviations)
    return float(by_group @ by_group) / by_row if by_row else 1.0


def action_design_effect(
    sample: Sample, propensity: FloatArray, item: IntArray | None = None
) -> float:
    """Return how much more counts vary because a unit keeps its action, or its `item` in a slot."""
    log, units = sample.log, sample.units
    if units.declared is None or not spaces.is_finite(log.info.action_space):
        return 1.0
    taken = spaces.to_index(log.info.action_space, log.action) if item is None else item
    index = np.unique(taken, return_inverse=True)[1]
    action, unit = common(index, _MOST_ACTIONS), units.declared[log.episode]
    counts = ((action == each) / propensity for each in np.unique(action))
    return max(1.0, *(design_effect(unit, count - count.mean()) for count in counts))

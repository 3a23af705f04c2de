"""Does a fit agree with the recorded propensities?

In any state that comes before the action, 1{action} / propensity averages at most 1. A state that
breaks this partly describes the action itself, such as "the logger followed its tip". It may fit the
log as well as the true one, and still be wrong about every other policy.
"""

import numpy as np

from opegym_core.arrays import FloatArray, ratio, totals
from opegym_evaluators.data import indicator
from opegym_evaluators.nuisance.latent.family import Family
from opegym_evaluators.nuisance.latent.sweep import LANES

_TOLERATED_EXCESS = 1.03
#: In standard errors, for the largest of all states and actions.
MOST_EXCESS = 3.5


def excess(family: Family, counts: FloatArray) -> FloatArray:
    """Return, by lane, how many standard errors the worst (state, action) is too frequent."""
    steps, factor = family.steps, family.structure.factor("choice")
    if not factor.hidden or steps.log.propensity is None or not steps.has_propensities:
        return np.zeros(LANES)
    entries, inverse = steps.entries("choice", factor.given), 1 / steps.log.propensity
    taken = family.table_of("choice", counts).reshape(len(entries.example), -1)
    collect = indicator(steps.columns["action"][entries.example], steps.actions)

    def sums(values: FloatArray) -> FloatArray:
        by_entry = totals(entries.of_row, values, 0) / np.bincount(entries.of_row)
        return np.asarray(collect @ (taken * by_entry[:, None]))

    surplus = sums(inverse) - _TOLERATED_EXCESS * taken.sum(axis=0)
    z = ratio(surplus, np.sqrt(sums(inverse * (inverse - 1)) + 1))
    return np.asarray(z.reshape(-1, LANES).max(axis=0, initial=0))

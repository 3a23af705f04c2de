"""Is a logger's memory a mere habit of repeating itself, or does it act on something that lasts?"""

import numpy as np
from scipy.special import ndtr

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_evaluators.data import (
    HINT,
    LEVEL,
    Batch,
    CountTable,
    agreement_p,
    combine,
    independence_p,
)
from opegym_evaluators.premises.drift import logger_adapts
from opegym_evaluators.premises.private_information import actions_by_past, logger_remembers

_FEWEST_ROWS = 20
_SELDOM = 0.1  # The rarest action's rows, for each row of the action that was taken.


def remembers_further(data: Batch) -> bool:
    """Return whether there is a hint that the action two steps back matters too."""
    return _has_fixed_memory(data) and _two_back_p(data) < HINT


def is_more_than_habit(data: Batch) -> bool:
    """Return whether the logger clearly remembers more than which action to repeat."""
    return _has_fixed_memory(data) and 2 * min(_one_back_p(data), _two_back_p(data)) < LEVEL


def seldom_strays(data: Batch) -> bool:
    """Return whether the logger's favourite actions may hardly ever be taken but for its own reasons.

    It takes a favourite by chance about as often as it takes its rarest action.
    """
    table = _pairs(data)
    state, counts = combine(table.keys[0] // data.numbering.actions), table.counts
    rarest = np.full(state.max() + 1, np.inf)
    np.minimum.at(rarest, state, counts)
    rarest[totals(state, np.ones(len(state)), 0) < data.numbering.actions] = 0
    return bool(counts @ (rarest[state] < _SELDOM * counts) > counts.sum() / 2)


def _has_fixed_memory(data: Batch) -> bool:
    return logger_remembers(data) and not logger_adapts(data)


def _one_back_p(data: Batch) -> float:
    """Return the p-value that the logger only repeats itself, and ignores the rest of the last step."""
    table = actions_by_past(data)
    (step, state, earlier_state, before, reward, action), counts = table.keys, table.counts
    present = combine(step, state, before)
    p_values = [independence_p(present, past, action, counts) for past in (earlier_state, reward)]
    changes = action != before
    block = combine(step, state, _block(before, action))[changes]
    for past in (before, combine(earlier_state, before)):
        p_values.append(independence_p(block, past[changes], action[changes], counts[changes]))
    p_values.append(_favourites_stick_p(combine(step, state), before, action, counts))
    return min(1.0, len(p_values) * min(p_values))


def _favourites_stick_p(
    present: IntArray, before: IntArray, action: IntArray, counts: FloatArray
) -> float:
    """Return the p-value that any action is repeated alike. A lasting state repeats its favourites.

    The strength of a habit is how much more often an action follows itself than any other.
    """
    after, taken = combine(np.tile(present, 2), np.append(before, action)).reshape(2, -1)
    size, repeats = int(max(after.max(), taken.max())) + 1, action == before
    rows = totals(after, counts, size)[after]
    others = totals(present, counts, 0)[present] - rows
    arrivals = totals(taken, counts * ~repeats, size)[after] / np.maximum(others, 1)
    usual_rows = (rows + others) / (np.maximum(before, action).max() + 1)
    strengths, variance = [], 0.0
    for side in (rows > 2 * usual_rows + 1, rows <= 2 * usual_rows + 1):
        used = side & (others >= _FEWEST_ROWS)
        weight, surplus = counts[used], (repeats - arrivals)[used]
        if weight.sum() < _FEWEST_ROWS:
            return 1.0
        strengths.append(np.average(surplus, weights=weight))
        # The rows after one action share the error in its rate of arrivals.
        shared = (rows * arrivals * (1 - arrivals))[used] / others[used]
        variance += (weight @ ((surplus - strengths[-1]) ** 2 + shared) + 1) / weight.sum() ** 2
    return float(ndtr((strengths[1] - strengths[0]) / np.sqrt(variance)))


def _block(before: IntArray, action: IntArray) -> IntArray:
    """Return a rectangle for each pair of unequal actions, by the highest bit in which they differ.

    Leaving out the repeats would itself make the two dependent, but no rectangle holds a repeat.
    """
    bit = np.maximum(np.frexp(before ^ action)[1] - 1, 0)
    return combine(bit, before >> bit)


def _two_back_p(data: Batch) -> float:
    if data.longest < 3:
        return 1.0
    table = _actions_in_a_row(data)
    state, action, before, two_before = table.keys
    tests = (
        test(combine(state, before), two_before, action, table.counts)
        for test in (independence_p, agreement_p)
    )
    return 2 * min(tests)


def _actions_in_a_row(data: Batch) -> CountTable:
    cells, later = data.cells, np.flatnonzero(data.log.step > 1)
    return CountTable.of((cells.state[later], *(cells.action[later - back] for back in range(3))))


def _pairs(data: Batch) -> CountTable:
    return CountTable.of((data.cells.pair,))

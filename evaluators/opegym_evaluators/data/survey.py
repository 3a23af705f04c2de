"""One pass over a log's rows, which sums them up and leaves them quicker to read.

A pass over a large log waits for memory. Those that follow this one read two bytes a row in place
of the observation, the action and, if the logger is one fixed table, the propensity.
"""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, totals
from opegym_core.compiling import by_size
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_evaluators.data.compiling import compiled, read_only, unsigned

_MOST_PAIRS = 2**18
_BLOCK = 64  # So few rows that the next ones arrive from memory while these are worked on.


class Rewards(NamedTuple):
    low: float
    high: float
    paying_steps: int
    gaining_steps: int  # Those that pay more than 0.
    paying_last_steps: int
    gaining_last_steps: int


class Survey(NamedTuple):
    """Tables are by state and action. An axis that would be too long is pooled."""

    rewards: Rewards
    by_length: IntArray  # Columns: all, finished and truncated episodes.
    #: Each row's state · actions + action, if the log has propensities.
    pair: Array | None
    #: Sums of 1, 1/p and 1/p², over the rows whose propensity p is known.
    inverse_propensities: FloatArray
    propensity_range: tuple[float, float] = (np.inf, -np.inf)
    #: Given if all the rows of each pair have the same propensity. A pair without rows has 0.
    fixed_propensities: FloatArray | None = None


class _Episodes(NamedTuple):
    lengths: IntArray
    finished: BoolArray
    truncated: BoolArray
    by_length: IntArray  # To fill in.


class _Pairs(NamedTuple):
    """Propensities are compared by their bits, so that unknown ones equal each other too."""

    propensity: IntArray
    actions: np.uint64
    # To fill in. The last two count only if each pair has one propensity.
    of_rows: Array
    counts: IntArray
    fixed: IntArray


def survey(log: Log) -> Survey:
    seen, taken = log.info.observation_space, log.info.action_space
    states = spaces.size(seen) if _size(seen) * _size(taken) <= _MOST_PAIRS else 1
    actions = spaces.size(taken) if can_number_actions(log) else 1
    state = action = pairs = None
    if log.propensity is not None:
        state = unsigned(spaces.to_index(seen, log.observation)) if states > 1 else None
        action = unsigned(spaces.to_index(taken, log.action)) if actions > 1 else None
        of_rows = np.empty(log.steps, dtype=np.uint16 if states * actions <= 2**16 else np.uint32)
        counts, fixed = np.zeros((2, states * actions), dtype=np.int64)
        bits = read_only(log.propensity).view(np.int64)
        pairs = _Pairs(bits, np.uint64(actions), of_rows, counts, fixed)

    by_length, episodes = _episodes_to_count(log)
    survey_rows = by_size(log.steps, _survey_rows, _survey_rows_in_numpy)
    found, is_fixed = survey_rows(read_only(log.reward), episodes, state, action, pairs)
    rewards, inverse = Rewards(*found), np.zeros((states, actions, 3))
    if episodes is None:
        rewards = rewards._replace(
            paying_last_steps=rewards.paying_steps, gaining_last_steps=rewards.gaining_steps
        )
    if pairs is None:
        return Survey(rewards, by_length, None, inverse)

    pair, by_pair = read_only(pairs.of_rows, pairs.of_rows.dtype.type), inverse.reshape(-1, 3)
    if not is_fixed:
        sum_inverses = by_size(log.steps, _sum_inverses, _sum_inverses_in_numpy)
        extremes = sum_inverses(pair, read_only(log.propensity), by_pair)
        return Survey(rewards, by_length, pair, inverse, extremes)
    table = pairs.fixed.view(np.float64)
    extremes = _sum_inverses_in_numpy(np.arange(len(table)), table, by_pair)
    by_pair *= pairs.counts[:, None]
    return Survey(rewards, by_length, pair, inverse, extremes, table.reshape(states, actions))


def can_number_actions(log: Log) -> bool:
    return _size(log.info.action_space) <= _MOST_PAIRS


def _size(space: spaces.Space) -> float:
    return spaces.size(space) if spaces.is_finite(space) else np.inf


def _episodes_to_count(log: Log) -> tuple[IntArray, _Episodes | None]:
    """Return the counts by length, and the episodes that the pass must add to them, if any."""
    finished, truncated = read_only(log.finished, bool), read_only(log.truncated, bool)
    if len(log) == log.steps:
        single = [len(log), np.count_nonzero(finished), np.count_nonzero(truncated)]
        return np.array([[0, 0, 0], single], dtype=np.int64), None
    by_length = np.zeros((log.lengths.max() + 1, 3), dtype=np.int64)
    return by_length, _Episodes(read_only(log.lengths, np.int64), finished, truncated, by_length)


@compiled
def _survey_rows(
    reward: FloatArray,
    episodes: _Episodes | None,
    state: Array | None,
    action: Array | None,
    pairs: _Pairs | None,
) -> tuple[tuple[float, float, int, int, int, int], bool]:
    """Fill in `episodes` and `pairs`. Return the `Rewards`, and whether propensities are fixed.

    A `state` or `action` that is None stands for 0.
    """
    if episodes is not None:
        lengths, finished, truncated, by_length = episodes
    if pairs is not None:
        propensity, actions, of_rows, counts, fixed = pairs
    low, high, paid, gained, last_paid, last_gained = np.inf, -np.inf, 0, 0, 0, 0
    episode, end, is_fixed = np.uint64(0), np.uint64(0), True
    for start in range(0, len(reward), _BLOCK):
        first, stop = np.uint64(start), np.uint64(min(start + _BLOCK, len(reward)))
        # Counts compile to vector instructions and extremes do not, so few blocks are searched.
        beyond = 0
        for row in range(first, stop):
            paid += reward[row] != 0
            gained += reward[row] > 0
            beyond += (reward[row] < low) | (reward[row] > high)
        if beyond:
            for row in range(first, stop):
                low, high = min(low, reward[row]), max(high, reward[row])
        if pairs is not None:
            for row in range(first, stop):
                pair = np.uint64(0) if state is None else state[row] * actions
                if action is not None:
                    pair += action[row]
                of_rows[row] = pair
            if is_fixed:
                for row in range(first, stop):
                    here = of_rows[row]
                    if fixed[here] != propensity[row]:
                        is_fixed &= counts[here] == 0
                        fixed[here] = propensity[row]
                    counts[here] += 1
        if episodes is not None:
            while end < stop:
                length = np.uint64(lengths[episode])
                end += length
                last = reward[end - np.uint64(1)]
                last_paid += last != 0
                last_gained += last > 0
                by_length[length, 0] += 1
                by_length[length, 1] += finished[episode]
                by_length[length, 2] += truncated[episode]
                episode += np.uint64(1)
    return (low, high, paid, gained, last_paid, last_gained), is_fixed


def _survey_rows_in_numpy(
    reward: FloatArray,
    episodes: _Episodes | None,
    state: Array | None,
    action: Array | None,
    pairs: _Pairs | None,
) -> tuple[tuple[float, float, int, int, int, int], bool]:
    last, is_fixed = reward[:0], True
    if episodes is not None:
        lengths, finished, truncated, by_length = episodes
        last = reward[np.cumsum(lengths) - 1]
        for column, some in enumerate((lengths, lengths[finished], lengths[truncated])):
            by_length[:, column] = np.bincount(some, minlength=len(by_length))
    if pairs is not None:
        propensity, actions, of_rows, counts, fixed = pairs
        of_rows[:] = (0 if state is None else state * actions) + (0 if action is None else action)
        counts += np.bincount(of_rows, minlength=len(counts))
        fixed[of_rows] = propensity
        is_fixed = bool((fixed[of_rows] == propensity).all())
    low, high = float(np.fmin.reduce(reward)), float(np.fmax.reduce(reward))
    paid, gained, last_paid, last_gained = (
        int(np.count_nonzero(steps)) for steps in (reward, reward > 0, last, last > 0)
    )
    return (low, high, paid, gained, last_paid, last_gained), is_fixed


@compiled
def _sum_inverses(pair: Array, propensity: FloatArray, inverse: FloatArray) -> tuple[float, float]:
    """Add 1, 1/p and 1/p² to `inverse` by pair, and return the range of the known propensities."""
    least, most = np.inf, -np.inf
    for row in range(len(pair)):
        here, p = pair[row], propensity[row]
        if p > 0:
            least, most = min(least, p), max(most, p)
            w = 1 / p
            inverse[here, 0] += 1
            inverse[here, 1] += w
            inverse[here, 2] += w * w
    return least, most


def _sum_inverses_in_numpy(
    pair: Array, propensity: FloatArray, inverse: FloatArray
) -> tuple[float, float]:
    pair, known = pair[propensity > 0], propensity[propensity > 0]
    with np.errstate(over="ignore"):
        for power in range(3):
            inverse[:, power] = totals(pair, (1 / known) ** power, len(inverse))
    return float(known.min(initial=np.inf)), float(known.max(initial=-np.inf))

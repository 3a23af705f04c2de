"""The facts that one quick pass over a log gives. Those of two batches add up."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, for_rows, lazily, read_only, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_evaluators.data.levels import STRICT

#: Columns that count only if every shard has them.
_OPTIONAL = ("policy_version", "prior_observation", "action_mask")
_FEWEST_PAYING_ENDS = 10  # Fewer rewards could all fall on last steps by chance.
_MOST_PAIRS = 2**18
_FIRST_EPISODES, _BLOCK = 100, 2**16


class Pairs(NamedTuple):
    """A logger that is one fixed table. Later passes then read a byte or two a row, and not 24."""

    #: Each row's observation · actions + action.
    of_rows: Array
    #: By (observation, action), as are the `propensities`. A pair without rows has 0 of each.
    counts: IntArray
    propensities: FloatArray


@dataclass(frozen=True)
class Summary:
    by_length: IntArray  # Columns: all, finished and truncated episodes.
    weight_by_length: FloatArray | None  # The same, in sampling weights.
    extremes: FloatArray  # The greatest reward, −reward, propensity and −propensity.
    #: Whether earlier steps pay, and then how many last steps do, at least. Columns: gains and losses.
    paying: IntArray
    pending: int
    #: Sums of 1, 1/p and 1/p² by observation and action. An axis that would be too long is pooled.
    inverse_propensities: FloatArray
    known_propensities: int
    lacks: frozenset[str]

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            merged(self.by_length, other.by_length),
            merged(self.weight_by_length, other.weight_by_length),
            np.maximum(self.extremes, other.extremes),
            self.paying + other.paying,
            self.pending + other.pending,
            self.inverse_propensities + other.inverse_propensities,
            self.known_propensities + other.known_propensities,
            self.lacks | other.lacks,
        )

    @property
    def longest(self) -> int:
        return len(self.by_length) - 1

    @property
    def finished(self) -> int:
        return int(self.by_length[:, 1].sum())

    @property
    def pays_only_at_the_end(self) -> bool:
        """Whether every reward but an episode's last is 0, as in a game that is won or lost."""
        return self._only_at_the_end(slice(None))

    @property
    def gains_only_at_the_end(self) -> bool:
        """Whether no reward but an episode's last is above 0, as on the way to a goal."""
        return self._only_at_the_end(slice(1))

    @property
    def loses_only_at_the_end(self) -> bool:
        """Whether no reward but an episode's last is below 0, as before a crash."""
        return self._only_at_the_end(slice(1, None))

    def _only_at_the_end(self, signs: slice) -> bool:
        earlier, last = self.paying[:, signs].sum(axis=1)
        return bool(self.longest > 1 and not earlier and last >= _FEWEST_PAYING_ENDS)

    def apparent_horizon(self, steps: int) -> int | None:
        """Return the longest episode's length if endings pile up there."""
        episodes, finished, truncated = self.by_length.T
        earlier, piled = int(finished[:-1].sum()), int(finished[-1])
        if not piled:
            return None
        if not earlier or truncated[-1]:
            return self.longest
        # Compare with the chance of ending at a step, overall and just before.
        recent = episodes[-4:]
        at_risk = recent @ np.array([1, 2, 3, 3])[-len(recent) :]
        hazard = max(earlier / (steps - piled), recent[:-1].sum() / at_risk)
        return self.longest if hazard**piled < STRICT else None

    @property
    def rewards(self) -> tuple[float, float]:
        return float(-self.extremes[1]), float(self.extremes[0])

    @property
    def propensities(self) -> tuple[float, float]:
        return float(-self.extremes[3]), float(self.extremes[2])


def summarise(log: Log, pairs: Pairs | None) -> Summary:
    """Return the summary of a log, given its `number_pairs`."""
    inverse, known = _inverse_propensities(log, pairs)
    # A block's second pass finds it in the processor's cache.
    blocks = (log.reward[start : start + _BLOCK] for start in range(0, log.steps, _BLOCK))
    high, negative_low = np.max([(block.max(), -block.min()) for block in blocks], axis=0)
    can_number_actions = _size(log.info.action_space) <= _MOST_PAIRS
    return Summary(
        _by_length(log, None),
        None if log.weight is None else _by_length(log, log.weight),
        np.array([high, negative_low, known.max(initial=-np.inf), -known.min(initial=np.inf)]),
        _paying(log, np.array([high > 0, negative_low > 0])),
        0 if log.pending is None else int(log.pending.sum()),
        inverse * can_number_actions,
        int(inverse[..., 0].sum()),
        frozenset(name for name in _OPTIONAL if getattr(log, name) is None),
    )


def _by_length(log: Log, weight: FloatArray | None) -> Array:
    kinds = (np.ones(len(log), dtype=bool), log.finished, log.truncated)
    longest = int(log.lengths.max())
    if weight is None and longest * len(log) == log.steps:  # One length needs no sorting by it.
        return np.outer(np.arange(longest + 1) == longest, list(map(np.count_nonzero, kinds)))
    weight = np.ones(len(log)) if weight is None else weight
    sums = np.column_stack([totals(log.lengths, weight * kind, 0) for kind in kinds])
    return sums if weight is log.weight else sums.astype(np.int64)


def _paying(log: Log, signs: Array) -> IntArray:
    """Return `Summary.paying`. Most logs settle it in their first episodes."""
    for episodes in (_FIRST_EPISODES, len(log)):
        ends = np.cumsum(log.lengths[:episodes])
        rewards = log.reward[: ends[-1]]
        every, last = (
            np.array([(x > 0).sum(), (x < 0).sum()]) for x in (rewards, rewards[ends - 1])
        )
        one_step = log.steps == len(log) and (last >= _FEWEST_PAYING_ENDS)[signs].all()
        if one_step or (every > last)[signs].all():
            break
    return np.array([every > last, last])


def _inverse_propensities(log: Log, pairs: Pairs | None) -> tuple[FloatArray, FloatArray]:
    """Return `Summary.inverse_propensities`, and the propensities that are known."""
    shape, seen, taken = _table_shape(log), log.info.observation_space, log.info.action_space
    if log.propensity is None:
        return np.zeros((*shape, 3)), np.zeros(0)
    if pairs is None:
        pair, chance, count = (
            np.zeros(log.steps, dtype=np.int64),
            log.propensity,
            np.ones(log.steps),
        )
        pair += spaces.to_index(seen, log.observation) * shape[1] if shape[0] > 1 else 0
        pair += spaces.to_index(taken, log.action) if shape[1] > 1 else 0
    else:
        chance, count = pairs.propensities.ravel(), pairs.counts.ravel().astype(np.float64)
        pair = np.arange(len(chance))
    pair, count, known = pair[chance > 0], count[chance > 0], chance[chance > 0]
    with np.errstate(over="ignore"):
        sums = [
            totals(pair, x, shape[0] * shape[1])
            for x in (count, count / known, count / known / known)
        ]
    return np.column_stack(sums).reshape(*shape, 3), known


def _size(space: spaces.Space) -> float:
    return spaces.size(space) if spaces.is_finite(space) else np.inf


def _table_shape(log: Log) -> tuple[int, int]:
    """Return the numbers of observations and actions, with 1 for an axis that is pooled."""
    states, actions = _size(log.info.observation_space), _size(log.info.action_space)
    if states * actions <= _MOST_PAIRS:
        return int(states), int(actions)
    return 1, int(actions) if actions <= _MOST_PAIRS else 1


def number_pairs(log: Log) -> Pairs | None:
    """Return the log's pairs, if each observation and action has one recorded propensity."""
    seen, taken = log.info.observation_space, log.info.action_space
    if log.propensity is None or _size(seen) * _size(taken) > _MOST_PAIRS:
        return None
    states, actions = _table_shape(log)
    of_rows = np.empty(log.steps, dtype=np.min_scalar_type(states * actions))
    counts, table = np.zeros(states * actions, dtype=np.int64), np.zeros(states * actions)
    # Unsigned numbers save the loop a test for negative ones.
    state = read_only(spaces.to_index(seen, log.observation), np.int64).view(np.uint64)
    action = read_only(spaces.to_index(taken, log.action), np.int64).view(np.uint64)
    columns = state, action, np.uint64(actions), read_only(log.propensity)
    number = for_rows(_number_pairs, log.steps)
    if not number(*columns, of_rows, counts, table):
        return None
    return Pairs(of_rows, counts.reshape(states, actions), table.reshape(states, actions))


@lazily(nogil=True)
def _number_pairs(
    state: Array,
    action: Array,
    actions: np.uint64,
    propensity: FloatArray,
    pair: Array,
    counts: IntArray,
    table: FloatArray,
) -> bool:
    """Return whether each pair has one propensity, and if so fill in the last three arrays."""
    for row in range(len(pair)):
        pair[row] = here = state[row] * actions + action[row]
        if table[here] != propensity[row]:
            if counts[here]:
                return False
            table[here] = propensity[row]
        counts[here] += 1
    return True


def merged(a: Any, b: Any) -> Any:
    """Return a + b: tuples item by item, lists end to end, and arrays padded with zeros."""
    if isinstance(a, tuple):
        return getattr(type(a), "_make", tuple)(map(merged, a, b))
    if isinstance(a, np.ndarray) and a.ndim and len(a) != len(b):
        short, total = (a, b.copy()) if len(a) < len(b) else (b, a.copy())
        total[: len(short)] += short
        return total
    return None if a is None else a + b

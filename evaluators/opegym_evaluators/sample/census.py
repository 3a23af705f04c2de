"""The facts that one quick pass over a log gives."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_evaluators.sample.compiling import compiled, read_only, unsigned
from opegym_evaluators.sample.merging import Peak

#: Columns that count only if every shard has them.
OPTIONAL = ("policy_version", "prior_observation", "action_mask")
_MOST_PAIRS = 2**18
_FEWEST_PAYING_ENDS = 10  # Fewer rewards could all fall on last steps by chance.
_PILE_UP_LEVEL = 1e-3  # Endings at the last step this unlikely by chance are a time limit.


class Versions(NamedTuple):
    """One part's policy versions. `rising` says that no episode starts on an earlier one."""

    first: float
    last: float
    rising: bool
    least: float
    most: float


class Census(NamedTuple):
    by_length: IntArray  # Columns: all, finished and truncated episodes.
    extremes: Peak  # Of reward, −reward, propensity and −propensity.
    paying_steps: int
    paying_last_steps: int
    gaining_steps: int  # Those that pay more than 0.
    gaining_last_steps: int
    known_propensities: int
    #: Sums of 1, 1/p and 1/p² by observation and action. An axis that would be too long is pooled.
    inverse_propensities: FloatArray
    lacks: list[str]  # Of OPTIONAL, once for each part that lacks it.
    versions: list[Versions]

    @property
    def longest(self) -> int:
        return len(self.by_length) - 1

    @property
    def finished(self) -> int:
        return int(self.by_length[:, 1].sum())

    @property
    def pays_only_at_the_end(self) -> bool:
        """Whether every reward but an episode's last is 0, as in a game that is won or lost."""
        return self._only_at_the_end(self.paying_last_steps, self.paying_steps)

    @property
    def gains_only_at_the_end(self) -> bool:
        """Whether no reward but an episode's last is above 0, as on the way to a goal."""
        return self._only_at_the_end(self.gaining_last_steps, self.gaining_steps)

    @property
    def loses_only_at_the_end(self) -> bool:
        """Whether no reward but an episode's last is below 0, as before a crash."""
        losing_last_steps = self.paying_last_steps - self.gaining_last_steps
        return self._only_at_the_end(losing_last_steps, self.paying_steps - self.gaining_steps)

    def _only_at_the_end(self, last_steps: int, steps: int) -> bool:
        return self.longest > 1 and _FEWEST_PAYING_ENDS <= last_steps == steps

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
        return self.longest if hazard**piled < _PILE_UP_LEVEL else None

    @property
    def rewards(self) -> tuple[float, float]:
        return float(-self.extremes.value[1]), float(self.extremes.value[0])

    @property
    def propensities(self) -> tuple[float, float]:
        return float(-self.extremes.value[3]), float(self.extremes.value[2])


def take_census(log: Log) -> Census:
    by_length = np.zeros((log.lengths.max() + 1, 3), dtype=np.int64)
    reward, lengths = read_only(log.reward), read_only(log.lengths, np.int64)
    terminated, truncated = read_only(log.terminated, bool), read_only(log.truncated, bool)
    last_paid, last_gained = _count_endings(lengths, terminated, truncated, reward, by_length)

    seen, taken = log.info.observation_space, log.info.action_space
    states, actions = (spaces.size(x) if spaces.is_finite(x) else np.inf for x in (seen, taken))
    state = spaces.to_index(seen, log.observation) if states * actions <= _MOST_PAIRS else None
    action = spaces.to_index(taken, log.action) if actions <= _MOST_PAIRS else None
    shape = (1 if state is None else int(states), 1 if action is None else int(actions))
    inverse = np.zeros((*shape, 3))
    low, high, paid, gained, least, most, known = _survey_rows(
        reward, read_only(log.propensity), unsigned(state), unsigned(action), inverse
    )

    versions = []
    if (version := log.policy_version) is not None:
        first = version[log.first_rows]
        rising = bool((np.diff(first) >= 0).all())
        versions = [Versions(first[0], first[-1], rising, version.min(), version.max())]
    return Census(
        by_length,
        Peak(np.array([high, -low, most, -least])),
        paid,
        last_paid,
        gained,
        last_gained,
        known,
        np.zeros_like(inverse) if action is None else inverse,
        [name for name in OPTIONAL if getattr(log, name) is None],
        versions,
    )


@compiled
def _count_endings(
    lengths: IntArray,
    terminated: BoolArray,
    truncated: BoolArray,
    reward: FloatArray,
    by_length: IntArray,
) -> tuple[int, int]:
    """Count all, finished and truncated episodes by length.

    Return how many last steps pay, and how many pay more than 0.
    """
    paid, gained, end = 0, 0, 0
    if len(lengths) == len(reward) > 0:
        finished = cut = 0
        for row in range(len(reward)):
            paid += reward[row] != 0
            gained += reward[row] > 0
            finished += terminated[row] | truncated[row]
            cut += truncated[row]
        by_length[1] += np.array([len(reward), finished, cut])
        return paid, gained
    for episode, length in enumerate(lengths):
        end += length
        paid += reward[end - 1] != 0
        gained += reward[end - 1] > 0
        by_length[length, 0] += 1
        by_length[length, 1] += terminated[episode] | truncated[episode]
        by_length[length, 2] += truncated[episode]
    return paid, gained


@compiled
def _survey_rows(
    reward: FloatArray, propensity: FloatArray, state: Array, action: Array, inverse: FloatArray
) -> tuple[float, float, int, int, float, float, int]:
    """Return the rewards' range, how many pay and gain, and the propensities' range and count.

    Adds 1, 1/p and 1/p² to `inverse` by state and action. An empty array of those stands for 0.
    """
    low, high, least, most, paid, gained, known = np.inf, -np.inf, np.inf, -np.inf, 0, 0, 0
    s = a = np.uint64(0)
    for row in range(len(reward)):
        low, high = min(low, reward[row]), max(high, reward[row])
        paid += reward[row] != 0
        gained += reward[row] > 0
        p = propensity[row] if len(propensity) else 0.0
        if p > 0:
            least, most, known = min(least, p), max(most, p), known + 1
            if len(state):
                s = state[row]
            if len(action):
                a = action[row]
            w = 1 / p
            inverse[s, a, 0] += 1
            inverse[s, a, 1] += w
            inverse[s, a, 2] += w * w
    return low, high, paid, gained, least, most, known

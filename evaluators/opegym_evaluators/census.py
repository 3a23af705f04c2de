"""The facts that one quick pass over a log gives."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_evaluators import compiled
from opegym_evaluators.compiled import fixed, index
from opegym_evaluators.merging import Peak

#: Columns that count only if every shard has them.
OPTIONAL = ("policy_version", "prior_observation", "action_mask")
_MOST_PAIRS = 2**18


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
    known_propensities: int
    #: Sums of 1, 1/p and 1/p² by observation and action. An axis that would be too long is pooled.
    inverse_propensities: FloatArray
    parts_lacking: IntArray  # For each of OPTIONAL.
    versions: list[Versions]

    @property
    def rewards(self) -> tuple[float, float]:
        return float(-self.extremes.value[1]), float(self.extremes.value[0])

    @property
    def propensities(self) -> tuple[float, float]:
        return float(-self.extremes.value[3]), float(self.extremes.value[2])

    @property
    def lacks(self) -> list[str]:
        return [name for name, parts in zip(OPTIONAL, self.parts_lacking, strict=True) if parts]


def take_census(log: Log) -> Census:
    by_length = np.zeros((log.lengths.max() + 1, 3), dtype=np.int64)
    reward, ends = fixed(log.reward), (fixed(log.terminated, bool), fixed(log.truncated, bool))
    last_paid = compiled.count_endings(fixed(log.lengths, np.int64), *ends, reward, by_length)

    seen, taken = log.info.observation_space, log.info.action_space
    states, actions = (spaces.size(x) if spaces.is_finite(x) else np.inf for x in (seen, taken))
    state = spaces.to_index(seen, log.observation) if states * actions <= _MOST_PAIRS else None
    action = spaces.to_index(taken, log.action) if actions <= _MOST_PAIRS else None
    inverse = np.zeros(
        (1 if state is None else int(states), 1 if action is None else int(actions), 3)
    )
    low, high, paid, least, most, known = compiled.survey_rows(
        reward, fixed(log.propensity), index(state), index(action), inverse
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
        known,
        np.zeros_like(inverse) if action is None else inverse,
        np.array([getattr(log, name) is None for name in OPTIONAL], dtype=np.int64),
        versions,
    )

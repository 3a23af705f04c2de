"""The facts that one quick pass over a log gives."""

from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.data.log import Log
from opegym_evaluators.data.merging import Peak
from opegym_evaluators.data.survey import Survey, can_number_actions

#: Columns that count only if every shard has them.
OPTIONAL = ("policy_version", "prior_observation", "action_mask")
_FEWEST_PAYING_ENDS = 10  # Fewer rewards could all fall on last steps by chance.
_PILE_UP_LEVEL = 1e-3  # Endings at the last step this unlikely by chance are a time limit.


class Versions(NamedTuple):
    """One part's policy versions. `rising` says that no episode starts on an earlier one."""

    first: float
    last: float
    rising: bool
    least: float
    most: float


class Summary(NamedTuple):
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


def summarise_log(log: Log, survey: Survey) -> Summary:
    rewards, (least, most) = survey.rewards, survey.propensity_range
    inverse = survey.inverse_propensities
    versions = []
    if (version := log.policy_version) is not None:
        first = version[log.first_rows]
        rising = bool((np.diff(first) >= 0).all())
        versions = [Versions(first[0], first[-1], rising, version.min(), version.max())]
    return Summary(
        survey.by_length,
        Peak(np.array([rewards.high, -rewards.low, most, -least])),
        rewards.paying_steps,
        rewards.paying_last_steps,
        rewards.gaining_steps,
        rewards.gaining_last_steps,
        int(inverse[..., 0].sum()),
        inverse if can_number_actions(log) else np.zeros_like(inverse),
        [name for name in OPTIONAL if getattr(log, name) is None],
        versions,
    )

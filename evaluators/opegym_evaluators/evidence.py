"""What a log shows, whatever the target. Each fact is worked out once, when first needed."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from opegym_core import spaces
from opegym_core.arrays import BoolArray
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.log import Log
from opegym_evaluators.cells import Cells, number_cells
from opegym_evaluators.checks import independence, propensities
from opegym_evaluators.estimate import Notice
from opegym_evaluators.options import Options

T = TypeVar("T")
_PILE_UP_LEVEL = 1e-3
_FEW_STATES, _ROWS_A_STATE = 50, 20
_CHECKS = (
    "discrete",
    "adapts",
    "horizon",
    "homogeneity_p",
    "hidden_state_p",
    "propensity_problem",
    "logger_saw_more",
)


class Evidence:
    """A resample takes its checks from the log that it is `checked_as`, since it repeats episodes."""

    def __init__(self, log: Log, checked_as: "Evidence | None" = None) -> None:
        if not isinstance(log, Log):
            raise OpegymError(
                f"Expected a Log, as from read_log(path); found {type(log).__name__}."
            )
        if not len(log):
            raise OpegymError("The log has no episodes.")
        self.log = log
        self.longest = int(log.lengths.max())
        self._fits: dict[Hashable, Any] = {}
        if checked_as is not None:
            vars(self).update({k: v for k, v in vars(checked_as).items() if k in _CHECKS})

    def once(self, key: Hashable, fit: Callable[[], T]) -> T:
        """Return `fit()`, shared among all the methods and targets that ask with the same key."""
        if key not in self._fits:
            self._fits[key] = fit()
        found: T = self._fits[key]
        return found

    @cached_property
    def horizon(self) -> int | None:
        """The declared horizon, or else the longest episode's length if endings pile up there."""
        log = self.log
        if log.info.horizon is not None:
            return log.info.horizon
        at_longest = log.lengths == self.longest
        earlier = int((log.finished & ~at_longest).sum())
        piled = int((log.finished & at_longest).sum())
        if not piled:
            return None
        if not earlier or (log.truncated & at_longest).any():
            return self.longest
        # Compare with the chance of ending at a step, overall and just before.
        recent = log.lengths >= self.longest - 3
        hazard = max(
            earlier / (log.steps - piled),
            (recent & ~at_longest).sum()
            / (np.minimum(log.lengths[recent] - self.longest + 4, 3).sum()),
        )
        return self.longest if hazard**piled < _PILE_UP_LEVEL else None

    @cached_property
    def ends_early(self) -> bool:
        """Whether anything but the horizon ends episodes."""
        return bool((self.log.finished & (self.log.lengths != self.horizon)).any())

    @property
    def finite(self) -> bool:
        info = self.log.info
        return spaces.is_finite(info.observation_space) and spaces.is_finite(info.action_space)

    @cached_property
    def discrete(self) -> bool:
        """Whether tables suit the log. Whole numbers such as ages, which seldom repeat, are features."""
        space = self.log.info.observation_space
        numbered_states = isinstance(space, spaces.Finite) and isinstance(space.labels, range)
        few = max(_FEW_STATES, self.log.steps / _ROWS_A_STATE)
        return self.finite and (
            numbered_states or spaces.size(space) <= few or self.cells.states <= few
        )

    def splits(self, folds: int, seed: int) -> list[tuple[BoolArray, BoolArray]]:
        """Return which episodes to fit on and to predict, for each fold. One fold is in sample."""
        fold = np.random.default_rng(seed).permutation(len(self.log)) % folds
        return [((fold != k) | (folds == 1), fold == k) for k in range(min(folds, len(self.log)))]

    @cached_property
    def cells(self) -> Cells:
        if not self.finite:
            raise NotApplicableError(
                "This method needs discrete observations and actions, and the log's are continuous. "
                "'wpdis', 'wdr' and 'fqe' work, and 'bounds' if the actions are discrete."
            )
        return number_cells(self.log, self.horizon)

    @cached_property
    def homogeneity_p(self) -> float:
        return 1.0 if self.longest == 1 else independence.homogeneity_p(self.cells)

    @property
    def homogeneous(self) -> bool:
        return self.homogeneity_p >= independence.LEVEL

    @cached_property
    def hidden_state_p(self) -> float:
        return (
            1.0 if self.longest == 1 else independence.hidden_state_p(self.cells, self.homogeneous)
        )

    @property
    def hides_state(self) -> bool:
        return self.discrete and self.hidden_state_p < independence.LEVEL

    @cached_property
    def propensity_problem(self) -> Notice | None:
        if self.log.propensity is None:
            return None
        if (
            not self.discrete
            and self.log.info.action_space.counts
            and (self.log.propensity == 1).all()
        ):
            from opegym_evaluators.features.propensities import fitted_chances

            # Features never repeat, so a deterministic logger shows by being predictable.
            action = spaces.to_index(self.log.info.action_space, self.log.action)
            predictable = (fitted_chances(self, Options()).argmax(axis=1) == action).mean() > 0.9
            return None if predictable else propensities.PLACEHOLDER
        return propensities.why_not_believed(self.log, self.cells if self.discrete else None)

    @property
    def has_true_propensities(self) -> bool:
        return self.log.propensity is not None and self.propensity_problem is None

    @cached_property
    def logger_saw_more(self) -> bool:
        if not (self.has_true_propensities and self.discrete):
            return False
        # Without versions, a learner's propensities differ too, but do not predict outcomes.
        excused = self.log.policy_version is None and self.adapts
        if not excused and propensities.differ_in_one_situation(self.cells):
            return True
        return (
            self.adapts and independence.propensity_predicts_p(self.cells) < independence.LEVEL / 10
        )

    @cached_property
    def drift_p(self) -> float:
        return independence.drift_p(self.cells)

    @property
    def clearly_adapts(self) -> bool:
        return self.adapts and self.drift_p < independence.LEVEL**2

    @cached_property
    def adapts(self) -> bool:
        """Whether the logger may have learned as it went. Loggers that take turns did not."""
        log, version = self.log, self.log.policy_version
        versioned = version is not None and bool(np.ptp(version))
        if not log.info.ordered or not self.discrete:
            return versioned or not log.info.ordered
        first = np.zeros(1) if version is None else version[log.first_rows]
        never_returns = versioned and bool((np.diff(first) >= 0).all())
        return self.drift_p < (0.1 if never_returns else independence.LEVEL)

    @cached_property
    def observed_rewards(self) -> tuple[float, float]:
        return float(self.log.reward.min()), float(self.log.reward.max())

    @cached_property
    def pays_only_at_the_end(self) -> bool:
        """Whether every reward but an episode's last is 0, as in a game that is won or lost."""
        paid = np.count_nonzero(self.log.reward[self.log.last_rows])
        return self.longest > 1 and bool(10 <= paid == np.count_nonzero(self.log.reward))

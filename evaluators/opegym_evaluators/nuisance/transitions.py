"""What fitted Q-evaluation needs of a log and a target, whatever the regressor."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_evaluators.data import Estimand
from opegym_evaluators.nuisance.pooling import pools_steps

_LONGEST_BY_STEP = 20
_ROWS_FOR_A_STEP = 100
_NEGLIGIBLE_DISCOUNT = 1e-4


class Timing(NamedTuple):
    """Whether one model serves all steps, and how many backups there are."""

    pooled: bool
    steps: int


class Transitions:
    """A row's next state is the next row's. A `usable` row has that, or really ends its episode."""

    def __init__(
        self, estimand: Estimand, weight: FloatArray | None = None, timing: Timing | None = None
    ) -> None:
        log, data = estimand.log, estimand.data
        #: How much each row counts.
        self.weight = np.ones(log.steps) if weight is None else weight
        self.estimand, self.log, self.data = estimand, log, data
        self.discrete = log.info.action_space.counts is not None
        self.actions, self.action = 1, np.zeros_like(log.step)
        if self.discrete:
            self.actions = spaces.size(log.info.action_space)
            self.action = spaces.to_index(log.info.action_space, log.action)
        self.pooled, self.steps = timing or self._timing()
        self.continues = np.ones(log.steps, dtype=bool)
        self.continues[log.last_rows] = False
        self.usable = self.continues.copy()
        # An ending at the horizon is the clock, which a pooled model must not learn.
        by_the_clock = self.pooled & (log.lengths == data.horizon)
        self.usable[log.last_rows] = log.finished & ~by_the_clock
        self.usable &= self.weight > 0
        #: Where the discount, not a horizon, set the steps, Q does not depend on the step.
        self.timeless = self.pooled and self.steps != data.horizon

    def _timing(self) -> Timing:
        longest, gamma = self.data.summary.longest, self.estimand.gamma
        if not self._pools():
            return Timing(False, longest)
        steps = self.data.horizon or 3 * longest
        if gamma < 1:
            steps = int(min(steps, np.log(_NEGLIGIBLE_DISCOUNT) / np.log(max(gamma, 1e-9)) + 1))
        return Timing(True, steps)

    def _pools(self) -> bool:
        """Short episodes get a model for each step if there are enough, which assumes less."""
        estimand, data = self.estimand, self.data
        if data.summary.longest == 1 or estimand.target.depends_on_step:
            return False
        if estimand.options.pool is not None or data.discrete:
            return pools_steps(estimand)
        longest = data.summary.longest
        at_last_step = int((self.log.lengths == longest).sum())
        return longest > _LONGEST_BY_STEP or at_last_step < _ROWS_FOR_A_STEP * self.actions

    @cached_property
    def chances(self) -> FloatArray:
        """The target's probabilities on each row; for continuous actions, one column of ones."""
        return self.estimand.target.probabilities if self.discrete else np.ones((self.log.steps, 1))

    @cached_property
    def drawn(self) -> FloatArray:
        """For continuous actions: one action of the target's on each row."""
        return self.estimand.target.draw(self.estimand.rng_for_actions())

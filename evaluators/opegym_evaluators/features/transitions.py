"""What fitted Q-evaluation needs of a log and a target, whatever the regressor."""

from functools import cached_property

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_core.data import spaces
from opegym_evaluators.question import Question

_LONGEST_BY_STEP = 20
_ROWS_FOR_A_STEP = 100
_NEGLIGIBLE_DISCOUNT = 1e-4


class Transitions:
    """A row's next state is the next row's. A `usable` row has that, or really ends its episode."""

    def __init__(self, question: Question) -> None:
        self.question, self.log, evidence = question, question.log, question.evidence
        log = question.log
        self.discrete = log.info.action_space.counts is not None
        self.actions = spaces.size(log.info.action_space) if self.discrete else 1
        self.action = (
            spaces.to_index(log.info.action_space, log.action)
            if self.discrete
            else np.zeros_like(log.step)
        )
        self.pooled = self._pools()
        self.continues = np.ones(log.steps, dtype=bool)
        self.continues[log.last_rows] = False
        self.usable = self.continues.copy()
        # An ending at the horizon is the clock, which a pooled model must not learn.
        self.usable[log.last_rows] = log.finished & ~(
            self.pooled & (log.lengths == evidence.horizon)
        )
        self.steps = evidence.longest
        if self.pooled:
            faded = (
                np.inf
                if question.gamma == 1
                else np.log(_NEGLIGIBLE_DISCOUNT) / np.log(max(question.gamma, 1e-9)) + 1
            )
            self.steps = int(min(evidence.horizon or 3 * evidence.longest, faded))

    def _pools(self) -> bool:
        """Short episodes get a model for each step if there are enough, which assumes less."""
        question, evidence = self.question, self.question.evidence
        if evidence.longest == 1 or question.target.depends_on_step:
            return False
        if question.options.pool is not None or evidence.discrete:
            return question.pooled
        at_last_step = int((self.log.lengths == evidence.longest).sum())
        return evidence.longest > _LONGEST_BY_STEP or at_last_step < _ROWS_FOR_A_STEP * self.actions

    @cached_property
    def chances(self) -> FloatArray:
        """The target's probabilities on each row; for continuous actions, one column of ones."""
        return self.question.target.chances if self.discrete else np.ones((self.log.steps, 1))

    @cached_property
    def drawn(self) -> FloatArray:
        """For continuous actions: one action of the target's on each row."""
        return self.question.target.draw(np.random.default_rng(self.question.options.seed))

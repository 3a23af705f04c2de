"""The per-step plug-in of Madhow, Qiao, Yin and Wang, in dense tables over the declared states."""

from functools import cached_property

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import Policy
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.cells import UNKNOWN
from opegym_evaluators.question import Question


class PlugIn:
    """Tables by (step, state, action). Values are discounted to step 0.

    If episodes end early, one more next state stands for the ending, and is worth 0. An unvisited
    cell pays the middle of the reward range and moves uniformly.
    """

    def __init__(self, question: Question, rows: BoolArray | None = None) -> None:
        log, cells, policy = question.log, question.evidence.cells, question.target.policy
        if not isinstance(policy, Policy) or policy.has_memory or policy.obeys_masks:
            raise NotApplicableError("This needs a target without memory or masks. Use 'adaptive'.")
        self.states = spaces.size(log.info.observation_space)
        self.outcomes = self.states + question.evidence.ends_early
        self.shape = (question.steps, self.states, cells.actions)
        limits.check_table(
            "The per-step model",
            np.prod(self.shape, dtype=float) * self.outcomes,
            "Use 'adaptive'.",
        )
        tables = TabulatedPolicy(policy, log.info.observation_space, log.info.action_space)
        self.policy = np.array([tables.at(step).probabilities[0] for step in range(question.steps)])
        self.discount = question.gamma ** np.arange(question.steps)
        low, high = question.rewards
        self.low, self.high = (
            (min(low, 0), max(high, 0)) if question.evidence.ends_early else (low, high)
        )

        # Nothing follows the horizon, so any outcome serves there.
        usable = (cells.outcome != UNKNOWN) | (log.step == question.steps - 1)
        self.rows = usable if rows is None else usable & rows
        self.step, self.reward = log.step[self.rows], log.reward[self.rows]
        self.cell = (
            self.step * self.states + cells.index[cells.state[self.rows]]
        ) * cells.actions + cells.action[self.rows]
        self.outcome = np.append(cells.index, self.outcomes - 1)[cells.outcome[self.rows]]
        size = int(np.prod(self.shape))
        self.moves = np.bincount(
            self.cell * self.outcomes + self.outcome, minlength=size * self.outcomes
        ).reshape(*self.shape, -1)
        self.visits = self.moves.sum(axis=-1)
        self.starts = np.bincount(cells.index[cells.state[log.first_rows]], minlength=self.outcomes)
        self.start = self.starts / len(log)
        self.mean_reward = np.where(
            self.visits > 0, self.cell_means(self.reward), (self.low + self.high) / 2
        )
        self.chances = np.where(
            self.visits[..., None] > 0, ratio(self.moves, self.visits[..., None]), 1 / self.outcomes
        )

    def cell_means(self, values: FloatArray) -> FloatArray:
        return ratio(totals(self.cell, values, self.visits.size).reshape(self.shape), self.visits)

    def cell_variances(self, values: FloatArray) -> FloatArray:
        """Return each cell's variance, with its count as the divisor."""
        return self.cell_means((values - self.cell_means(values).ravel()[self.cell]) ** 2)

    def q_values(self, step: int, following: FloatArray) -> FloatArray:
        return np.asarray(
            self.discount[step] * self.mean_reward[step] + self.chances[step] @ following
        )

    @cached_property
    def values(self) -> FloatArray:
        """V by (step, outcome), with a last row of zeros."""
        values = np.zeros((self.shape[0] + 1, self.outcomes))
        for step in reversed(range(self.shape[0])):
            values[step, : self.states] = (
                self.policy[step] * self.q_values(step, values[step + 1])
            ).sum(axis=1)
        return values

    @property
    def value(self) -> float:
        return float(self.start @ self.values[0])

    @property
    def start_variance(self) -> float:
        return float(self.start @ (self.values[0] - self.value) ** 2)

    @cached_property
    def outcome_variance(self) -> FloatArray:
        """Each cell's variance of r + V(s′)."""
        return self.cell_variances(
            self.discount[self.step] * self.reward + self.values[self.step + 1, self.outcome]
        )

    def occupancy(self, mass: FloatArray, first_step: int = 0) -> FloatArray:
        """Return the target's (start, step, state, action) probabilities from rows of state masses."""
        found = np.zeros((len(mass), *self.shape))
        for step in range(first_step, self.shape[0]):
            found[:, step] = mass[:, : self.states, None] * self.policy[step]
            mass = found[:, step].reshape(len(mass), -1) @ self.chances[step].reshape(
                -1, self.outcomes
            )
        return found

    def optimal_policy(self) -> FloatArray:
        """Return the by-step table that is best in this model."""
        best, value = np.zeros(self.shape[:2], dtype=np.int64), np.zeros(self.outcomes)
        for step in reversed(range(self.shape[0])):
            q = self.q_values(step, value)
            best[step], value[: self.states] = q.argmax(axis=1), q.max(axis=1)
        return np.eye(self.shape[2])[best]

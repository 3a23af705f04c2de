"""The per-step plug-in of Madhow, Qiao, Yin and Wang, in dense tables over the declared states."""

from functools import cached_property

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.models.recursion import Dynamics, backward, forward
from opegym_core.policies.base import Policy
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.sample import UNKNOWN, Question, cached


class PerStepModel:
    """Tables by (step, state, action). Values are discounted to step 0.

    If episodes end early, one more next state stands for the ending, and is worth 0. An unvisited
    cell pays the middle of the reward range and moves uniformly.
    """

    def __init__(self, question: Question, rows: BoolArray | None = None) -> None:
        log, cells, policy = question.log, question.sample.cells, question.target.policy
        if not isinstance(policy, Policy) or policy.has_memory or policy.obeys_masks:
            raise NotApplicableError("This needs a target without memory or masks. Use 'adaptive'.")
        self.states = spaces.size(log.info.observation_space)
        self.outcomes = self.states + question.sample.ends_early
        self.shape = (question.returns.steps, self.states, cells.actions)
        entries = np.prod(self.shape, dtype=float) * self.outcomes
        limits.check_table("The per-step model", entries, "Use 'adaptive'.")
        self._tables = tables = TabulatedPolicy(
            policy, log.info.observation_space, log.info.action_space
        )
        self.policy = np.array(
            [tables.at(step).probabilities[0] for step in range(question.returns.steps)]
        )
        self.discount = question.gamma ** np.arange(question.returns.steps)
        low, high = question.returns.rewards
        if question.sample.ends_early:
            low, high = min(low, 0), max(high, 0)
        self.low, self.high = low, high

        # Nothing follows the horizon, so any outcome serves there.
        usable = (cells.outcome != UNKNOWN) | (log.step == question.returns.steps - 1)
        self.rows = usable if rows is None else usable & rows
        self.step, self.reward = log.step[self.rows], log.reward[self.rows]
        state = cells.index[cells.state[self.rows]]
        self.cell = (self.step * self.states + state) * cells.actions + cells.action[self.rows]
        self.outcome = np.append(cells.index, self.outcomes - 1)[cells.outcome[self.rows]]
        move = self.cell * self.outcomes + self.outcome
        self.moves = np.bincount(move, minlength=int(entries)).reshape(*self.shape, -1)
        self.visits = self.moves.sum(axis=-1)
        self.starts = np.bincount(cells.index[cells.state[log.first_rows]], minlength=self.outcomes)
        self.start = self.starts / len(log)
        visits, middle = self.visits[..., None], (self.low + self.high) / 2
        self.mean_reward = np.where(self.visits > 0, self.cell_means(self.reward), middle)
        self._chances = np.where(visits > 0, ratio(self.moves, visits), 1 / self.outcomes)

    def at(self, step: int) -> Dynamics:
        running = self._chances[step].reshape(-1, self.outcomes)[:, : self.states]
        return Dynamics(self.discount[step] * self.mean_reward[step], running)

    def cell_means(self, values: FloatArray) -> FloatArray:
        return ratio(totals(self.cell, values, self.visits.size).reshape(self.shape), self.visits)

    def cell_variances(self, values: FloatArray) -> FloatArray:
        """Return each cell's variance, with its count as the divisor."""
        return self.cell_means((values - self.cell_means(values).ravel()[self.cell]) ** 2)

    @cached_property
    def values(self) -> FloatArray:
        """V by (step, outcome), with a last row of zeros."""
        values = np.zeros((self.shape[0] + 1, self.outcomes))
        by_step = backward(self.at, self._tables.at, self.shape[0], 1.0)
        values[:, : self.states] = [step.v[0] for step in by_step]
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
        paid = self.discount[self.step] * self.reward
        return self.cell_variances(paid + self.values[self.step + 1, self.outcome])

    def occupancy(self, mass: FloatArray, first_step: int = 0) -> FloatArray:
        """Return the target's (start, step, state, action) probabilities from rows of state masses."""
        found = np.zeros((len(mass), *self.shape))
        steps = range(first_step, self.shape[0])
        stages = forward(mass[:, : self.states], self.at, self._tables.at, steps, 1.0)
        for step, stage in zip(steps, stages, strict=False):
            found[:, step] = stage.occupancy
        return found

    @cached_property
    def target_occupancy(self) -> FloatArray:
        """The target's probability of each (step, state, action)."""
        return np.asarray(self.occupancy(self.start[None])[0])

    @property
    def unvisited_mass(self) -> float:
        return float(self.target_occupancy[self.visits == 0].sum())

    def optimal_policy(self) -> FloatArray:
        """Return the by-step table that is best in this model."""
        best, value = np.zeros(self.shape[:2], dtype=np.int64), np.zeros((1, self.states))
        for step in reversed(range(self.shape[0])):
            q = self.at(step).backup(value, 1.0)
            best[step], value = q[0].argmax(axis=1), q.max(axis=2)
        return np.eye(self.shape[2])[best]


@cached
def per_step_model(question: Question) -> PerStepModel:
    return PerStepModel(question)

"""The per-step plug-in of Madhow, Qiao, Yin and Wang, in dense tables over the declared states."""

import math
from functools import cached_property

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.models.recursion import Dynamics, backward, forward
from opegym_core.policies.base import Policy
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.data import UNKNOWN, Estimand, cached


class PerStepModel:
    """Tables by (step, state, action). Values are discounted to step 0.

    One more outcome stands for an ending, which is worth 0 and which any action may bring. An
    unvisited cell pays the reward nearest 0 and ends the episode. A `cut` row goes on as its cell's
    other rows do, or uniformly if none does.
    """

    def __init__(self, estimand: Estimand, rows: BoolArray | None = None) -> None:
        log, cells, policy = estimand.log, estimand.data.cells, estimand.target.policy
        if not isinstance(policy, Policy) or policy.has_memory:
            raise NotApplicableError("This needs a target without memory. Use 'adaptive'.")
        self.states, steps = spaces.size(log.info.observation_space), estimand.returns.steps
        self.outcomes = self.states + 1
        self.shape = (steps, self.states, cells.actions)
        entries = np.prod(self.shape, dtype=float) * self.outcomes
        limits.check_table(
            "The per-step model", entries, "Use 'adaptive'.", 24 + 100 / self.outcomes
        )
        masks = None
        if policy.obeys_masks and (seen := estimand.target.masks_by_state()) is not None:
            masks = np.ones(
                self.shape[1:], dtype=bool
            )  # An unseen state is worth the worst anyway.
            masks[cells.index] = seen
        seen_in, taken_in = log.info.observation_space, log.info.action_space
        self._tables = tables = TabulatedPolicy(policy, seen_in, taken_in, None, masks)
        self.policy = np.array([tables.at(step).probabilities[0] for step in range(steps)])
        self.discount = estimand.gamma ** np.arange(steps)
        self.low, self.high = estimand.returns.rewards
        #: The least and most that can be earned from each step on, whatever the states.
        self.extremes = estimand.returns.extremes * np.append(self.discount, 0)
        self.knows_all_states = log.info.observations_declared

        rows = np.ones(log.steps, dtype=bool) if rows is None else rows
        self.step, self.reward = log.step[rows], log.reward[rows]
        state = cells.index[cells.state[rows]]
        self.cell = (self.step * self.states + state) * cells.actions + cells.action[rows]
        # Nothing follows the horizon, so any outcome serves there.
        self._is_cut = (cells.outcome[rows] == UNKNOWN) & (self.step < steps - 1)
        self._outcome = np.append(cells.index, self.states)[cells.outcome[rows]]
        move = (self.cell * self.outcomes + self._outcome)[~self._is_cut]
        self.moves = np.bincount(move, minlength=int(entries)).reshape(*self.shape, -1)
        self.visits = np.bincount(self.cell, minlength=math.prod(self.shape)).reshape(self.shape)
        self.cut = self.visits - self.moves.sum(axis=-1)
        self.starts = np.bincount(cells.index[cells.state[log.first_rows]], minlength=self.states)
        self.start = self.starts / len(log)
        nothing = np.clip(0, self.low, self.high)
        self.mean_reward = np.where(self.visits > 0, self.cell_means(self.reward), nothing)
        onward = self.moves[..., :-1].sum(axis=-1, keepdims=True)
        self._onward = np.where(onward > 0, ratio(self.moves[..., :-1], onward), 1 / self.states)
        self._goes_on = ratio(self.visits - self.moves[..., -1], self.visits)

    def at(self, step: int) -> Dynamics:
        running = (self._goes_on[step, ..., None] * self._onward[step]).reshape(-1, self.states)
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
        return float(self.start @ self.values[0, :-1])

    @property
    def start_variance(self) -> float:
        return float(self.start @ (self.values[0, :-1] - self.value) ** 2)

    @cached_property
    def next_values(self) -> FloatArray:
        """Each row's V(s′)."""
        if_cut = np.einsum("tsan,tn->tsa", self._onward, self.values[1:, :-1]).ravel()[self.cell]
        return np.asarray(np.where(self._is_cut, if_cut, self.values[self.step + 1, self._outcome]))

    @cached_property
    def outcome_variance(self) -> FloatArray:
        """Each cell's variance of r + V(s′)."""
        paid = self.discount[self.step] * self.reward
        return self.cell_variances(paid + self.next_values)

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
def per_step_model(estimand: Estimand) -> PerStepModel:
    return PerStepModel(estimand)

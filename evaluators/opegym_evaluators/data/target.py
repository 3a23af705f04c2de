"""A target policy, as it would have acted at each step of a log."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy
from opegym_core.policies.columns import ColumnPolicy
from opegym_core.policies.replay import replay, row_blocks
from opegym_core.policies.tables import ConstantPolicy, TablePolicy
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.data.dataset import Batch
from opegym_evaluators.data.kernel import Kernel, can_smooth


class Lookup(NamedTuple):
    """A policy's `table` by (step or 0, place, action), and each row's `place`."""

    table: FloatArray
    place: IntArray

    def by_row(self, step: IntArray) -> tuple[FloatArray, IntArray]:
        """Return the table with its first two axes as one, and each row's place on that axis."""
        layers, places, actions = self.table.shape
        place = self.place if layers == 1 else step * places + self.place
        return self.table.reshape(-1, actions), place


class Target:
    def __init__(self, data: Batch, policy: BasePolicy, bandwidth: float | None = None) -> None:
        self._data, self.policy, self._bandwidth = data, policy, bandwidth

    @cached_property
    def kernel(self) -> Kernel | None:
        """What spreads a dose that the target fixes over the doses near it, in a one-step log."""
        data, policy = self._data, self.policy
        fixes_dose = isinstance(policy, ContinuousPolicy) and policy.deterministic
        if not (fixes_dose and can_smooth(data.log)):
            return None
        return Kernel(data.log.action, self.draw(np.random.default_rng(0)), self._bandwidth)

    @property
    def _with_rows(self) -> Policy:
        if not isinstance(self.policy, Policy):
            raise NotApplicableError(
                "This needs the target's probability of every action. Use 'wpdis'."
            )
        return self.policy

    @cached_property
    def taken(self) -> FloatArray:
        """The probability (or density) that the target gives each logged action."""
        log, policy = self._data.log, self.policy
        if self.kernel is not None:
            return self.kernel.densities()
        if isinstance(policy, ContinuousPolicy) and policy.deterministic:
            raise NotApplicableError(
                "A deterministic target never repeats a logged continuous action, so weights "
                "cannot evaluate it. Use 'simulator' or 'fqe'."
            )
        if self.lookup is not None:
            table, place = self.lookup.by_row(log.step)
            action = spaces.to_index(log.info.action_space, log.action)
            return np.asarray(table.take(place * table.shape[1] + action))
        taken = np.empty(log.steps)
        for rows, situations in replay(policy, log):
            taken[rows] = policy.action_probability(situations, log.action[rows])
        return taken

    def draw(self, rng: np.random.Generator) -> FloatArray:
        """Return one action of the target's for each row."""
        actions = np.empty(self._data.log.action.shape)
        for rows, situations in replay(self.policy, self._data.log):
            actions[rows] = self.policy.draw_actions(situations, rng)
        return actions

    def probability_blocks(self) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield rows of the log, and the target's probability of every action on them."""
        log, policy = self._data.log, self._with_rows
        if self.lookup is None:
            blocks = replay(policy, log, dense=True)
            return ((rows, policy.probability_rows(seen)) for rows, seen in blocks)
        table, place = self.lookup.by_row(log.step)
        return ((rows, table[place[rows]]) for rows in row_blocks(log))

    @cached_property
    def probabilities(self) -> FloatArray:
        """The probability of every action on each row."""
        steps, actions = self._data.log.steps, spaces.size(self._data.info.action_space)
        instead = "Use 'wpdis' with recorded propensities."
        limits.check_table("The target's probabilities", steps * actions, instead)
        probabilities = np.empty((steps, actions))
        for rows, block in self.probability_blocks():
            probabilities[rows] = block
        return probabilities

    @cached_property
    def depends_on_step(self) -> bool:
        """Whether a policy that may use the step acts otherwise when told that it is step 0."""
        policy = self.policy
        if not isinstance(policy, Policy) or not policy.uses_step or policy.has_memory:
            return False
        for _, now in replay(policy, self._data.log, dense=True):
            at_the_start = now._replace(step=np.zeros_like(now.step))
            if not np.allclose(policy.probability_rows(now), policy.probability_rows(at_the_start)):
                return True
        return False

    @cached_property
    def tables(self) -> TabulatedPolicy:
        """The policy over the log's states."""
        index, info = self._data.numbering.index, self._data.info
        policy = self._with_rows
        masks = self._masks_by_state() if policy.obeys_masks else None
        return TabulatedPolicy(policy, info.observation_space, info.action_space, index, masks)

    def _masks_by_state(self) -> BoolArray | None:
        masks, cells = self._data.log.action_mask, self._data.cells
        if masks is None:
            return None
        by_state = np.ones((cells.states, cells.actions), dtype=bool)
        by_state[cells.state] = masks
        if (by_state[cells.state] != masks).any():
            raise NotApplicableError(
                "The allowed actions vary within one observation, so the target is no table. "
                "Weighted methods such as 'wpdis' work."
            )
        return by_state

    @cached_property
    def memory_states(self) -> IntArray:
        """Each row's memory state, as `tables` numbers them."""
        log, cells = self._data.log, self._data.cells
        memory = np.zeros(log.steps, dtype=np.int64)
        if self.policy.has_memory:
            for step, rows in enumerate(log.rows_by_step(skip_last=True)):
                following = self.tables.at(step).next_memory
                assert following is not None
                memory[rows + 1] = following[memory[rows], cells.state[rows], cells.action[rows]]
        return memory

    @cached_property
    def lookup(self) -> Lookup | None:
        """The policy as a table, where that saves calling it on every row."""
        data, policy = self._data, self.policy
        if not isinstance(policy, Policy) or isinstance(policy, ColumnPolicy):
            return None
        observations, actions = data.info.observation_space, spaces.size(data.info.action_space)
        if isinstance(policy, ConstantPolicy) and len(policy.row) == actions:
            return Lookup(policy.row[None, None], np.zeros(data.log.steps, dtype=np.int64))
        if isinstance(policy, TablePolicy) and policy.is_over(observations, actions):
            last_step = np.array([data.summary.longest - 1])
            policy.layer(last_step)  # Refuses a table that is too short.
            return Lookup(policy.table, spaces.to_index(observations, data.log.observation))
        if policy.uses_step or policy.has_memory or policy.obeys_masks or not data.discrete:
            return None
        if data.numbering.states * actions > limits.TABLE_ENTRIES:
            return None
        return Lookup(self.tables.at(0).probabilities, data.cells.state)

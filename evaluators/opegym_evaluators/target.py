"""A target policy, as it would have acted at each step of a log."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import (
    BasePolicy,
    ContinuousPolicy,
    Policy,
    Situations,
    checked_probabilities,
)
from opegym_core.policies.columns import ColumnActions, ColumnPolicy
from opegym_core.policies.tables import ConstantPolicy, TablePolicy
from opegym_core.policies.tabulated import TabulatedPolicy
from opegym_evaluators.evidence import Evidence

_ROWS_AT_ONCE = 16_384


class Target:
    def __init__(self, evidence: Evidence, policy: BasePolicy) -> None:
        self.evidence, self.policy = evidence, policy

    @property
    def log(self) -> Log:
        return self.evidence.log

    @cached_property
    def tables(self) -> TabulatedPolicy:
        """The policy over the log's states."""
        index, info = self.evidence.numbering.index, self.evidence.info
        assert isinstance(self.policy, Policy)
        masks = self.log.action_mask if self.policy.obeys_masks else None
        if masks is not None:
            cells = self.evidence.cells
            by_state = np.ones((cells.states, cells.actions), dtype=bool)
            by_state[cells.state] = masks
            if (by_state[cells.state] != masks).any():
                raise NotApplicableError(
                    "The allowed actions vary within one observation, so the target is no table. "
                    "Weighted methods such as 'wpdis' work."
                )
            masks = by_state
        return TabulatedPolicy(self.policy, info.observation_space, info.action_space, index, masks)

    @cached_property
    def memory_states(self) -> IntArray:
        """Each row's memory state, as `tables` numbers them."""
        memory, cells = np.zeros(self.log.steps, dtype=np.int64), self.evidence.cells
        if self.policy.has_memory:
            for step, rows in enumerate(self.log.rows_by_step(skip_last=True)):
                following = self.tables.at(step).next_memory
                assert following is not None
                memory[rows + 1] = following[memory[rows], cells.state[rows], cells.action[rows]]
        return memory

    @cached_property
    def taken(self) -> FloatArray:
        """The probability (or density) that the target gives each logged action."""
        log, policy, space = self.log, self.policy, self.log.info.action_space
        taken = np.empty(log.steps)
        if isinstance(policy, ContinuousPolicy):
            if policy.deterministic:
                raise NotApplicableError(
                    "A deterministic target never repeats a logged continuous action, so weights "
                    "cannot evaluate it. Use 'fqe'."
                )
            for rows, observation, memory in self.situations():
                taken[rows] = policy.density(observation, memory, space.decode(log.action[rows]))
            return taken
        action = spaces.to_index(space, log.action)
        if (lookup := self.lookup) is not None:
            table, place = lookup
            return np.asarray(table.take(self._flat(table, place) * table.shape[2] + action))
        for rows, chances in self.probability_blocks():
            taken[rows] = chances[np.arange(len(rows)), action[rows]]
        return taken

    @cached_property
    def chances(self) -> FloatArray:
        """The probability of every action on each row."""
        shape = (self.log.steps, spaces.size(self.log.info.action_space))
        limits.check_table(
            "The target's probabilities",
            shape[0] * shape[1],
            "Use 'wpdis' with recorded propensities.",
        )
        chances = np.empty(shape)
        for rows, block in self.probability_blocks():
            chances[rows] = block
        return chances

    def draw(self, rng: np.random.Generator) -> FloatArray:
        """Return one continuous action of the target's for each row."""
        policy, actions = self.policy, np.empty(self.log.action.shape)
        if isinstance(policy, ColumnActions):
            return policy.draw_actions(
                Situations(
                    None,
                    self.log.step,
                    self.log.step,
                    self.log.info.action_space,
                    None,
                    (self.log, np.arange(self.log.steps)),
                ),
                rng,
            )
        assert isinstance(policy, ContinuousPolicy)
        for rows, observation, memory in self.situations():
            actions[rows] = policy.sample(observation, memory, rng).reshape(len(rows), -1)
        return actions

    @cached_property
    def depends_on_step(self) -> bool:
        """Whether a policy that may use the step acts otherwise when told that it is step 0."""
        policy = self.policy
        if not isinstance(policy, Policy) or not policy.uses_step or policy.has_memory:
            return False
        for rows, seen, memory in self.situations():
            now, first = (
                policy.probabilities(seen, self.log.step[rows] * k, memory) for k in (1, 0)
            )
            if not np.allclose(now, first):
                return True
        return False

    def probability_blocks(self) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield rows of the log, and the target's probability of every action on them."""
        log, policy = self.log, self.policy
        assert isinstance(policy, Policy)
        if isinstance(policy, ColumnPolicy):
            yield np.arange(log.steps), policy.on_rows(log, np.arange(log.steps))
            return
        if (lookup := self.lookup) is not None:
            table, place = lookup[0].reshape(-1, lookup[0].shape[2]), self._flat(*lookup)
            yield from ((rows, table[place[rows]]) for rows in self._blocks())
            return
        actions = spaces.size(log.info.action_space)
        for rows, observation, memory in self.situations():
            mask = None if log.action_mask is None else log.action_mask[rows]
            yield (
                rows,
                checked_probabilities(policy, observation, log.step[rows], memory, actions, mask),
            )

    def _flat(self, table: FloatArray, place: IntArray) -> IntArray:
        return place if len(table) == 1 else self.log.step * table.shape[1] + place

    @cached_property
    def lookup(self) -> tuple[FloatArray, IntArray] | None:
        """A table by (step or 0, place, action) and each row's place, where that saves calls."""
        log, policy, space = self.log, self.policy, self.log.info.observation_space
        if not isinstance(policy, Policy) or isinstance(policy, ColumnPolicy):
            return None
        actions = spaces.size(log.info.action_space)
        if isinstance(policy, ConstantPolicy) and len(policy.row) == actions:
            return policy.row[None, None], np.zeros(log.steps, dtype=np.int64)
        if isinstance(policy, TablePolicy) and (
            policy.observation_space,
            policy.table.shape[2],
        ) == (space, actions):
            policy.layer(
                np.array([self.evidence.longest - 1])
            )  # Refuses a table that is too short.
            return policy.table, spaces.to_index(space, log.observation)
        if (
            policy.uses_step
            or policy.has_memory
            or policy.obeys_masks
            or not self.evidence.discrete
        ):
            return None
        if self.evidence.numbering.states * actions > limits.TABLE_ENTRIES:
            return None
        return self.tables.at(0).probabilities, self.evidence.cells.state

    def situations(self) -> Iterator[tuple[IntArray, Any, Array]]:
        """Yield rows of the log, their observations, and the memory that the target has there."""
        log, policy, info = self.log, self.policy, self.log.info
        if not policy.has_memory:
            for rows in self._blocks():
                yield (
                    rows,
                    info.observation_space.decode(log.observation[rows]),
                    policy.initial_memory(len(rows)),
                )
            return
        memory = policy.initial_memory(len(log))
        for rows in log.rows_by_step():
            memory = memory[: len(rows)]
            observation = info.observation_space.decode(log.observation[rows])
            yield rows, observation, memory
            memory = np.asarray(
                policy.remember(memory, observation, info.action_space.decode(log.action[rows]))
            )

    def _blocks(self) -> Iterator[IntArray]:
        for start in range(0, self.log.steps, _ROWS_AT_ONCE):
            yield np.arange(start, min(start + _ROWS_AT_ONCE, self.log.steps))

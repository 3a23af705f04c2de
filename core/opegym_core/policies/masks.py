"""Limiting a target to the actions that each row of a user's table allows."""

import copy
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import action_in_words
from opegym_core.policies.base import BasePolicy, Policy, Situations
from opegym_core.policies.columns import ColumnPolicy
from opegym_core.policies.learned.base import LearnedPolicy
from opegym_core.policies.replay import replay
from opegym_core.policies.row_order import first_in_table


def limited_by_masks(policy: BasePolicy, log: Log) -> BasePolicy:
    """Return the policy renormalised over each row's allowed actions, if it ever leaves them."""
    if isinstance(policy, LearnedPolicy) and log.action_mask is not None:
        policy = copy.copy(policy)  # It has its own second choices.
        policy.obeys_masks = True
        return policy
    if not log.info.from_table or log.action_mask is None or not isinstance(policy, Policy):
        return policy
    leaves, stranded = np.zeros((2, log.steps), dtype=bool)
    likeliest = np.zeros(log.steps, dtype=np.int64)
    for rows, situations in replay(policy, log, dense=True):
        chances, allowed = policy.probability_rows(situations), log.action_mask[rows]
        possible = chances > 0
        leaves[rows] = (possible & ~allowed).any(axis=1)
        stranded[rows] = ~(possible & allowed).any(axis=1)
        likeliest[rows] = chances.argmax(axis=1)
    if stranded.any():
        row, where = first_in_table(log, stranded)
        actions = log.info.action_space
        action = action_in_words(spaces.from_index(actions, likeliest[[row]])[0], actions)
        raise OpegymError(
            f"The target has no allowed action on {stranded.sum():,} of {log.steps:,} rows. The "
            f"first is {where}, where it takes {action}, which the mask forbids. Say what it does "
            "instead on such rows, or evaluate only the rows that allow its action."
        )
    if not leaves.any():
        return policy
    return (_LimitedOnRows if isinstance(policy, ColumnPolicy) else _Limited)(policy)


class _Limited(Policy):
    obeys_masks = True

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.uses_step, self.doubts = policy.uses_step, policy.doubts
        self.description = (
            f"{policy.description} On each row it is limited to the allowed actions, whose "
            "probabilities are scaled to sum to 1."
        ).strip()

    @property
    def has_memory(self) -> bool:
        return self._policy.has_memory

    def initial_memory(self, episodes: int) -> Array:
        return self._policy.initial_memory(episodes)

    def remember(self, memory: Array, observation: Any, action: Any) -> Array:
        return self._policy.remember(memory, observation, action)

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        return self._policy.probabilities(observation, step, memory)

    def probability_rows(self, situations: Situations) -> FloatArray:
        chances = self._policy.probability_rows(situations)
        if situations.allowed is None:
            return chances
        kept = chances * situations.allowed
        return ratio(kept, kept.sum(axis=1, keepdims=True))


class _LimitedOnRows(_Limited, ColumnPolicy):
    """Still known only on the log's rows."""

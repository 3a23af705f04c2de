"""Limiting a target to the actions that each row of a user's table allows."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import OpegymError
from opegym_core.policies.base import BasePolicy, Policy, Situations
from opegym_core.policies.columns import ColumnPolicy
from opegym_core.policies.replay import first_in_table, replay
from opegym_core.policies.views import DiscreteViewer, View

_LIMITED = (
    "On each row it is limited to the allowed actions, whose probabilities are scaled to sum to 1."
)


def leaves_masks(batches: Iterable[tuple[BasePolicy, Log]]) -> bool:
    """Return whether a target ever takes a forbidden action. A row where it has no other is an error."""
    leaves, steps, count, first = False, 0, 0, ""
    for policy, log in batches:
        if not isinstance(policy, Policy) or log.action_mask is None:
            return False  # It has no row of probabilities to scale.
        stranded, likeliest = np.zeros(log.steps, dtype=bool), np.zeros(log.steps, dtype=np.int64)
        for rows, situations in replay(policy, log, dense=True):
            probabilities, allowed = policy.probability_rows(situations), log.action_mask[rows]
            possible = probabilities > 0
            leaves |= bool((possible & ~allowed).any())
            stranded[rows] = ~(possible & allowed).any(axis=1)
            likeliest[rows] = probabilities.argmax(axis=1)
        steps, count = steps + log.steps, count + int(stranded.sum())
        if count and not first:
            (row, where), actions = first_in_table(log, stranded), log.info.action_space
            action = spaces.in_words(actions, spaces.from_index(actions, likeliest[[row]])[0])
            first = f"{where}, where it takes {action}"
    if count:
        raise OpegymError(
            f"The target has no allowed action on {count:,} of {steps:,} rows. The first is "
            f"{first}, which the mask forbids. Say what it does instead on such rows, or evaluate "
            "only the rows that allow its action."
        )
    return leaves


def limited(policy: Policy) -> Policy:
    """Return the policy renormalised over each row's allowed actions."""
    kind = _LimitedOnRows if isinstance(policy, ColumnPolicy) else _Limited
    return kind(policy)


class _Limited(DiscreteViewer):
    def __init__(self, policy: Policy) -> None:
        super().__init__(View(), policy, _LIMITED)
        self.obeys_masks, self.takes_likeliest = True, False

    def _preferences_within(
        self, observation: Any, step: IntArray, memory: Array, mask: Array | None
    ) -> FloatArray:
        return self.probabilities(observation, step, memory)

    def probability_rows(self, situations: Situations) -> FloatArray:
        probabilities = self._policy.probability_rows(situations)
        if situations.allowed is None:
            return probabilities
        kept = probabilities * situations.allowed
        return ratio(kept, kept.sum(axis=1, keepdims=True))


class _LimitedOnRows(_Limited, ColumnPolicy):
    """Still known only on the log's rows."""

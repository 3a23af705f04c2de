"""Asking a policy what it would do in situations that the log does not hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray
from opegym_core.data.log import Log
from opegym_core.policies.base import Policy, Situations


def observed(columns: Mapping[str, Array]) -> Any:
    """Return a batch of observations as a policy gets those of a table with these columns."""
    return dict(columns) if len(columns) > 1 else next(iter(columns.values()))


def situations(
    log: Log, observation: Any, step: int, memory: Array, allowed: BoolArray | None = None
) -> Situations:
    steps = np.full(len(memory), step)
    return Situations(observation, steps, memory, log.info.action_space, allowed)


def probabilities(
    policy: Policy,
    log: Log,
    observation: Any,
    step: int,
    memory: Array,
    allowed: BoolArray | None = None,
) -> FloatArray:
    """Return each action's probability, among those allowed, as `evaluate` would take it."""
    chances = policy.probability_rows(situations(log, observation, step, memory, allowed))
    if allowed is None:
        return chances
    return np.asarray(chances * allowed / (chances * allowed).sum(axis=1, keepdims=True))

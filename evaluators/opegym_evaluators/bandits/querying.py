"""Asking the old logger what it would do."""

from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, distributions
from opegym_core.data.spaces import Finite
from opegym_core.errors import OpegymError
from opegym_core.policies.base import Policy, checked_probabilities

#: A `behavior` whose answers arrive through `add_query`.
SUPPLIED = "supplied"


def as_probabilities(answers: list[Any], arms: Finite) -> FloatArray:
    """Return sampled actions, or rows of probabilities, as rows of probabilities."""
    if np.ndim(answers[0]) == 0:
        one_hot = np.arange(len(arms.labels)) == arms.encode(answers)[:, None]
        return np.asarray(one_hot, dtype=np.float64)
    probabilities = distributions("The behaviour policy's answer", answers)
    if probabilities.shape[1:] != (len(arms.labels),):
        raise OpegymError(
            f"Expected {len(arms.labels)} probabilities from the behaviour policy; "
            f"found shape {probabilities.shape[1:]}."
        )
    return probabilities


def ask(behavior: Any, contexts: FloatArray, arms: Finite) -> FloatArray:
    """Return the logger's probability of each arm in each context.

    Without a logger to ask, every arm is taken to see every context alike.
    """
    count = len(contexts)
    if behavior is None:
        return np.ones((count, len(arms.labels)))
    if isinstance(behavior, Policy):
        step = np.zeros(count, dtype=np.int64)
        memory = behavior.initial_memory(count)
        return checked_probabilities(behavior, contexts, step, memory, len(arms.labels))
    return as_probabilities([behavior(context) for context in contexts.copy()], arms)


def check_behavior(behavior: object) -> None:
    can_be_asked = isinstance(behavior, Policy) or callable(behavior)
    if not (behavior is None or behavior == SUPPLIED or can_be_asked):
        raise OpegymError(
            "behavior must be a Policy, a function from a context to an action or to probabilities, "
            f"{SUPPLIED!r} or None; found {behavior!r}."
        )

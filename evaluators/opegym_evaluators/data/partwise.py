"""A target that is known only on rows, as a column is, and so is read anew from each batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import BasePolicy, ContinuousPolicy, Policy, Situations
from opegym_core.policies.columns import ONLY_ON_ROWS, ColumnPolicy

Reader = Callable[[Log], BasePolicy]


class Partwise(BasePolicy):
    """Stands for the target in the whole log. `read(log)` gives it on some of the rows."""

    def __init__(self, read: Reader, example: BasePolicy) -> None:
        self.read, self.description = read, example.description
        self.obeys_masks = isinstance(example, Policy) and example.obeys_masks
        self.deterministic = isinstance(example, ContinuousPolicy) and example.deterministic

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        raise NotApplicableError(ONLY_ON_ROWS)

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        raise NotApplicableError(ONLY_ON_ROWS)


class _Choices(Partwise, ColumnPolicy):
    """Over discrete actions."""


class _Doses(Partwise, ContinuousPolicy):
    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        raise NotApplicableError(ONLY_ON_ROWS)


def partwise(read: Reader, example: BasePolicy) -> Partwise:
    """Return a stand-in of the same kind as the `example`, which was read from one batch."""
    if isinstance(example, Policy):
        return _Choices(read, example)
    return (_Doses if isinstance(example, ContinuousPolicy) else Partwise)(read, example)

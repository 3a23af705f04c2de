"""A target that is known only on rows, as a column is, and so is read anew from each batch."""

from collections.abc import Callable

import numpy as np

from opegym_core.arrays import Array, FloatArray
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_core.policies.base import BasePolicy, Situations
from opegym_core.policies.columns import ONLY_ON_ROWS


class Partwise(BasePolicy):
    """Stands for the target in the whole log. `read(log)` gives it on any of the episodes."""

    def __init__(self, read: Callable[[Log], BasePolicy]) -> None:
        self.read = read

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        raise NotApplicableError(ONLY_ON_ROWS)

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        raise NotApplicableError(ONLY_ON_ROWS)

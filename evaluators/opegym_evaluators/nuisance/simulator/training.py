"""What networks learn from. PyTorch is optional and slow to import, so only `train` loads it."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opegym_core.arrays import Array, IntArray

if TYPE_CHECKING:
    from opegym_evaluators.nuisance.simulator.networks import Ensemble

#: Each member of an ensemble holds out one fold of the clusters.
MEMBERS = 5


class Examples(NamedTuple):
    """Rows to learn from. The outputs are the columns of `numbers`, and then those of `labels`."""

    inputs: Array
    fold: IntArray
    #: How often to draw each row. The loss undoes it, so that it only lessens the noise.
    emphasis: Array
    #: By (row, output), how much each counts in the loss. An unknown output has the weight 0.
    weight: Array
    numbers: Array
    labels: IntArray
    counts: tuple[int, ...]  # Of each label's values.


class Hyperparameters(NamedTuple):
    task: str  # For the progress bar.
    hidden: tuple[int, ...]
    updates: int
    members: int = MEMBERS
    batch: int = 192
    #: Of the mixture that predicts every output but the first number, which is one Gaussian.
    components: int = 1


def train(
    examples: Examples, settings: Hyperparameters, rng: np.random.Generator, device: str
) -> "Ensemble":
    """Return an ensemble fitted to the examples."""
    from opegym_evaluators.nuisance.simulator.networks import Ensemble

    return Ensemble(examples, settings, rng, device)

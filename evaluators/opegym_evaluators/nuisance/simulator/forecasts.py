"""What networks learn from and what they say."""

from typing import NamedTuple

from opegym_core.arrays import Array, IntArray

#: Each member of an ensemble holds out one fold of the episodes.
MEMBERS = 5


class Examples(NamedTuple):
    """Rows to learn from. An unknown output is NaN among `numbers`, and -1 among `labels`."""

    inputs: Array
    fold: IntArray
    numbers: Array
    labels: IntArray
    counts: tuple[int, ...]  # Of each label's values.
    #: How often to draw each row. Weights in the loss undo it, so that it only lessens the noise.
    emphasis: Array | None = None


class Recipe(NamedTuple):
    task: str  # For the progress bar.
    hidden: tuple[int, ...]
    updates: int
    members: int = MEMBERS
    batch: int = 192


class Forecast(NamedTuple):
    """A Gaussian for each number, and the log-probabilities of each label's values."""

    mean: Array
    deviation: Array
    log_chances: list[Array]

"""Small random draws that every family uses."""

import math
from typing import TypeVar

from opegym.studies.generator.problem import Rng

T = TypeVar("T")


def pick(rng: Rng, *options: T) -> T:
    """Return one of the options. Repeat an option to make it likelier."""
    return options[rng.integers(len(options))]


def coin(rng: Rng, chance: float) -> bool:
    return bool(rng.random() < chance)


def log_uniform(rng: Rng, low: int, high: int) -> int:
    """Return a whole number from low to high, with each order of magnitude equally likely."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def log_size(rng: Rng) -> int:
    """Return a log's expected steps, half the time under 8,500.

    The margins keep it within 5,000 to 30,000.
    """
    return int(5600 * 5 ** (rng.random() ** 2))

"""The sampling unit: which rows belong together, and so which are independent of each other.

Folds, resampling, influence terms and paired differences all ask here. A unit is an episode,
unless the log declares the person that each episode belongs to.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import stdtrit

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio, totals

#: More units than this share influence terms, so that the terms fit in memory.
MOST_TERMS = 20_000


@dataclass(frozen=True, eq=False)
class Clusters:
    """The units of the `episodes` in hand, which start at number `first` of the log's `count`."""

    count: int
    first: int
    episodes: int
    #: Each episode's unit, from 0, if units are not episodes.
    declared: IntArray | None = None
    #: Each episode's influence term, if that does not follow from its unit's number.
    given_term: Array | None = None

    @classmethod
    def of(cls, ids: Array) -> Self:
        """Return the units of a whole log, from each episode's id."""
        distinct, number = np.unique(ids, return_inverse=True)
        if len(distinct) <= MOST_TERMS:
            return cls(len(distinct), 0, len(ids), number)
        # A part of a log cannot know the rank of an id among so many, but it can know this.
        term = scrambled(distinct) % np.uint64(MOST_TERMS)
        return cls(len(distinct), 0, len(ids), number, term[number])

    @property
    def of_episodes(self) -> IntArray:
        return np.arange(self.episodes) if self.declared is None else self.declared

    @property
    def term_count(self) -> int:
        return min(self.count, MOST_TERMS)

    @cached_property
    def term(self) -> Array:
        """Each episode's influence term."""
        if self.given_term is not None:
            return self.given_term.astype(np.uint16)
        if self.declared is not None:
            return (self.declared % self.term_count).astype(np.uint16)
        one_round = np.roll(np.arange(self.term_count, dtype=np.uint16), -self.first)
        return np.resize(one_round, self.episodes)

    def sums(self, by_episode: Array) -> FloatArray:
        """Sum a value for each episode into independent terms."""
        return totals(self.term, by_episode, self.term_count)

    def mean(self, by_episode: Array) -> tuple[float, FloatArray]:
        """Return the mean of a value for each episode of a whole log, and its influence terms."""
        return mean_and_influence(self.sums(by_episode), self.sums(np.ones(self.episodes)))

    def blocks(self, count: int) -> IntArray:
        """Return each episode's block, for an estimator that can afford only `count` terms."""
        return self.term.astype(np.int64) % count

    def folds(self, count: int, seed: int) -> IntArray:
        """Return each episode's fold. They are shuffled, since a log may take actions in rotation."""
        count = min(count, self.term_count)
        return (np.random.default_rng(seed).permutation(self.term_count) % count)[self.term]

    def splits(self, count: int, seed: int) -> list[tuple[BoolArray, BoolArray]]:
        """Return which episodes to fit on and to predict, for each fold. One fold is in sample."""
        fold = self.folds(count, seed)
        size = 2 * min(count, self.term_count) * len(fold)
        limits.check_fit("The folds", size, "Use fewer folds.")
        held_out = [fold == number for number in range(min(count, self.term_count))]
        return [(test if count == 1 else ~test, test) for test in held_out]

    def resample(self, rng: np.random.Generator) -> IntArray:
        """Draw as many units as there are, and return how often each episode is drawn."""
        draws = np.bincount(rng.integers(self.count, size=self.count), minlength=self.count)
        return draws[self.of_episodes]

    def difference(self, first: FloatArray, second: FloatArray) -> FloatArray:
        """Subtract two estimates' influence terms, in the finest blocks that both have."""
        coarse = [len(terms) for terms in (first, second) if len(terms) < self.term_count]
        count = math.gcd(*coarse) or self.term_count
        ours, theirs = (totals(np.arange(len(x)) % count, x, count) for x in (first, second))
        return ours - theirs


def scrambled(ids: Array) -> Array:
    """Return 64 bits that look random for each id, the same in every part and process."""
    from pandas.util import hash_array

    kind = {"i": np.int64, "u": np.int64, "f": np.float64, "U": object}.get(ids.dtype.kind)
    return np.asarray(hash_array(ids if kind is None else ids.astype(kind)))


def mean_and_influence(sums: FloatArray, members: FloatArray) -> tuple[float, FloatArray]:
    """Return a mean over episodes and its influence, from each term's sum and its episodes."""
    mean = float(sums.sum() / members.sum())
    return mean, (sums - mean * members) / members.sum()


def effective_count(weights: FloatArray) -> float:
    """Return how many equal weights would be as precise as these (Kish, 1965)."""
    scaled = ratio(weights, np.abs(weights).max(initial=0))
    return float(ratio(scaled.sum() ** 2, float(scaled @ scaled)))


def margin(influence: FloatArray, level: float, extra_variance: float = 0.0) -> float:
    """Return the half-width for an error that is the sum of the independent terms `influence`.

    The quantile is Student's, with Satterthwaite's degrees of freedom, so it grows when a few
    terms carry the variance.
    """
    count, scale = len(influence), float(np.abs(influence).max(initial=0))
    if count < 2 or not math.isfinite(scale):
        return math.inf
    if scale < 1e-150:
        return float(stdtrit(count - 1, (1 + level) / 2)) * math.sqrt(extra_variance)
    squares = np.square(influence / scale)
    variance = float(squares.sum()) * count / (count - 1) + extra_variance / scale / scale
    unsteadiness = float(squares @ squares) - float(squares.sum()) ** 2 / count
    freedom = min(count - 1, 2 * variance * variance / max(unsteadiness, 1e-300))
    return float(stdtrit(freedom, (1 + level) / 2)) * math.sqrt(variance) * scale

"""Which episodes belong together, and so which are independent of each other.

Folds, resampling, influence terms and paired differences all ask here. A cluster is an episode,
unless the log declares the unit that each episode belongs to.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import stdtrit

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.data.log import Log

#: More clusters than this share influence terms, so that the terms fit in memory.
MOST_TERMS = 20_000
_MOST_IDS = 2**18  # The count of more units in shards is an estimate, good to 0.2%.


@dataclass(frozen=True, eq=False)
class Clusters:
    """The clusters of some episodes, out of the whole log's `count`."""

    count: int
    #: The influence term that each episode adds to.
    term: Array
    #: Each episode's unit, from 0 among these episodes, if the log declares units.
    declared: IntArray | None = None

    @classmethod
    def of(cls, log: Log) -> "Clusters":
        """Return the clusters of a whole log."""
        if log.unit is not None:
            return DistinctIds(np.unique(log.unit)).clusters(log.unit)
        one_round = np.arange(min(len(log), MOST_TERMS), dtype=np.uint16)
        return cls(len(log), np.resize(one_round, len(log)))

    @classmethod
    def of_episodes_at(cls, places: IntArray, episodes: int) -> Self:
        """Return the clusters of some of a log's so many independent episodes."""
        return cls(episodes, (places % MOST_TERMS).astype(np.uint16))

    def without_episodes(self) -> "Clusters":
        declared = None if self.declared is None else self.declared[:0]
        return Clusters(self.count, self.term[:0], declared)

    @property
    def of_episodes(self) -> IntArray:
        return np.arange(len(self.term)) if self.declared is None else self.declared

    @property
    def term_count(self) -> int:
        return min(self.count, MOST_TERMS)

    def sums(self, by_episode: Array) -> FloatArray:
        """Return the independent terms that a value for each episode adds up to."""
        return totals(self.term, by_episode, self.term_count)

    def mean(self, by_episode: Array) -> tuple[float, FloatArray]:
        """Return the mean of a value for each episode, and its influence terms."""
        return mean_and_influence(self.sums(by_episode), self.sums(np.ones(len(self.term))))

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
        """Return how often each episode is drawn, in as many draws as there are clusters in hand."""
        cluster = self.of_episodes
        count = int(cluster.max()) + 1
        return np.bincount(rng.integers(count, size=count), minlength=count)[cluster]

    def aligned(self, *influences: FloatArray) -> list[FloatArray]:
        """Return several estimates' influence terms, in the finest blocks that all of them have."""
        count = math.gcd(*(len(x) for x in influences if len(x) != self.term_count))
        if not count:
            return list(influences)
        return [totals(np.arange(len(x)) % count, x, count) for x in influences]


@dataclass(frozen=True)
class DistinctIds:
    """The sorted ids of a log's units. Of too many, it keeps those whose hashes are least."""

    ids: Array
    is_sample: bool = False

    @classmethod
    def of(cls, ids: Array, is_sample: bool = False) -> Self:
        distinct = np.unique(ids)
        if len(distinct) <= _MOST_IDS:
            return cls(distinct, is_sample)
        least = np.argpartition(scrambled(distinct), _MOST_IDS)[:_MOST_IDS]
        return cls(distinct[np.sort(least)], True)

    def __add__(self, other: Self) -> Self:
        return self.of(np.concatenate([self.ids, other.ids]), self.is_sample or other.is_sample)

    @cached_property
    def count(self) -> int:
        share = scrambled(self.ids).max() / 2.0**64 if self.is_sample else 1
        return round(len(self.ids) / share)

    def clusters(self, unit: Array) -> Clusters:
        """Return the clusters of episodes with these ids, with their terms in the whole log."""
        distinct, number = np.unique(unit, return_inverse=True)
        term: Array
        if self.count <= MOST_TERMS:
            term = np.searchsorted(self.ids, distinct)
        else:  # A batch cannot know the rank of an id among so many, but it can know this.
            term = scrambled(distinct) % np.uint64(MOST_TERMS)
        return Clusters(self.count, term.astype(np.uint16)[number], number)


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

"""A log as estimators see it: a `Dataset` to sum over, its `Batch`es, and their `Clusters`."""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar, cast

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, read_only, totals
from opegym_core.cores import lock_for
from opegym_core.data import spaces
from opegym_core.data.log import Log, LogInfo
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_evaluators.data.cells import Cells, Numbering, occurring
from opegym_evaluators.data.summary import Pairs, Summary, number_pairs, summarise
from opegym_evaluators.data.thinning import kept_in_thinning, thinned
from opegym_evaluators.results import Score
from opegym_evaluators.results.score import mean_and_influence

#: More clusters than this share influence terms, so that the terms fit in memory.
MOST_TERMS = 20_000
#: A test that is slow by the row reads at most so many.
MOST_TESTED = 200_000
_MOST_IDS = 2**18  # The count of more units in shards is an estimate, good to 0.2%.
T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
NOTHING_COUNTS = "Every episode has the weight 0, so nothing counts."
_FEW_STATES, ROWS_A_STATE = 50, 20
_ROWS_A_CELL, _FEW_ACTIONS = 5, 50
_GLIMPSED_STEPS, _IN_CACHE = 40_000, 2**15
# Counting takes about 200 bytes a cell at each step, which a table that is 95% empty does not repay.
_CELLS_A_ROW = 20


@dataclass(frozen=True, eq=False)
class Clusters:
    """The clusters of some episodes, out of the whole log's `count`.

    A cluster is an episode, or a declared unit. Folds, resamples and influence terms all ask here.
    """

    count: int
    #: The influence term that each episode adds to.
    term: Array
    #: Each episode's unit, from 0 among these episodes, if the log declares units.
    declared: IntArray | None = None

    @classmethod
    def of(cls, log: Log) -> "Clusters":
        """Return the clusters of a whole log. Units of one episode each are just its episodes."""
        if log.unit is not None and len(ids := np.unique(log.unit)) < len(log):
            return DistinctIds(ids).clusters(log.unit)
        return cls.of_episodes_at(np.arange(len(log), dtype=np.uint32), len(log))

    @classmethod
    def of_episodes_at(cls, places: Array, episodes: int) -> Self:
        """Return the clusters of some of a log's so many independent episodes."""
        if episodes <= MOST_TERMS:
            return cls(episodes, places.astype(np.uint16))
        # Taken in turn, the rows of a sorted table would make all terms alike, and hide the noise.
        term = np.empty(len(places), dtype=np.uint16)
        for some in (slice(x, x + _IN_CACHE) for x in range(0, len(places), _IN_CACHE)):
            bits = places[some].astype(np.uint32)
            for factor in (0x7FEB352D, 0x846CA68B):
                bits *= np.uint32(factor)
                bits ^= bits >> 15
            term[some] = bits - bits // MOST_TERMS * MOST_TERMS
        return cls(episodes, term)

    def without_episodes(self) -> "Clusters":
        declared = None if self.declared is None else self.declared[:0]
        return Clusters(self.count, self.term[:0], declared)

    @property
    def of_episodes(self) -> IntArray:
        return np.arange(len(self.term)) if self.declared is None else self.declared

    @property
    def repeat(self) -> bool:
        """Whether any unit has several of these episodes."""
        return self.declared is not None and int(self.declared.max()) + 1 < len(self.declared)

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
        return self._blocks_of_terms(count, self.term_count)[self.term]

    def _blocks_of_terms(self, count: int, terms: int) -> IntArray:
        """Return the block of each term, or of each finer block. A sorted table must not be dealt in turn."""
        if terms == self.term_count > count:
            return np.random.default_rng(terms).permutation(terms) % count
        return np.arange(terms) % count

    def folds(self, count: int, seed: int) -> IntArray:
        """Return each episode's fold. They are shuffled, since a log may take actions in rotation."""
        count = min(count, self.term_count)
        return (np.random.default_rng(seed).permutation(self.term_count) % count)[self.term]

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
        return [totals(self._blocks_of_terms(count, len(x)), x, count) for x in influences]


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


def cached(compute: Function) -> Function:
    """Return `compute`, with each result kept in its first argument's `cache` and freed with it."""

    @functools.wraps(compute)
    def look_up(owner: Any, *arguments: Any) -> Any:
        # Results can be pickled only if the key is what its name stands for in its module.
        key = (compute if isinstance(compute, type) else look_up, *arguments)
        if key not in owner.cache:
            with lock_for((id(owner.cache), key)):
                if key not in owner.cache:  # Another thread may have been at it.
                    owner.cache[key] = compute(owner, *arguments)
        return owner.cache[key]

    return cast(Function, look_up)


def cached_on_population(test: Function) -> Function:
    """Return a `cached` test that counts rows, and so sees the batch's `thinned` episodes."""

    @functools.wraps(test)
    def on_thinned(data: "Batch", *arguments: Any) -> Any:
        return test(data.thinned, *arguments)

    return cached(cast(Function, on_thinned))


class Dataset(ABC):
    """A log in memory or in shards, as an `Estimator` gets it.

    An estimator reads rows through `mean` or `sum`, and so serves memory, shards and Dask alike.

    Attributes
    ----------
    info : LogInfo
        The spaces, the declared horizon and the reward range.
    episodes, steps, longest : int
        The numbers of episodes and of rows, and the length of the longest episode.
    subsample : Batch
        The log itself if it is in memory, or else a bounded random sample of its episodes. Fit a
        model of your own on this.
    """

    info: LogInfo
    episodes: int
    steps: int
    clusters: Clusters
    cache: dict[Hashable, Any]
    #: How many times wider all the rewards spread than the subsample's, which may lack rare ones.
    unseen_spread = 1.0

    @abstractmethod
    def sum(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return the sum of `function(batch, *arguments)` over the log's batches.

        The function may return a number, an array, a list or a tuple of those.
        """

    def mean(self, function: Callable[["Batch"], Array]) -> Score:
        """Return the mean of a number for each episode, with its influence.

        `function` gives those numbers for one batch. The mean honours `weight=`, the influence is
        summed by `unit=`, and an episode that the recording merely cut off is left out.
        """
        if not callable(function):
            raise OpegymError(
                "data.mean takes a function of a batch, since a log may be in shards."
            )
        return Score(*mean_and_influence(*self.sum(_weighted_sums, function)))

    @abstractmethod
    def transformed(self, change: Callable[[Log], Log]) -> "Dataset":
        """Return the dataset whose episodes are `change` of these, which may leave some out."""

    @abstractmethod
    def leading(self, episodes: int) -> Iterator[Log]:
        """Yield the log of each batch that holds any of the first so many episodes."""

    @property
    @abstractmethod
    def subsample(self) -> "Batch": ...

    @property
    @abstractmethod
    def summary(self) -> Summary: ...

    @property
    @abstractmethod
    def numbering(self) -> Numbering: ...

    @cached
    def cached_sum(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `sum`, which is kept for the other fits that need it."""
        return self.sum(function, *arguments)

    @cached_property
    def longest(self) -> int:
        return self.summary.longest

    @cached_property
    def horizon(self) -> int | None:
        """The declared horizon, or else the one that the episodes' lengths show."""
        return self.info.horizon or self.summary.apparent_horizon(self.steps)

    @cached_property
    def ends_early(self) -> bool:
        """Whether anything but the horizon ends episodes."""
        return bool(self.summary.by_length[: self.horizon, 1].any())

    @cached_property
    def has_drop_out(self) -> bool:
        """Whether a table's episodes stop short, and finished ones can stand in for them."""
        episodes, finished, _ = self.summary.by_length[: self.horizon].T
        can_stand_in = self.info.from_table and self.summary.finished > 0
        return can_stand_in and bool((episodes > finished).any())

    @cached_property
    def is_censored(self) -> bool:
        """Whether episodes dropped out or have pending rewards."""
        return self.has_drop_out or self.summary.pending > 0

    @property
    def is_weighted(self) -> bool:
        return self.summary.weight_by_length is not None

    @property
    def analysed_episodes(self) -> int:
        """The number of episodes that finished or dropped out."""
        return int(self._of_analysed(self.summary.by_length))

    @cached_property
    def mean_weights(self) -> tuple[float, float]:
        """The mean sampling weight of all episodes, and of the analysed ones."""
        if (weights := self.summary.weight_by_length) is None:
            return 1.0, 1.0
        of_analysed = self._of_analysed(weights) / max(self.analysed_episodes, 1)
        return float(weights[:, 0].sum()) / self.episodes, of_analysed or 1.0

    def _of_analysed(self, by_length: Array) -> float:
        stopped_short = by_length[: self.horizon, 0].sum() - by_length[: self.horizon, 1].sum()
        return float(by_length[:, 1].sum() + self.has_drop_out * stopped_short)

    @cached_property
    def masks_vary(self) -> bool:
        """Whether a table's action masks tell something that its observations do not."""
        log, space = self.subsample.log, self.info.observation_space
        masks = log.action_mask
        if masks is None or not self.info.from_table or (masks == masks[0]).all():
            return False
        if not spaces.is_finite(space):
            return True
        index = spaces.to_index(space, log.observation)
        _, example, state = np.unique(index, return_index=True, return_inverse=True)
        return bool((masks != masks[example[state]]).any())

    @property
    def finite(self) -> bool:
        return all(map(spaces.is_finite, (self.info.observation_space, self.info.action_space)))

    @cached_property
    def discrete(self) -> bool:
        """Whether tables suit the log. Whole numbers such as ages, which seldom repeat, are features."""
        space = self.info.observation_space
        numbered_states = isinstance(space, spaces.Finite) and isinstance(space.labels, range)
        few = max(_FEW_STATES, self.steps / ROWS_A_STATE)
        if not self.finite or self.masks_vary:
            return False
        return numbered_states or spaces.size(space) <= few or self.numbering.states <= few

    @cached_property
    def sparse(self) -> bool:
        """Whether one-step rows are so thin on their table that a regression should pool them."""
        if not (self.discrete and self.longest == 1):
            return False
        states, actions = self.numbering.states, self.numbering.actions
        has_parts = isinstance(self.info.observation_space, spaces.Product)
        can_pool = actions > _FEW_ACTIONS or (has_parts and states > _FEW_STATES)
        return can_pool and states * actions * _ROWS_A_CELL >= self.steps

    @property
    def dwarfed_by_its_table(self) -> bool:
        """Whether a model over several steps would be vast, and all but empty."""
        cells = self.numbering.states * self.numbering.actions
        return self.longest > 1 and cells > max(limits.EMPTY_CELLS, _CELLS_A_ROW * self.steps)

    def _require_finite(self) -> None:
        if not self.finite:
            raise NotApplicableError(
                "This method needs discrete observations and actions, and the log's are continuous. "
                "'wpdis', 'wdr', 'drl' and 'simulator' work, and 'bounds' if the actions are discrete."
            )


class Batch(Dataset):
    """Episodes in memory: a whole log, or some of a log in shards.

    Attributes
    ----------
    log : Log
        The rows.
    weights : ndarray
        Each episode's sampling weight. They average 1 in the whole log.
    whole : Dataset
        The dataset that these episodes come from. A log in memory is its own.
    """

    def __init__(self, log: Log) -> None:
        #: The user's own object, by which a fit knows its log.
        self.given: object = log
        if not len(log):
            raise OpegymError("The log has no episodes.")
        self.log = log = prepared(log)
        if not len(log):
            raise OpegymError(NOTHING_COUNTS)
        self.info, self.episodes, self.steps = log.info, len(log), log.steps
        self.clusters = Clusters.of(log)
        #: The first episode's place in the whole log.
        self.first_episode = 0
        #: For a resample, the batch that it came from. Choices of model are made on that one.
        self.resampled_from: Batch | None = None
        self.cache = {}
        self._whole: Dataset | None = None

    @classmethod
    def within(cls, whole: Dataset, log: Log, clusters: Clusters) -> "Batch":
        """Return some episodes of `whole`, which says what kind of log they are."""
        batch = cls(log)
        batch._whole, batch.clusters = whole, clusters
        facts = ("longest", "horizon", "ends_early", "has_drop_out", "is_censored", "mean_weights")
        for name in (*facts, "masks_vary", "discrete", "sparse"):
            setattr(batch, name, getattr(whole, name))
        return batch

    @property
    def whole(self) -> Dataset:
        return self._whole or self

    @property
    def is_partial(self) -> bool:
        """Whether the whole log has more steps than these."""
        return self.steps < self.whole.steps

    @property
    def subsample(self) -> "Batch":
        return self

    def sum(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self, *arguments)

    def transformed(self, change: Callable[[Log], Log]) -> "Batch":
        batch = Batch(change(self.log))
        batch.horizon = self.horizon  # Episodes that all end early have the same time limit.
        return batch

    def leading(self, episodes: int) -> Iterator[Log]:
        yield self.log

    def discounted_sums(self, by_row: Array, gamma: float) -> FloatArray:
        """Return each episode's Σ γ^t x_t, for a number x on each row."""
        discounted = by_row if gamma == 1 else by_row * gamma**self.log.step
        return np.add.reduceat(discounted, self.log.first_rows)

    def require_whole(self, what: str) -> None:
        """Raise if these episodes are only a subsample."""
        if self.is_partial:
            raise NotApplicableError(
                f"{what} needs the whole log in memory. Open it with read_log."
            )

    def resampled(self, counts: IntArray) -> "Batch":
        """Return the batch that has each episode so many times."""
        episodes = np.arange(self.episodes).repeat(counts)
        batch = self.transformed(lambda log: log[episodes])
        # An episode keeps its fold, so that no model is scored on a copy of what it learned from.
        term = self.clusters.term[episodes]
        batch.clusters = Clusters(self.clusters.count, term, batch.clusters.declared)
        batch.resampled_from, batch.discrete = self, self.discrete
        return batch

    @cached_property
    def pairs(self) -> Pairs | None:
        return number_pairs(self.log)

    @cached_property
    def summary(self) -> Summary:
        return summarise(self.log, self.pairs)

    @property
    def is_weighted(self) -> bool:
        return self.log.weight is not None

    @cached_property
    def numbering(self) -> Numbering:
        if self._whole is not None:
            return self._whole.numbering
        self._require_finite()
        found = occurring(self.log, self.horizon, 0, self.steps)
        return found.numbering(spaces.size(self.info.action_space))

    @cached_property
    def cells(self) -> Cells:
        return Cells(self.log, self.numbering, self.horizon)

    @cached_property
    def weights(self) -> FloatArray:
        weight = self.log.weight
        return read_only(
            np.ones(self.episodes) if weight is None else weight / self.mean_weights[0]
        )

    @cached_property
    def analysis_weights(self) -> FloatArray:
        """How much each episode counts in a mean. One that was merely cut off counts 0."""
        counted = self.log.finished | self.censored_episodes
        if self.log.weight is None:
            return counted.astype(np.float64)
        return np.asarray(counted * self.log.weight / self.mean_weights[1])

    @cached_property
    def censored_episodes(self) -> BoolArray:
        """Whether each episode dropped out. One that reached the apparent horizon did not."""
        if not self.has_drop_out:
            return np.zeros(self.episodes, dtype=bool)
        return np.asarray(~self.log.finished & (self.log.lengths != self.horizon))

    @cached_property
    def incomplete(self) -> BoolArray:
        """Whether each row's reward, or what followed it, is unknown because of censoring."""
        log = self.log
        rows = np.zeros(log.steps, dtype=bool) if log.pending is None else log.pending.copy()
        rows[log.last_rows[self.censored_episodes]] = True
        return rows

    @property
    def masks(self) -> BoolArray | None:
        """The allowed actions, if the logger saw in them what the observation does not show."""
        return self.log.action_mask if self.masks_vary else None

    @property
    def thinned(self) -> "Batch":
        """Episodes that follow the population without weights, for tests that count rows."""
        return self._thinned if self.is_weighted else self

    @property
    def thinned_rows(self) -> IntArray:
        """The rows that `thinned` keeps."""
        weight = self.weights if self.log.weight is None else self.log.weight
        return self.log.rows_of(np.flatnonzero(kept_in_thinning(weight)))

    @cached_property
    def _thinned(self) -> "Batch":
        batch = self.transformed(thinned)
        batch.discrete = self.discrete
        return batch

    @property
    def spaced(self) -> "Batch":
        """Episodes from all through the log, for a test that need not see them all."""
        return self._every(1 + self.steps // MOST_TESTED)

    @property
    def spaced_rows(self) -> IntArray:
        """The rows that `spaced` keeps."""
        return self.log.rows_of(np.arange(0, self.episodes, 1 + self.steps // MOST_TESTED))

    @property
    def glimpse(self) -> "Batch":
        """Fewer such episodes, for a fit, or for a test that every result waits for."""
        return self._every(math.ceil(self.steps / _GLIMPSED_STEPS))

    def _every(self, nth: int) -> "Batch":
        return self if nth == 1 else self._sliced(nth)

    @cached
    def _sliced(self, nth: int) -> "Batch":
        batch = self.transformed(lambda log: log[::nth])
        batch.discrete = self.discrete
        return batch


def prepared(log: Log) -> Log:
    """Return the log in the one form that estimators read.

    Episodes of weight 0 are gone, and every episode that dropped out is unfinished. A pending reward
    holds a typical value, so that it adds nothing to the rewards' range.
    """
    if log.weight is not None and not log.weight.all():
        log = log[log.weight > 0]
    if log.info.from_table and (cut_short := log.truncated & log.dropped_out).any():
        log = dataclasses.replace(log, truncated=log.truncated & ~cut_short)
    if log.pending is not None and not log.pending.any():
        log = dataclasses.replace(log, pending=None)
    if log.pending is not None and not log.pending.all():
        typical = np.quantile(log.reward[~log.pending], 0.5, method="lower")
        log = dataclasses.replace(log, reward=np.where(log.pending, typical, log.reward))
    return log


def _weighted_sums(
    batch: Batch, function: Callable[[Batch], Array]
) -> tuple[FloatArray, FloatArray]:
    values, weights = np.asarray(function(batch), dtype=np.float64), batch.analysis_weights
    if values.shape != weights.shape:
        raise OpegymError(
            f"A mean needs one number for each of the batch's {batch.episodes:,} episodes; found "
            f"shape {values.shape}. batch.discounted_sums turns rows into episodes."
        )
    return batch.clusters.sums(weights * values), batch.clusters.sums(weights)

"""A log on disk as a `Dataset`. One first pass finds what its batches must agree on."""

import copy
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log, concatenate
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.files.shards import Part, ShardedLog
from opegym_core.parallel import ordered_map
from opegym_core.progress import progress
from opegym_evaluators.data.cells import Numbering, Occurring, occurring
from opegym_evaluators.data.dataset import (
    NOTHING_COUNTS,
    Batch,
    Clusters,
    Dataset,
    DistinctIds,
    prepared,
    scrambled,
)
from opegym_evaluators.data.summary import Summary, merged, number_pairs, summarise

T = TypeVar("T")
Change = Callable[[Log], Log]
#: The subsample's limits. A row counts as its columns, and as a probability for each action.
MOST_STEPS, _MOST_NUMBERS, _MOST_ACTIONS = 2_000_000, 20_000_000, 100
_FEWEST_EPISODES = 20
_MOST_THREADS = 4  # Each holds a batch in memory.
_FEATURE_BYTES = 64 * 2**20  # In all threads' batches. Reading and scoring take ten times as much.


class _Scan(NamedTuple):
    """What the first pass finds in some parts. Lists have an entry for each part."""

    summary: Summary
    occurring: Occurring | None
    ids: DistinctIds | None
    parts: list[Part]
    episodes: list[int]
    steps: int
    reward_sums: FloatArray  # Σr and Σr².
    #: The episodes of the subsample, and their places in their part.
    sampled: list[tuple[Log, IntArray]]


class Shards(Dataset):
    """The episodes of a `ShardedLog`, after each of the `changes`. Each part is a batch.

    `steps` is about how many rows the changes leave, which sets the subsample's share. The horizon
    is that of the dataset that it is `like`.
    """

    def __init__(
        self,
        source: ShardedLog,
        scheduler: str | None = None,
        workers: int | None = None,
        changes: tuple[Change, ...] = (),
        steps: float | None = None,
        like: Dataset | None = None,
    ) -> None:
        if not len(source):
            raise OpegymError("The log has no episodes.")
        self.source, self._changes, self.cache = source, changes, {}
        if like is not None:
            self.horizon = like.horizon
        self._pool, self._passes = (scheduler, workers or _threads(source)), 0
        jobs = [(part, changes, steps or source.steps, MOST_STEPS) for part in source.parts]
        scans = filter(None, self._on_workers(_scan, jobs))
        if (first := next(scans, None)) is None:
            raise OpegymError(NOTHING_COUNTS)
        scan: _Scan = functools.reduce(merged, scans, first)
        self.info, self._summary, self._ids = scan.sampled[0][0].info, scan.summary, scan.ids
        self.episodes, self.steps = sum(scan.episodes), scan.steps
        self._batches = list(zip(scan.parts, np.cumsum([0, *scan.episodes]).tolist(), strict=False))
        if scan.occurring is not None:
            self._numbering = scan.occurring.numbering(spaces.size(self.info.action_space))
        log = self._common(concatenate([log for log, _ in scan.sampled]))
        if len(log) < min(_FEWEST_EPISODES, self.episodes):
            raise NotApplicableError(
                "The episodes are so long that a sample of the shards holds too few of them. Open "
                "the log with read_log."
            )
        kept = zip(scan.sampled, self._batches, strict=True)
        places = np.concatenate([first + places for (_, places), (_, first) in kept])
        self.clusters = self._clusters(log, places)
        self._subsample = Batch(log)  # Its masks are part of what `within` copies from the whole.
        self._subsample = Batch.within(self, log, self.clusters)
        self._subsample.given = source
        mean, mean_square = scan.reward_sums / self.steps
        if log.steps < self.steps and (seen := log.reward.var()) > 0:
            self.unseen_spread = math.sqrt(max((mean_square - mean * mean) / seen, 1))

    @property
    def summary(self) -> Summary:
        return self._summary

    @property
    def subsample(self) -> Batch:
        return self._subsample

    @property
    def numbering(self) -> Numbering:
        self._require_finite()
        return self._numbering

    def sum(self, function: Callable[..., T], *arguments: Any) -> T:
        # The first batch goes alone, so that a model which it asks for is fitted once, and here.
        first = self._apply(*self._batches[0], function, arguments)
        whole = self if self._pool[0] is None else self._without_rows()
        jobs = [(*batch, function, arguments) for batch in self._batches[1:]]
        total: T = functools.reduce(merged, self._on_workers(whole._apply, jobs), first)
        return total

    def transformed(self, change: Change) -> "Shards":
        rows = self.subsample.log
        steps = self.steps * max(change(rows).steps, 1) / rows.steps
        return Shards(self.source, *self._pool, (*self._changes, change), steps, self)

    def leading(self, episodes: int) -> Iterator[Log]:
        batches = itertools.takewhile(lambda batch: batch[1] < episodes, self._batches)
        return (_load(part, self._changes) for part, _ in batches)

    def _apply(
        self, part: Part, first: int, function: Callable[..., T], arguments: tuple[Any, ...]
    ) -> T:
        log = self._common(_load(part, self._changes))
        batch = Batch.within(self, log, self._clusters(log, first + np.arange(len(log))))
        batch.first_episode = first
        return function(batch, *arguments)

    def _common(self, log: Log) -> Log:
        """Return the log without the columns that any part lacks."""
        lacking: dict[str, Any] = dict.fromkeys(self.summary.lacks)
        return dataclasses.replace(log, **lacking)

    def _clusters(self, log: Log, places: IntArray) -> Clusters:
        if self._ids is None or log.unit is None or len(self._ids.ids) == self.episodes:
            return Clusters.of_episodes_at(places, self.episodes)
        return self._ids.clusters(log.unit)

    def _on_workers(self, work: Callable[..., T], jobs: list[tuple[Any, ...]]) -> Iterator[T]:
        self._passes += 1
        results = ordered_map(work, jobs, *self._pool, threads=True)
        return progress(results, f"Reading shards, pass {self._passes}", len(jobs))

    def _without_rows(self) -> "Shards":
        """Return the facts alone, which is all that a remote worker needs beside its part."""
        facts = copy.copy(self)
        facts.cache, facts.clusters = {}, self.clusters.without_episodes()
        del facts.source, facts._subsample, facts._batches
        return facts


def _threads(log: ShardedLog) -> int:
    size = 8 * log.info.observation_space.width * max(part.steps for part in log.parts)
    return max(min(os.cpu_count() or 1, _MOST_THREADS, _FEATURE_BYTES // max(size, 1)), 1)


def _load(part: Part, changes: tuple[Change, ...]) -> Log:
    return functools.reduce(
        lambda log, change: prepared(change(log)), changes, prepared(part.load())
    )


def _scan(
    part: Part, changes: tuple[Change, ...], all_steps: float, most_steps: int
) -> _Scan | None:
    log = _load(part, changes)
    if not len(log):
        return None
    info = log.info
    finite = spaces.is_finite(info.observation_space) and spaces.is_finite(info.action_space)
    # A hash of the episode's number decides, so neither the parts nor the workers have a say.
    draws = scrambled(part.first_episode + np.arange(len(log))) / 2.0**64
    places = np.flatnonzero(
        draws <= min(most_steps, _MOST_NUMBERS / _numbers_a_row(log)) / all_steps
    )
    return _Scan(
        summarise(log, number_pairs(log)),
        occurring(log, info.horizon, part.first_episode, all_steps) if finite else None,
        None if log.unit is None else DistinctIds.of(log.unit),
        [part],
        [len(log)],
        log.steps,
        np.array([log.reward.sum(), log.reward @ log.reward]),
        [(log[places], places)],
    )


def _numbers_a_row(log: Log) -> int:
    actions = log.info.action_space
    numbers = log.info.observation_space.width + (log.extras.num_columns if log.extras else 0)
    numbers += min(spaces.size(actions), _MOST_ACTIONS) if spaces.is_finite(actions) else 1
    return numbers

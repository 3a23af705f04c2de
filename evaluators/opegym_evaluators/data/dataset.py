"""A log as estimators see it, whether it is in memory or in shards."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from opegym_core import limits
from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.declarations import require_honoured
from opegym_core.data.log import Log, concatenate
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.files.shards import ShardedLog
from opegym_core.parallel import ordered_map
from opegym_core.progress import progress
from opegym_evaluators.data.caching import cached
from opegym_evaluators.data.cells import Cells, Numbering, Occurring, occurring
from opegym_evaluators.data.clusters import Clusters
from opegym_evaluators.data.merging import merged
from opegym_evaluators.data.parts import Piece, Size, narrowed
from opegym_evaluators.data.people import NOTHING_COUNTS, prepared, varying_masks
from opegym_evaluators.data.roster import Roster
from opegym_evaluators.data.summary import Summary, summarise_log
from opegym_evaluators.data.survey import Survey, survey
from opegym_evaluators.data.thinning import thinned, thinned_pieces

T = TypeVar("T")
_FEW_STATES, _ROWS_A_STATE = 50, 20
_ROWS_A_CELL, _FEW_ACTIONS = 5, 50
_HEAD_STEPS = 40_000
# Counting takes about 200 bytes a cell at each step, which a table that is 95% empty does not repay.
_CELLS_A_ROW = 20
_MOST_THREADS = 4  # Each holds a part in memory.
_FEATURE_BYTES = 64 * 2**20  # In all threads' parts. Reading and scoring take ten times as much.


class Batch:
    """Code reads rows through `sum_over_parts`, so it serves memory, shards and a cluster alike.

    A part is a `Sample` too. Its `log`, `cells` and `units` are its own, and all else the whole's.
    """

    def __init__(
        self,
        log: Log | ShardedLog,
        scheduler: str | None = None,
        workers: int | None = None,
        *,
        units: Clusters | None = None,
    ) -> None:
        if not isinstance(log, Log | ShardedLog):
            found = type(log).__name__
            raise OpegymError(f"Expected a Log, as from read_log(path); found {found}.")
        #: The user's own object, by which a fit knows its log.
        self.given = log
        if isinstance(log, Log):
            log = prepared(log)
        if not len(log):
            raise OpegymError("The log has no episodes.")
        self.in_memory = isinstance(log, Log)
        if self.in_memory and (scheduler or workers):
            raise OpegymError(
                "scheduler and workers share out shards: open a folder with scan_log."
            )
        self.source, self.info, self.episodes, self.steps = log, log.info, len(log), log.steps
        self.clusters, self.first_episode = units or Clusters(len(log), 0, len(log)), 0
        if units is None and isinstance(log, Log) and log.unit is not None:
            self.clusters = Clusters.of(log.unit)
        #: Whether drop-out can be modelled. Parts leave unfinished episodes out instead.
        self._whole_table = self.in_memory and log.info.from_table
        #: For a resample, the sample that it came from. Choices of model are made on that one.
        self.resampled_from: Batch | None = None
        self.cache: dict[Hashable, Any] = {}
        self._pool = (scheduler, workers or _threads(log))
        self._passes = 0
        self.is_weighted = isinstance(log, Log) and log.weight is not None
        self._roster: Roster | None = None
        if isinstance(log, ShardedLog):
            self._pieces = [Piece(part, part.first_episode) for part in log.parts]
            self.is_weighted = log.info.weight_name is not None
            if self.is_weighted:
                self._drop_weightless()
            self._find_units()

    def _drop_weightless(self) -> None:
        sizes = zip(self._pieces, self._each_log(_size_with_weight), strict=True)
        choices = ((piece, _has_weight, size) for piece, size in sizes)
        self._pieces, (self.episodes, self.steps) = narrowed(choices)
        if not self.episodes:
            raise OpegymError(NOTHING_COUNTS)

    def _find_units(self) -> None:
        """The whole of a log in shards has no episodes in hand."""
        self.clusters = Clusters(self.episodes, 0, 0)
        if self.info.unit_name is not None:
            self._roster = Roster(self._each_log)
            self.clusters = Clusters(self._roster.count, 0, 0, np.arange(0))

    def _each_log(self, read: Callable[..., T], *arguments: Any) -> Iterator[T]:
        return self._on_workers(_read_piece, [(piece, read, arguments) for piece in self._pieces])

    def _on_workers(self, work: Callable[..., T], jobs: list[tuple[Any, ...]]) -> Iterator[T]:
        results = ordered_map(work, jobs, *self._pool, threads=True)
        self._passes += 1
        return progress(results, f"Reading shards, pass {self._passes}", len(jobs))

    def holding(self, log: Log, units: Clusters) -> "Batch":
        """Return some of the shards' episodes as a log of their own, of the same kind."""
        data = Batch(log, units=units)
        data._whole_table = False
        data.horizon, data.discrete, data.sparse = self.horizon, self.discrete, self.sparse
        if self.finite:
            data.numbering = self.numbering
        return data

    def read_leading(self, episodes: int, read: Callable[[Log], T]) -> list[T]:
        """Return `read` of the log of each part that holds any of the first so many episodes."""
        if isinstance(self.source, Log):
            return [read(self.source)]
        pieces = [piece for piece in self._pieces if piece.first_episode < episodes]
        return list(self._on_workers(_read_piece, [(piece, read, ()) for piece in pieces]))

    @property
    def whole(self) -> "Batch":
        """The dataset that these episodes stand for."""
        return self

    @property
    def log(self) -> Log:
        return self.require_memory()

    def require_memory(self) -> Log:
        """Return the rows themselves, which a log in shards refuses to give."""
        if isinstance(self.source, ShardedLog):
            raise self.source.needs_memory()
        return self.source

    def require_honoured(self, who: str, honours: Collection[str] = ()) -> None:
        """Refuse a log with units, weights or pending rewards, unless `who` honours them.

        No method can honour pending rewards if none has arrived to stand in for them.
        """
        log = self.source
        instead = "'wdr' and the other weighted methods can."
        if not isinstance(log, Log):
            for name, has in (("unit", self._roster is not None), ("weight", self.is_weighted)):
                if has and name not in honours:
                    raise NotApplicableError(f"{who} cannot honour the log's {name}=. {instead}")
            return
        if log.pending is not None and log.pending.all():
            raise NotApplicableError(
                f"Every value of {log.info.outcome!r} in these episodes is pending"
                f"{' or has the weight 0' * self.is_weighted}, so nothing is known yet."
            )
        require_honoured(log, who, honours, instead)

    def sum(self, summarise: Callable[..., T], *arguments: Any) -> T:
        """Return the sum of `summarise(part, *arguments)` over the parts of the log."""
        facts: dict[str, Any] = {"summary": self.summary}
        if self.finite and not self.in_memory:
            facts["numbering"] = self.numbering
        if self.is_weighted and not self.in_memory:
            facts["_mean_weights"] = self._mean_weights
        return self._sum(facts, summarise, *arguments)

    #: The same sum, kept for the other fits that need it.
    cached_sum = cached(sum)

    def _sum(self, facts: dict[str, Any], summarise: Callable[..., T], *arguments: Any) -> T:
        if isinstance(self.source, Log):
            assert len(self.source) == self.episodes, "Only the whole log can be summed over."
            return summarise(self, *arguments)
        facts = facts | {"episodes": self.episodes, "steps": self.steps, "_whole_table": False}
        facts |= {"_roster": self._roster, "is_weighted": self.is_weighted}
        jobs = [(piece, facts, summarise, arguments) for piece in self._pieces]
        total: T = functools.reduce(merged, self._on_workers(_summarise_part, jobs))
        return total

    def resampled(self, episodes: IntArray) -> "Batch":
        data = Batch(self.log[episodes])
        data.resampled_from, data.horizon, data.discrete = self, self.horizon, self.discrete
        return data

    @cached_property
    def _mean_weights(self) -> tuple[float, float]:
        """The whole log's mean sampling weight, and that of its `members`."""
        total, of_members, members = self._sum({}, _weight_sums)
        return total / self.episodes, of_members / members if members else 1.0

    @cached_property
    def weights(self) -> FloatArray:
        """Each episode's sampling weight, scaled to average 1."""
        weight = self.log.weight
        return np.ones(len(self.log)) if weight is None else weight / self._mean_weights[0]

    @property
    def thinned(self) -> "Batch":
        """Episodes that follow the population without weights, for tests that count rows."""
        return self._thinned if self.is_weighted else self

    @cached_property
    def _thinned(self) -> "Batch":
        if self.in_memory:
            data = Batch(thinned(self.log))
        else:
            data = self._without_facts()
            data._pieces, size = thinned_pieces(self._pieces, self._each_log)
            (data.episodes, data.steps), data.is_weighted = size, False
            data._find_units()
        data.horizon, data.discrete = self.horizon, self.discrete
        return data

    def _without_facts(self) -> "Batch":
        """Return a copy that has worked nothing out yet."""
        data = copy.copy(self)
        for name, member in vars(Batch).items():
            if isinstance(member, cached_property):
                vars(data).pop(name, None)
        data.cache = {}
        return data

    @cached_property
    def censored_episodes(self) -> BoolArray:
        """Those of `Log.dropped_out` that others stand in for, which takes some that finished.

        One that reached the apparent horizon has nothing left to replace.
        """
        log = self.log
        if not self._whole_table or not self.summary.finished:
            return np.zeros(len(log), dtype=bool)
        return np.asarray(log.dropped_out & (log.lengths != self.horizon))

    @cached_property
    def is_censored(self) -> bool:
        """Whether episodes dropped out or have pending rewards, so that others stand in for them."""
        return self.in_memory and (
            self.log.pending is not None or bool(self.censored_episodes.any())
        )

    @cached_property
    def incomplete(self) -> BoolArray:
        """Whether each row's reward, or what followed it, is unknown because of censoring."""
        log = self.log
        rows = np.zeros(log.steps, dtype=bool) if log.pending is None else log.pending.copy()
        rows[log.last_rows[self.censored_episodes]] = True
        return rows

    @cached_property
    def analysis_weights(self) -> FloatArray:
        """How much each episode counts in a weighted mean. One that was merely cut off counts 0."""
        counted = self.log.finished | self.censored_episodes
        if self.log.weight is None:
            return counted.astype(np.float64)
        return np.asarray(counted * self.log.weight / self._mean_weights[1])

    @property
    def analysed_episodes(self) -> int:
        """The sum of `members` over the whole log."""
        return self.summary.finished + (
            int(self.censored_episodes.sum()) if self.is_censored else 0
        )

    @cached_property
    def masks(self) -> BoolArray | None:
        """The allowed actions, if the logger saw in them what the observation does not show."""
        return varying_masks(self.log) if self._whole_table else None

    @cached_property
    def head(self) -> "Batch":
        """The first episodes, in memory, for a fit that need not see them all."""
        if self.in_memory and self.steps <= _HEAD_STEPS:
            return self
        episodes = 1 + _HEAD_STEPS * self.episodes // self.steps
        return Batch(concatenate(self.sum(_first_episodes, episodes)))

    @cached
    def survey(self) -> Survey:
        """That of the rows in hand, as with `cells`."""
        return survey(self.log)

    @cached_property
    def summary(self) -> Summary:
        return self._sum({}, _census)

    @cached_property
    def horizon(self) -> int | None:
        """The declared horizon, or else the one that the episodes' lengths show."""
        return self.info.horizon or self.summary.apparent_horizon(self.steps)

    @property
    def ends_early(self) -> bool:
        """Whether anything but the horizon ends episodes."""
        return bool(self.summary.by_length[: self.horizon, 1].any())

    @property
    def finite(self) -> bool:
        return all(map(spaces.is_finite, (self.info.observation_space, self.info.action_space)))

    @cached_property
    def discrete(self) -> bool:
        """Whether tables suit the log. Whole numbers such as ages, which seldom repeat, are features."""
        space = self.info.observation_space
        numbered_states = isinstance(space, spaces.Finite) and isinstance(space.labels, range)
        few = max(_FEW_STATES, self.steps / _ROWS_A_STATE)
        if not self.finite or self.masks is not None:
            return False
        return numbered_states or spaces.size(space) <= few or self.numbering.states <= few

    @cached_property
    def sparse(self) -> bool:
        """Whether one-step rows are so thin on their table that a regression should pool them."""
        if not (self.discrete and self.summary.longest == 1):
            return False
        states, actions = self.numbering.states, self.numbering.actions
        has_parts = isinstance(self.info.observation_space, spaces.Product)
        can_pool = actions > _FEW_ACTIONS or (has_parts and states > _FEW_STATES)
        return can_pool and states * actions * _ROWS_A_CELL >= self.steps

    @property
    def dwarfed_by_its_table(self) -> bool:
        """Whether a model over several steps would be vast, and all but empty."""
        cells = self.numbering.states * self.numbering.actions
        return self.summary.longest > 1 and cells > max(
            limits.EMPTY_CELLS, _CELLS_A_ROW * self.steps
        )

    @cached_property
    def numbering(self) -> Numbering:
        if not self.finite:
            raise NotApplicableError(
                "This method needs discrete observations and actions, and the log's are continuous. "
                "'wpdis', 'wdr', 'fqe' and 'simulator' work, and 'bounds' if the actions are discrete."
            )
        found = self._sum({"summary": self.summary}, _occurring)
        return found.numbering(spaces.size(self.info.action_space))

    @cached_property
    def cells(self) -> Cells:
        return Cells(self.log, self.numbering, self.horizon)

    @property
    def episode(self) -> IntArray:
        """Each row's episode, by its place in the whole log."""
        return self.log.episode + self.first_episode


def _threads(log: Log | ShardedLog) -> int:
    if isinstance(log, Log):
        return 1
    size = 8 * log.info.observation_space.width * max(part.steps for part in log.parts)
    return max(min(os.cpu_count() or 1, _MOST_THREADS, _FEATURE_BYTES // max(size, 1)), 1)


def _first_episodes(part: Batch, count: int) -> list[Log]:
    return [part.log[: count - part.first_episode]] if count > part.first_episode else []


def _census(part: Batch) -> Summary:
    return summarise_log(part.log, part.survey())


def _occurring(part: Batch) -> Occurring:
    return occurring(part.log, part.horizon, part.first_episode, part.steps)


def _weight_sums(part: Batch) -> tuple[float, float, int]:
    weight, counted = part.log.weight, part.log.finished | part.censored_episodes
    assert weight is not None
    return float(weight.sum()), float(weight[counted].sum()), int(counted.sum())


def _has_weight(log: Log) -> BoolArray:
    assert log.weight is not None
    return log.weight > 0


def _size_with_weight(log: Log) -> Size:
    return Size.of(log.lengths[_has_weight(log)])


def _read_piece(piece: Piece, read: Callable[..., T], arguments: tuple[Any, ...]) -> T:
    return read(piece.load(), *arguments)


def _summarise_part(
    piece: Piece, facts: dict[str, Any], summarise: Callable[..., T], arguments: tuple[Any, ...]
) -> T:
    log = piece.load()
    roster: Roster | None = facts["_roster"]
    expected = ["unit"] * (roster is not None) + ["weight"] * facts["is_weighted"]
    require_honoured(log, "Evaluation shard by shard", expected, "Open the log with read_log.")
    if "summary" in facts:
        lacking: dict[str, Any] = dict.fromkeys(facts["summary"].lacks)
        log = dataclasses.replace(log, **lacking)
    units = Clusters(facts["episodes"], piece.first_episode, len(log))
    if roster is not None and log.unit is not None:
        units = roster.units(log.unit)
    part = Batch(log, units=units)
    vars(part).update(facts, first_episode=piece.first_episode)
    return summarise(part, *arguments)

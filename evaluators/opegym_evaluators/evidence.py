"""What a log shows, whatever the target. Each fact is worked out once, when first needed."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.files.shards import Part, ShardedLog
from opegym_core.parallel import ordered_map
from opegym_evaluators.cells import Cells, Numbering, Visits, number_log
from opegym_evaluators.census import Census, take_census
from opegym_evaluators.checks import independence, propensities
from opegym_evaluators.estimate import Notice
from opegym_evaluators.merging import folded, merged

T = TypeVar("T")
_PILE_UP_LEVEL = 1e-3
_FEW_STATES, _ROWS_A_STATE = 50, 20
_MOST_THREADS = 4  # Each holds a part in memory.
_SHARED_WITH_PARTS = ("episodes", "steps", "census", "numbering", "visits")
_CHECKS = (
    "discrete",
    "adapts",
    "horizon",
    "homogeneity_p",
    "hidden_state_p",
    "propensity_problem",
    "logger_saw_more",
)


class Evidence:
    """Facts come from `total`, so they are the same for a log in memory and for its shards.

    The evidence of a part has that part's `log` and `cells`, and the facts of the whole.
    """

    def __init__(
        self, log: Log | ShardedLog, scheduler: str | None = None, workers: int | None = None
    ) -> None:
        if not isinstance(log, Log | ShardedLog):
            raise OpegymError(
                f"Expected a Log, as from read_log(path); found {type(log).__name__}."
            )
        if not len(log):
            raise OpegymError("The log has no episodes.")
        if isinstance(log, Log) and (scheduler or workers):
            raise OpegymError(
                "scheduler and workers share out shards: open a folder with scan_log."
            )
        self.source, self.info, self.episodes, self.steps = log, log.info, len(log), log.steps
        self.first_episode, self._is_part = 0, False
        self._scheduler, self._workers = (
            scheduler,
            workers or min(os.cpu_count() or 1, _MOST_THREADS),
        )
        self._fits: dict[Hashable, Any] = {}

    @property
    def log(self) -> Log:
        """The rows themselves. Asking for them is how a method says that it needs them all."""
        if isinstance(self.source, ShardedLog):
            raise self.source.needs_memory()
        return self.source

    def total(self, summarise: Callable[..., T], *arguments: Any) -> T:
        """Return the sum of `summarise(part, *arguments)` over the parts of the log.

        A summary that needs `cells` or `visit` needs `numbering` or `visits` to be known first.
        """
        assert not self._is_part, "A part lacks a fact that only the whole log can give."
        if isinstance(self.source, Log):
            return summarise(self, *arguments)
        facts = {name: x for name, x in vars(self).items() if name in _SHARED_WITH_PARTS}
        jobs = [(part, facts, summarise, arguments) for part in self.source.parts]
        found = ordered_map(_on_part, jobs, self._scheduler, self._workers, threads=True)
        total: T = functools.reduce(merged, found)
        return total

    def total_over_cells(self, summarise: Callable[..., T], *arguments: Any) -> T:
        _ = self.numbering
        return self.total(summarise, *arguments)

    def resampled(self, episodes: IntArray) -> "Evidence":
        """A resample keeps this log's checks, since it repeats episodes."""
        sample = Evidence(self.log[episodes])
        vars(sample).update({name: x for name, x in vars(self).items() if name in _CHECKS})
        return sample

    def once(self, key: Hashable, fit: Callable[[], T]) -> T:
        """Return `fit()`, shared among all the methods and targets that ask with the same key."""
        if key not in self._fits:
            self._fits[key] = fit()
        found: T = self._fits[key]
        return found

    @cached_property
    def census(self) -> Census:
        return self.total(_census)

    @cached_property
    def longest(self) -> int:
        return len(self.census.by_length) - 1

    @cached_property
    def finished(self) -> int:
        return int(self.census.by_length[:, 1].sum())

    @cached_property
    def horizon(self) -> int | None:
        """The declared horizon, or else the longest episode's length if endings pile up there."""
        if self.info.horizon is not None:
            return self.info.horizon
        episodes, finished, truncated = self.census.by_length.T
        earlier, piled = int(finished[:-1].sum()), int(finished[-1])
        if not piled:
            return None
        if not earlier or truncated[-1]:
            return self.longest
        # Compare with the chance of ending at a step, overall and just before.
        recent = episodes[-4:]
        at_risk = recent @ np.array([1, 2, 3, 3])[-len(recent) :]
        hazard = max(earlier / (self.steps - piled), recent[:-1].sum() / at_risk)
        return self.longest if hazard**piled < _PILE_UP_LEVEL else None

    @cached_property
    def ends_early(self) -> bool:
        """Whether anything but the horizon ends episodes."""
        return bool(self.census.by_length[: self.horizon, 1].any())

    @property
    def finite(self) -> bool:
        return all(map(spaces.is_finite, (self.info.observation_space, self.info.action_space)))

    @cached_property
    def discrete(self) -> bool:
        """Whether tables suit the log. Whole numbers such as ages, which seldom repeat, are features."""
        space = self.info.observation_space
        numbered_states = isinstance(space, spaces.Finite) and isinstance(space.labels, range)
        few = max(_FEW_STATES, self.steps / _ROWS_A_STATE)
        return self.finite and (
            numbered_states or spaces.size(space) <= few or self.numbering.states <= few
        )

    def splits(self, folds: int, seed: int) -> list[tuple[BoolArray, BoolArray]]:
        """Return which episodes to fit on and to predict, for each fold. One fold is in sample."""
        fold = np.random.default_rng(seed).permutation(len(self.log)) % folds
        return [((fold != k) | (folds == 1), fold == k) for k in range(min(folds, len(self.log)))]

    @cached_property
    def numbering(self) -> Numbering:
        if not self.finite:
            raise NotApplicableError(
                "This method needs discrete observations and actions, and the log's are continuous. "
                "'wpdis', 'wdr' and 'fqe' work, and 'bounds' if the actions are discrete."
            )
        _ = self.census
        return number_log(self)

    @cached_property
    def cells(self) -> Cells:
        return Cells(self.log, self.numbering, self.horizon)

    @cached_property
    def visits(self) -> Visits:
        _ = self.numbering
        return Visits(self)

    @cached_property
    def visit(self) -> IntArray:
        """Each row's entry in `visits`."""
        return self.visits.tally.find(self.log.step, self.cells.state, self.cells.action)

    @property
    def episode(self) -> IntArray:
        """Each row's episode, as the whole log numbers them."""
        return self.log.episode + self.first_episode if self.first_episode else self.log.episode

    def folded(self, by_episode: FloatArray | BoolArray) -> FloatArray:
        return folded(by_episode, self.first_episode)

    @cached_property
    def homogeneity_p(self) -> float:
        return 1.0 if self.longest == 1 else independence.homogeneity_p(self)

    @property
    def homogeneous(self) -> bool:
        return self.homogeneity_p >= independence.LEVEL

    @cached_property
    def hidden_state_p(self) -> float:
        return 1.0 if self.longest == 1 else independence.hidden_state_p(self)

    @property
    def hides_state(self) -> bool:
        return self.discrete and self.hidden_state_p < independence.LEVEL

    @cached_property
    def propensity_problem(self) -> Notice | None:
        return propensities.why_not_believed(self) if self.census.known_propensities else None

    @property
    def has_true_propensities(self) -> bool:
        return self.census.known_propensities > 0 and self.propensity_problem is None

    @cached_property
    def logger_saw_more(self) -> bool:
        if not (self.has_true_propensities and self.discrete):
            return False
        # Without versions, a learner's propensities differ too, but do not predict outcomes.
        excused = "policy_version" in self.census.lacks and self.adapts
        if not excused and propensities.differ_in_one_situation(self):
            return True
        return self.adapts and independence.propensity_predicts_p(self) < independence.LEVEL / 10

    @cached_property
    def logger_remembers(self) -> bool:
        """Without propensities, the sign that the logger saw more: the step before predicts it."""
        return independence.logger_memory_p(self) < independence.LEVEL

    @cached_property
    def drift_p(self) -> float:
        return independence.drift_p(self)

    @property
    def clearly_adapts(self) -> bool:
        return self.adapts and self.drift_p < independence.LEVEL**2

    @cached_property
    def adapts(self) -> bool:
        """Whether the logger may have learned as it went. Loggers that take turns did not."""
        parts = [] if "policy_version" in self.census.lacks else self.census.versions
        versioned = len({version for part in parts for version in (part.least, part.most)}) > 1
        if not self.info.ordered or not self.discrete:
            return versioned or not self.info.ordered
        never_returns = all(part.rising for part in parts) and all(
            before.last <= after.first for before, after in itertools.pairwise(parts)
        )
        return self.drift_p < (0.1 if versioned and never_returns else independence.LEVEL)

    @property
    def observed_rewards(self) -> tuple[float, float]:
        return self.census.rewards

    @property
    def pays_only_at_the_end(self) -> bool:
        """Whether every reward but an episode's last is 0, as in a game that is won or lost."""
        return self.longest > 1 and 10 <= self.census.paying_last_steps == self.census.paying_steps


def _census(part: Evidence) -> Census:
    return take_census(part.log)


def _on_part(
    part: Part, facts: dict[str, Any], summarise: Callable[..., T], arguments: tuple[Any, ...]
) -> T:
    log = part.load()
    if "census" in facts:
        lacking: dict[str, Any] = dict.fromkeys(facts["census"].lacks)
        log = dataclasses.replace(log, **lacking)
    evidence = Evidence(log)
    vars(evidence).update(facts, first_episode=part.first_episode, _is_part=True)
    return summarise(evidence, *arguments)

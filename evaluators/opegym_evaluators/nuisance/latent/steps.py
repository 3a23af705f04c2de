"""A log as columns of small whole numbers, and the entries of a table from some columns to another."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_evaluators.data import Batch, cached, combine, examples, mid_ranks
from opegym_evaluators.data.cells import few_values
from opegym_evaluators.nuisance.latent.readings import MOST_MIMICKED, View
from opegym_evaluators.nuisance.recorded import has_true_propensities

UNSEEN = -1
#: What each outcome always depends on. The keys are in the order in which a step reveals them.
ALWAYS_GIVEN = {
    "place": ("previous place", "previous action"),
    "reading": (),
    "choice": (),
    "reward": ("place", "action"),
    "ending": ("place", "action", "reward"),
}
_MOST_REWARD_CLASSES, _ROWS_A_CLASS = 10, 60
_LOG_PROPENSITY_STEP = 0.2
_MOST_VERSIONS, _MOST_STEPS = 20, 20
_PERIOD_EDGES = np.array([1, 2, 4, 8, 12]) / 16  # Learners change fastest at first.


class Entries(NamedTuple):
    """The (context, outcome) pairs that occur. A row whose outcome is UNSEEN has that for its entry."""

    of_row: IntArray
    example: IntArray  # A row of each entry.
    context: IntArray  # Each entry's.
    outcomes: FloatArray  # How many are possible in each context.


class Steps:
    """`columns` holds a value for each row.

    A choice is an action together with the level of its propensity, if the log has true ones, since
    that tells what the logger saw. A reward is a class, so that rewards may have any distribution.
    """

    def __init__(self, data: Batch, view: View) -> None:
        self.data, self.view, self.log = data, view, (log := data.log)
        action = spaces.to_index(log.info.action_space, log.action)
        self.actions = spaces.size(log.info.action_space)
        self.reward_values = few_values(log.reward)
        self.has_propensities = has_true_propensities(data)
        #: The target's tables number observations as the sample does.
        self.observation = data.cells.state if data.discrete else combine(view.place, view.reading)
        self.observations = (
            data.numbering.states if data.discrete else int(self.observation.max()) + 1
        )
        # With few places, the classes of reward are those of a view with none, so fits compare.
        many_places = view.place.max() >= MOST_MIMICKED
        last = log.step + 1 == data.horizon
        ending = np.zeros(log.steps, dtype=np.int64)
        ending[log.last_rows] = np.where(last[log.last_rows], UNSEEN, log.finished)
        self.columns: dict[str, IntArray] = {
            "place": view.place,
            "reading": view.reading,
            "action": action,
            "choice": combine(action, self._propensity_levels()),
            "reward": self._reward_classes(combine(view.place * many_places, action)),
            "ending": ending,
            "last": last.astype(np.int64),
            "step": log.step * _MOST_STEPS // max(data.summary.longest, _MOST_STEPS),
            "period": self._periods(),
        }
        for name in ("place", "reading", "action", "reward"):
            self.columns[f"previous {name}"] = self.earlier(self.columns[name])
        self.cache: dict[Hashable, Any] = {}

    def earlier(self, column: IntArray, steps: int = 1) -> IntArray:
        """Return 1 more than the value some steps before, and 0 where there is none."""
        return np.where(self.log.step >= steps, np.roll(column, steps) + 1, 0)

    def varies(self, name: str) -> bool:
        return bool(self.columns[name].max() > 0)

    @cached
    def contexts(self, names: tuple[str, ...]) -> IntArray:
        """Number each row's combination of the named columns."""
        return combine(np.zeros_like(self.log.step), *(self.columns[name] for name in names))

    @cached
    def entries(self, outcome: str, given: tuple[str, ...]) -> Entries:
        seen = np.flatnonzero(self.columns[outcome] != UNSEEN)
        of_row = np.full(self.log.steps, UNSEEN)
        of_row[seen] = combine(self.contexts(given)[seen], self.columns[outcome][seen])
        example = seen[examples(of_row[seen])]
        context = combine(self.contexts(given)[example])
        if given == ALWAYS_GIVEN[outcome]:
            return Entries(of_row, example, context, np.bincount(context).astype(np.float64))
        plain = self.entries(outcome, ALWAYS_GIVEN[outcome])
        outcomes = plain.outcomes[plain.context[plain.of_row[example[examples(context)]]]]
        return Entries(of_row, example, context, outcomes)

    def _propensity_levels(self) -> IntArray:
        if self.log.propensity is None or not self.has_propensities:
            return np.zeros_like(self.log.step)
        logs = np.log(np.maximum(self.log.propensity, 1e-4))
        return np.asarray(np.rint(-logs / _LOG_PROPENSITY_STEP), dtype=np.int64)

    def _reward_classes(self, cell: IntArray) -> IntArray:
        """Class rewards by value if they take few, and otherwise by their position within a cell.

        That is half quantile and half distance, since quantiles alone would bury a rare, distant hump.
        """
        if self.reward_values is not None:
            return np.searchsorted(self.reward_values, self.log.reward)
        classes = np.clip(np.bincount(cell) // _ROWS_A_CLASS, 1, _MOST_REWARD_CLASSES)
        reward, (low, high) = self.log.reward, np.full((2, len(classes)), [[np.inf], [-np.inf]])
        np.minimum.at(low, cell, reward)
        np.maximum.at(high, cell, reward)
        position = (mid_ranks(reward, cell) + ratio(reward - low[cell], (high - low)[cell])) / 2
        return np.asarray(position * classes[cell], dtype=np.int64)

    def _periods(self) -> IntArray:
        versions = self.log.policy_version
        if versions is not None and 0 < (numbered := combine(versions)).max() < _MOST_VERSIONS:
            return numbered
        return np.searchsorted(_PERIOD_EDGES * len(self.log), self.log.episode, side="right")

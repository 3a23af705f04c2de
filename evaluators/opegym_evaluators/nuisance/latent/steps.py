"""A log as columns of small whole numbers, and the entries of a table from some columns to another."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_evaluators.data import Batch, cached, combine, common, examples, indicator, mid_ranks
from opegym_evaluators.data.cells import few_values
from opegym_evaluators.nuisance.latent.counts import design_effect
from opegym_evaluators.nuisance.latent.readings import MOST_MIMICKED, View
from opegym_evaluators.nuisance.propensities import has_true_propensities

UNSEEN = -1
#: What each outcome always depends on. The keys are in the order in which a step reveals them.
ALWAYS_GIVEN = {
    "observed": ("previous observed", "previous action"),
    "emission": (),
    "choice": (),
    "reward": ("observed", "action"),
    "ending": ("observed", "action", "reward"),
}
_MOST_REWARD_CLASSES, _ROWS_A_CLASS = 10, 60
_LOG_PROPENSITY_STEP = 0.2
_MOST_VERSIONS, _MOST_STEPS, _MOST_MASKS = 20, 20, 16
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
    A pending one is UNSEEN. A mask is part of the emission, if it tells more than the observation.
    """

    def __init__(self, data: Batch, view: View) -> None:
        self.data, self.view, self.log = data, view, (log := data.log)
        #: By episode, scaled so that the likelihood is worth as much as the log's evidence.
        self.weights = data.weights / design_effect(data).total
        self.arrived = np.ones(log.steps, dtype=bool) if log.pending is None else ~log.pending
        action = spaces.to_index(log.info.action_space, log.action)
        self.actions = spaces.size(log.info.action_space)
        self.reward_values = few_values(log.reward)
        self.has_propensities = has_true_propensities(data)

        #: What the log shows, numbered as the target's tables number it.
        self.shown = data.cells.state if data.discrete else combine(view.observed, view.reading)
        self.shown_count = data.numbering.states if data.discrete else int(self.shown.max()) + 1
        self.observation, self.observations, emission = self.shown, self.shown_count, view.reading
        self.emits_masks = False
        if log.action_mask is not None:
            mask = common(combine(*log.action_mask.T), _MOST_MASKS)
            self.emits_masks = bool((mask != mask[examples(self.shown)][self.shown]).any())
            if self.emits_masks:
                self.observation, emission = combine(self.shown, mask), combine(emission, mask)
                self.observations = int(self.observation.max()) + 1

        # With few observed states, rewards are classed as in a view with none, so that fits compare.
        observed = view.observed * (view.observed.max() >= MOST_MIMICKED)
        reward = np.full(log.steps, UNSEEN)
        reward[self.arrived] = self._reward_classes(combine(observed, action)[self.arrived])
        last = log.step + 1 == data.horizon
        ending = np.zeros(log.steps, dtype=np.int64)
        ending[log.last_rows] = np.where(last[log.last_rows], UNSEEN, log.finished)
        self.columns: dict[str, IntArray] = {
            "observed": view.observed,
            "emission": emission,
            "action": action,
            "choice": combine(action, self._propensity_levels()),
            "reward": reward,
            "ending": ending,
            "last": last.astype(np.int64),
            "step": log.step * _MOST_STEPS // max(data.longest, _MOST_STEPS),
            "period": self._periods(),
        }
        for name in ("observed", "emission", "action", "reward"):
            self.columns[f"previous {name}"] = self.earlier(self.columns[name])
        #: What EM has spent on these steps so far, in entries of matrices.
        self.work = 0
        self.cache: dict[Hashable, Any] = {}

    @property
    def row_weights(self) -> FloatArray:
        """Each row's sampling weight. Those of the episodes average 1."""
        return self.data.weights[self.log.episode]

    @property
    def reward_deviation(self) -> float:
        """The standard deviation of the rewards that have arrived."""
        weights = self.row_weights * self.arrived
        return float(np.sqrt(np.cov(self.log.reward, aweights=weights, ddof=0)))

    def without_masks(self, emissions: Any) -> Any:
        """Return chances by (state, observation) as chances by (state, what the log shows)."""
        if not self.emits_masks:
            return emissions
        return emissions @ indicator(self.shown[examples(self.observation)], self.shown_count).T

    def earlier(self, column: IntArray, steps: int = 1) -> IntArray:
        """Return 1 more than the value some steps before, and 0 where there is none."""
        return np.where(self.log.step >= steps, np.roll(column, steps) + 1, 0)

    def varies(self, name: str) -> bool:
        return bool(self.columns[name].max() > 0)

    @cached
    def contexts(self, names: tuple[str, ...]) -> IntArray:
        """Return the number of each row's combination of the named columns."""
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
        """Return each arrived reward's class: its value if they take few, or its position in its cell.

        That is half quantile and half distance, since quantiles alone would bury a rare, distant hump.
        """
        reward = self.log.reward[self.arrived]
        if self.reward_values is not None:
            return np.searchsorted(self.reward_values, reward)
        rows = np.bincount(cell) / design_effect(self.data).total
        classes = np.clip(rows // _ROWS_A_CLASS, 1, _MOST_REWARD_CLASSES)
        low, high = np.full((2, len(classes)), [[np.inf], [-np.inf]])
        np.minimum.at(low, cell, reward)
        np.maximum.at(high, cell, reward)
        position = (mid_ranks(reward, cell) + ratio(reward - low[cell], (high - low)[cell])) / 2
        return np.asarray(position * classes[cell], dtype=np.int64)

    def _periods(self) -> IntArray:
        versions = self.log.policy_version
        if versions is not None and 0 < (numbered := combine(versions)).max() < _MOST_VERSIONS:
            return numbered
        return np.searchsorted(_PERIOD_EDGES * len(self.log), self.log.episode, side="right")

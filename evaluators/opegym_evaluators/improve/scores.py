"""What each action would have earned on each row, by cross-fitted doubly robust scores.

The mean score of a policy's actions estimates its value (Athey and Wager, 2021).
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.policies.learned.model import Gaps
from opegym_core.policies.learned.schema import Features, Schema
from opegym_evaluators.data import Batch, Estimand, cached
from opegym_evaluators.data.count_table import indicator
from opegym_evaluators.estimators.base import Nuisances
from opegym_evaluators.improve.routes import uniform_policy
from opegym_evaluators.improve.tree_search import fine_bins
from opegym_evaluators.nuisance.features import encoder_for
from opegym_evaluators.nuisance.fitted_logger import Fitted, avoided_below
from opegym_evaluators.nuisance.logger import policy_is_constant
from opegym_evaluators.nuisance.outcomes import reward_models
from opegym_evaluators.nuisance.propensities import Propensities, Recorded
from opegym_evaluators.nuisance.regression.choice import Regression, least_loss
from opegym_evaluators.nuisance.regression.design import Task, design_with_actions
from opegym_evaluators.nuisance.regression.items import items_are_rare
from opegym_evaluators.options import Options

_MOST_ACTIONS = 32
_FEWEST_ROWS_AN_ACTION = 10
_PREDICTIONS_TO_SHORTLIST, _FEWEST_ROWS_TO_SHORTLIST = 300_000, 30
_PENALTY = 3.0  # In standard deviations of the reward.
_CHANCE_OF_A_FALSE_SLOPE = 0.1  # Over all columns and actions.
_MOST_SLOPES = 8
_MOST_REGIONS, _FEWEST_ROWS = 64, 30
_MOST_ROWS_TO_FIT = 20_000
# The policy of a fold is only scored, so in a long and wide log a sample of the rows teaches it.
_ROWS_A_FOLD, _MOST_CELLS_A_FOLD = 20_000, 2_000_000
# An action that is absent where so many rows of it were due is not absent by chance.
_DUE = 10


@dataclass(frozen=True, eq=False)
class Scores:
    """Tables by (row, action), over the `actions` that are worth choosing from, best first.

    More is better, and the unit is the reward's standard deviation.
    """

    features: Features
    actions: IntArray
    #: By the outcome model, and the weighted residual that removes that model's bias.
    predicted: FloatArray
    correction: FloatArray
    allowed: BoolArray | None
    avoided: BoolArray
    guard: Gaps | None
    #: The largest share of the rows that each action may get.
    budget: FloatArray
    #: Each row's sampling weight, and its independent influence term.
    weight: FloatArray
    term: IntArray

    @cached_property
    def rows(self) -> IntArray:
        """The rows to learn from."""
        return np.flatnonzero(self.weight)

    @cached_property
    def smooth(self) -> FloatArray:
        """The predictions, with the clear trends that they missed."""
        trends = missed_trends(self.features, self.predicted, self.correction, self.weight)
        return self._guarded(self.predicted + trends)

    @cached_property
    def robust(self) -> FloatArray:
        return self._guarded(self.predicted) + self.correction

    def _guarded(self, table: FloatArray) -> FloatArray:
        """Return the table with each avoided action worse than any other."""
        worst = table.min(axis=1, keepdims=True)
        return np.asarray(np.where(self.avoided, worst - _PENALTY, table))


class Scorer:
    """The models of a one-step log, which are fitted once and give the scores of every fold.

    `budget` has the largest share for each of the log's actions.
    """

    def __init__(self, data: Batch, options: Options, budget: FloatArray) -> None:
        self._data, self._options, self._budget = data, options, budget
        self.cache: dict[Hashable, Any] = {}
        log, nuisances = data.log, Nuisances(Estimand(data, uniform_policy(data), options))
        self._features = Features(Schema.of(data.info), log.observation)
        observed, self._propensities = nuisances.observed(data), nuisances.propensities
        self._importance = observed * np.minimum(
            1 / nuisances.propensity(data), options.clip or np.inf
        )
        if items_are_rare(data):  # An item's few rows would correct its model only with noise.
            self._importance *= 0
        weight = data.weights * observed
        task = Task(data, options, design_with_actions(data), log.reward, weight)
        shared = reward_models(data, options.folds, options.seed, False)
        self._model = least_loss([Regression(each, data, task) for each in shared], weight)
        variance = np.cov(log.reward, aweights=weight, ddof=0)
        #: What turns a reward into a score.
        self.scale = (-1 if options.minimize else 1) / (float(np.sqrt(variance)) or 1.0)

    def scores(self, without: int | None = None) -> Scores:
        """Return the scores, or those that know no reward of one fold, whose rows then weigh 0.

        The other folds' own models learned from that fold, so its model predicts every row.
        """
        data, model, log = self._data, self._model, self._data.log
        seen = model.task.folds.of_row != without
        rows = np.arange(log.steps)
        if without is not None:
            model = replace(model, model=model.model.without(without, self._options.seed))
            enough = max(_MOST_CELLS_A_FOLD // log.info.observation_space.width, _ROWS_A_FOLD)
            seen[np.random.default_rng(self._options.seed).permutation(rows[seen])[enough:]] = False
            # Only a budget's curve asks what the model makes of the other rows.
            rows = rows if (self._budget < 1).any() else rows[seen]
        taken, weight = spaces.to_index(data.info.action_space, log.action), data.weights * seen
        counted = taken[seen & (model.task.weight > 0)]
        actions = np.sort(_shortlist(model, counted, self._budget, self.scale))
        predicted = np.zeros((log.steps, len(actions)))
        predicted[rows] = self.scale * _predictions(model, rows, actions)
        avoided, guard = self._avoided(tuple(actions.tolist()))

        order = np.argsort(-(weight @ predicted), kind="stable")
        actions, predicted, avoided = actions[order], predicted[:, order], avoided[:, order]
        residual = (self.scale * log.reward[:, None] - predicted) * self._importance[:, None]
        return Scores(
            self._features,
            actions,
            predicted,
            np.where((taken[:, None] == actions) & ~avoided & seen[:, None], residual, 0),
            None if log.action_mask is None else log.action_mask[:, actions],
            avoided,
            None if guard is None else guard._replace(avoided=guard.avoided[:, order]),
            self._budget[actions],
            weight,
            data.clusters.term.astype(np.int64),
        )

    @cached
    def _avoided(self, actions: tuple[int, ...]) -> tuple[BoolArray, Gaps | None]:
        return _find_avoided(
            self._data, self._features, self._propensities, np.array(actions), self._options.seed
        )


def fit_scores(data: Batch, options: Options, budget: FloatArray) -> Scores:
    """Return the scores of a one-step log. `budget` has the largest share for each of the log's actions."""
    return Scorer(data, options, budget).scores()


def _predictions(model: Regression, rows: IntArray, actions: IntArray) -> FloatArray:
    space = model.task.data.info.action_space
    each = (spaces.from_index(space, np.full(len(rows), action)) for action in actions)
    return np.column_stack([model.predict(rows, action) for action in each])


def _shortlist(model: Regression, taken: IntArray, budget: FloatArray, scale: float) -> IntArray:
    """Return the actions that were tried enough. Of many, keep those that add most to the rest."""
    counts = np.bincount(taken, minlength=len(budget))
    tried = counts >= min(_FEWEST_ROWS_AN_ACTION, counts.max())
    tried |= items_are_rare(model.task.data)  # Their features speak for them.
    actions = np.flatnonzero(tried & (budget > 0))
    _require_feasible(model.task.data, budget, actions)
    if len(actions) <= _MOST_ACTIONS:
        return actions
    data = model.task.data
    count = max(_PREDICTIONS_TO_SHORTLIST // len(actions), _FEWEST_ROWS_TO_SHORTLIST)
    rows = np.random.default_rng(model.task.options.seed).permutation(data.steps)[:count]
    predicted = scale * _predictions(model, rows, actions)
    if data.log.action_mask is not None:
        predicted[~data.log.action_mask[np.ix_(rows, actions)]] = predicted.min()
    means = data.weights[rows] @ predicted
    # The first has the loosest budget, so that every row can have an action.
    chosen = [int(np.lexsort((means, budget[actions]))[-1])]
    while len(chosen) < _MOST_ACTIONS:
        so_far = predicted[:, chosen].max(axis=1, keepdims=True)
        added = data.weights[rows] @ np.maximum(predicted - so_far, 0)
        added[chosen] = -1
        chosen.append(int(np.lexsort((means, added))[-1]))
    return np.asarray(actions[chosen])


def _require_feasible(data: Batch, budget: FloatArray, actions: IntArray) -> None:
    if budget[actions].sum() < 1 - 1e-9:
        raise NotApplicableError(
            "The budget leaves some rows only actions that the log all but never shows. Raise it, "
            "or let the logger try the other actions."
        )
    if (mask := data.log.action_mask) is None:
        return
    alone = mask.sum(axis=1) == 1
    forced = totals(mask[alone].argmax(axis=1), data.weights[alone], len(budget)) / len(mask)
    if (over := forced > budget + 1e-9).any():
        label = Schema.of(data.info).action_labels[over.argmax()]
        raise OpegymError(
            f"{forced[over.argmax()]:.1%} of the rows allow only {label!r}, which is more than its "
            "budget. Raise the budget."
        )


def missed_trends(
    features: Features, predicted: FloatArray, correction: FloatArray, weight: FloatArray
) -> FloatArray:
    """Return by (row, action) the correction's linear fit, on the columns whose slope is clear.

    The outcome model is chosen for how well it predicts the reward, to which a weak effect adds
    little. So it may flatten an action's advantage along a column.
    """
    trends, actions = np.zeros_like(predicted), predicted.shape[1]
    inputs = _normal_scores(features)
    if not inputs.size or actions == 1:
        return trends

    scores = predicted + correction
    advantage = scores - scores.mean(axis=1, keepdims=True)
    terms = weight[:, None] * (advantage - np.average(advantage, axis=0, weights=weight))
    terms = terms.astype(inputs.dtype)
    evidence = ratio(np.abs(terms.T @ inputs), np.sqrt((terms**2).T @ inputs**2))
    needed = -ndtri(_CHANCE_OF_A_FALSE_SLOPE / (2 * inputs.shape[1] * (actions - 1)))

    root = np.sqrt(weight)
    for action, by_column in enumerate(evidence):
        strongest = np.argsort(-by_column)[:_MOST_SLOPES]
        if len(clear := strongest[by_column[strongest] > needed]):
            design = np.column_stack([np.ones(len(inputs)), inputs[:, clear]])
            fit = np.linalg.lstsq(design * root[:, None], correction[:, action] * root, rcond=None)
            trends[:, action] = design @ fit[0]
    return trends


@cached
def _normal_scores(features: Features) -> Array:
    """Return those of each column of numbers, so that no outlier sets a slope. A missing number gets 0."""
    columns = [c for c, column in enumerate(features.schema.columns) if column.holds_numbers]
    scores = np.empty((len(columns), len(features)), dtype=np.float32)
    for row, column in zip(scores, columns, strict=True):
        edges, bins = fine_bins(features, column)
        counts = np.bincount(bins, minlength=len(edges) + 1)[:-1]
        by_bin = ndtri((np.cumsum(counts) - counts / 2 + 0.5) / (counts.sum() + 1))
        row[:] = np.append(by_bin - ratio(counts @ by_bin, counts.sum()), 0)[bins]
    return scores.T


def _find_avoided(
    data: Batch, features: Features, propensities: Propensities, actions: IntArray, seed: int
) -> tuple[BoolArray, Gaps | None]:
    """Return which of the actions are avoided on each row, and what tells the same of new rows."""
    nowhere = np.zeros((data.steps, len(actions)), dtype=bool)
    if items_are_rare(data):  # No region has rows enough to show that one of them is avoided.
        return nowhere, None
    # A constant rule ignores features, but may give each label an action of its own.
    if isinstance(propensities, Recorded) and not data.discrete and policy_is_constant(data):
        return nowhere, None
    frame = features.to_frame()
    encoded = encoder_for(frame).fit_transform(frame)
    guard = fit_guard(data.log, encoded, propensities.on_rows(data), actions, seed)
    # No region has rows enough to show where a rare action is missing, but a fitted logger does.
    unlikely = propensities.avoided[:, actions] if isinstance(propensities, Fitted) else nowhere
    return (guard.on_rows(encoded) | unlikely, guard) if guard.avoided.any() else (unlikely, None)


def fit_guard(
    log: Log, encoded: FloatArray, propensity: FloatArray, actions: IntArray, seed: int
) -> Gaps:
    """Return the regions in which the logger all but never took each of the actions.

    A recorded propensity says nothing of the actions that were not taken, and a smooth model blurs
    a rule such as "never under 18". So a tree sorts the rows into regions by the logger's action.
    """
    from sklearn.tree import DecisionTreeClassifier

    took = spaces.to_index(log.info.action_space, log.action)[:, None] == actions
    never = avoided_below(spaces.size(log.info.action_space))
    least = np.where(took, propensity[:, None], 1).min(axis=0)
    some = np.random.default_rng(seed).permutation(log.steps)[:_MOST_ROWS_TO_FIT]
    tree = DecisionTreeClassifier(
        criterion="entropy",
        max_leaf_nodes=_MOST_REGIONS,
        min_samples_leaf=_FEWEST_ROWS,
        min_impurity_decrease=_DUE / len(some),
        random_state=seed,
    ).fit(encoded[some], np.where(took.any(axis=1), took.argmax(axis=1), -1)[some])
    in_region = indicator(tree.apply(encoded), tree.tree_.node_count)
    allowed = np.ones_like(took) if log.action_mask is None else log.action_mask[:, actions]
    offered, taken = in_region @ allowed, in_region @ took
    # If the action's propensity never falls near 0, its least says how many rows were due.
    usual = ratio(taken.sum(axis=0), offered.sum(axis=0))
    due = offered * np.where(least >= never, least, usual)
    return Gaps.of(tree, (taken < never * offered) & (due >= _DUE))

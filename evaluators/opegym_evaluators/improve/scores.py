"""What each action would have earned on each row, by cross-fitted doubly robust scores.

The mean score of a policy's actions estimates its value (Athey and Wager, 2021).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.policies.learned.model import Guard
from opegym_core.policies.learned.questions import Features
from opegym_core.policies.learned.schema import Schema
from opegym_core.policies.learned.tree import Leaf, TreePolicy
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.improve.avoidance import find_avoided
from opegym_evaluators.improve.trends import missed_trends
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.propensities import fit_propensities
from opegym_evaluators.nuisance.regression.choice import Regression, candidates, least_loss
from opegym_evaluators.nuisance.regression.design import design_with_actions
from opegym_evaluators.nuisance.regression.task import Task
from opegym_evaluators.options import Options

_MOST_ACTIONS = 32
_FEWEST_ROWS_AN_ACTION = 10
_FORECASTS_TO_SHORTLIST, _FEWEST_ROWS_TO_SHORTLIST = 300_000, 30
_PENALTY = 3.0  # In standard deviations of the reward.


@dataclass(frozen=True, eq=False)
class Scores:
    """Tables by (row, action), over the `actions` that are worth choosing from, best first.

    More is better, and the unit is the reward's standard deviation.
    """

    features: Features
    actions: IntArray
    #: By the outcome model, and the weighted residual that removes that model's bias.
    forecast: FloatArray
    correction: FloatArray
    allowed: BoolArray | None
    avoided: BoolArray
    guard: Guard | None
    #: The largest share of the rows that each action may get.
    budget: FloatArray
    #: Each row's sampling weight, and its independent influence term.
    weight: FloatArray
    term: IntArray

    @cached_property
    def smooth(self) -> FloatArray:
        """The forecasts, with the clear trends that they missed."""
        trends = missed_trends(self.features, self.forecast, self.correction, self.weight)
        return self._guarded(self.forecast + trends)

    @cached_property
    def robust(self) -> FloatArray:
        return self._guarded(self.forecast) + self.correction

    def _guarded(self, table: FloatArray) -> FloatArray:
        """Where the logger avoided an action, it counts as worse than any other."""
        worst = table.min(axis=1, keepdims=True)
        return np.asarray(np.where(self.avoided, worst - _PENALTY, table))


def fit_scores(data: Batch, options: Options, budget: FloatArray) -> Scores:
    """`budget` has the largest share for each of the log's actions."""
    log, schema = data.log, Schema.of(data.info)
    taken = spaces.to_index(schema.actions, log.action)
    # The logger's probabilities are the same whatever the target.
    propensities = fit_propensities(Estimand(data, TreePolicy(schema, Leaf.taking(0)), options))
    weight = fit_weights(data, options)
    task = Task(data, options, design_with_actions(data), log.reward, weight)
    model = least_loss(candidates(task), weight)
    variance = np.average(
        (log.reward - np.average(log.reward, weights=weight)) ** 2, weights=weight
    )
    scale = (-1 if options.minimize else 1) / (float(np.sqrt(variance)) or 1.0)

    actions = _shortlist(model, taken[weight > 0], budget, scale)
    forecast = scale * _forecasts(model, np.arange(log.steps), actions)
    order = np.argsort(-(data.weights @ forecast), kind="stable")
    actions, forecast = actions[order], forecast[:, order]

    importance = np.minimum(1 / propensities.on_rows(data), options.clip or np.inf)
    residual = scale * (log.reward - model.held_out) * importance * weight / data.weights
    features, took = Features(schema, log.observation), taken[:, None] == actions
    allowed = None if log.action_mask is None else log.action_mask[:, actions]
    avoided, guard = find_avoided(data, features, propensities, actions, options.seed)
    return Scores(
        features,
        actions,
        forecast,
        took * ~avoided * residual[:, None],
        allowed,
        avoided,
        guard,
        budget[actions],
        data.weights,
        data.clusters.term.astype(np.int64),
    )


def _forecasts(model: Regression, rows: IntArray, actions: IntArray) -> FloatArray:
    space = model.task.data.info.action_space
    each = (spaces.from_index(space, np.full(len(rows), action)) for action in actions)
    return np.column_stack([model.predict(rows, action) for action in each])


def _shortlist(model: Regression, taken: IntArray, budget: FloatArray, scale: float) -> IntArray:
    """Return the actions that were tried enough. Of many, keep those that add most to the rest."""
    counts = np.bincount(taken, minlength=len(budget))
    tried = counts >= min(_FEWEST_ROWS_AN_ACTION, counts.max())
    actions = np.flatnonzero(tried & (budget > 0))
    _require_feasible(model.task.data, budget, actions)
    if len(actions) <= _MOST_ACTIONS:
        return actions
    data = model.task.data
    count = max(_FORECASTS_TO_SHORTLIST // len(actions), _FEWEST_ROWS_TO_SHORTLIST)
    rows = np.random.default_rng(model.task.options.seed).permutation(data.steps)[:count]
    forecast = scale * _forecasts(model, rows, actions)
    if data.log.action_mask is not None:
        forecast[~data.log.action_mask[np.ix_(rows, actions)]] = forecast.min()
    means = data.weights[rows] @ forecast
    # The first has the loosest budget, so that every row can have an action.
    chosen = [int(np.lexsort((means, budget[actions]))[-1])]
    while len(chosen) < _MOST_ACTIONS:
        so_far = forecast[:, chosen].max(axis=1, keepdims=True)
        added = data.weights[rows] @ np.maximum(forecast - so_far, 0)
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

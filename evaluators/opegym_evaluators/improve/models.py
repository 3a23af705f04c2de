"""Fitting a user's scikit-learn model to the scores."""

from dataclasses import replace
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, IntArray
from opegym_core.errors import NotApplicableError
from opegym_core.policies.learned.cap import Cap
from opegym_core.policies.learned.model import Fitted, ModelPolicy, Pricing, best_allowed
from opegym_evaluators.improve.budget import (
    Limits,
    Plan,
    best_mixture,
    certain_if_close,
    priced_plans,
)
from opegym_evaluators.improve.scores import Scores
from opegym_evaluators.nuisance.features import encoder_for, fit_copy, reads_labels

# A flexible model rates its own rows unlike new ones, so prices are set on rows that it never saw.
_SHARE_FOR_PRICES = 1 / 3
_HALVINGS = 30


def model_policy(scores: Scores, model: Any, seed: int, cap: Cap | None = None) -> ModelPolicy:
    """Return the policy that follows a fitted copy of the model, within the budget."""
    rng, frame = np.random.default_rng(seed), scores.features.to_frame()
    rows = for_prices = scores.rows
    if (scores.budget < 1).any():
        rank = rng.permutation(scores.term.max() + 1)
        kept_back = rank[scores.term[rows]] < _SHARE_FOR_PRICES * len(rank)
        rows, for_prices = rows[~kept_back], rows[kept_back]

    encoder, labelled = encoder_for(frame).fit(frame), reads_labels(model)
    models = _fitted(model, frame if labelled else encoder.transform(frame), scores, rows, rng)
    schema, masked = scores.features.schema, scores.allowed is not None
    fitted = Fitted(models, encoder, scores.guard)
    policy = ModelPolicy(schema, scores.actions, fitted, labelled, obeys_masks=masked, cap=cap)
    spread = float(np.ptp(policy.ratings(frame), axis=1).max()) or 1.0
    policy = replace(policy, penalty=10 * spread)
    ratings = policy.ratings(frame.iloc[for_prices])
    pricings = _pricings(ratings, scores, Limits.of(scores, cap), for_prices, spread)
    return replace(policy, pricings=tuple(pricings))


def _fitted(
    model: Any, inputs: Any, scores: Scores, rows: IntArray, rng: np.random.Generator
) -> list[Any]:
    """Return a regressor of each action's advantage, or one classifier that picks the action.

    A classifier sees each row once for each action, weighed by how far that action's score is above
    the row's worst. The class with the most weight is then the action with the best mean score.
    """
    from sklearn.base import is_classifier

    predicted = scores.predicted[rows]
    table = predicted + scores.correction[rows] - predicted.mean(axis=1, keepdims=True)
    weight = scores.weight[rows]
    if not is_classifier(model):
        return [_fit(model, inputs, rows, column, weight, rng) for column in table.T]
    lead = (table - table.min(axis=1, keepdims=True)) * weight[:, None]
    row, action = np.nonzero(lead)
    if len(np.unique(action)) < 2:
        from sklearn.dummy import DummyClassifier

        return [DummyClassifier().fit(inputs[:1], [int(lead.sum(axis=0).argmax())])]
    return [_fit(model, inputs, rows[row], action, lead[row, action], rng)]


def _fit(
    model: Any,
    inputs: Any,
    rows: IntArray,
    outputs: Any,
    weight: FloatArray,
    rng: np.random.Generator,
) -> Any:
    seed = int(rng.integers(2**31))
    given = inputs.take(rows, axis=0)
    try:
        return fit_copy(
            model, given, outputs, seed, weight / weight.mean() if np.ptp(weight) else None
        )
    except NotApplicableError:  # It takes no weights, so rows are drawn in proportion to them.
        drawn = rng.choice(len(rows), len(rows), p=weight / weight.sum())
        return fit_copy(model, given.take(drawn, axis=0), outputs[drawn], seed)


def _pricings(
    ratings: FloatArray, scores: Scores, limits: Limits, rows: IntArray, spread: float
) -> list[Pricing]:
    allowed = None if scores.allowed is None else scores.allowed[rows]
    limits, most = limits._replace(cost=limits.cost[rows]), limits.most

    def respond(prices: FloatArray) -> Plan[tuple[float, ...]]:
        action = best_allowed(ratings - limits.charges(prices), allowed)
        way = tuple((prices[limits.pool] / limits.unit).tolist())
        return limits.plan(way, action, np.arange(len(rows)), ratings, scores.weight[rows])

    plans = priced_plans(respond, most, _HALVINGS, spread)
    if plans[0].fits(most):
        return [Pricing(1.0, plans[0].way)]
    if not any(plan.fits(most) for plan in plans):
        # Where all rows are rated alike, prices only pass them from one full action to another.
        plans += [respond(-100 * spread * only) for only in np.eye(len(most))]
    mixture = best_mixture([plans], most)
    if certain := certain_if_close(plans, mixture.value, most):
        return [Pricing(1.0, certain.way)]
    return [Pricing(*each) for each in mixture.way[0]]

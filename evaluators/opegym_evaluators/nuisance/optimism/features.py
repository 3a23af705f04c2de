"""The lead of a target that acts on features, as far as no model of the outcome confirms it.

An honest target may know more than the model. But then its own actions are regular, and a model of
those finds most of its lead. What both models miss is memorised.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.nuisance.cross_fit import folds_of
from opegym_evaluators.nuisance.linear.pooling import fit_linear
from opegym_evaluators.nuisance.optimism.cells import CLEAR, Optimism, actions
from opegym_evaluators.nuisance.regression.choice import through_features
from opegym_evaluators.nuisance.regression.items import has_many_described_items

_BINS = 64
_TREES: dict[str, Any] = {
    "learning_rate": 0.3,
    "max_leaf_nodes": 8,
    "min_samples_leaf": 10,
    "early_stopping": True,
    "n_iter_no_change": 5,
    "random_state": 0,
}


def beyond_a_model(
    whole: Estimand, estimand: Estimand, columns: list[Array], outcomes: list[FloatArray]
) -> Optimism:
    """Return the optimism in some rows of the `whole`.

    A costlier model is fitted only while the lead is still more than chance.
    """
    data, action = estimand.data, actions(estimand.data)
    favour, *centred = (_by_action(x, action) for x in (estimand.target.taken, *outcomes))
    outcome = max(centred, key=lambda x: abs(lead(data, favour, x)))
    sign = 1 if favour @ outcome >= 0 else -1  # It may have been fitted to a cost.
    outcome *= sign
    if lead(data, favour, outcome) < CLEAR / 2:
        return Optimism()
    if has_many_described_items(data):
        rated = through_features(data, estimand.options.folds, estimand.options.seed).predict(data)
        columns = [*columns, _by_action(rated, action)]
    if are_many := action.max() >= 10:  # Then they share one model.
        columns, action = [*columns, data.log.action], np.zeros_like(action)
    inputs = np.nan_to_num(np.column_stack(columns).astype(np.float64), posinf=0, neginf=0)
    by_row = float(favour @ outcome) / data.steps
    # What a linear target could gain from luck is in the linear fit, however sharply it decides.
    fits = [_saturating(_linear(inputs, action, x), action, x) for x in (outcome, favour)]
    outcome = outcome - _linear(np.column_stack(fits), action, outcome)
    if lead(data, favour, outcome) < CLEAR / 2 or _follows_from_q(whole, by_row):
        return Optimism()
    residual = outcome - _boosted(estimand, inputs, action, outcome)
    if (errors := lead(data, favour, residual)) < CLEAR / 2:
        return Optimism()
    inputs = np.column_stack([inputs, _linear(inputs, action, favour)])
    irregular = favour - _boosted(estimand, inputs, action, favour)
    unconfirmed, memorised = (x @ residual / (favour @ outcome) for x in (favour, irregular))
    if memorised > 0.5 and lead(data, irregular, residual) > CLEAR:
        return Optimism(sign * errors, True)
    # A regular target cannot memorise much, but a small tree can take a few standard errors.
    is_slight = unconfirmed > 0.5 and errors < 2 * CLEAR and not are_many
    return Optimism(sign * errors * (is_slight or float(np.clip(5 * memorised - 1.5, 0, 1))))


def _by_action(values: FloatArray, action: IntArray) -> FloatArray:
    """Return values less their action's mean."""
    return np.asarray(values - (totals(action, values, 0) / np.bincount(action))[action])


def _follows_from_q(estimand: Estimand, by_row: float) -> bool:
    """Return whether, over several steps, little of a row's mean lead is left in Q's held-out errors."""
    if estimand.data.longest == 1 or estimand.data.discrete:
        return False
    favour = _by_action(estimand.target.taken, actions(estimand.data))
    with suppress(NotApplicableError):
        return bool(abs(np.mean(favour * fit_linear(estimand).terms.residual)) < by_row / 4)
    return False


def lead(data: Batch, favour: FloatArray, outcome: FloatArray) -> float:
    """Return the covariance of the two, in its standard errors."""
    terms = data.clusters.sums(data.discounted_sums(favour * outcome, 1))
    return float(ratio(terms.sum(), float(np.linalg.norm(terms))))


def _linear(inputs: FloatArray, action: IntArray, response: FloatArray) -> FloatArray:
    """Return a linear fit, in which the actions have their own slopes only if those clearly differ."""

    def fit(x: FloatArray, y: FloatArray) -> FloatArray:
        x = ratio(x - x.mean(axis=0), x.std(axis=0))
        return np.asarray(x @ np.linalg.lstsq(x.T @ x, x.T @ y, rcond=None)[0])

    shared, own = fit(inputs, response), np.zeros(len(response))
    for rows in (action == each for each in np.unique(action)):
        own[rows] = fit(inputs[rows], (response - shared)[rows])
    by_chance = inputs.shape[1] * action.max() * np.var(response - shared)
    return np.asarray(shared + own * (own @ own > 3 * by_chance))


def _saturating(fit: FloatArray, action: IntArray, response: FloatArray) -> FloatArray:
    """Return the fit, made steeper within each action's range if the response is more of a step."""
    found = fit.copy()
    for rows in (action == each for each in np.unique(action)):
        low, high = response[rows].min(), response[rows].max()
        middle = (low + high) / 2
        tried = (np.clip(middle + k * (fit[rows] - middle), low, high) for k in (1, 2, 4, 8))
        found[rows] = min(tried, key=lambda x: float(np.sum((response[rows] - x) ** 2)))
    return found


def _boosted(
    estimand: Estimand, inputs: FloatArray, action: IntArray, response: FloatArray
) -> FloatArray:
    """Return out-of-fold predictions by boosted trees for each action, or 0 if they do no better."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    data, found = estimand.data, np.zeros(len(response))
    folds = folds_of(data, 3, estimand.options.seed)
    bins = np.column_stack([_bins(column) for column in inputs.T])  # Or every fit would bin anew.

    def grow(rows: BoolArray, fold: int) -> Any:
        if (train := rows & folds.train(fold)).sum() < 4 * _TREES["min_samples_leaf"]:
            return None
        return HistGradientBoostingRegressor(**_TREES).fit(bins[train], response[train])

    def predict(own: FloatArray, trees: Any, some: IntArray) -> Any:
        return 0 if trees is None else trees.predict(own[some])

    for rows in (action == each for each in np.unique(action)):
        fits = folds.fit(partial(grow, rows), threads=True)
        found[rows] = fits.predict(data, np.flatnonzero(rows), partial(predict, bins[rows]))
    return np.asarray(found * (np.var(response - found) < np.var(response)))


def _bins(column: FloatArray) -> FloatArray:
    """Return each number's quantile class. Up to 255 whole numbers may be labels, and stay apart."""
    edges = np.unique(column)
    if len(edges) > 255 or (edges % 1).any():
        edges = np.quantile(column, np.arange(1, _BINS) / _BINS)
    return np.searchsorted(edges, column).astype(np.float64)

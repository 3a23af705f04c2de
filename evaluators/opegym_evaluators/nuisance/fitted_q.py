"""Fitted Q-evaluation on features, by the linear regressor or by a user's own."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opegym_core.arrays import FloatArray, numbers
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.progress import progress
from opegym_evaluators.data import Estimand, cached
from opegym_evaluators.nuisance.cross_fit import CrossFit, folds_of, in_blocks
from opegym_evaluators.nuisance.features import fit_copy, weight_keyword
from opegym_evaluators.nuisance.linear.pooling import fit_linear
from opegym_evaluators.nuisance.own_models import OwnModel, predicted, shaped
from opegym_evaluators.nuisance.transitions import Layout, StepQ, Transitions

_WILD = 0.01
_MOST_OVERSHOOT = 0.25  # As a share of the possible returns' range.
MOST_IMPOSSIBLE = 0.02  # The share of rows whose values may overshoot by more.


@dataclass(frozen=True, eq=False)
class CrossFittedQ:
    """Each fold's Q-function for each step."""

    layout: Layout
    fits: CrossFit[list[StepQ]]

    def predict(self, estimand: Estimand) -> FloatArray:
        """Return Q(o, a) and V(o), by row."""
        moves = Transitions(estimand, self.layout, estimand.options.q_model)
        rows = np.argsort(moves.log.step, kind="stable")  # Then each block has few steps.
        found = np.empty((len(rows), 2))
        found[rows] = self.fits.predict(
            estimand.data, rows, lambda by_step, some: moves.values(by_step, rows[some]), 2
        )
        return found.T


def cross_fitted(estimand: Estimand) -> CrossFittedQ:
    """Return Q-functions that never saw the episodes that they predict."""
    data, options, linear = estimand.data, estimand.options, fit_linear(estimand).q
    if options.q_model is None:
        limits = (-np.inf, np.inf)
        if not linear.is_stable:  # Any Q is valid, and such a fit is wild on only a few rows.
            limits = tuple(np.quantile(fit_linear(estimand).terms.backed_up, [_WILD, 1 - _WILD]))
        by_fold = folds_of(data, *linear.folds).fit(lambda fold: linear.by_step(fold, limits))
        return CrossFittedQ(linear.layout, by_fold)
    folds = folds_of(data, options.folds, options.seed)
    moves = Transitions(estimand, linear.layout, options.q_model)
    weight = moves.weight
    if weight_keyword(options.q_model) is None:  # Any Q is valid, so censoring need not be weighed.
        weight = data.weights[data.log.episode] * (weight > 0)
    return CrossFittedQ(moves.layout, folds.fit(lambda k: _iterate(moves, weight * folds.train(k))))


@cached
def own_value(estimand: Estimand) -> float:
    """Return the target's value by the user's regressor, fitted on every row."""
    if OwnModel(estimand.options, "q_model").is_fitted:
        raise NotApplicableError(
            "'fqe' fits its Q-function, so q_model needs a fit method. Use 'wdr', whose weights "
            "correct ready-made predictions."
        )
    moves = Transitions(estimand, fit_linear(estimand).q.layout, estimand.options.q_model)
    by_step = _iterate(moves, moves.weight)
    starts = [moves.values(by_step, rows)[:, 1] for rows in in_blocks(moves.log.first_rows)]
    return float(np.average(np.concatenate(starts), weights=estimand.data.weights))


def _iterate(moves: Transitions, weight: FloatArray) -> list[StepQ]:
    """Return each step's Q-function, from a copy of the user's regressor for each action."""
    log, estimand, layout = moves.log, moves.estimand, moves.layout
    if hasattr(model := estimand.options.q_model, "predict_proba"):
        raise OpegymError(f"q_model must be a regressor, and not a classifier; found {model!r}.")
    runaway, by_step = 1e6 * max(map(abs, estimand.returns.possible)), list[StepQ]()
    layers = [layer for layer in layout.layers[::-1] for _ in layer.steps]
    for layer in progress(layers, "Fitting the Q-function"):
        rows = layer.rows(log)
        rows = rows[weight[rows] > 0]
        backed_up, (later, chances) = log.reward[rows], moves.onward(layer, rows)
        if by_step and chances.any():
            ahead = np.vecdot(by_step[0](moves.wanted.take(later, axis=0)), chances)
            backed_up = backed_up + estimand.gamma * ahead
        if np.abs(backed_up).max(initial=0) > runaway > 0:
            return [partial(_by_action, [runaway] * moves.actions)] * layout.steps
        # An action that was never taken gets the average, and one taken once gets that row's value.
        fits: list[Any] = [backed_up.mean() if len(rows) else 0.0] * moves.actions
        for action in np.unique(moves.action[rows]):
            own = moves.action[rows] == action
            examples = (moves.logged.take(rows[own], axis=0), backed_up[own], estimand.options.seed)
            fits[action] = (
                fit_copy(model, *examples, weight[rows[own]])
                if own.sum() > 1
                else backed_up[own][0]
            )
        # Steps that no row will ask for are not kept.
        by_step = [partial(_by_action, fits), *([] if layout.timeless else by_step)]
    return by_step


def _by_action(fits: list[Any], inputs: Any) -> FloatArray:
    found = np.empty((len(inputs), len(fits)))
    for action, fit in enumerate(fits):
        values = (
            np.full(len(inputs), fit) if isinstance(fit, float) else predicted(fit.predict, inputs)
        )
        found[:, action] = numbers("q_model", shaped("q_model", values, (len(inputs),)))
    return found


def impossible_share(estimand: Estimand, values: FloatArray) -> float:
    """Return the share of the values that are far outside the possible returns."""
    low, high = estimand.returns.possible
    slack = _MOST_OVERSHOOT * max(high - low, 1e-9 * abs(high))
    return float(np.mean((values < min(low, 0) - slack) | (values > max(high, 0) + slack)))

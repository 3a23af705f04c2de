"""Fitted Q-evaluation on features, whole or cross-fitted. Backups take the target's expectation."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, numbers, totals, vecdot
from opegym_core.errors import NotApplicableError, OpegymError
from opegym_core.progress import progress
from opegym_evaluators.data import Estimand, cached, effective_count, mean_and_influence
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.cross_fit import CrossFit, folds_of, in_blocks
from opegym_evaluators.nuisance.features import fit_copy, weight_keyword
from opegym_evaluators.nuisance.linear_q import Basis, LinearQ
from opegym_evaluators.nuisance.own_models import OwnModel, predicted, shaped
from opegym_evaluators.nuisance.transitions import Layout, StepQ, Transitions

_SUBSAMPLES = 8
_MOST_OVERSHOOT = 0.25  # As a share of the possible returns' range.
MOST_IMPOSSIBLE = 0.02  # The share of rows whose values may overshoot by more.


@dataclass(frozen=True, eq=False)
class CrossFittedQ:
    """Each fold's Q-function for each step."""

    layout: Layout
    fits: CrossFit[list[StepQ]]

    def predict(self, estimand: Estimand) -> FloatArray:
        """Return Q(o, a) and V(o), by row."""
        moves = Transitions(estimand, self.layout)
        rows = np.argsort(moves.log.step, kind="stable")  # Then each block has few steps.
        found = np.empty((len(rows), 2))
        found[rows] = self.fits.predict(
            estimand.data, rows, lambda by_step, some: moves.values(by_step, rows[some]), 2
        )
        return found.T


def cross_fitted(estimand: Estimand) -> CrossFittedQ:
    """Return Q-functions that never saw the episodes that they predict."""
    data, options = estimand.data, estimand.options
    moves, weight = Transitions(estimand, Layout.of(estimand)), fit_weights(data, options)
    folds = folds_of(data, options.folds, options.seed)
    if options.q_model is None:
        fits = folds.fit(LinearQ(moves, weight, folds, Basis.of(moves)).by_step)
        return CrossFittedQ(moves.layout, fits)
    if weight_keyword(options.q_model) is None:  # Any Q is valid, so censoring need not be weighed.
        weight = data.weights[data.log.episode] * (weight > 0)
    return CrossFittedQ(moves.layout, folds.fit(lambda k: _iterate(moves, weight * folds.train(k))))


def _iterate(moves: Transitions, weight: FloatArray) -> list[StepQ]:
    """Return each step's Q-function, from a copy of the user's regressor for each action."""
    log, estimand, layout = moves.log, moves.estimand, moves.layout
    if hasattr(model := estimand.options.q_model, "predict_proba"):
        raise OpegymError(f"q_model must be a regressor, and not a classifier; found {model!r}.")
    runaway, by_step = 1e6 * max(map(abs, estimand.returns.possible)), list[StepQ]()
    latest = np.zeros(log.steps)
    for step in progress(range(layout.steps)[::-1], "Fitting the Q-function"):
        here = layout.pooled | (log.step == step)
        # The last backup needs no next state, so it can also use the rows that the clock ended.
        train = here & (weight > 0) & (moves.usable | (step == layout.steps - 1))
        backed_up = log.reward + estimand.gamma * moves.continues * np.roll(latest, -1)
        # An action that was never taken gets the average, and one taken once gets that row's value.
        fits: list[Any] = [backed_up[train].mean() if train.any() else 0.0] * moves.actions
        for action in np.unique(moves.action[train]):
            rows = train & (moves.action == action)
            examples = (moves.logged[rows], backed_up[rows], estimand.options.seed, weight[rows])
            fits[action] = fit_copy(model, *examples) if rows.sum() > 1 else backed_up[rows][0]
        # Steps that no row will ask for are not kept.
        by_step = [partial(_by_action, fits), *by_step[: 0 if layout.timeless else None]]
        if (needed := here & np.roll((weight > 0) & moves.continues, 1)).any():
            latest[needed] = vecdot(by_step[0](moves.wanted[needed]), moves.chances[needed])
        if np.abs(latest).max() > runaway > 0:
            return [partial(_by_action, [runaway] * moves.actions)] * layout.steps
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


class FittedQ(NamedTuple):
    """The target's value by a regressor, and by a weaker one, whose distance hints at the bias."""

    pooled: bool
    value: float
    influence: FloatArray
    weaker_value: float
    impossible_share: float
    # Only the linear regressor gives these. A row that it did not learn from has the residual NaN.
    effective_steps: float | None = None
    reward_residual: FloatArray | None = None


@cached
def fit_whole(estimand: Estimand) -> FittedQ:
    """Return the target's value by a Q-function that learned from every row."""
    data, log, own = estimand.data, estimand.log, OwnModel(estimand.options, "q_model")
    if estimand.target.policy.has_memory:
        raise NotApplicableError("'fqe' needs a target without memory. Use 'wpdis' or 'wdr'.")
    if own.is_fitted:
        raise NotApplicableError(
            "'fqe' shows its error by refitting, so q_model needs a fit method. Use 'wdr', whose "
            "weights correct ready-made predictions."
        )
    moves, clusters = Transitions(estimand, Layout.of(estimand)), data.clusters
    weight = fit_weights(data, estimand.options)

    def values(by_step: list[StepQ], rows: IntArray) -> FloatArray:
        return np.concatenate([moves.values(by_step, some)[:, 1] for some in in_blocks(rows)])

    def value_on(by_step: list[StepQ], episodes: BoolArray | slice = slice(None)) -> float:
        starts = values(by_step, log.first_rows[episodes])
        return float(np.average(starts, weights=data.weights[episodes]))

    fit = None if own.learns else LinearQ(moves, weight, folds_of(data, 1, 0), Basis.of(moves))
    by_step = fit.by_step(0) if fit else _iterate(moves, weight)
    v = values(by_step, np.argsort(log.step, kind="stable"))  # It begins with the first rows.
    sums = (clusters.sums(data.weights * each) for each in (v[: len(log)], 1))
    value, influence = mean_and_influence(*sums)
    found = FittedQ(moves.layout.pooled, value, influence, value, impossible_share(estimand, v))
    if fit is None:
        # Refits on disjoint blocks show the regressor's own variance, and its bias on less data.
        block = clusters.blocks(count := min(_SUBSAMPLES, clusters.term_count))
        members = [block == each for each in np.unique(block)]
        refits = [value_on(_iterate(moves, weight * x[log.episode]), x) for x in members]
        mean, freedom = float(np.mean(refits)), max(len(refits) - 1, 1)
        spread = np.subtract(refits, mean) / np.sqrt(len(refits) * freedom)
        return found._replace(influence=totals(np.unique(block), spread, count), weaker_value=mean)
    row_weight, row_influence, residual = fit.row_terms()
    influence += clusters.sums(np.add.reduceat(row_influence, log.first_rows))
    half = fit.basis._replace(centres=fit.basis.centres[: (len(fit.basis.centres) + 1) // 2])
    return found._replace(
        influence=influence.clip(-1e70, 1e70),
        weaker_value=value_on(LinearQ(moves, weight, fit.folds, half).by_step(0)),
        effective_steps=effective_count(row_weight),
        reward_residual=np.where(fit.weight > 0, residual, np.nan),
    )

"""Fitted Q-evaluation on features, whole or cross-fitted. Backups take the target's expectation."""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray
from opegym_core.cores import on_cores
from opegym_core.errors import NotApplicableError
from opegym_core.progress import progress
from opegym_evaluators.data import Estimand, cached, effective_count
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.iterated_q import iterate
from opegym_evaluators.nuisance.linear_q import FITTING, LinearQ
from opegym_evaluators.nuisance.q_basis import Basis, Sums
from opegym_evaluators.nuisance.stepwise_q import StepwiseQ
from opegym_evaluators.nuisance.transitions import Transitions

_SUBSAMPLES = 8
_MOST_OVERSHOOT = 0.25  # As a share of the possible returns' range.
MOST_IMPOSSIBLE = 0.02  # The share of rows whose values may overshoot by more.


class FittedQ(NamedTuple):
    """The target's value by a regressor, and by a weaker one, whose distance hints at the bias."""

    transitions: Transitions
    value: float
    influence: FloatArray
    weaker_value: float
    impossible_share: float
    # Only the linear regressor gives these.
    effective_steps: float | None = None
    reward_residual: FloatArray | None = None


@cached
def fit_whole(estimand: Estimand) -> FittedQ:
    if estimand.target.policy.has_memory:
        raise NotApplicableError("'fqe' needs a target without memory. Use 'wpdis' or 'wdr'.")
    transitions = Transitions(estimand)
    return _linear(transitions) if estimand.options.q_model is None else _iterated(transitions)


def cross_fitted(estimand: Estimand) -> tuple[FloatArray, FloatArray]:
    """Return Q(o, a) and V(o) for each row, from models that never saw its episode."""
    log, options = estimand.log, estimand.options
    transitions = Transitions(estimand, fit_weights(estimand.data, options))
    splits = estimand.data.clusters.splits(options.folds, options.seed)
    if options.q_model is None:
        by_fold = _linear_by_fold(transitions, [test for _, test in splits])
    else:
        by_fold = []
        for train, test in progress(splits, FITTING):
            rows = test[log.episode]
            by_fold.append(np.array(iterate(transitions, options.q_model, train))[:, rows])
    q, v = np.zeros((2, log.steps))
    for (_, test), values in zip(splits, by_fold, strict=True):
        q[test[log.episode]], v[test[log.episode]] = values
    # Any Q is valid in a doubly robust estimate, but one that diverged only adds noise.
    return (0 * q, 0 * v) if impossible_share(estimand, v) > MOST_IMPOSSIBLE else (q, v)


def _linear_by_fold(transitions: Transitions, folds: list[BoolArray]) -> list[FloatArray]:
    """Return Q and V on each fold's rows, from the sums of the other folds."""
    basis = Basis(transitions, len(folds))
    # Past this many folds, Σφφ′ᵀ is the cheaper way to back up all of them.
    if not transitions.pooled and len(folds) <= basis.width:
        fit = StepwiseQ(basis, np.argmax(folds, axis=0), len(folds))
        return [
            np.array([x[fold[transitions.log.episode]] for x in (fit.q, fit.v)]) for fold in folds
        ]
    parts = on_cores(partial(Sums.of, basis), folds, "Summing the log")
    whole = reduce(Sums.plus, parts)

    def held_out(fold: int) -> FloatArray:
        others = whole.plus(parts[fold], -1) if len(folds) > 1 else whole
        return np.array(
            LinearQ(basis, others).predict(np.flatnonzero(folds[fold][transitions.log.episode]))
        )

    return on_cores(held_out, range(len(folds)), FITTING)


def impossible_share(estimand: Estimand, values: FloatArray) -> float:
    low, high = estimand.returns.possible
    room = _MOST_OVERSHOOT * max(high - low, 1e-9 * abs(high))
    return float(np.mean((values < min(low, 0) - room) | (values > max(high, 0) + room)))


def _linear(transitions: Transitions) -> FittedQ:
    """The weaker regressor has half of the radial features."""
    log, basis, units = transitions.log, Basis(transitions), transitions.data.clusters
    sums = Sums.of(basis, np.ones(len(log), dtype=bool))
    fit = LinearQ(basis, sums)
    values = fit.predict(np.arange(log.steps))[1]
    value, influence = units.mean(values[log.first_rows])
    weight, row_influence, residual = fit.row_terms()
    influence += units.sums(np.add.reduceat(row_influence, log.first_rows))
    weaker = float(LinearQ(basis, sums, coarse=True).predict(log.first_rows)[1].mean())
    effective_steps = effective_count(weight)
    impossible = impossible_share(transitions.estimand, values)
    influence = influence.clip(-1e70, 1e70)
    return FittedQ(transitions, value, influence, weaker, impossible, effective_steps, residual)


def _iterated(transitions: Transitions) -> FittedQ:
    """Refits on disjoint parts of the log show the regressor's own variance, and its bias on less data."""
    log, model, units = (
        transitions.log,
        transitions.estimand.options.q_model,
        transitions.data.clusters,
    )
    values = iterate(transitions, model, np.ones(len(log), dtype=bool))[1]
    count = min(_SUBSAMPLES, units.term_count)
    parts = [units.blocks(count) == block for block in range(count)]
    refits = np.array(
        [iterate(transitions, model, part)[1][log.first_rows[part]].mean() for part in parts]
    )
    influence = (refits - refits.mean()) / np.sqrt(count * max(count - 1, 1))
    value = float(values[log.first_rows].mean())
    impossible = impossible_share(transitions.estimand, values)
    return FittedQ(transitions, value, influence, float(refits.mean()), impossible)

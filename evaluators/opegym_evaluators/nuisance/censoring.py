"""The chance that a row is complete: its reward has arrived, and its episode did not drop out there.

Complete rows weigh the inverse of that chance, and so stand in for the others (Robins, Rotnitzky
and Zhao, 1995).
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio
from opegym_core.data.log import Log
from opegym_core.models.basis import Scale
from opegym_evaluators.data import Batch, cached, running_sum
from opegym_evaluators.data.outcomes import all_outcomes
from opegym_evaluators.nuisance.classification import Cases, fit_classifier
from opegym_evaluators.nuisance.cross_fit import Folds, folds_of, predictions
from opegym_evaluators.nuisance.features import ActionColumns, context, encoding, products
from opegym_evaluators.nuisance.own_models import OwnModel, probabilities
from opegym_evaluators.options import Options

_FEWEST_LOST = 20  # Fewer show no pattern, and all rows get one chance.
_LEAST_CHANCE = 0.01
_CONTROLS, _FEWEST_CONTROLS = 4, 8000
_MOST_PRODUCTS, _MOST_ACTIONS = 100, 12


class Chances(NamedTuple):
    """By row: the chance that its reward arrives, and then that its episode goes on."""

    arriving: FloatArray
    staying: FloatArray


class _Hazard:
    """A model of whether a row is lost: to drop-out if `leaving`, and else to a pending reward."""

    def __init__(self, data: Batch, folds: Folds, own: OwnModel, leaving: bool) -> None:
        self._own, self._leaving, self._classifier = own, leaving, None
        rows, log, self._sampled = self._at_risk(data), data.log, 1.0
        lost, weight = data.incomplete if leaving else _pending(log), data.weights[log.episode]
        self._rate = float(ratio(weight[rows] @ lost[rows], weight[rows].sum()))
        if own.is_fitted or min(lost[rows].sum(), (~lost[rows]).sum()) < _FEWEST_LOST:
            return
        self._encoding, self._sees_next = (
            encoding(data),
            log.final_known[data.censored_episodes].all(),
        )
        self._actions = ActionColumns(log, _MOST_ACTIONS)
        self._action_scale = Scale.of(self._actions(log.action))
        self._outcome_scale = Scale.of(_outcomes(log))
        # Losses are rare, so a few of the other rows for each tell nearly as much as all of them.
        if not own.learns:
            self._sampled = min(
                max(_CONTROLS * lost[rows].sum(), _FEWEST_CONTROLS) / len(rows), 1.0
            )
        rows = rows[
            lost[rows] | (np.random.default_rng(folds.seed).random(len(rows)) < self._sampled)
        ]
        self._classifier = fit_classifier(
            self._cases(data), lost.astype(np.int64), rows, folds, own
        )

    def _at_risk(self, batch: Batch) -> IntArray:
        return np.flatnonzero(may_leave(batch) if self._leaving else _complete_so_far(batch))

    def _cases(self, batch: Batch) -> Cases:
        log, seen = batch.log, context(batch, self._encoding)
        action = self._action_scale(self._actions(log.action))
        more = {"action": action}
        if self._leaving:
            more["outcome"] = self._outcome_scale(_outcomes(log))
        if self._leaving and self._sees_next:  # The log shows where those who left had got to.
            more["next"] = self._encoding.context(replace(log, observation=log.next_observation))
        if self._own.learns:
            named = {f"{name} {i}": x for name, each in more.items() for i, x in enumerate(each.T)}
            inputs: Any = self._encoding.for_model(self._own.value, log).assign(
                step=log.step, **named
            )
        else:
            crossed = seen if seen.shape[1] * action.shape[1] <= _MOST_PRODUCTS else seen[:, :0]
            inputs = np.hstack([seen, products(crossed, action), *more.values()])
        return Cases(batch, inputs, np.zeros_like(log.step), np.ones((log.steps, 2), dtype=bool))

    def predict(self, batch: Batch) -> FloatArray:
        """Return each row's chance of not being lost."""
        log, rows, kept = batch.log, self._at_risk(batch), np.ones(batch.log.steps)
        if self._classifier is not None:
            stays, is_lost = self._classifier.predict(self._cases(batch), rows).T
            kept[rows] = stays / (stays + self._sampled * is_lost)
        elif self._own.is_fitted and batch.has_drop_out:
            given = self._own.by_row(log)[rows]
            kept[rows] = probabilities(self._own.option, given, (len(rows), 2))[:, 0]
        else:
            kept[rows] = 1 - self._rate
        return np.maximum(kept, _LEAST_CHANCE)


_hazard = cached(_Hazard)


class Censoring(NamedTuple):
    """The models of pending rewards and of drop-out."""

    pending: _Hazard
    leaving: _Hazard

    def chances(self, batch: Batch) -> Chances:
        """Return each row's out-of-fold chances."""
        return Chances(predictions(batch, self.pending), predictions(batch, self.leaving))

    def weights(self, batch: Batch) -> FloatArray:
        """Return 1 / chance on complete rows, and 0 on the others."""
        arriving, staying = self.chances(batch)
        return np.asarray(~batch.incomplete / (arriving * staying))


def fit_censoring(data: Batch, options: Options) -> Censoring:
    """Return the models, which are fitted once for each batch."""
    folds = folds_of(data, options.folds, options.seed)
    default, own = (OwnModel(each, "dropout_model") for each in (Options(), options))
    return Censoring(_hazard(data, folds, default, False), _hazard(data, folds, own, True))


def censoring_chances(data: Batch, options: Options) -> Chances:
    """Return the chances on the rows that they are fitted on."""
    return fit_censoring(data, options).chances(data)


def censoring_weights(data: Batch, options: Options) -> FloatArray:
    """Return the weights on the rows that they are fitted on."""
    return fit_censoring(data, options).weights(data)


def fit_weights(data: Batch, options: Options) -> FloatArray:
    """Return how much each row should count in a model of what follows an action."""
    weights = data.weights[data.log.episode]
    return weights * censoring_weights(data, options) if data.is_censored else weights


def may_leave(data: Batch) -> BoolArray:
    """Return the rows after which an episode could have dropped out, with all its rewards known."""
    rows = _complete_so_far(data) & ~_pending(data.log)
    rows[data.log.last_rows[~data.censored_episodes]] = False
    return rows


def _complete_so_far(data: Batch) -> BoolArray:
    """Return the rows with no incomplete one before them. Their chances multiply along an episode."""
    log = data.log
    before: IntArray = np.cumsum(data.incomplete) - data.incomplete
    return np.asarray(before == before[log.first_rows][log.episode])


def _pending(log: Log) -> BoolArray:
    return np.zeros(log.steps, dtype=bool) if log.pending is None else log.pending


def _outcomes(log: Log) -> FloatArray:
    """Return each row's outcomes, those of the step before, and their means so far."""
    now = np.column_stack(all_outcomes(log))
    means = [running_sum(log, outcome) / (log.step + 1) for outcome in now.T]
    return np.column_stack([now, np.roll(now, 1, axis=0) * (log.step > 0)[:, None], *means])

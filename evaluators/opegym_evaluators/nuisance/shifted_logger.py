"""How likely each logged action is once a `Shift` has changed the logger's.

The actions are cut into cells, and the fitted logger's mass on each cell is moved as the shift moves
that cell. Over the logger's own mass, that is the ratio in the one formula.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import ndtr

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, ratio, totals
from opegym_core.data import spaces
from opegym_core.data.log import Log
from opegym_core.errors import NotApplicableError
from opegym_evaluators.data import Batch, Estimand, cached
from opegym_evaluators.data.estimand import Partwise
from opegym_evaluators.data.shifted import Narrowing, Shifted, ShiftedLabels
from opegym_evaluators.nuisance.classification import Cases, fit_classifier
from opegym_evaluators.nuisance.cross_fit import folds_of
from opegym_evaluators.nuisance.densities import location_scale
from opegym_evaluators.nuisance.features import context, encoding
from opegym_evaluators.nuisance.fitted_logger import LEAST_PROPENSITY, Fitted, fit_logger
from opegym_evaluators.nuisance.own_models import OwnModel
from opegym_evaluators.nuisance.propensities import Propensities, fit_propensities
from opegym_evaluators.options import Options

_QUANTILES = ndtr(np.linspace(-3, 3, 49))  # Evenly spaced doses, if those are normal.
_MOST_LEVELS, _RAKINGS = 12, 3
_LEAST_SPIKE, _SPIKE_OVER_NEIGHBOURS = 0.01, 5


@cached
def with_fitted_logger(estimand: Estimand) -> Estimand:
    """Return a shift's estimand, with a target that knows its chance of each logged action."""
    data, options, log, policy = estimand.data, estimand.options, estimand.log, estimand.policy
    assert isinstance(policy, Partwise)
    changed = np.flatnonzero(estimand.sum(_changes)).tolist() or [0]
    is_dose, narrowing = data.info.action_space.counts is None, None
    if is_dose and len(changed) > 1:
        raise NotApplicableError("A Shift may change only one of several doses.")
    # What the log or the user says of the whole action, such as its propensity, must not be lost.
    of_the_whole = options.has_models or log.propensity is not None or log.action_mask is not None
    if len(changed) < data.info.action_space.width and (is_dose or not of_the_whole):
        narrowing = Narrowing(data.info, np.array(changed))
        data = data.whole.transformed(narrowing).subsample
    if is_dose:
        propensities = fit_propensities(Estimand(data, _read_as(policy, narrowing), options))
        taken_on: Callable[..., FloatArray] = _DoseCells(data, options, propensities).taken_on
    else:
        taken_on = partial(_of_logged_labels, fit_logger(data, options))
    return Estimand(data, _read_as(policy, narrowing, taken_on), options)


def _changes(estimand: Estimand) -> IntArray:
    assert isinstance(estimand.target.policy, Shifted)
    return estimand.target.policy.changes.astype(np.int64)


def _read_as(
    policy: Partwise, narrowing: Narrowing | None, taken_on: Callable[..., FloatArray] | None = None
) -> Partwise:
    return Partwise(partial(_read, policy, narrowing, taken_on))


def _read(
    policy: Partwise,
    narrowing: Narrowing | None,
    taken_on: Callable[..., FloatArray] | None,
    log: Log,
) -> Shifted:
    plain = policy.read(narrowing.undone(log) if narrowing else log)
    assert isinstance(plain, Shifted)
    kind = Shifted if log.info.action_space.counts is None else ShiftedLabels
    return kind(plain.shift, plain.log, narrowing.columns if narrowing else None, taken_on)


@cached
def shifted_chances(batch: Batch, policy: Shifted, logger: Fitted) -> FloatArray:
    """Return the shifted logger's probability of every discrete action, by (row, action)."""
    space, before = batch.info.action_space, logger.all_actions(batch)
    after, rows = np.zeros_like(before), np.arange(batch.steps)
    for index, action in enumerate(spaces.from_index(space, np.arange(before.shape[1]))):
        new = policy.moved(action).reshape(batch.log.action.shape)
        after[rows, spaces.to_index(space, new)] += before[:, index]
    return after


def _of_logged_labels(logger: Fitted, batch: Batch, policy: Shifted) -> FloatArray:
    action = spaces.to_index(batch.info.action_space, batch.log.action)
    return shifted_chances(batch, policy, logger)[np.arange(batch.steps), action]


class _DoseCells:
    """A cell for each spike, which is a dose such as 0 that many rows share, and bins for the rest."""

    def __init__(self, data: Batch, options: Options, propensities: Propensities) -> None:
        dose, self._propensities = data.log.action[:, 0], propensities
        self._spikes, self._encoding = _spikes(dose), encoding(data)
        rest = np.unique(dose[~np.isin(dose, self._spikes)])
        self._lowest = self._highest = self._edges = rest
        if len(rest):
            self._density = location_scale(data, options.folds, options.seed, tuple(self._spikes))
            cuts = np.quantile(dose[np.isin(dose, rest)], _QUANTILES, method="lower")
            firsts = np.unique(np.append(0, np.searchsorted(rest, cuts)))
            self._lowest, self._highest = rest[firsts], rest[np.append(firsts[1:], len(rest)) - 1]
            beyond = (
                np.r_[2 * rest[0] - rest[1], self._highest],
                np.r_[self._lowest, 2 * rest[-1] - rest[-2]],
            )
            self._edges = (beyond[0] + beyond[1]) / 2
        if len(self._spikes):
            kind, own = (
                np.minimum(self.cell_of(dose), len(self._spikes)),
                OwnModel(Options(), "propensity_model"),
            )
            folds = folds_of(data, options.folds, options.seed)
            self._kinds = fit_classifier(self._cases(data), kind, np.arange(data.steps), folds, own)
        # One shape seldom fits at an edge, so each cell's chances are scaled to its share of the rows.
        weight, self._scale = data.weights[data.log.episode], np.ones(1)
        cell = self.cell_of(dose)
        self._counts = counts = totals(cell, weight, len(self._spikes) + len(self._lowest))
        self._usual = ratio(totals(cell, weight**2, len(counts)), counts)
        for _ in range(_RAKINGS):
            self._scale = self._scale * counts / (weight @ self._chances(data))

    def _cases(self, batch: Batch) -> Cases:
        allowed = np.ones((batch.steps, len(self._spikes) + bool(len(self._edges))), dtype=bool)
        return Cases(
            batch, context(batch, self._encoding), np.zeros(batch.steps, np.int64), allowed
        )

    def cell_of(self, dose: FloatArray) -> IntArray:
        """Return each dose's cell: the spikes come first. Other batches may pass the outer edges."""
        cell = len(self._spikes) + np.searchsorted(self._edges[1:-1], dose)
        for number, spike in enumerate(self._spikes):
            cell[np.isclose(dose, spike)] = number
        return cell

    def _chances(self, batch: Batch) -> FloatArray:
        """Return the logger's probability of every cell, by (row, cell)."""
        cells = len(self._spikes) + len(self._lowest)
        limits.check_table("A shift's doses", batch.steps * cells, "Use scan_log.")
        of_kinds = np.ones((batch.steps, 1))
        if len(self._spikes):
            of_kinds = self._kinds.predict(self._cases(batch), np.arange(batch.steps))
            of_kinds = np.maximum(of_kinds, LEAST_PROPENSITY)
        if len(self._edges):
            of_bins = self._density.between(batch, self._edges)
            of_kinds = np.hstack([of_kinds[:, :-1], of_kinds[:, -1:] * of_bins])
        chances = of_kinds * self._scale
        return np.asarray(chances / chances.sum(axis=1, keepdims=True))

    def taken_on(self, batch: Batch, policy: Shifted) -> FloatArray:
        """Return the shifted logger's density of each logged dose."""
        chances, cell = self._chances(batch), self.cell_of(batch.log.action[:, 0])
        # A row's own sampling weight may follow its reward, and must not set its cell's share.
        excess = batch.weights[batch.log.episode] - self._usual[cell]
        chances[np.arange(batch.steps), cell] *= (1 - excess / self._counts[cell]).clip(0.1)
        # A spike is a cell of no width.
        left, right = (
            np.append(self._spikes, x)[cell] for x in (self._edges[:-1], self._edges[1:])
        )
        ends = (np.append(self._spikes, x) for x in (self._lowest, self._highest))
        arriving = np.zeros(batch.steps)
        for chance, lowest, highest in zip(chances.T, *ends, strict=True):
            one, other = policy.moved(lowest)[:, 0], policy.moved(highest)[:, 0]
            low, high = np.minimum(one, other), np.maximum(one, other)
            overlap = np.maximum(np.minimum(high, right) - np.maximum(low, left), 0)
            as_a_point = (self.cell_of(low) == cell) & (np.isclose(low, low.clip(left, right)))
            arriving += chance * np.where(high > low, ratio(overlap, high - low), as_a_point)
        own = chances[np.arange(batch.steps), cell]
        return np.asarray(arriving / own * self._propensities.on_rows(batch))


def _spikes(dose: Array) -> FloatArray:
    """Return the doses that are far commoner than their neighbours, or all of them if they are few."""
    values, counts = np.unique(dose, return_counts=True)
    neighbours = np.maximum(np.append(counts[1:], 1), np.append(1, counts[:-1]))
    is_spike = counts >= np.maximum(_SPIKE_OVER_NEIGHBOURS * neighbours, _LEAST_SPIKE * len(dose))
    are_few = np.count_nonzero(~is_spike) <= _MOST_LEVELS
    return np.asarray(values[is_spike | are_few], dtype=np.float64)

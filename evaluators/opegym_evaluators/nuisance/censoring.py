"""The chance that a row is complete: its reward has arrived, and its episode did not drop out there.

Complete rows weigh the inverse of that chance, and so stand in for the others (Robins, Rotnitzky
and Zhao, 1995).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_evaluators.data import Batch, cached
from opegym_evaluators.data.outcomes import all_outcomes
from opegym_evaluators.nuisance.classification import Classification
from opegym_evaluators.nuisance.features import action_columns, context, standardised
from opegym_evaluators.options import Options

_FEWEST_LOST = 20  # Fewer show no pattern, and all rows get one chance.
_LEAST_CHANCE = 0.01
_MOST_PRODUCTS = 100


class Chances(NamedTuple):
    """By row: the chance that its reward arrives, and then that its episode goes on."""

    arriving: FloatArray
    staying: FloatArray


def censoring_chances(data: Batch, options: Options) -> Chances:
    return _fit_chances(data, options.folds, options.seed)


def censoring_weights(data: Batch, options: Options) -> FloatArray:
    """Return 1 / chance on complete rows, and 0 on the others."""
    arriving, staying = censoring_chances(data, options)
    return np.asarray(~data.incomplete / (arriving * staying))


def fit_weights(data: Batch, options: Options) -> FloatArray:
    """Return how much each row should count in a model of what follows an action."""
    weights = data.weights[data.log.episode]
    return weights * censoring_weights(data, options) if data.is_censored else weights


def may_leave(data: Batch) -> BoolArray:
    """Return the rows after which an episode could have dropped out, with all its rewards known."""
    log = data.log
    rows = _complete_so_far(data) & (True if log.pending is None else ~log.pending)
    rows[log.last_rows[~data.censored_episodes]] = False
    return rows


def _complete_so_far(data: Batch) -> BoolArray:
    """Return the rows with no incomplete one before them. Their chances multiply along an episode."""
    log = data.log
    before: IntArray = np.cumsum(data.incomplete) - data.incomplete
    return np.asarray(before == before[log.first_rows][log.episode])


@cached
def _fit_chances(data: Batch, folds: int, seed: int) -> Chances:
    log = data.log
    arriving, staying = np.ones((2, log.steps))
    seen, action = context(data), standardised(action_columns(data))
    inputs = [seen, action]
    if seen.shape[1] * action.shape[1] <= _MOST_PRODUCTS:
        inputs.append((seen[:, :, None] * action[:, None]).reshape(log.steps, -1))
    if log.pending is not None:
        at_risk = _complete_so_far(data)
        arriving[at_risk] = _chance_of(~log.pending, at_risk, inputs, data, folds, seed)
    if data.censored_episodes.any():
        now = np.column_stack(all_outcomes(log))
        before = np.roll(now, 1, axis=0) * (log.step > 0)[:, None]
        inputs.append(standardised(np.hstack([now, before])))
        if log.final_known[data.censored_episodes].all():  # The log shows where they had got to.
            inputs.append(context(Batch(replace(log, observation=log.next_observation))))
        at_risk = may_leave(data)
        staying[at_risk] = _chance_of(~data.incomplete, at_risk, inputs, data, folds, seed)
    return Chances(np.maximum(arriving, _LEAST_CHANCE), np.maximum(staying, _LEAST_CHANCE))


def _chance_of(
    event: BoolArray,
    rows: BoolArray,
    inputs: list[FloatArray],
    data: Batch,
    folds: int,
    seed: int,
) -> FloatArray:
    """Return the event's held-out chance on each of the chosen rows."""
    event, episode = event[rows], data.log.episode[rows]
    weight = data.weights[episode]
    if min(event.sum(), (~event).sum()) < _FEWEST_LOST:
        return np.full(len(event), (weight * event).sum() / max(weight.sum(), 1e-300))
    splits = [(train[episode], test[episode]) for train, test in data.clusters.splits(folds, seed)]
    classification = Classification(
        np.hstack(inputs)[rows],
        event.astype(np.int64),
        classes=2,
        splits=[(train, test) for train, test in splits if test.any()],
        seed=seed,
        weight=weight if data.is_weighted else None,
    )
    return classification.by_best_default()[:, 1]

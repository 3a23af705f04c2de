"""The chance that a row is complete: its reward has arrived, and its episode did not drop out there.

Complete rows weigh the inverse of that chance, and so stand in for the others (Robins, Rotnitzky
and Zhao, 1995).
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_evaluators.fits.classification import Classification
from opegym_evaluators.fits.features import action_columns, context, standardised
from opegym_evaluators.options import Options
from opegym_evaluators.sample import Sample, cached
from opegym_evaluators.sample.outcomes import all_outcomes

_FEWEST_LOST = 20  # Fewer show no pattern, and all rows get one chance.
_LEAST_CHANCE = 0.01
_MOST_PRODUCTS = 100


class Chances(NamedTuple):
    """By row: the chance that its reward arrives, and then that its episode goes on."""

    arriving: FloatArray
    staying: FloatArray


def censoring_chances(sample: Sample, options: Options) -> Chances:
    return _fit_chances(sample, options.folds, options.seed)


def censoring_weights(sample: Sample, options: Options) -> FloatArray:
    """Return 1 / chance on complete rows, and 0 on the others."""
    arriving, staying = censoring_chances(sample, options)
    return np.asarray(~sample.incomplete / (arriving * staying))


def fit_weights(sample: Sample, options: Options) -> FloatArray:
    """Return how much each row should count in a model of what follows an action."""
    weights = sample.weights[sample.log.episode]
    return weights * censoring_weights(sample, options) if sample.is_censored else weights


def may_leave(sample: Sample) -> BoolArray:
    """Return the rows after which an episode could have dropped out, with all its rewards known."""
    log = sample.log
    rows = _complete_so_far(sample) & (True if log.pending is None else ~log.pending)
    rows[log.last_rows[~sample.replaced_episodes]] = False
    return rows


def _complete_so_far(sample: Sample) -> BoolArray:
    """Return the rows with no incomplete one before them. Their chances multiply along an episode."""
    log = sample.log
    before: IntArray = np.cumsum(sample.incomplete) - sample.incomplete
    return np.asarray(before == before[log.first_rows][log.episode])


@cached
def _fit_chances(sample: Sample, folds: int, seed: int) -> Chances:
    log = sample.log
    arriving, staying = np.ones((2, log.steps))
    seen, action = context(sample), standardised(action_columns(sample))
    inputs = [seen, action]
    if seen.shape[1] * action.shape[1] <= _MOST_PRODUCTS:
        inputs.append((seen[:, :, None] * action[:, None]).reshape(log.steps, -1))
    if log.pending is not None:
        at_risk = _complete_so_far(sample)
        arriving[at_risk] = _chance_of(~log.pending, at_risk, inputs, sample, folds, seed)
    if sample.replaced_episodes.any():
        now = np.column_stack(all_outcomes(log))
        before = np.roll(now, 1, axis=0) * (log.step > 0)[:, None]
        inputs.append(standardised(np.hstack([now, before])))
        if log.final_known[sample.replaced_episodes].all():  # The log shows where they had got to.
            inputs.append(context(Sample(replace(log, observation=log.next_observation))))
        at_risk = may_leave(sample)
        staying[at_risk] = _chance_of(~sample.incomplete, at_risk, inputs, sample, folds, seed)
    return Chances(np.maximum(arriving, _LEAST_CHANCE), np.maximum(staying, _LEAST_CHANCE))


def _chance_of(
    event: BoolArray,
    rows: BoolArray,
    inputs: list[FloatArray],
    sample: Sample,
    folds: int,
    seed: int,
) -> FloatArray:
    """Return the event's held-out chance on each of the chosen rows."""
    event, episode = event[rows], sample.log.episode[rows]
    weight = sample.weights[episode]
    if min(event.sum(), (~event).sum()) < _FEWEST_LOST:
        return np.full(len(event), (weight * event).sum() / max(weight.sum(), 1e-300))
    splits = [(train[episode], test[episode]) for train, test in sample.units.splits(folds, seed)]
    classification = Classification(
        np.hstack(inputs)[rows],
        event.astype(np.int64),
        classes=2,
        splits=[(train, test) for train, test in splits if test.any()],
        seed=seed,
        weight=weight if sample.is_weighted else None,
    )
    return classification.by_best_default()[:, 1]

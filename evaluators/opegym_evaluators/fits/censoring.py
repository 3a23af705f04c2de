"""The chance that a row is complete: its reward has arrived, and its episode did not drop out there.

Complete rows weigh the inverse of that chance, and so stand in for the others (Robins, Rotnitzky
and Zhao, 1995).
"""

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray
from opegym_evaluators.fits.features import action_columns, context, standardised
from opegym_evaluators.fits.forecasts import Classification
from opegym_evaluators.options import Options
from opegym_evaluators.sample import Sample, cached

_FEWEST_LOST = 20  # Fewer show no pattern, and all rows get one chance.
_LEAST_CHANCE = 0.01
_MOST_PRODUCTS = 100


def censoring_weights(sample: Sample, options: Options) -> FloatArray:
    """Return 1 / chance on complete rows, and 0 on the others."""
    return _inverse_chances(sample, options.folds, options.seed)


def fit_weights(sample: Sample, options: Options) -> FloatArray:
    """Return how much each row should count in a model of what follows an action."""
    weights = sample.weights[sample.log.episode]
    return weights * censoring_weights(sample, options) if sample.is_censored else weights


def may_leave(sample: Sample) -> BoolArray:
    """Return the rows after which an episode could have dropped out, with their reward known."""
    log = sample.log
    rows = np.ones(log.steps, dtype=bool) if log.pending is None else ~log.pending
    rows[log.last_rows[~sample.replaced_episodes]] = False
    return rows


@cached
def _inverse_chances(sample: Sample, folds: int, seed: int) -> FloatArray:
    log, chance = sample.log, np.ones(sample.log.steps)
    seen, action = context(sample), standardised(action_columns(sample))
    inputs = [seen, action]
    if seen.shape[1] * action.shape[1] <= _MOST_PRODUCTS:
        inputs.append((seen[:, :, None] * action[:, None]).reshape(log.steps, -1))
    if log.pending is not None:
        every = np.ones(log.steps, dtype=bool)
        chance *= _chance_of(~log.pending, every, inputs, sample, folds, seed)
    if sample.replaced_episodes.any():
        before = np.roll(log.reward, 1) * (log.step > 0)
        inputs.append(standardised(np.column_stack([log.reward, before])))
        at_risk = may_leave(sample)
        chance[at_risk] *= _chance_of(~sample.incomplete, at_risk, inputs, sample, folds, seed)
    return np.asarray(~sample.incomplete / np.maximum(chance, _LEAST_CHANCE))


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

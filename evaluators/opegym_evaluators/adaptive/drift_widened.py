"""`adaptive`: the model's Wald interval, widened for cells that the logger abandoned.

This is a heuristic and never a guarantee. A learner stops visiting a cell that looked unlucky,
which biases its mean by about a standard error. Such biases add up, whereas noise cancels.
"""

import math

import numpy as np

from opegym_core.arrays import FloatArray, totals
from opegym_evaluators.classical.counted import CountedModel, Rollout
from opegym_evaluators.classical.model import first_order_errors, model_answer, roll_out
from opegym_evaluators.evidence import Evidence
from opegym_evaluators.merging import Tally
from opegym_evaluators.question import Answer, Question

_DRIFT_GAIN, _MOST_PERIODS = 5, 2000
_REACH_OF_LUCK, _FADE = 3.0, 4.0  # In standard errors; past the reach, a shortfall fades out.


def drifts(visits: Tally, cells: int, periods: int) -> FloatArray:
    """Return how far each cell's share of its visits ever runs from the share of periods gone."""
    (cell, period), counts = visits.keys, visits.counts
    whole = totals(cell, counts, cells)
    so_far = np.cumsum(counts) - (np.cumsum(whole) - whole)[cell]
    gaps = np.maximum(
        so_far / whole[cell] - (period + 1) / periods,
        period / periods - (so_far - counts) / whole[cell],
    )
    drift = np.zeros(cells)
    np.maximum.at(drift, cell, gaps)
    return drift


def _visits_by_period(part: Evidence, model: CountedModel, periods: int) -> Tally:
    return Tally.of((model.cells_of(part), part.episode * periods // part.episodes))


def estimate_adaptive(question: Question) -> Answer:
    rollout, evidence = roll_out(question), question.evidence
    model, errors = rollout.model, first_order_errors(question, rollout)
    answer = model_answer(question, rollout, errors)
    answer.assumptions.append(
        "A learner biases each cell by about a standard error. This is no guarantee; 'certified' is."
    )
    if answer.interval is not None:
        return answer
    cell_variance = errors.cell_variance + errors.unseen_variance
    periods = min(evidence.episodes, _MOST_PERIODS)
    drift = drifts(evidence.total(_visits_by_period, model, periods), model.size, periods)
    exposure = np.minimum(1, _DRIFT_GAIN * drift) if evidence.info.ordered else np.ones(model.size)
    if question.options.learned:
        # The best of several actions is flattered more than the better of two.
        exposure = np.full(model.size, math.sqrt(math.log2(max(model.shape[2], 2))))
    errors_by_cell = np.sqrt(cell_variance)
    allowance = float(exposure @ errors_by_cell)
    # A timid learner drops a cell on worse luck than one standard error. So the interval also
    # reaches the value that holds if every shortfall within the reach of luck was luck.
    shortfall = _shortfalls(rollout)
    excess = np.maximum(np.abs(shortfall) - _REACH_OF_LUCK * errors_by_cell, 0)
    luck = np.minimum(exposure, 1) * np.maximum(np.abs(shortfall) - _FADE * excess, 0)
    # The Wald term already covers some of these cells' luck.
    below, above = (
        max(
            allowance, float(luck[side].sum() - np.sqrt(cell_variance[side & (luck > 0)].sum()) / 2)
        )
        for side in (shortfall < 0, shortfall > 0)
    )
    answer.slack = (answer.slack[0] + below, answer.slack[1] + above)
    answer.diagnostics["drift_allowance"] = max(below, above)
    return answer


def _shortfalls(rollout: Rollout) -> FloatArray:
    """Return what each cell costs the target, against the logger's favourite action in its state."""
    shortfall = np.zeros(rollout.model.size)
    for (stage, cells, _), q in zip(rollout.layer_cells(), rollout.q_values, strict=False):
        favourite = np.take_along_axis(q, stage.layer.visits.argmax(axis=1)[None, :, None], axis=2)
        shortfall[cells] += (stage.mass * (favourite - q)).sum(axis=0).ravel()
    return shortfall

"""Giving back the slopes that the outcome model shrank.

That model is chosen for how well it predicts the reward, to which a weak effect adds little. So it
may flatten an action's advantage along a column, even where the scores clearly show the slope.
"""

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, ratio
from opegym_core.policies.learned.questions import Features

_CHANCE_OF_A_FALSE_SLOPE = 0.1  # Over all columns and actions.
_MOST_SLOPES = 8


def missed_trends(
    features: Features, forecast: FloatArray, correction: FloatArray, weight: FloatArray
) -> FloatArray:
    """Return by (row, action) the correction's linear fit, on the columns whose slope is clear."""
    trends, actions = np.zeros_like(forecast), forecast.shape[1]
    columns = [c for c in range(len(features.schema.columns)) if features.holds_numbers(c)]
    if not columns or actions == 1:
        return trends
    inputs = np.column_stack([_normal_scores(features.numbers(column)) for column in columns])
    inputs -= np.average(inputs, axis=0, weights=weight)

    scores = forecast + correction
    advantage = scores - scores.mean(axis=1, keepdims=True)
    terms = weight[:, None] * (advantage - np.average(advantage, axis=0, weights=weight))
    evidence = ratio(np.abs(terms.T @ inputs), np.sqrt((terms**2).T @ inputs**2))
    needed = -ndtri(_CHANCE_OF_A_FALSE_SLOPE / (2 * len(columns) * (actions - 1)))

    root = np.sqrt(weight)
    for action, by_column in enumerate(evidence):
        strongest = np.argsort(-by_column)[:_MOST_SLOPES]
        if len(clear := strongest[by_column[strongest] > needed]):
            design = np.column_stack([np.ones(len(inputs)), inputs[:, clear]])
            fit = np.linalg.lstsq(design * root[:, None], correction[:, action] * root, rcond=None)
            trends[:, action] = design @ fit[0]
    return trends


def _normal_scores(numbers: FloatArray) -> FloatArray:
    """Ranks keep an outlier from setting the slope. A missing number goes in the middle."""
    known = np.sort(numbers[~np.isnan(numbers)])
    below, up_to = np.searchsorted(known, numbers), np.searchsorted(known, numbers, side="right")
    return np.where(np.isnan(numbers), 0, ndtri((below + up_to + 1) / (2 * len(known) + 2)))

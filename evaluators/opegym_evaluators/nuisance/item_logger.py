"""The logger's probabilities of many items, by a conditional logit in their features.

Its few coefficients are shrunken and fitted on all rows, as frequencies are counted on all rows.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from opegym_core.arrays import BoolArray, FloatArray, IntArray, totals
from opegym_core.data import spaces
from opegym_evaluators.data import Batch, effective_count
from opegym_evaluators.nuisance.regression.items import item_features, prior_variance

_MOST_ENTRIES = 6_000_000


class ItemLogger(NamedTuple):
    """An item's log odds are its `popularity`, plus the inputs times its column of `slopes`."""

    slopes: FloatArray
    popularity: FloatArray

    def log_chances(self, inputs: FloatArray, allowed: BoolArray) -> Any:
        odds = inputs.astype(np.float32) @ self.slopes.astype(np.float32)
        odds += self.popularity
        odds[~allowed] = -80
        return log_softmax(odds, axis=1)


def fit_item_logger(data: Batch, inputs: FloatArray, allowed: BoolArray) -> ItemLogger:
    """Return the logit of the logged items on the products of the `inputs` and their features."""
    from scipy.optimize import minimize

    described, item = item_features(data), spaces.to_index(data.info.action_space, data.log.action)
    weight = data.weights * effective_count(data.weights) / data.weights.sum()
    counts = totals(item, weight, len(described))
    some = slice(None, None, 1 + allowed.size // _MOST_ENTRIES)
    allowed, item, weight = allowed[some], item[some], weight[some]
    inputs = np.column_stack([np.ones(len(item)), inputs[some]])
    shape, rows = (inputs.shape[1], described.shape[1]), weight.sum()
    moments = (weight * inputs.T @ described[item]).ravel() / rows
    prior = float(prior_variance(moments, np.full(len(moments), rows)))

    def expected(logger: ItemLogger) -> tuple[FloatArray, FloatArray]:
        logs = logger.log_chances(inputs, allowed)
        return logs[np.arange(len(item)), item], np.exp(logs, out=logs)

    def loss(flat: FloatArray) -> tuple[float, FloatArray]:
        logs, chances = expected(ItemLogger(flat.reshape(shape) @ described.T, popularity))
        slope = (weight * inputs.T @ (chances @ described - described[item])).ravel()
        return (flat @ flat / prior / 2 - weight @ logs) / rows, (slope + flat / prior) / rows

    flat, popularity = np.zeros(np.prod(shape)), np.zeros(len(described))
    if prior:
        options = {"gtol": 0.2 / np.sqrt(rows), "maxiter": 20}
        flat = minimize(loss, flat, method="L-BFGS-B", jac=True, options=options).x
    logger = ItemLogger(flat.reshape(shape) @ described.T, popularity)
    popularity = _popularity(counts, weight @ expected(logger)[1])
    return ItemLogger(logger.slopes[1:], logger.slopes[0] + popularity)


def _popularity(counts: FloatArray, due: FloatArray | IntArray) -> FloatArray:
    """Return the logarithm of each item's count over what is due, shrunken as far as luck explains it."""
    due = due * counts.sum() / due.sum() + 1e-9
    spread = float(prior_variance(counts / due - 1, due))
    return np.asarray(np.log((1 + spread * counts) / (1 + spread * due)))

"""The policy for many items that have features: take the one that the outcome model rates best."""

import numpy as np

from opegym_core.arrays import totals
from opegym_core.models.items import ItemPolicy
from opegym_core.policies.learned.model import best_allowed
from opegym_core.policies.learned.schema import Schema
from opegym_evaluators.data import Batch
from opegym_evaluators.nuisance.regression.items import fit_items
from opegym_evaluators.options import Options

_MOST_ENTRIES = 2_000_000  # For the table that sums the policy up.


def item_policy(data: Batch, options: Options, without: int | None = None) -> ItemPolicy:
    """Return the policy of the folds' average model, or of the one that never saw a fold."""
    design, fits = fit_items(data, options.folds, options.seed)
    models = fits.models if without is None else [fits.models[without]]
    table = np.mean([model.shared + model.own for model in models], axis=0).T
    sign, mask, items = -1.0 if options.minimize else 1.0, data.log.action_mask, table.shape[1]
    rows = np.arange(0, data.steps, 1 + data.steps * items // _MOST_ENTRIES)
    predicted = design.inputs(data, rows, data.log.action[rows]).numbers @ table
    best = best_allowed(sign * predicted, None if mask is None else mask[rows])
    weight = data.weights[rows] / data.weights[rows].sum()
    parts = design.terms, design.basis, table, sign, weight @ predicted, totals(best, weight, items)
    return ItemPolicy(Schema.of(data.info), *parts, obeys_masks=mask is not None)

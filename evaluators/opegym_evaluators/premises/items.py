"""Does an item act only through its features?"""

import math

import numpy as np
from scipy.special import ndtri

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_evaluators.data import HINT, STRICT, Batch, Estimand, cached, combine, examples
from opegym_evaluators.data.count_table import indicator
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.regression.items import Rater, fit_items
from opegym_evaluators.options import Options
from opegym_evaluators.results import BiasBound, Finding, Score, tested, untested
from opegym_evaluators.results.score import standard_error

_CODE = "items-differ"
_THROUGH_FEATURES = (
    "An item acts only through its features, and smoothly, so that items like the target's can "
    "stand in for it."
)
_MOST_ROWS, _FEWEST_PAIRS = 100_000, 200


def check_own_effects(estimand: Estimand, score: Score) -> Finding:
    """Return the check that an item's rows share no residual. The interval allows for a small one."""
    options = estimand.options
    if not (found := _own_variances(estimand.data, options.folds, options.seed)):
        reason = "Too few items were shown more than once. Collect more rows."
        return untested(_CODE, reason, assumes=(_THROUGH_FEATURES,))
    size = math.sqrt(sum(x for x, error in found if x > -ndtri(HINT / 2) * error))
    is_clear = any(x > -ndtri(STRICT / 2) * error for x, error in found)
    return tested(
        _CODE,
        size,
        fails=is_clear and size > (standard_error(score) or 0),
        message=f"Items have effects of their own, of about ±{size:.2g}, which their features do "
        "not explain. Add features that do, or log more rows with the target's own items.",
        assumes=(_THROUGH_FEATURES,),
        bias_bound=BiasBound(size, size),
    )


@cached
def _own_variances(data: Batch, folds: int, seed: int) -> list[tuple[float, float]]:
    """Return the variance of the items' own means, and that of their own slopes, each with its error.

    Each is the mean product of the residuals of two clusters that saw the same item.
    """
    design, fits = fit_items(data, folds, seed)
    weight = fit_weights(data, Options(folds=folds, seed=seed))
    rows = np.flatnonzero(weight)
    rows = rows[:: 1 + len(rows) // _MOST_ROWS]
    numbers, item, seen = design.inputs(data, rows, data.log.action[rows])

    def through_features(model: Rater, some: IntArray) -> FloatArray:
        return np.asarray(np.vecdot(numbers[some], model.shared[item[some]]))

    residual = data.log.reward[rows] - fits.predict(data, rows, through_features)
    cell = combine(item, data.clusters.of_episodes[rows])
    by_cell, by_item = (
        indicator(cell, cell.max() + 1),
        indicator(item[examples(cell)], item.max() + 1),
    )

    def over_pairs(values: FloatArray) -> FloatArray:
        return np.asarray(((by_item @ values) ** 2 - by_item @ values**2).sum(axis=0))

    if over_pairs(np.ones(cell.max() + 1)) < 2 * _FEWEST_PAIRS:
        return []
    sums = by_cell @ (
        (weight[rows] * residual)[:, None] * np.column_stack([np.ones(len(rows)), seen])
    )
    pairs = over_pairs(by_cell @ weight[rows])
    products, variances = ratio(over_pairs(sums), pairs), 2 * ratio(over_pairs(sums**2), pairs**2)
    parts = slice(1), slice(1, None)
    return [(float(products[x].sum()), math.sqrt(max(variances[x].sum(), 0))) for x in parts]

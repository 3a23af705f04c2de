"""The linear Q-function on one layout of the steps, and what its held-out errors show."""

import weakref
from functools import cached_property

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio
from opegym_evaluators.data import Estimand, combine, common, mid_ranks
from opegym_evaluators.data.correlation import Correlation, Residuals, clearest
from opegym_evaluators.nuisance.cross_fit import folds_of
from opegym_evaluators.nuisance.features import standardised
from opegym_evaluators.nuisance.linear.directions import fine_basis, rough_basis
from opegym_evaluators.nuisance.linear.q import Features, LinearQ
from opegym_evaluators.nuisance.transitions import Layout, Transitions

_BANDS, _COMMON_ACTIONS, _LEADING_AXES = 10, 4, 3
_SMALL_LOG, _MOST_FOLDS, _FEW_SLOPES = 10_000, 40, 100
_ROWS_COMPARED, _STRETCH = 10_000, 150
#: Most noisy problems stay under 0.1. Most control tasks are over 0.3, and miss by far.
_MOST_MISFIT = 0.15


class LinearFit:
    """A `LinearQ`, with its held-out terms on the `moves` that it was fitted on."""

    #: Whether it predicts better than a layout that shares fewer rows.
    is_best = False

    def __init__(self, estimand: Estimand, layout: Layout) -> None:
        # The estimand's cache holds this fit, and a cycle would keep the log until a collection.
        self.moves = moves = Transitions(weakref.proxy(estimand), layout)
        data, options = estimand.data, estimand.options
        count = options.folds
        if "folds" not in options.given and moves.actions * moves.logged.shape[1] <= _FEW_SLOPES:
            # On a small log the split would move the value, and more folds cost little.
            count = max(count, min(int((_SMALL_LOG / data.steps) ** 2), _MOST_FOLDS))
        folds = folds_of(data, count, options.seed)
        features = Features(moves, rough_basis(moves))
        rough = LinearQ(features, folds)
        guide = rough.row_terms(features)
        features = Features(moves, fine_basis(moves, rough, guide.residual))
        self.q = LinearQ(features, folds, guide.backed_up)
        self.first_values, self.terms = self.q.first_values(features), self.q.row_terms(features)
        #: The first layer that learns from each row. Past the last, none does.
        self.layer = np.searchsorted(
            [x.source.stop for x in layout.layers], moves.log.step, "right"
        )

    def loss(self, response: FloatArray) -> float:
        """Return the held-out squared error of a regression of a number for each row."""
        rows = self.moves.estimand.data.spaced_rows
        return float(
            self.moves.regression_weight[rows]
            @ self.unexplained(rows, response[rows, None])[:, 0] ** 2
        )

    def blocks(self, rows: IntArray) -> IntArray:
        """Return which rows' errors may go together: a unit's, or those of a stretch of one episode."""
        data, log = self.moves.estimand.data, self.moves.log
        stretch = log.step[rows] // _STRETCH * (not data.clusters.repeat)
        return combine(data.clusters.of_episodes[log.episode[rows]], stretch)

    def unexplained(self, rows: IntArray, columns: FloatArray) -> FloatArray:
        """Return what the basis leaves of some rows' columns, by a fit to the other folds."""
        moves, q, left = self.moves, self.q, np.zeros_like(columns)
        folds, layer = folds_of(moves.estimand.data, *q.folds), self.layer[rows]
        basis, weight = q.basis(moves.logged[rows]), moves.regression_weight[rows]
        group = folds.of_row[rows] * moves.actions + moves.action[rows]
        for index in np.unique(layer[layer < len(q.inverses)]):
            own = np.flatnonzero((layer == index) & (weight > 0))
            parts = {
                divmod(each, moves.actions): own[group[own] == each]
                for each in np.unique(group[own])
            }
            sums = np.zeros((folds.count, moves.actions, basis.shape[1], columns.shape[1]))
            for where, some in parts.items():
                sums[where] = basis[some].T @ (weight[some, None] * columns[some])
            # The inverses are those of all the layer's rows, and these may be a sample.
            sums = folds.training_sums(sums) * ratio(
                moves.regression_weight @ (self.layer == index), weight[own].sum()
            )
            slopes = q.inverses[index] @ sums
            for where, some in parts.items():
                left[some] = columns[some] - basis[some] @ slopes[where]
        return left

    @cached_property
    def misfit(self) -> float:
        """The correlation of neighbouring rows' residuals if it is clear, which noise would not have.

        A row's neighbours are the nearest in another episode, and the next in its own.
        """
        from scipy.spatial import KDTree

        moves, log = self.moves, self.moves.log
        rows = np.flatnonzero(moves.weight)[: 2 * _ROWS_COMPARED]
        cell = combine(self.layer[rows], moves.action[rows])
        ranks = np.zeros(log.steps)
        ranks[rows] = np.sqrt(12) * (mid_ranks(self.terms.residual[rows], cell) - 0.5)
        position = np.column_stack([moves.logged[rows] @ self.q.basis.axes, 1e3 * cell])
        odd = log.episode[rows] % 2 == 1
        onward = rows[:-1][(np.diff(cell) == 0) & (np.diff(rows) == 1) & moves.continues[rows[:-1]]]
        pairs = [(onward, onward + 1)]
        if odd.any() and not odd.all():
            pairs.append((rows[odd], rows[~odd][KDTree(position[~odd]).query(position[odd])[1]]))
        found, residual = 0.0, self.terms.residual
        for one, other in (pair for pair in pairs if len(pair[0])):
            # Two ranks would also agree where a rare outcome leaves most residuals at minus its chance.
            products = ranks[one] * residual[other]
            if products.sum() > 2 * np.linalg.norm(products):
                inner = residual[other].clip(*np.quantile(residual[other], [0.01, 0.99]))
                found = max(found, ranks[one] @ standardised(inner[:, None])[:, 0] / len(one))
        return float(found) if found > _MOST_MISFIT else 0.0

    @cached_property
    def step_effect(self) -> Correlation:
        """How the residuals of the steps that share their rows follow the step."""
        moves, log = self.moves, self.moves.log
        shared = [index for index, x in enumerate(moves.layout.layers) if len(x.source) > 1]
        rows = np.flatnonzero(moves.weight * np.isin(self.layer, shared))
        residual, step = self.terms.residual[rows], log.step[rows]
        if not (moves.layout.pooled and residual.std() > 1e-4 * np.abs(log.reward).max()):
            return Correlation()
        position = standardised(moves.logged[rows] @ self.q.basis.axes[:, :_LEADING_AXES])
        slopes, action = np.column_stack([np.ones(len(rows)), position]), moves.action[rows]
        action, band = common(action, _COMMON_ACTIONS), _bands(step)
        root = np.sqrt(moves.regression_weight[rows, None])
        values, slopes = (root * residual[:, None], self.blocks(rows)), root * slopes
        trend = Residuals(*values, action).correlations(
            slopes * standardised(step[:, None].astype(np.float64))
        )
        return clearest(trend + Residuals(*values, combine(band, action)).correlations(slopes))


def _bands(step: IntArray) -> IntArray:
    return np.asarray(step * _BANDS // max(step.max() + 1, _BANDS))

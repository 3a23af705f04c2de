"""One regression for many items, through their features.

Item a earns u(o)ᵀ(W v(a) + δ_a), where u and v are bases of the observation and of the item's
features, and δ is the item's own departure. Of the thousands of coefficients few matter, so each
has a normal prior whose variance comes from the log (empirical Bayes).
"""

from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, ratio
from opegym_core.data import spaces
from opegym_core.errors import NotApplicableError
from opegym_core.models.basis import Basis, Scale
from opegym_core.models.regime import Terms
from opegym_core.policies.learned.schema import Features, Schema
from opegym_evaluators.data import Batch, cached
from opegym_evaluators.data.count_table import indicator
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.cross_fit import CrossFit, folds_of
from opegym_evaluators.nuisance.features import amounts
from opegym_evaluators.nuisance.regression.design import Inputs
from opegym_evaluators.options import Options

#: With more items than this, each is learned through its features and not on its own.
MANY_ITEMS = 32
_ROWS_AN_ITEM = 100
_MOST_BENT, _MOST_PAIRED, _MOST_ENTRIES = 20, 8, 10_000_000
_ROUNDS, _ROUNDS_ON_FEATURES_ALONE = 5, 2
_STANDS_OUT, _CLEAR = 3.6, 3.0  # In standard errors, for one coefficient and for a group.


def has_many_described_items(data: Batch) -> bool:
    """Return whether the log has one step, and many items that have features."""
    described = data.info.action_features
    return data.longest == 1 and described is not None and len(described.values) > MANY_ITEMS


def items_are_rare(data: Batch) -> bool:
    """Return whether those items have so few rows each that only their features can tell them apart."""
    described = data.info.action_features
    is_thin = described is not None and data.steps < _ROWS_AN_ITEM * len(described.values)
    return is_thin and has_many_described_items(data)


def item_features(data: Batch) -> FloatArray:
    """Return the standardised features, by (item, feature)."""
    if data.longest > 1 or data.info.action_features is None:
        raise NotApplicableError(
            "This needs episodes of one step, and the items' features from "
            "read_log(..., action_features=)."
        )
    values = data.info.action_features.values
    return Scale.of(values)(values)


class Rater(NamedTuple):
    """Coefficients by (item, function of the observation): through features, and each item's `own`."""

    shared: FloatArray
    own: FloatArray

    def predict(self, inputs: Inputs) -> FloatArray:
        table = self.shared[inputs.item] + self.own[inputs.item]
        return np.asarray(np.vecdot(inputs.numbers, table))


class ItemDesign:
    """The functions of the observation, in the form that a policy can save."""

    def __init__(self, data: Batch) -> None:
        features = _features(data)
        self.terms = Terms.of(features, None)
        self.basis = _basis(self.terms(features, None))

    def inputs(self, batch: Batch, rows: IntArray, action: Array) -> Inputs:
        seen = _terms_on(batch, self)[rows]
        item = spaces.to_index(batch.info.action_space, action.astype(np.int64))
        return Inputs(self.basis(seen), item, seen)


def _features(batch: Batch) -> Features:
    return Features(Schema.of(batch.info), batch.log.observation)


@cached
def _terms_on(batch: Batch, design: ItemDesign) -> FloatArray:
    return design.terms(_features(batch), None)


def _basis(inputs: FloatArray) -> Basis:
    bent = amounts(inputs)[:_MOST_BENT]
    axes = np.eye(inputs.shape[1])[:, bent[:_MOST_PAIRED]]
    return Basis(bent, axes, np.zeros((0, axes.shape[1])), np.zeros(0))


def _untangling(columns: FloatArray, straight: int) -> tuple[FloatArray, IntArray]:
    """Return the map that frees each kind of column from the simpler kinds, and each one's kind."""
    kind = np.searchsorted([1, straight], np.arange(columns.shape[1]), side="right")
    gram, mapping = columns.T @ columns / len(columns), np.eye(len(kind))
    for start, these in ((1, kind == 1), (straight, kind == 2)):
        slopes = np.linalg.lstsq(gram[:start, :start], gram[:start, these], 1e-9)[0]
        mapping[:start, these] = -slopes
    variance = np.diag(mapping.T @ gram @ mapping)
    return ratio(mapping, np.sqrt(variance * (variance > 1e-9))), kind


@cached
def fit_items(data: Batch, folds: int, seed: int) -> tuple[ItemDesign, CrossFit[Rater]]:
    """Return the design, and for each fold the model that never saw it."""
    described, design, log = item_features(data), ItemDesign(data), data.log
    weight, split = fit_weights(data, Options(folds=folds, seed=seed)), folds_of(data, folds, seed)
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(weight))
    rows = rows[: _MOST_ENTRIES // design.basis.width]
    seen, item, _ = design.inputs(data, rows, log.action[rows])
    of_items = _basis(described)(described)
    to_u, u_kind = _untangling(seen, design.basis.straight)
    to_v, v_kind = _untangling(of_items[item[:10_000]], 1 + described.shape[1])
    u, v, group = seen @ to_u, of_items @ to_v, 3 * v_kind[:, None] + u_kind
    centre, spread = Scale.of(log.reward[rows])

    def fit(fold: int) -> Rater:
        train = split.train(fold)[rows]
        logged, code = np.unique(item[train], return_inverse=True)
        problem = _Problem(u[train], v[logged], code, weight[rows[train]])
        through, own = np.split(
            problem.fit((log.reward[rows[train]] - centre) / spread, group), [len(group)]
        )
        rater = Rater(spread * v @ through @ to_u.T, np.zeros((len(v), len(to_u))))
        rater.shared[:, 0] += centre
        rater.own[logged] = spread * own @ to_u.T
        return rater

    return design, split.fit(fit)


class _Problem:
    """Weighted least squares for W above δ, which is never written out as a matrix of rows."""

    def __init__(self, u: FloatArray, v: FloatArray, item: IntArray, weight: FloatArray) -> None:
        self.u, self.v, self.item, self.by_item = u, v, item, indicator(item, len(v))
        # They sum to the effective count.
        self.weight = weight * ratio(weight.sum(), weight @ weight)

    def predict(self, slopes: FloatArray) -> Any:
        count = self.v.shape[1]
        return np.vecdot(self.u, (self.v @ slopes[:count] + slopes[count:])[self.item])

    def sums(self, by_row: FloatArray, power: int = 1) -> FloatArray:
        """Return the weighted sum of these numbers times each coefficient's column, to a power."""
        by_item = self.by_item @ ((self.weight * by_row)[:, None] * self.u**power)
        return np.vstack([self.v.T**power @ by_item, by_item])

    def fit(self, response: FloatArray, group: IntArray) -> FloatArray:
        """Return the coefficients. Each round takes the priors from the last round's fit."""
        squares, count = self.sums(np.ones(len(response)), 2), len(group)
        slopes, residual = np.zeros_like(squares), response
        for done in range(_ROUNDS):
            noise = max(float(np.average(residual**2, weights=self.weight)), 1e-6)
            # Each coefficient's estimate if the others stay as they are, and its precision.
            alone, precision = slopes + ratio(self.sums(residual), squares), squares / noise
            error = np.maximum(ratio(self.sums(residual**2, 2), squares**2), ratio(noise, squares))
            prior = np.where(alone**2 > _STANDS_OUT**2 * error, alone**2, 0)
            for kind in np.unique(group):
                rest = (group == kind) & (prior[:count] == 0)
                prior[:count][rest] = prior_variance(
                    alone[:count][rest], precision[:count][rest], 0
                )
            prior[count:] = prior_variance(alone[count:], precision[count:])
            prior[count:] *= done >= _ROUNDS_ON_FEATURES_ALONE
            slopes = self._solve(response, prior / noise, squares)
            residual = response - self.predict(slopes)
        return slopes

    def _solve(self, response: FloatArray, prior: FloatArray, squares: FloatArray) -> FloatArray:
        from scipy.sparse.linalg import LinearOperator, cg

        scale = np.sqrt(prior / (1 + prior * squares))  # Then the system has ones on its diagonal.

        def times(flat: FloatArray) -> Any:
            x = flat.reshape(scale.shape)
            return (scale * self.sums(self.predict(scale * x)) + x / (1 + prior * squares)).ravel()

        system = LinearOperator((scale.size, scale.size), times, dtype=np.float64)
        found = cg(system, (scale * self.sums(response)).ravel(), rtol=1e-3, maxiter=25)[0]
        return np.asarray(scale * found.reshape(scale.shape))


def prior_variance(
    estimates: FloatArray, precision: FloatArray, needed: float = _CLEAR
) -> FloatArray:
    """Return the variance of what lies behind each column of noisy estimates, or 0 if none is clear."""
    excess = precision * (precision * estimates**2 - 1)
    is_clear = excess.sum(axis=0) > needed * np.sqrt(2) * np.linalg.norm(precision, axis=0)
    return ratio(excess.sum(axis=0) * is_clear, (precision**2).sum(axis=0))

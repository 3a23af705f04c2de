"""How far the value would move if the weights balanced some columns exactly.

Imbalance harms a doubly robust estimate only where the outcome model errs too. Its bias is the
imbalance in each function of the columns, times that function's slope in the model's residuals
(Robins and others, 2008). Either model being right makes that 0.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_evaluators.data import Batch, Estimand, sum_to_go
from opegym_evaluators.nuisance.censoring import fit_weights
from opegym_evaluators.nuisance.propensities import Propensities
from opegym_evaluators.nuisance.q_functions import fit_q_function
from opegym_evaluators.premises.change import Change


class WeightedRows(NamedTuple):
    """By row: what it counts for in the value, that times the step's ratio, and the TD residual.

    Earlier steps' ratios are left out, so that long episodes do not blind the test.
    """

    data: Batch
    before: FloatArray
    after: FloatArray
    residual: FloatArray

    @classmethod
    def of(cls, estimand: Estimand, propensities: Propensities) -> "WeightedRows":
        data, log = estimand.data, estimand.log
        q, v = fit_q_function(estimand).on_rows(estimand)
        following = np.roll(v, -1)
        following[log.last_rows] = 0
        before = fit_weights(data, estimand.options) * estimand.gamma**log.step / len(log)
        residual = log.reward + estimand.gamma * following - q
        return cls(data, before, before, residual).weighted(
            estimand.target.taken / propensities.on_rows(data)
        )

    def weighted(self, ratios: FloatArray) -> "WeightedRows":
        """Return these rows under other ratios, self-normalised."""
        after = self.before * ratios
        return self._replace(after=ratio(after * self.before.sum(), after.sum()))

    def to_the_end(self) -> "WeightedRows":
        """Return each row with all its episode's later residuals, for a cause that acts late."""
        known = self.residual * (self.before > 0)
        return self._replace(residual=sum_to_go(self.data.log, known))

    @property
    def mean(self) -> float:
        return float(ratio(self.after @ self.residual, self.after.sum()))

    @property
    def terms(self) -> FloatArray:
        """Each row's influence on the value."""
        return self.after * (self.residual - self.mean)

    def spread(self, terms: FloatArray) -> float:
        """Return the standard error of the sum of a term on each row."""
        sums = self.data.clusters.sums(np.add.reduceat(terms, self.data.log.first_rows))
        return float(np.linalg.norm(sums - sums.mean()))

    def shift_to(self, other: "WeightedRows") -> Change:
        """Return the move to the value under other weights."""
        size = (other.mean - self.mean) * self.before.sum()
        return Change(size, self.spread(other.terms - self.terms), self.spread(self.terms))

    def shift_by(self, cells: Sequence[IntArray], numbers: FloatArray | None = None) -> Change:
        """Return the move if the weights balanced each of the cells, and each column of numbers."""
        from scipy.sparse import csr_matrix, hstack
        from scipy.sparse.linalg import LinearOperator, cg

        rows = len(self.after)
        blocks = [csr_matrix((np.ones(rows), cell, np.arange(rows + 1))) for cell in cells]
        sparse = hstack([np.ones((rows, 1)), *blocks, csr_matrix((rows, 0))], format="csr")
        dense, split = np.zeros((rows, 0)) if numbers is None else numbers, sparse.shape[1]

        def values(slopes: FloatArray) -> Any:
            return sparse @ slopes[:split] + dense @ slopes[split:]

        def sums(by_row: FloatArray) -> FloatArray:
            return np.append(by_row @ sparse, by_row @ dense)

        # Where the target's action never occurs, the other actions' residuals stand in for its own.
        weight, penalty = self.after + self.before / 100, self.before.mean()
        squares = np.append(weight @ sparse, np.einsum("i,ij,ij->j", weight, dense, dense))
        shape = (len(squares), len(squares))
        gram = LinearOperator(shape, lambda x: sums(weight * values(x)) + penalty * x)
        scaling = LinearOperator(shape, lambda x: x / (squares + penalty))
        excess, other = self.after - self.before, self.before * (self.after == 0)
        # Q need not know the other actions' level, so only their variation counts.
        level = np.where(other > 0, ratio(other @ self.residual, other.sum()), self.mean)
        missed, surplus = (
            values(cg(gram, sums(x), M=scaling, rtol=1e-3, maxiter=60)[0])
            for x in (weight * (self.residual - level), excess)
        )
        # The first varies with the logger's draws, and the second with the rewards.
        error = math.hypot(self.spread(excess * missed), self.spread(self.terms * surplus))
        return Change(-float(excess @ missed), error, self.spread(self.terms))

    def worst_of(self, cells: Sequence[IntArray]) -> int:
        """Return the place of the column whose own cells seem to move the value most."""

        def size(cell: IntArray) -> float:
            means = ratio(totals(cell, self.terms, 0), totals(cell, self.after, 0))
            return abs(float(totals(cell, self.after - self.before, 0) @ means))

        return int(np.argmax([size(cell) for cell in cells]))

"""The default Q-function, cross-fitted with a model for each step.

Each step's model is backed up only once for each fold, so forming Σφφ′ᵀ would cost more than it
saves. Here all folds go back through the steps together, and share each row's features.
"""

from functools import partial

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, matvec
from opegym_core.cores import on_cores
from opegym_core.progress import progress
from opegym_evaluators.nuisance.linear_q import FITTING, LARGEST_WEIGHT, chosen_inverse
from opegym_evaluators.nuisance.q_basis import ROWS_AT_ONCE, Basis


class StepwiseQ:
    """`q` and `v` have each row's values by the models that left out the `fold` of its episode."""

    def __init__(self, basis: Basis, fold: IntArray, folds: int) -> None:
        log = basis.transitions.log
        self._basis, self._fold = basis, fold
        self.q, self.v = np.zeros((2, log.steps))
        # By (fold left out, episode): V at the next step, or 0 if the episode has none.
        self._ahead = np.zeros((folds, len(log)))
        for rows in progress(list(log.rows_by_step())[::-1], FITTING):
            by_fold = [rows[fold[log.episode[rows]] == number] for number in range(folds)]
            parts = on_cores(self._sums, by_fold, FITTING)
            whole = [np.sum(each, axis=0) for each in zip(*parts, strict=True)]
            weights = on_cores(partial(self._solve, whole, parts), range(folds), FITTING)
            on_cores(partial(self._predict, np.array(weights)), by_fold, FITTING)

    def _sums(self, rows: IntArray) -> list[FloatArray]:
        """Return each action's block of Σφφᵀ, Σφr, the count and Σr², and ΣφV′ for each fold's V."""
        basis, transitions = self._basis, self._basis.transitions
        block, moments = (transitions.actions, basis.width), np.zeros(2)
        gram, responses = np.zeros((*block, basis.width)), np.zeros((1 + len(self._ahead), *block))
        usable = rows[transitions.usable[rows]]
        for action in np.unique(transitions.action[usable]):
            for some in _blocks(usable[transitions.action[usable] == action]):
                reward, weight = transitions.log.reward[some], transitions.weight[some]
                root, scaled = np.sqrt(weight), basis.taken(some).heights
                scaled *= root[:, None]
                gram[action] += scaled.T @ scaled
                outcomes = np.vstack([reward, self._ahead[:, transitions.log.episode[some]]])
                responses[:, action] += (outcomes * root) @ scaled
                moments += weight.sum(), weight @ reward**2
        return [gram, responses[0], moments, responses[1:]]

    def _solve(
        self, whole: list[FloatArray], parts: list[list[FloatArray]], fold: int
    ) -> FloatArray:
        """Return the coefficients from the other folds' sums. A single fold uses its own."""
        gram, response, moments, onward = (
            whole if len(parts) == 1 else map(np.subtract, whole, parts[fold])
        )
        backed_up = response + self._basis.transitions.estimand.gamma * onward[fold]
        weights = chosen_inverse(self._basis, gram, response, moments).times(backed_up)
        return np.clip(weights, -LARGEST_WEIGHT, LARGEST_WEIGHT)

    def _predict(self, weights: FloatArray, rows: IntArray) -> None:
        """Fill in the values of one fold's rows. `weights` is by (fold, action, height)."""
        for some in _blocks(rows):
            episode = self._basis.transitions.log.episode[some]
            fold = self._fold[episode[0]]
            taken, expected = self._basis.taken_and_expected(some, some)
            by_action = expected.heights @ weights.reshape(-1, weights.shape[2]).T
            values = matvec(by_action.reshape(len(some), *weights.shape[:2]), expected.shares)
            self._ahead[:, episode] = values.T
            self.q[some], self.v[some] = taken.times(weights[fold]), values[:, fold]


def _blocks(rows: IntArray) -> list[IntArray]:
    return [rows[start : start + ROWS_AT_ONCE] for start in range(0, len(rows), ROWS_AT_ONCE)]

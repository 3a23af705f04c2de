"""A Q-function and its marginal ratios on a linear basis, both in closed form (arXiv 2002.09516).

Let φ be the basis of a row's state and action, ψ its mean under the target at the next state, and
G = (Σφφᵀ + Λ)⁻¹. Backwards, θ_t = G (Σφr + γ Σφψᵀ θ_{t+1}) gives Q_t = φᵀθ_t. Forwards from the starts,
ν_{t+1} = γ Σψφᵀ G ν_t is the target's mean of φ, and gives the ratio φᵀGν_t. The rows enter only through
sums, so all folds are solved from one pass, and a longer horizon costs nothing more for each row.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, matvec, ratio
from opegym_core.models.basis import Basis
from opegym_evaluators.nuisance.cross_fit import Folds, folds_of, in_blocks
from opegym_evaluators.nuisance.linear.prior import Posterior, Prior, likeliest, penalty
from opegym_evaluators.nuisance.transitions import Layer, StepQ, Transitions

LARGEST = 1e70  # Keeps a fit that diverges finite.
_ENTRIES_AT_ONCE, _ENTRIES_KEPT = 2**20, 2**24
_NEGLIGIBLE_RATIO = 1e-4
# Curves that are smoothed as far as predicts best leave a bias, and looser ones may not be stable.
_LOOSENESS, _MOST_OVERFIT = (10.0, 1.0, 0.1), 1.3
_UNSTABLE = 3.0


class Features:
    """The basis on a batch's rows, which is kept if it is small."""

    def __init__(self, moves: Transitions, basis: Basis) -> None:
        self.moves, self.basis, self.width = moves, basis, basis.width
        self._kept: dict[int, FloatArray] = {}

    def __call__(self, inputs: FloatArray, rows: IntArray) -> FloatArray:
        if len(inputs) * self.width > _ENTRIES_KEPT:
            return self.basis(inputs[rows])
        if id(inputs) not in self._kept:
            self._kept[id(inputs)] = self.basis(inputs)
        return self._kept[id(inputs)].take(rows, axis=0)

    def blocks(self, layer: Layer, folds: Folds) -> Iterator["_Block"]:
        """Yield the rows that a layer learns from, some of one fold and action at a time."""
        moves, rows = self.moves, layer.rows(self.moves.log)
        rows = rows[moves.weight[rows] > 0]
        (later, chances), group = moves.onward(layer, rows), folds.of_row[rows] * moves.actions
        group += moves.action[rows]
        for each in np.unique(group).tolist():
            for some in in_blocks(
                np.flatnonzero(group == each), 1 + _ENTRIES_AT_ONCE // self.width
            ):
                here, ahead = self(moves.logged, rows[some]), self(moves.wanted, later[some])
                fold, action = divmod(each, moves.actions)
                yield _Block(fold, action, rows[some], here, ahead, chances[some])

    def starts(self) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield some first rows at a time, with the target's mean of φ there."""
        moves = self.moves
        for rows in in_blocks(moves.log.first_rows, 1 + _ENTRIES_AT_ONCE // self.width):
            yield rows, moves.chances[rows, :, None] * self(moves.wanted, rows)[:, None]


class _Block(NamedTuple):
    """Rows with their basis `here`, and the basis and the target's `chances` on the rows `ahead`."""

    fold: int
    action: int
    rows: IntArray
    here: FloatArray
    ahead: FloatArray
    chances: FloatArray

    def now(self, coefficients: FloatArray) -> FloatArray:
        """Return φᵀθ by (row, k), for coefficients by (k, action, function)."""
        return self.here @ coefficients[:, self.action].T

    def later(self, coefficients: FloatArray) -> FloatArray:
        """Return ψᵀθ likewise."""
        by_action = np.tensordot(self.ahead, coefficients, (1, 2))
        return matvec(by_action, self.chances)


class Backup:
    """One layer's sums by fold, and the `prior` that a `guide` shows.

    The guide is a rough reward plus next value for each row.
    """

    def __init__(
        self, features: Features, layer: Layer, folds: Folds, guide: FloatArray | None
    ) -> None:
        moves, width = features.moves, features.width
        self.layer, self._straight, actions = layer, features.basis.straight, moves.actions
        # By (fold, action): Σ (φ, y, r)(φ, y, r)ᵀ and Σφψᵀ.
        sums = np.zeros((folds.count, actions, width + 2, width + 2))
        cross = np.zeros((folds.count, actions, width, actions, width))
        for fold, action, rows, here, ahead, chances in features.blocks(layer, folds):
            root, reward = np.sqrt(moves.regression_weight[rows, None]), moves.log.reward[rows]
            scaled = (
                np.column_stack([here, reward if guide is None else guide[rows], reward]) * root
            )
            sums[fold, action] += scaled.T @ scaled
            for wanted in np.flatnonzero(chances.any(axis=0)):
                chance = chances[:, wanted]
                some = slice(None) if chance.all() else np.flatnonzero(chance)
                shares = ahead[some] * (root[some] * chance[some, None])
                cross[fold, action, :, wanted] += scaled[some, :width].T @ shares
        whole, self.own_gram = sums.sum(axis=0), sums[..., :width, :width].copy()
        self.prior = Prior() if guide is None else likeliest(whole[:, :-1, :-1], self._straight)
        sums, size = folds.training_sums(sums), actions * width
        self.gram, self.response = sums[..., :width, :width], sums[..., :width, -1]
        self.cross = folds.training_sums(cross).reshape(-1, size, size)
        #: For each fold left out, the share of the rows that remain.
        self.trained = ratio(sums[:, :, 0, 0].sum(axis=1), whole[:, 0, 0].sum())

    def penalty(self, looseness: float) -> FloatArray:
        """Return Λ."""
        actions, width = self.gram.shape[1:3]
        return penalty(self.prior.variances(looseness), actions, width, self._straight)

    def inverses(self, looseness: float) -> Posterior:
        """Return G for each fold that is left out."""
        return Posterior(self.gram, self.prior.variances(looseness), self._straight)


class RowTerms(NamedTuple):
    """By row: the `weight` of its reward in the value, and its `correction`, Σ_t ratio · TD residual.

    `backed_up` is its reward plus the next value, and `residual` is that less Q. Both are means over
    the steps that the row serves.
    """

    weight: FloatArray
    correction: FloatArray
    backed_up: FloatArray
    residual: FloatArray


class LinearQ:
    """`coefficients` and `ratios` by (fold left out, step, action, function). It holds no rows."""

    def __init__(self, features: Features, folds: Folds, guide: FloatArray | None = None) -> None:
        moves, self.basis = features.moves, features.basis
        self.layout, self.folds, self.gamma = (
            moves.layout,
            (folds.count, folds.seed),
            moves.estimand.gamma,
        )
        layers, size = self.layout.layers, moves.actions * features.width
        entries = folds.count * size * (2 * size * len(layers) + 3 * self.layout.steps)
        limits.check_table("The Q-function's sums", entries, "Use fewer features or folds.", 16)
        backups = [Backup(features, layer, folds, guide) for layer in layers]
        weights, episode = moves.estimand.data.weights, moves.log.episode
        start = sum(np.tensordot(weights[episode[rows]], x, 1) for rows, x in features.starts())
        for looseness in _LOOSENESS if guide is not None else (1.0,):
            inverses = [backup.inverses(looseness) for backup in backups]
            means, ratios = self._forwards(backups, inverses, np.asarray(start) / weights.sum())
            if (overfit := _overfit(backups, ratios)) < _MOST_OVERFIT:
                break
        self.inverses = inverses
        self.is_stable = overfit < _UNSTABLE
        self.coefficients = self._backwards(backups, inverses)
        #: The target's discounted chance to be running at each step, and after the last.
        self.running = means[..., 0].sum(axis=2).mean(axis=0)
        #: The variance that the prior leaves in the value, where the ratios do not reach the target.
        self.unseen_variance = 0.0
        for backup in backups:
            total = ratios[:, backup.layer.steps].sum(axis=1).mean(axis=0).ravel()
            self.unseen_variance += backup.prior.noise * float(
                total @ backup.penalty(looseness) @ total
            )
            ratios[:, backup.layer.steps] *= weights.sum() * backup.trained[:, None, None, None]
        self.ratios, self.noises = ratios.copy(), [backup.prior.noise for backup in backups]

    def _forwards(
        self, backups: list[Backup], inverses: list[Posterior], start: FloatArray
    ) -> FloatArray:
        """Return ν and Gν, each by (fold, step, action, function)."""
        means, ratios = found = np.zeros((2, self.folds[0], self.layout.steps + 1, *start.shape))
        means[:, 0] = start
        for backup, inverse in zip(backups, inverses, strict=True):
            for step in backup.layer.steps:
                ratios[:, step] = (inverse @ means[:, step, ..., None])[..., 0]
                means[:, step + 1] = self._discounted(backup.cross.mT, ratios[:, step])
        return found

    def _backwards(self, backups: list[Backup], inverses: list[Posterior]) -> FloatArray:
        """Return θ by (fold, step, action, function)."""
        theta = np.zeros((self.folds[0], self.layout.steps + 1, *backups[0].response.shape[1:]))
        for backup, inverse in zip(backups[::-1], inverses[::-1], strict=True):
            for step in backup.layer.steps[::-1]:
                sums = backup.response + self._discounted(backup.cross, theta[:, step + 1])
                theta[:, step] = (inverse @ sums[..., None])[..., 0].clip(-LARGEST, LARGEST)
        return theta

    def _discounted(self, matrices: FloatArray, vectors: FloatArray) -> FloatArray:
        """Return γ times each fold's matrix times its vector by (action, function)."""
        product = self.gamma * (matrices @ vectors.reshape(len(vectors), -1, 1))
        return np.asarray(product.reshape(vectors.shape).clip(-LARGEST, LARGEST))

    def by_step(self, fold: int, limits: tuple[float, float]) -> list[StepQ]:
        """Return each step's Q-function, which keeps within the limits."""
        return [partial(_times, self.basis, each, limits) for each in self.coefficients[fold, :-1]]

    def first_values(self, features: Features) -> FloatArray:
        """Return V_0 at each episode's start, from the fit that left it out."""
        fold, theta = (
            folds_of(features.moves.estimand.data, *self.folds).of_row,
            self.coefficients[:, 0],
        )
        return np.concatenate(
            [(x * theta[fold[rows]]).sum(axis=(1, 2)) for rows, x in features.starts()]
        )

    def row_terms(self, features: Features) -> RowTerms:
        """Return each row's terms, from the fit that left it out."""
        moves = features.moves
        folds, found = (
            folds_of(moves.estimand.data, *self.folds),
            RowTerms(*np.zeros((4, moves.log.steps))),
        )
        # The longest layer that a row serves comes last, and so gives its residual.
        for layer in sorted(self.layout.layers, key=lambda each: len(each.steps)):
            mix, steps = self._mixture(layer), np.array(layer.steps)
            ratios, now, later = (
                np.einsum("ks,fsap->fkap", mix, x, optimize=True)
                for x in (self.ratios[:, steps], *(self.coefficients[:, steps + i] for i in (0, 1)))
            )
            for block in features.blocks(layer, folds):
                rows, fold = block.rows, block.fold
                backed_up = moves.log.reward[rows, None] * mix.sum(axis=1)
                backed_up += self.gamma * block.later(later[fold])
                residual = backed_up - block.now(now[fold])
                shares = moves.regression_weight[rows, None] * block.now(ratios[fold, 1:])
                found.weight[rows] += shares @ mix[1:].sum(axis=1)
                found.correction[rows] += np.vecdot(shares, residual[:, 1:])
                found.backed_up[rows], found.residual[rows] = backed_up[:, 0], residual[:, 0]
        return found

    def _mixture(self, layer: Layer) -> FloatArray:
        """Return weights on a layer's steps: their mean, and then the few that span their ratios."""
        ratios = self.ratios[:, layer.steps].mean(axis=0).reshape(len(layer.steps), -1)
        left, sizes, _ = np.linalg.svd(ratios, full_matrices=False)
        kept = left[:, sizes >= _NEGLIGIBLE_RATIO * sizes[0]].T
        return np.vstack([np.full(len(layer.steps), 1 / len(layer.steps)), kept])


def _overfit(backups: list[Backup], ratios: FloatArray) -> float:
    """Return the ratios' mean square on held-out rows, over that on a typical fold's own."""
    held_out = typical = 0.0
    for backup in backups:
        total = ratios[:, backup.layer.steps].sum(axis=1) * backup.trained[:, None, None]
        new, own = (
            (total * matvec(x, total)).sum(axis=(1, 2)) for x in (backup.own_gram, backup.gram)
        )
        held_out, typical = held_out + new.sum(), typical + np.median(ratio(own, backup.trained))
    return float(ratio(held_out, typical))


def _times(
    basis: Basis, coefficients: FloatArray, limits: tuple[float, float], inputs: FloatArray
) -> FloatArray:
    return np.asarray(np.clip(basis(inputs) @ coefficients.T, *limits))

"""Learning a rule for each run of steps, from the last step back (Bagnell and others, 2003).

Each step fits Q to the reward plus the value of the rules that follow, on `drl`'s basis and with as
much history as the log needs. Its rule is then the best that the observation alone can do by that Q.
"""

from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.errors import NotApplicableError
from opegym_core.models.basis import Basis
from opegym_core.models.regime import (
    FEW_NUMBERS,
    Ratings,
    Regime,
    Terms,
)
from opegym_core.policies.learned.base import Inputs
from opegym_core.policies.learned.model import Gaps, best_allowed
from opegym_core.policies.learned.schema import Features, Schema
from opegym_core.policies.learned.tree import TreePolicy
from opegym_evaluators.data import Batch, Estimand
from opegym_evaluators.data.history import recalling
from opegym_evaluators.estimators.base import Nuisances
from opegym_evaluators.estimators.drl import DRL
from opegym_evaluators.estimators.recalling import Recalling, wanted_by
from opegym_evaluators.evaluation import run
from opegym_evaluators.improve.routes import Settings, uniform_policy
from opegym_evaluators.improve.scores import Scores, fit_guard
from opegym_evaluators.improve.trees import tree_policy
from opegym_evaluators.nuisance.linear.directions import rough_basis
from opegym_evaluators.nuisance.linear.fit import LinearFit
from opegym_evaluators.nuisance.linear.pooling import fit_linear
from opegym_evaluators.nuisance.linear.prior import likeliest, penalty
from opegym_evaluators.nuisance.propensities import has_true_propensities
from opegym_evaluators.nuisance.transitions import Layout
from opegym_evaluators.options import History, Options

# In standard errors. The penalty keeps the policy to states and actions that the log shows well.
_PESSIMISM = 1.5
# The least variances of the prior. Less would flatten small slopes, and again in each backup. Standard
# errors have the wider ones, or what the log never shows would seem known.
_NARROWEST, _WIDE = (1.0, 0.1, 0.01, 0.001), (1.0, 1.0, 1.0, 1.0)
#: Where steps share their rows, the rule changes with so many steps left. More runs cost more to score.
_STEPS_LEFT = (1, 4)
#: The basis is held for every row, and each backup reads it all.
MOST_STEPS, _MOST_BACKUPS = 200_000, 200
_FEW_STAGES = 3  # Episodes of at most so many steps get a tree for each.
_ROWS_FOR_A_SUMMARY = 1000


def needed_history(estimand: Estimand) -> History | None:
    """Return the history that was given, or else that which `drl` asks for, if any."""
    if estimand.options.history is not None:
        return estimand.options.history
    with suppress(NotApplicableError):
        found = run(estimand, Recalling(DRL))
        return found.history or wanted_by(found) or None
    return None


def at_most_enough(data: Batch, seed: int) -> Batch:
    """Return the episodes, or a random share of them if they are more than a plan can hold."""
    if data.steps <= MOST_STEPS:
        return data
    drawn = np.random.default_rng(seed).random(data.episodes)
    return data.transformed(lambda log: log[drawn <= np.quantile(drawn, MOST_STEPS / log.steps)])


def plan_regime(data: Batch, options: Options, settings: Settings) -> Regime:
    """Return the regime for these episodes: trees if stages are few or `depth` asks, else ratings."""
    few = data.longest <= _FEW_STAGES
    own = Options(
        **{name: getattr(options, name) for name in ("gamma", "seed", "folds", "history")}
    )
    own = replace(own, pool=False if few else options.pool)
    planner = _Planner(Estimand(data, uniform_policy(data), own), -1 if options.minimize else 1)
    if few:
        return planner.tree_by_stage(settings.depth)
    runs = planner.runs()
    if "depth" in settings.given:
        return _regime([x.step for x in runs], [planner.tree(x, settings.depth) for x in runs])
    return planner.rated(runs)


def _regime(starts: list[int], trees: list[TreePolicy], ratings: Ratings | None = None) -> Regime:
    return Regime(trees[0].schema, starts, trees, ratings, obeys_masks=trees[0].obeys_masks)


class _Backup(NamedTuple):
    """A step's cautious `q` by (row, action) and its `residual`, on the `rows` that speak for that step."""

    step: int
    rows: IntArray
    q: FloatArray
    residual: FloatArray


#: From a step's backup, some rows and their Q to the action that the step's rule takes on them.
_Rule = Callable[[_Backup, IntArray, FloatArray], IntArray]


class _Planner:
    """Values are higher when better, whatever the outcome. `shown` is the policy's own basis by row."""

    def __init__(self, uniform: Estimand, sign: int) -> None:
        self.history = uniform.options.history
        state = recalling(uniform, self.history)
        self.fit = fit = fit_linear(state)
        if fit.q.layout.action_columns is not None:
            self.fit = fit = LinearFit(state, fit.q.layout._replace(action_columns=None))
        self.uniform, self.moves, self.log, self.sign = uniform, fit.moves, uniform.log, sign
        self.features = Features(Schema.of(self.log.info), self.log.observation)
        self.terms = Terms.of(self.features, self.log.action_mask)
        inputs = self.terms(self.features, self.log.action_mask)
        self.gaps = _gaps(uniform, inputs)
        self.open = self.gaps.open_to(inputs, self.log.action_mask)
        # The uniform target may need no curves where a good one does, and lines extrapolate boldly.
        bent = rough_basis(fit.moves).bent
        self.full = fit.q.basis._replace(bent=bent) if 0 < len(bent) <= FEW_NUMBERS else fit.q.basis
        self.basis = _on_inputs(self.full, fit.moves.logged, inputs)
        self.shown = self.basis(inputs)
        self._inverses: dict[bytes, FloatArray] = {}

    def _backups(self, choose: _Rule) -> Iterator[_Backup]:
        """Yield each step's backup, last first."""
        moves, log, layers = self.moves, self.log, self.moves.layout.layers
        design, value = self.full(moves.logged), np.zeros(log.steps + 1)
        for index, layer in reversed(list(enumerate(layers))):
            source = layer.rows(log)
            if not len(rows := source[moves.weight[source] > 0]):
                continue
            regression, reward = _Regression(self.fit, design, rows), self.sign * log.reward[rows]
            # The step before may learn from other rows than this one does.
            needed = np.union1d(source, layers[max(index - 1, 0)].rows(log) + 1)
            needed = needed[needed < log.steps]
            there, place = design[needed], np.searchsorted(needed, rows)
            caution = _PESSIMISM * regression.errors(there)
            for step in layer.steps[::-1][: None if moves.layout.clock else _MOST_BACKUPS]:
                ahead = moves.estimand.gamma * moves.continues[rows] * value[rows + 1]
                q = there @ regression.coefficients(reward + ahead)
                residual = reward + ahead - q[place, moves.action[rows]]
                # No extrapolation may promise more than any row could, or errors would feed on it.
                q = np.minimum(q, reward.max() + ahead.max()) - caution * residual.std()
                backup = _Backup(step, rows, q[place], residual)
                value[needed] = q[np.arange(len(q)), choose(backup, needed, q)]
                yield backup

    def _by_ratings(self, backup: _Backup, rows: IntArray, q: FloatArray) -> IntArray:
        if self.history:
            q = (self.shown @ self._projected(backup.rows, backup.q))[rows]
        return best_allowed(q, self.open[rows])

    def _projected(self, rows: IntArray, q: FloatArray) -> FloatArray:
        """Return the coefficients with which the observation best predicts each action's advantage."""
        shown, weight = self.shown[rows], self.moves.weight[rows, None]
        if (key := rows.tobytes()) not in self._inverses:
            ridge = np.where(np.arange(shown.shape[1]) < self.basis.straight, 1e-3, 1.0)
            self._inverses[key] = np.linalg.inv(shown.T @ (weight * shown) + np.diag(ridge))
        advantage = weight * (q - q.mean(axis=1, keepdims=True))
        return np.asarray(self._inverses[key] @ (shown.T @ advantage))

    def runs(self) -> list[_Backup]:
        """Return for each run of steps the mean of its backups, on each row that any of them had."""
        log, layout, runs = self.log, self.moves.layout, list[_Backup]()
        starts, backups = _starts(layout), self._backups(self._by_ratings)
        for after, steps in groupby(backups, lambda x: bisect(starts, x.step)):
            total = np.zeros((log.steps, self.moves.actions + 2))
            for step, rows, q, residual in steps:
                # With a clock, a row speaks for its own step. Without a horizon, the last backup stands.
                counts = log.step[rows] == step if layout.clock else np.ones(len(rows))
                total *= not layout.timeless
                total[rows] += counts[:, None] * np.column_stack([q, residual, counts])
            if len(rows := np.flatnonzero(total[:, -1])):
                mean = total[rows] / total[rows, -1:]
                runs.insert(0, _Backup(starts[after - 1], rows, mean[:, :-2], mean[:, -2]))
        return runs

    def rated(self, runs: list[_Backup]) -> Regime:
        coefficients = np.array([self._projected(x.rows, x.q) for x in runs])
        summaries = []
        for (step, rows, _, _), each in zip(runs, coefficients, strict=True):
            some = rows[:: 1 + len(rows) // _ROWS_FOR_A_SUMMARY]
            rated = _Backup(step, some, self.shown[some] @ each, np.zeros(len(some)))
            summaries.append(self.tree(rated, Settings.depth))
        ratings = Ratings(self.terms, self.basis, self.gaps, coefficients)
        return _regime([x.step for x in runs], summaries, ratings)

    def tree_by_stage(self, depth: int) -> Regime:
        log, trees = self.log, list[TreePolicy]()
        everything = Inputs(self.features, log.step, log.step, log.action_mask)

        def by_tree(backup: _Backup, rows: IntArray, _: FloatArray) -> IntArray:
            trees.insert(0, self.tree(backup, depth))
            return np.asarray(trees[0]._chances(everything)[rows].argmax(axis=1))

        return _regime(sorted(x.step for x in self._backups(by_tree)), trees)

    def tree(self, backup: _Backup, depth: int) -> TreePolicy:
        """Return the best tree by doubly robust scores, as for a log of one step."""
        (_, rows, q, residual), data, log = backup, self.uniform.data, self.log
        weight, scale = self.moves.weight[rows], 1 / (float(np.hypot(q.std(), residual.std())) or 1)
        actions = np.argsort(-(weight @ q), kind="stable")
        allowed = None if log.action_mask is None else log.action_mask[rows][:, actions]
        avoided: BoolArray = ~self.open[rows][:, actions] & (True if allowed is None else allowed)
        if residual.any():
            residual = residual / Nuisances(self.uniform).propensity(data)[rows]
        took = (self.moves.action[rows, None] == actions) & ~avoided
        scores = Scores(
            Features(self.features.schema, log.observation[rows]),
            actions,
            scale * (q - q.mean(axis=1, keepdims=True))[:, actions],
            scale * took * residual[:, None],
            allowed,
            avoided,
            None,
            np.ones(len(actions)),
            weight,
            data.clusters.term[log.episode[rows]].astype(np.int64),
        )
        return tree_policy(scores, depth)


class _Regression:
    """Ridge regression of some rows' outcomes on the basis, for each action."""

    def __init__(self, fit: LinearFit, design: FloatArray, rows: IntArray) -> None:
        moves, shape = fit.moves, (fit.moves.actions, design.shape[1], fit.q.basis.straight)
        self._own = [np.flatnonzero(moves.action[rows] == each) for each in range(moves.actions)]
        root = np.sqrt(moves.weight[rows, None])
        scaled = np.column_stack([design[rows], fit.terms.backed_up[rows]]) * root
        sums = np.array([(x := scaled[own]).T @ x for own in self._own])
        self._weighted = [(scaled[own, :-1] * root[own]).T for own in self._own]
        gram, variances = block_diag(*sums[:, :-1, :-1]), likeliest(sums, shape[2])[0]
        self._inverse, self._wide = (
            np.linalg.inv(gram + penalty(tuple(np.maximum(variances, least)), *shape))
            for least in (_NARROWEST, _WIDE)
        )

    def coefficients(self, outcome: FloatArray) -> FloatArray:
        """Return them by (function, action)."""
        sums = [x @ outcome[own] for x, own in zip(self._weighted, self._own, strict=True)]
        return np.asarray(self._inverse @ np.concatenate(sums)).reshape(len(sums), -1).T

    def errors(self, design: FloatArray) -> FloatArray:
        """Return the standard errors by (row, action), in units of the noise."""
        actions, width = len(self._own), design.shape[1]
        blocks = self._wide.reshape(actions, width, actions, width)
        variances = [np.vecdot(design @ blocks[a, :, a], design) for a in range(actions)]
        return np.asarray(np.sqrt(np.column_stack(variances).clip(0)))


def _starts(layout: Layout) -> list[int]:
    """Return the first step of each run of steps that share a rule."""
    if layout.timeless:
        return [0]
    if not layout.pooled:
        return list(range(layout.steps))
    starts = {0, *(max(layout.steps - left, 0) for left in _STEPS_LEFT)}
    if layout.clock:
        starts |= {layout.steps * quarter // 4 for quarter in range(4)}
    return sorted(starts)


def _on_inputs(basis: Basis, logged: FloatArray, inputs: FloatArray) -> Basis:
    """Return a basis of the `logged` state, restated on the policy's own inputs."""
    if not inputs.shape[1]:
        return Basis.additive(0, basis.bent[:0])
    mapping = np.linalg.lstsq(inputs, logged, rcond=None)[0]
    bent = np.unique(np.abs(mapping[:, basis.bent]).argmax(axis=0))
    return basis._replace(bent=bent, axes=mapping @ basis.axes)


def _gaps(uniform: Estimand, inputs: FloatArray) -> Gaps:
    """Return the boxes in which the logger all but never took some action."""
    data, log = uniform.data, uniform.log
    actions = np.arange(len(Schema.of(log.info).action_labels))
    known = log.propensity if has_true_propensities(data) else None
    propensity = np.zeros(log.steps) if known is None else known
    padded = np.column_stack([inputs, np.zeros(log.steps)])  # A tree needs some column.
    low, high, avoided = fit_guard(log, padded, propensity, actions, uniform.options.seed)
    return Gaps(low[:, :-1], high[:, :-1], avoided)

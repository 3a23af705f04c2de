"""Q and V on shards, from regressors that were fitted on an excerpt.

The excerpt has the whole log's folds, and each row gets the model that left out its fold. So no row
is scored by a model that learned from its unit.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, totals
from opegym_evaluators.data import Estimand
from opegym_evaluators.data.choices import target_choices
from opegym_evaluators.nuisance.features import PREDICTING, Encoding, encoding
from opegym_evaluators.nuisance.fitted_q import MOST_IMPOSSIBLE, impossible_share
from opegym_evaluators.nuisance.iterated_q import Backups, iterate, values_on
from opegym_evaluators.nuisance.linear_q import LinearQ
from opegym_evaluators.nuisance.outcomes import UNDER_TARGET, choose_outcome_model
from opegym_evaluators.nuisance.q_basis import Basis, Sums
from opegym_evaluators.nuisance.regression.design import Design
from opegym_evaluators.nuisance.regression.task import Regressor, forecasts
from opegym_evaluators.nuisance.transitions import Timing, Transitions


def _folds(part: Estimand) -> IntArray:
    return part.data.clusters.folds(part.options.folds, part.options.seed)[part.log.episode]


@dataclass(frozen=True, eq=False)
class SampledOutcomes:
    """The default outcome model of a one-step log."""

    model: str
    encoding: Encoding
    design: Design
    regressor: Regressor

    @classmethod
    def fit(cls, rows: Estimand, importance: FloatArray) -> "SampledOutcomes":
        best, name = choose_outcome_model(rows, importance)
        design = best.task.design.without_rows()
        return cls(name, encoding(rows.data), design, best.regressor.without_rows())

    def on_rows(self, part: Estimand) -> tuple[FloatArray, FloatArray]:
        log, fold = part.log, _folds(part)
        design = self.design.over(self.encoding.context(part.data))
        if self.model == UNDER_TARGET:
            q = forecasts(self.regressor, design, fold, np.arange(log.steps), log.action)
            q = np.clip(q, *part.data.summary.rewards)
            return q, q
        row, action, chance = target_choices(part)
        wanted = forecasts(self.regressor, design, fold, row, action)
        # Where the target may take the logged action, its forecast is already made.
        as_logged = (action == log.action[row]).reshape(len(row), -1).all(axis=1)
        q = np.full(log.steps, np.nan)
        q[row[as_logged]] = wanted[as_logged]
        rest = np.flatnonzero(np.isnan(q))
        q[rest] = forecasts(self.regressor, design, fold, rest, log.action[rest])
        return q, totals(row, chance * wanted, log.steps)


class SampledBackups:
    """Fitted Q-evaluation, by the default regressor or the user's."""

    def __init__(self, rows: Estimand) -> None:
        options, transitions = rows.options, Transitions(rows, rows.data.weights[rows.log.episode])
        splits = rows.data.clusters.splits(options.folds, options.seed)
        self._timing, self._encoding = (
            Timing(transitions.pooled, transitions.steps),
            encoding(rows.data),
        )
        self._weights: list[FloatArray] = []
        self._backups: list[Backups] = []
        self._diverged = False
        if options.q_model is None:
            basis = Basis(transitions, len(splits) + 1)
            parts = [Sums.of(basis, test) for _, test in splits]
            whole = reduce(Sums.plus, parts)
            for own in parts:
                others = whole.plus(own, -1) if len(splits) > 1 else whole
                self._weights.append(LinearQ(basis, others).weights)
            self._basis = basis.without_rows()
        else:
            for train, _ in splits:
                self._backups.append({})
                iterate(transitions, options.q_model, train, self._backups[-1])
            self._diverged = any(len(each) < transitions.steps for each in self._backups)
        # Any Q is valid in a doubly robust estimate, but one that diverged only adds noise.
        self._diverged |= impossible_share(rows, self.on_rows(rows)[1]) > MOST_IMPOSSIBLE

    def on_rows(self, part: Estimand) -> tuple[FloatArray, FloatArray]:
        q, v = np.zeros((2, part.log.steps))
        if self._diverged:
            return q, v
        transitions, fold = Transitions(part, timing=self._timing), _folds(part)
        if self._weights:
            basis = self._basis.over(transitions, self._encoding.numeric(part.data).to_numpy())
            for number, weights in enumerate(self._weights):
                rows = np.flatnonzero(fold == number)
                q[rows], v[rows] = basis.values(weights, rows)
        for number, backups in enumerate(self._backups):
            inputs = self._encoding.inputs_for(part.options.q_model, part.data)
            rows = np.flatnonzero(fold == number)
            with PREDICTING:
                q[rows], v[rows] = values_on(transitions, inputs, backups, rows)
        return q, v

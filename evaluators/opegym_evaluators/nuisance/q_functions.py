"""Q and V for the doubly robust estimators: given, or fitted on other episodes than they correct."""

from typing import NamedTuple, Protocol

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, numbers
from opegym_core.data import spaces
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Estimand, cached
from opegym_evaluators.data.visits import Folding
from opegym_evaluators.nuisance.counted import CountedModel, counted_model, pools_steps
from opegym_evaluators.nuisance.cross_fit import Nuisance, folds_of, predictions
from opegym_evaluators.nuisance.fitted_q import MOST_IMPOSSIBLE, cross_fitted, impossible_share
from opegym_evaluators.nuisance.outcomes import fit_outcomes
from opegym_evaluators.nuisance.own_models import OwnModel
from opegym_evaluators.nuisance.propensities import Propensities, fit_propensities
from opegym_evaluators.nuisance.rollout import Rollout
from opegym_evaluators.nuisance.weights import log_weights

_MOST_CELLS_KEPT = 5_000_000
_FEWEST_RUNNING = 5


class QFunction(Protocol):
    def on_rows(self, estimand: Estimand, /) -> tuple[FloatArray, FloatArray]:
        """Return Q(o_t, a_t) and V(o_t) for each row of the estimand's batch."""


@cached
def fit_q_function(estimand: Estimand) -> QFunction:
    """Return the Q-function that was given, or else a counted or a regressed one."""
    if estimand.options.q is not None:
        return GivenQ(estimand)
    if estimand.options.q_model is None and estimand.counts_serve:
        # Any Q is valid, and a table that is all but empty does not repay its counting.
        return RegressedQ(None) if estimand.data.dwarfed_by_its_table else CountedQ(estimand)
    return regressed_q(estimand, fit_propensities(estimand))


def model_name(q_function: QFunction | None) -> str | None:
    """Return the kind of model, if held-out loss chose it."""
    return q_function.name if isinstance(q_function, RegressedQ) else None


def regressed_q(estimand: Estimand, propensities: Propensities) -> "RegressedQ":
    """Return the user's Q-function, or one that is cross-fitted on the features."""
    own = OwnModel(estimand.options, "q_model")
    if own.is_fitted:
        return RegressedQ(_OwnQ(own))
    if not own.learns and estimand.data.longest == 1:
        logs = log_weights(estimand, propensities, None)
        outcomes = fit_outcomes(estimand, np.exp(logs - np.nan_to_num(logs.max(), neginf=0)))
        return RegressedQ(outcomes, outcomes.regressor.name)
    model = cross_fitted(estimand)
    # One that diverged only adds noise.
    diverged = impossible_share(estimand, predictions(estimand, model)[1]) > MOST_IMPOSSIBLE
    return RegressedQ(None if diverged else model)


class RegressedQ(NamedTuple):
    """A model's out-of-fold predictions. With no model Q is 0, and the weights work alone."""

    model: Nuisance | None
    name: str | None = None

    def on_rows(self, estimand: Estimand) -> tuple[FloatArray, FloatArray]:
        steps = estimand.log.steps
        q, v = np.zeros((2, steps)) if self.model is None else predictions(estimand, self.model)
        return q, v


class _OwnQ(NamedTuple):
    """A fitted function, or columns of predictions."""

    own: OwnModel

    def predict(self, estimand: Estimand) -> FloatArray:
        log, target = estimand.log, estimand.target
        if not spaces.is_finite(log.info.action_space):
            doses = (log.action, target.draw(estimand.rng_for_actions()))
            return numbers("q_model", [self.own.by_row(log, each) for each in doses])
        chances, table = target.probabilities, self.own.by_action(log)
        q = table[np.arange(log.steps), spaces.to_index(log.info.action_space, log.action)]
        return np.array([q, np.vecdot(table, chances)])


class GivenQ:
    """The option `q`: a table shaped like a policy's."""

    def __init__(self, estimand: Estimand) -> None:
        info, table = estimand.data.info, numbers("q", estimand.options.q)
        shape = (*spaces.table_shape(info.observation_space), spaces.size(info.action_space))
        steps = estimand.data.longest
        if table.shape != shape and (table.shape[1:] != shape or len(table) < steps):
            raise OpegymError(
                f"q must have shape {shape}, or that with a leading axis for {steps} steps; "
                f"found {table.shape}."
            )
        self.table = table.reshape(-1, spaces.size(info.observation_space), shape[-1])

    def on_rows(self, estimand: Estimand) -> tuple[FloatArray, FloatArray]:
        log, v = estimand.log, np.empty(estimand.log.steps)
        layer = np.minimum(log.step, len(self.table) - 1)
        state = spaces.to_index(log.info.observation_space, log.observation)
        for rows, target in estimand.target.probability_blocks():
            v[rows] = (target * self.table[layer[rows], state[rows]]).sum(axis=1)
        return self.table[layer, state, spaces.to_index(log.info.action_space, log.action)], v


class _Tables(NamedTuple):
    """Q and V with the memory states of all steps end to end, and where each step's begin."""

    first_memory: IntArray
    q: FloatArray
    v: FloatArray


class CountedQ:
    """For each fold, the target's values in the model counted from the other folds."""

    def __init__(self, estimand: Estimand) -> None:
        data, pooled = estimand.data.whole, pools_steps(estimand)
        folds = Folding(estimand.options.folds, estimand.options.seed)
        self._timeless = data.horizon is None and pooled and estimand.target.tables.stationary
        # Any Q is valid, and a step's own model is no use where a few long episodes run alone.
        running = np.cumsum(data.summary.by_length[:0:-1, 0])
        steps = None if pooled else max(int((running >= _FEWEST_RUNNING).sum()), 1)
        count = min(folds.number, data.clusters.term_count)
        layers = 1 if pooled else data.longest + 1
        cells = count * layers * data.numbering.states * data.numbering.actions
        # Other targets can use the same models, but large ones are held one at a time.
        model_of = counted_model if cells <= _MOST_CELLS_KEPT else CountedModel

        def tables(fold: int) -> _Tables:
            model = model_of(data, pooled, folds, None if folds.number == 1 else fold)
            q, v = zip(*Rollout(estimand, model, True, steps).values[:-1], strict=True)
            size = model.bytes + count * sum(table.nbytes for table in (*q, *v))
            limits.check_fit("The folds' Q-tables", size, "Use fewer folds, or 'wpdis'.")
            sizes = np.array([len(table) for table in q])
            return _Tables(np.cumsum(sizes) - sizes, np.concatenate(q), np.concatenate(v))

        self._tables = folds_of(estimand.data, *folds).fit(tables)

    def on_rows(self, estimand: Estimand) -> tuple[FloatArray, FloatArray]:
        cells, memory_states = estimand.data.cells, estimand.target.memory_states
        step = estimand.log.step * (not self._timeless)

        def in_fold(tables: _Tables, rows: IntArray) -> FloatArray:
            # Past the rollout's end the target has no mass left, and 0 is as valid as any Q.
            found, within = np.zeros((len(rows), 2)), step[rows] < len(tables.first_memory)
            rows = rows[within]
            where = (tables.first_memory[step[rows]] + memory_states[rows], cells.state[rows])
            found[within, 0], found[within, 1] = (
                tables.q[*where, cells.action[rows]],
                tables.v[where],
            )
            return found

        q, v = self._tables.predict(estimand.data, np.arange(len(step)), in_fold, 2).T
        return q, v

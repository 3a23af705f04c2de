"""Q and V for the doubly robust estimators: given, or fitted on other episodes than they correct."""

from typing import NamedTuple, Protocol

import numpy as np

from opegym_core import limits
from opegym_core.arrays import FloatArray, IntArray, numbers
from opegym_core.data import spaces
from opegym_core.errors import OpegymError
from opegym_evaluators.data import Estimand, cached, share
from opegym_evaluators.data.excerpt import on_excerpt
from opegym_evaluators.nuisance.counted import CountedModel, Folds, counted_model
from opegym_evaluators.nuisance.fitted_q import cross_fitted
from opegym_evaluators.nuisance.outcomes import fit_outcomes
from opegym_evaluators.nuisance.pooling import pools_steps
from opegym_evaluators.nuisance.propensities import Propensities, fit_propensities
from opegym_evaluators.nuisance.rollout import Rollout
from opegym_evaluators.nuisance.sampled_q import SampledBackups, SampledOutcomes
from opegym_evaluators.nuisance.weights import log_weights

_MOST_CELLS_KEPT = 5_000_000
_FEWEST_RUNNING = 5


class QFunction(Protocol):
    def on_rows(self, part: Estimand) -> tuple[FloatArray, FloatArray]:
        """Return Q(o_t, a_t) and V(o_t) for each row."""


@cached
def fit_q_function(estimand: Estimand) -> QFunction:
    if estimand.options.q is not None:
        return GivenQ(estimand)
    if estimand.options.q_model is None and estimand.counts_serve:
        return ZeroQ() if estimand.data.dwarfed_by_its_table else CountedQ(estimand)
    if not estimand.data.in_memory:
        return _fit_on_excerpt(estimand)
    return regressed_q(estimand, fit_propensities(estimand))


def _fit_on_excerpt(estimand: Estimand) -> QFunction:
    rows = on_excerpt(estimand)
    if estimand.options.q_model is not None or estimand.data.summary.longest > 1:
        return SampledBackups(rows)
    propensities = fit_propensities(estimand)
    logs = log_weights(rows, propensities, None)
    return SampledOutcomes.fit(rows, share(logs, logs.max()))


def model_name(q_function: QFunction | None) -> str | None:
    """Return the kind of model, if held-out loss chose it."""
    return q_function.model if isinstance(q_function, RegressedQ | SampledOutcomes) else None


def regressed_q(estimand: Estimand, propensities: Propensities) -> "RegressedQ":
    if estimand.options.q_model is None and estimand.data.summary.longest == 1:
        logs = log_weights(estimand, propensities, None)
        return RegressedQ(*fit_outcomes(estimand, share(logs, logs.max())))
    return RegressedQ(*cross_fitted(estimand))


class GivenQ:
    """The option `q`: a table shaped like a policy's."""

    def __init__(self, estimand: Estimand) -> None:
        info, table = estimand.data.info, numbers("q", estimand.options.q)
        shape = (*spaces.table_shape(info.observation_space), spaces.size(info.action_space))
        steps = estimand.data.summary.longest
        if table.shape != shape and (table.shape[1:] != shape or len(table) < steps):
            raise OpegymError(
                f"q must have shape {shape}, or that with a leading axis for {steps} steps; "
                f"found {table.shape}."
            )
        self.table = table.reshape(-1, spaces.size(info.observation_space), shape[-1])

    def on_rows(self, part: Estimand) -> tuple[FloatArray, FloatArray]:
        log, v = part.log, np.empty(part.log.steps)
        layer = np.minimum(log.step, len(self.table) - 1)
        state = spaces.to_index(log.info.observation_space, log.observation)
        for rows, target in part.target.probability_blocks():
            v[rows] = (target * self.table[layer[rows], state[rows]]).sum(axis=1)
        return self.table[layer, state, spaces.to_index(log.info.action_space, log.action)], v


class RegressedQ:
    """From regressors on the features, which need the whole log in memory."""

    def __init__(self, q: FloatArray, v: FloatArray, model: str | None = None) -> None:
        #: The kind of model, if held-out loss chose it.
        self._values, self.model = (q, v), model

    def on_rows(self, part: Estimand) -> tuple[FloatArray, FloatArray]:
        return self._values


class ZeroQ:
    """For a table that is all but empty. Any Q is valid, and with 0 the weights work alone."""

    def on_rows(self, part: Estimand) -> tuple[FloatArray, FloatArray]:
        return np.zeros(part.log.steps), np.zeros(part.log.steps)


class _Tables(NamedTuple):
    """Q and V with the memory states of all steps end to end, and where each step's begin."""

    first_memory: IntArray
    q: FloatArray
    v: FloatArray


class CountedQ:
    """For each fold, the target's values in the model counted from the other folds."""

    def __init__(self, estimand: Estimand) -> None:
        data, pooled = estimand.data, pools_steps(estimand)
        self._folds = folds = Folds(estimand.options.folds, estimand.options.seed)
        self._timeless = data.horizon is None and pooled and estimand.target.tables.stationary
        # Any Q is valid, and a step's own model is no use where a few long episodes run alone.
        running = np.cumsum(data.summary.by_length[:0:-1, 0])
        steps = None if pooled else max(int((running >= _FEWEST_RUNNING).sum()), 1)
        count = min(folds.number, data.clusters.term_count)
        layers = 1 if pooled else data.summary.longest + 1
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

        self._tables = [tables(fold) for fold in range(count)]

    def on_rows(self, part: Estimand) -> tuple[FloatArray, FloatArray]:
        log, cells = part.log, part.data.cells
        fold = part.data.clusters.folds(*self._folds)[log.episode]
        step = np.zeros_like(log.step) if self._timeless else log.step
        q, v = np.zeros((2, log.steps))
        for held_out, tables in enumerate(self._tables):
            # Past the rollout's end the target has no mass left, and 0 is as valid as any Q.
            rows = np.flatnonzero((fold == held_out) & (step < len(tables.first_memory)))
            memory = tables.first_memory[step[rows]] + part.target.memory_states[rows]
            q[rows] = tables.q[memory, cells.state[rows], cells.action[rows]]
            v[rows] = tables.v[memory, cells.state[rows]]
        return q, v

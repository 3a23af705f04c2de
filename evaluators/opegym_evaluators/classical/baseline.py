"""Q and V for the doubly robust estimators: given, or fitted on other episodes than they correct."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opegym_core.arrays import FloatArray, IntArray, numbers
from opegym_core.data import spaces
from opegym_core.errors import OpegymError
from opegym_evaluators.classical.model import roll_out
from opegym_evaluators.question import Question

#: Returns Q(o_t, a_t) and V(o_t) for each row of a part.
Baseline = Callable[[Question], tuple[FloatArray, FloatArray]]
_FEWEST_RUNNING = 5


class GivenQ:
    """The option `q`: a table shaped like a policy's."""

    def __init__(self, question: Question) -> None:
        info, table = question.evidence.info, numbers("q", question.options.q)
        shape = (*spaces.table_shape(info.observation_space), spaces.size(info.action_space))
        steps = question.evidence.longest
        if table.shape != shape and (table.shape[1:] != shape or len(table) < steps):
            raise OpegymError(
                f"q must have shape {shape}, or that with a leading axis for {steps} steps; "
                f"found {table.shape}."
            )
        self.table = table.reshape(-1, spaces.size(info.observation_space), shape[-1])

    def __call__(self, part: Question) -> tuple[FloatArray, FloatArray]:
        log, v = part.log, np.empty(part.log.steps)
        layer = np.minimum(log.step, len(self.table) - 1)
        state = spaces.to_index(log.info.observation_space, log.observation)
        for rows, chances in part.target.probability_blocks():
            v[rows] = (chances * self.table[layer[rows], state[rows]]).sum(axis=1)
        return self.table[layer, state, spaces.to_index(log.info.action_space, log.action)], v


def fit_baseline(question: Question) -> Baseline:
    evidence, folds = question.evidence, question.options.folds
    if question.options.q is not None:
        return GivenQ(question)
    if not question.has_tables or question.options.q_model is not None:
        _ = question.log  # A regressor needs all the rows.
        from opegym_evaluators.features.fitted_q import cross_fitted  # Loads scikit-learn.

        return cross_fitted
    # Any baseline is valid, and a step's own model is no use where a few long episodes run alone.
    running = np.cumsum(evidence.census.by_length[:0:-1, 0])
    steps = None if question.pooled else max(int((running >= _FEWEST_RUNNING).sum()), 1)
    tables = []
    for fold in range(min(folds, evidence.episodes)):
        rollout = roll_out(question, True, None if folds == 1 else fold, steps)
        sizes = np.array([len(table) for table in rollout.q_values])
        tables.append(
            (
                np.cumsum(sizes) - sizes,
                np.concatenate(rollout.q_values),
                np.concatenate(rollout.values),
            )
        )
    timeless = evidence.horizon is None and question.pooled and question.target.tables.stationary
    return partial(_from_folds, tables, timeless)


def _from_folds(
    tables: list[tuple[IntArray, FloatArray, FloatArray]], timeless: bool, part: Question
) -> tuple[FloatArray, FloatArray]:
    log, cells, fold = part.log, part.evidence.cells, part.evidence.episode % part.options.folds
    q, v = np.zeros(log.steps), np.zeros(log.steps)
    step = np.zeros_like(log.step) if timeless else log.step
    for held_out, (first_memory, q_values, values) in enumerate(tables):
        # Past the rollout's end the target has no mass left, and 0 is as valid as any baseline.
        rows = np.flatnonzero((fold == held_out) & (step < len(first_memory)))
        memory = first_memory[step[rows]] + part.target.memory_states[rows]
        q[rows] = q_values[memory, cells.state[rows], cells.action[rows]]
        v[rows] = values[memory, cells.state[rows]]
    return q, v

"""Q and V for the doubly robust estimators, fitted on other episodes than those they correct."""

import numpy as np

from opegym_core.arrays import FloatArray
from opegym_evaluators.classical.model import roll_out
from opegym_evaluators.question import Question


def cross_fitted_values(question: Question) -> tuple[FloatArray, FloatArray]:
    """Return Q(o_t, a_t) and V(o_t) for each row."""
    if not question.has_tables or question.options.q_model is not None:
        from opegym_evaluators.features.fitted_q import cross_fitted  # Loads scikit-learn.

        return cross_fitted(question)
    log, cells = question.log, question.evidence.cells
    q, v = np.zeros(log.steps), np.zeros(log.steps)
    fold = np.arange(len(log)) % (folds := question.options.folds)
    timeless = (
        question.evidence.horizon is None and question.pooled and question.target.tables.stationary
    )
    step = np.zeros_like(log.step) if timeless else log.step
    for held_out in range(min(folds, len(log))):
        rollout = roll_out(question, (fold != held_out) | (folds == 1), backoff=True)
        # Past the rollout's end the target has no mass left, and 0 is as valid as any baseline.
        rows = np.flatnonzero((fold == held_out)[log.episode] & (step < len(rollout.stages)))
        sizes = np.array([len(table) for table in rollout.q_values])
        memory = (np.cumsum(sizes) - sizes)[step[rows]] + question.target.memory_states[rows]
        q[rows] = np.concatenate(rollout.q_values)[memory, cells.state[rows], cells.action[rows]]
        v[rows] = np.concatenate(rollout.values)[memory, cells.state[rows]]
    return q, v

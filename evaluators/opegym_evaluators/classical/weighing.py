"""A question's importance weights, from recorded, counted or fitted propensities."""

import numpy as np

from opegym_core import spaces
from opegym_core.arrays import FloatArray, IntArray, ratio, totals
from opegym_core.errors import NotApplicableError
from opegym_evaluators import coverage, validity
from opegym_evaluators.cells import combine
from opegym_evaluators.classical.weights import Weights, running_sum
from opegym_evaluators.question import Answer, Question

_NEVER = 0.01  # A fitted propensity below this stands for an action that the logger avoids.


def propensity_source(question: Question) -> str:
    """By default, recorded propensities are used if the log has believable ones."""
    options, propensity = question.options, question.log.propensity
    if options.propensity == "recorded" and (propensity is None or np.isnan(propensity).any()):
        raise NotApplicableError(
            "The log lacks a propensity on some or all steps. Name their column with "
            "read_log(..., propensity=), or use propensity='estimated'."
        )
    by_default = options.propensity is None and options.propensity_model is None
    if options.propensity == "recorded" or (by_default and question.evidence.has_true_propensities):
        return "recorded"
    return (
        "counted" if question.evidence.discrete and options.propensity_model is None else "fitted"
    )


class Weighing:
    """`log` holds the finished episodes, which are `rows` of the question's log."""

    def __init__(self, question: Question, source: str | None = None) -> None:
        whole, finished = question.log, question.log.finished
        if not finished.any():
            raise NotApplicableError(
                "No episode in the log has finished, so there is no whole return to weigh. Mark "
                "endings as terminated or truncated, declare horizon=, or use the method 'model'."
            )
        self.question, self.source = question, source or propensity_source(question)
        self.rows = slice(None) if finished.all() else finished[whole.episode]
        self.log = whole if finished.all() else whole[finished]
        taken = question.target.taken[self.rows]
        if self.source == "counted":
            cells = question.evidence.cells
            self._situation = combine(self.log.step, cells.state[self.rows])
            self._cell = combine(self._situation, cells.action[self.rows])
        elif self.source == "fitted":
            from opegym_evaluators.features.propensities import (
                fitted_chances,
            )  # Loads scikit-learn.

            self._chances = fitted_chances(question.evidence, question.options)
            self._action = spaces.to_index(whole.info.action_space, whole.action)
        self.weights = Weights(self.log, taken / self.propensities(), question.options.clip)

    def propensities(self, episode_weight: FloatArray | None = None) -> FloatArray:
        """Return each row's propensity. Counted ones can be recounted with weights on episodes."""
        if self.source == "fitted":
            return self._chances[np.arange(len(self._action)), self._action][self.rows]
        if self.source == "recorded":
            assert self.log.propensity is not None
            return self.log.propensity
        weight = None if episode_weight is None else episode_weight[self.log.episode]
        situation, cell = (
            np.bincount(group, weight)[group] for group in (self._situation, self._cell)
        )
        return np.where(cell > 0, ratio(cell, situation), 1.0)

    def counting_influence(self, by_row: FloatArray) -> FloatArray:
        """Return each episode's influence through counted frequencies, from the terms that they scale.

        Counting removes the noise of the logger's own draws, so without this intervals are too wide.
        """
        log = self.log
        downstream = (
            np.add.reduceat(by_row, log.first_rows)[log.episode] - running_sum(log, by_row) + by_row
        )
        return np.add.reduceat(
            _means(self._situation, downstream) - _means(self._cell, downstream), log.first_rows
        )

    def vouch(self, answer: Answer) -> None:
        """Add the assumptions and checks that these propensities bring."""
        question, recorded = self.question, self.source == "recorded"
        answer.diagnostics["propensities"] = "recorded" if recorded else "estimated"
        if recorded and (problem := question.evidence.propensity_problem) is not None:
            answer.warnings.append(problem)
        if recorded:
            answer.assumptions.append(validity.TRUE_PROPENSITIES)
            return
        if self.source == "counted":
            answer.assumptions.append(
                "The logger's probabilities are its frequencies by step and observation."
            )
        else:
            from opegym_evaluators.features.propensities import miscalibration

            answer.assumptions.append(
                "The logger's probabilities are estimated by a classifier on the observation."
            )
            answer.warnings += filter(None, [miscalibration(self._chances, self._action)])
        validity.require_no_confounding(question, answer)
        validity.require_fixed_logger(question, answer)

    def uncovered_share(self) -> float:
        """Return the share of the target's episodes that reach an action the logger never takes."""
        log, target = self.question.log, self.question.target
        if log.info.action_space.counts is None:
            return 0.0
        off_log = np.zeros(log.steps)
        if self.source == "recorded" and (self.propensities() == 1).all():
            off_log = 1 - target.taken
        elif self.source == "fitted":
            off_log = (target.chances * (self._chances < _NEVER)).sum(axis=1)
        elif self.question.evidence.discrete:
            cells = self.question.evidence.cells
            for group in (cells.state, combine(log.step, cells.state)):
                visits, seen = np.bincount(group), np.unique(group * cells.actions + cells.action)
                for rows, chances in target.probability_blocks():
                    tried = np.isin(
                        group[rows, None] * cells.actions + np.arange(cells.actions), seen
                    )
                    shunned = ~tried & coverage.is_shunned(visits[group[rows], None], chances)
                    off_log[rows] = np.maximum(off_log[rows], (chances * shunned).sum(axis=1))
        before = np.roll(self.weights.values, 1)
        before[self.log.first_rows] = 1
        return min(float(before @ off_log[self.rows]) / len(self.log), 1.0)


def _means(group: IntArray, values: FloatArray) -> FloatArray:
    sizes = np.bincount(group)
    return ratio(totals(group, values, len(sizes)), sizes)[group]

"""The propensities behind the weights: recorded, or counted from the log."""

from dataclasses import dataclass

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray, ratio, totals
from opegym_core.errors import NotApplicableError
from opegym_evaluators.cells import combine
from opegym_evaluators.question import Question


def uses_recorded(question: Question) -> bool:
    """Return whether to use recorded propensities: by default, if the log has believable ones."""
    choice, propensity = question.options.propensity, question.log.propensity
    if choice == "recorded" and (propensity is None or np.isnan(propensity).any()):
        raise NotApplicableError(
            "The log lacks a propensity on some or all steps. Name their column with "
            "read_log(..., propensity=), or use propensity='estimated'."
        )
    return question.evidence.has_true_propensities if choice is None else choice == "recorded"


@dataclass(frozen=True)
class CountedPropensities:
    """The frequency of each row's action among the rows with its step and observation."""

    situation: IntArray
    cell: IntArray

    @classmethod
    def of(cls, question: Question, rows: BoolArray | slice) -> "CountedPropensities":
        cells = question.evidence.cells
        situation = combine(question.log.step[rows], cells.state[rows])
        return cls(situation, combine(situation, cells.action[rows]))

    @property
    def values(self) -> FloatArray:
        return np.asarray(
            np.bincount(self.cell)[self.cell] / np.bincount(self.situation)[self.situation]
        )

    def correction(self, downstream: FloatArray) -> FloatArray:
        """Return each row's influence through the frequencies, from the terms that its ratio scales.

        Counting removes the noise of the logger's own draws, so intervals without this are too wide.
        """
        return _group_means(self.situation, downstream) - _group_means(self.cell, downstream)


def _group_means(group: IntArray, values: FloatArray) -> FloatArray:
    sizes = np.bincount(group)
    return ratio(totals(group, values, len(sizes)), sizes)[group]

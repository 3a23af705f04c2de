"""A policy of the observation and the step: one rule for each run of steps."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data.lazy import pd
from opegym_core.models.basis import Basis
from opegym_core.policies.learned.base import Inputs, LearnedPolicy
from opegym_core.policies.learned.controller import steps_in_words
from opegym_core.policies.learned.model import Gaps, best_allowed
from opegym_core.policies.learned.schema import Features
from opegym_core.policies.learned.tree import TreePolicy

#: In place of a label's code, these stand for a column's number, for whether that is missing, and for
#: whether the row allows the action that has the column's index.
NUMBER, MISSING, ALLOWED = -2, -3, -4
_MOST_LABELS, FEW_NUMBERS = 50, 12


class Terms(NamedTuple):
    """Standardised inputs. Each is of one of the `columns`, and says whether it has one of the `codes`."""

    columns: IntArray
    codes: IntArray
    mean: FloatArray
    spread: FloatArray
    #: A number beyond those that the log showed counts as the nearest that it did.
    low: FloatArray
    high: FloatArray

    @classmethod
    def of(cls, features: Features, masks: BoolArray | None) -> "Terms":
        """Return those that vary of the masks, and of each column's number, gaps and common labels."""
        pairs = [(action, ALLOWED) for action in range(0 if masks is None else masks.shape[1])]
        for index, column in enumerate(features.schema.columns):
            if column.holds_numbers:
                pairs += [(index, NUMBER), (index, MISSING)]
            if column.labels and (
                not column.holds_numbers or 2 < len(column.labels) <= FEW_NUMBERS
            ):
                commonest = np.argsort(-np.bincount(features.codes(index)), kind="stable")
                pairs += [(index, code) for code in commonest[:_MOST_LABELS].tolist()]
        columns, codes = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        values = raw_terms(features, masks, columns, codes)
        varies = np.fmax.reduce(values) > np.fmin.reduce(values)
        values = values[:, varies]
        summaries = (f(values, axis=0) for f in (np.nanmean, np.nanstd, np.nanmin, np.nanmax))
        return cls(columns[varies], codes[varies], *summaries)

    def __call__(self, features: Features, allowed: BoolArray | None) -> FloatArray:
        values = raw_terms(features, allowed, self.columns, self.codes).clip(self.low, self.high)
        return np.asarray(np.nan_to_num((values - self.mean) / self.spread))


def raw_terms(
    features: Features, allowed: BoolArray | None, columns: IntArray, codes: IntArray
) -> FloatArray:
    values = np.empty((len(features), len(codes)), order="F")
    for index, (column, code) in enumerate(zip(columns.tolist(), codes.tolist(), strict=True)):
        if code >= 0:
            values[:, index] = features.codes(column) == code
        elif code == ALLOWED:
            values[:, index] = True if allowed is None else allowed[:, column]
        else:
            numbers = features.numbers(column)
            values[:, index] = numbers if code == NUMBER else np.isnan(numbers)
    return values


class Ratings(NamedTuple):
    """What rates each action. The `coefficients` of the basis are by (run of steps, function, action)."""

    terms: Terms
    basis: Basis
    gaps: Gaps
    coefficients: FloatArray

    def best(self, features: Features, run: IntArray, allowed: BoolArray | None) -> IntArray:
        inputs = self.terms(features, allowed)
        ratings = np.empty((len(run), self.coefficients.shape[2]))
        for each in np.unique(run):
            ratings[run == each] = self.basis(inputs[run == each]) @ self.coefficients[each]
        return best_allowed(ratings, self.gaps.open_to(inputs, allowed))


@dataclass(eq=False, repr=False)
class Regime(LearnedPolicy):
    """A tree for the steps from each of the `starts`. Where there are `ratings`, trees only sum them up."""

    kind = "regime"
    starts: list[int]
    trees: list[TreePolicy]
    ratings: Ratings | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.uses_step = len(self.starts) > 1

    def _chances(self, inputs: Inputs) -> FloatArray:
        run = np.searchsorted(self.starts, inputs.step, "right") - 1
        chances = np.zeros((len(run), len(self.schema.action_labels)))
        if self.ratings is not None:
            best = self.ratings.best(inputs.features, run, inputs.allowed)
            return np.asarray(best[:, None] == np.arange(chances.shape[1]), dtype=np.float64)
        for each in np.unique(run):
            chances[run == each] = self.trees[each]._chances(inputs)[run == each]
        return chances

    def _label_columns(self) -> list[int]:
        if self.ratings is None:
            return sorted({column for tree in self.trees for column in tree._label_columns()})
        return super()._label_columns()

    def heading(self) -> str:
        if self.ratings is None:
            return "Rules for each stage, counted from 0. The last stage's serve any later one."
        return (
            "At each step it takes the action that a fitted function rates highest. These rules "
            "are a rough summary of that. For a policy that is exactly its rules, give depth=."
        )

    def to_pandas(self) -> "pd.DataFrame":
        tables = [tree.to_pandas() for tree in self.trees]
        table = pd.concat(
            dict(zip(steps_in_words(self.starts), tables, strict=True)), names=["steps"]
        )
        return table.reset_index(level=0).reset_index(drop=True)

"""A policy of the observation and the step: one rule for each run of steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data.lazy import pd
from opegym_core.models.basis import Basis
from opegym_core.policies.learned.base import Inputs, LearnedPolicy
from opegym_core.policies.learned.model import best_allowed
from opegym_core.policies.learned.schema import Features, Schema
from opegym_core.policies.learned.tree import TreePolicy, indices_in

#: In place of a label's code, these stand for a column's number, for whether that is missing, and for
#: whether the row allows the action that has the column's index.
NUMBER, MISSING, ALLOWED = -2, -3, -4


class Terms(NamedTuple):
    """Standardised inputs. Each is of one of the `columns`, and says whether it has one of the `codes`."""

    columns: IntArray
    codes: IntArray
    mean: FloatArray
    spread: FloatArray
    #: A number beyond those that the log showed counts as the nearest that it did.
    low: FloatArray
    high: FloatArray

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


class Gaps(NamedTuple):
    """Boxes of inputs, from `low` to `high`, and by (box, action) what the logger `avoided` there."""

    low: FloatArray
    high: FloatArray
    avoided: FloatArray

    def open_to(self, inputs: FloatArray, allowed: BoolArray | None) -> BoolArray:
        """Return the allowed actions by row, less those avoided unless that would leave none."""
        allowed = (
            np.ones((len(inputs), self.avoided.shape[1]), bool) if allowed is None else allowed
        )
        kept = allowed.copy()
        for low, high, avoided in zip(*self, strict=True):
            kept[((low < inputs) & (inputs <= high)).all(axis=1)] &= avoided == 0
        return np.where(kept.any(axis=1, keepdims=True), kept, allowed)


class Ratings(NamedTuple):
    """What rates each action. The `coefficients` of the basis are by (run of steps, function, action)."""

    terms: Terms
    basis: Basis
    gaps: Gaps
    coefficients: FloatArray

    def best(self, features: Features, run: IntArray, allowed: BoolArray | None) -> IntArray:
        inputs, ratings = (
            self.terms(features, allowed),
            np.empty((len(run), self.coefficients.shape[2])),
        )
        for each in np.unique(run):
            ratings[run == each] = self.basis(inputs[run == each]) @ self.coefficients[each]
        return best_allowed(ratings, self.gaps.open_to(inputs, allowed))


class Regime(LearnedPolicy):
    """A tree for the steps from each of the `starts`. Where there are `ratings`, trees only sum them up."""

    kind = "regime"

    def __init__(
        self,
        starts: Sequence[int],
        trees: Sequence[TreePolicy],
        ratings: Ratings | None = None,
    ) -> None:
        super().__init__(trees[0].schema, obeys_masks=trees[0].obeys_masks)
        self._starts, self._trees, self._ratings = list(starts), trees, ratings
        self.uses_step = len(starts) > 1

    def _chances(self, inputs: Inputs) -> FloatArray:
        run = np.searchsorted(self._starts, inputs.step, "right") - 1
        chances = np.zeros((len(run), len(self.schema.action_labels)))
        if self._ratings is not None:
            best = self._ratings.best(inputs.features, run, inputs.allowed)
            return np.asarray(best[:, None] == np.arange(chances.shape[1]), dtype=np.float64)
        for each in np.unique(run):
            chances[run == each] = self._trees[each]._chances(inputs)[run == each]
        return chances

    def _label_columns(self) -> list[int]:
        if self._ratings is None:
            return sorted({column for tree in self._trees for column in tree._label_columns()})
        return [index for index, each in enumerate(self.schema.columns) if not each.holds_numbers]

    def heading(self) -> str:
        if self._ratings is None:
            return "Rules for each stage, counted from 0. The last stage's serve any later one."
        return (
            "At each step it takes the action that a fitted function rates highest. These rules "
            "are a rough summary of that. For a policy that is exactly its rules, give depth=."
        )

    def to_pandas(self) -> "pd.DataFrame":
        ends = [*self._starts[1:], None]
        steps = [
            f"{start} on"
            if end is None
            else f"{start} to {end - 1}"
            if end > start + 1
            else str(start)
            for start, end in zip(self._starts, ends, strict=True)
        ]
        for tree in self._trees:
            tree.obeys_masks = self.obeys_masks
        tables = {x: tree.to_pandas() for x, tree in zip(steps, self._trees, strict=True)}
        return pd.concat(tables, names=["steps"]).reset_index(level=0).reset_index(drop=True)

    def _contents(self) -> dict[str, Any]:
        contents = {"starts": self._starts, "trees": [tree._contents() for tree in self._trees]}
        if (ratings := self._ratings) is None:
            return contents
        parts = {
            name: {key: _to_json(array) for key, array in getattr(ratings, name)._asdict().items()}
            for name in _PARTS
        }
        return contents | parts | {"coefficients": _to_json(ratings.coefficients)}

    @classmethod
    def _from_contents(cls, schema: Schema, contents: Mapping[str, Any]) -> Self:
        trees = [TreePolicy._from_contents(schema, each) for each in contents["trees"]]
        starts = indices_in(contents["starts"], 2**62)
        if len(starts) != len(trees) or starts[0] or (np.diff(starts) <= 0).any():
            raise ValueError(f"expected a first step for each tree, and found {starts}")
        if "coefficients" not in contents:
            return cls(starts, trees)
        terms, basis, gaps = (
            kind(**{key: _from_json(array) for key, array in contents[name].items()})
            for name, kind in _PARTS.items()
        )
        ratings = Ratings(terms, basis, gaps, _from_json(contents["coefficients"]))
        if ratings.coefficients.shape != (len(starts), basis.width, len(schema.action_labels)):
            raise ValueError("its coefficients do not fit its steps, basis and actions")
        blank = np.zeros((1, schema.observations.width), dtype=np.int64)
        ratings.best(Features(schema, blank), blank[:, 0], None)  # Raises if its parts disagree.
        return cls(starts, trees, ratings)


_PARTS: dict[str, Any] = {"terms": Terms, "basis": Basis, "gaps": Gaps}


def _to_json(array: Any) -> dict[str, Any]:
    whole = array.dtype.kind == "i"
    return {"shape": array.shape, "whole": whole, "values": array.ravel().tolist()}


def _from_json(data: Mapping[str, Any]) -> Any:
    return np.array(data["values"], np.int64 if data["whole"] else np.float64).reshape(
        data["shape"]
    )

"""A policy that takes the action that a user's scikit-learn model prefers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data.lazy import pd
from opegym_core.errors import OpegymError
from opegym_core.policies.learned.base import NOTHING, Inputs, LearnedPolicy

_TIE_BREAK, _FAR = 1e-9, 1e30


class Gaps(NamedTuple):
    """Boxes of inputs, from `low` to `high`, and by (box, action) what the logger `avoided` there."""

    low: FloatArray
    high: FloatArray
    avoided: BoolArray

    @classmethod
    def of(cls, classifier: Any, avoided: BoolArray) -> "Gaps":
        """Return the boxes of a scikit-learn tree's nodes, given `avoided` by (node, action)."""
        tree, boxes = classifier.tree_, avoided.any(axis=1)
        low = np.full((tree.node_count, tree.n_features), -_FAR)
        high = -low
        for node in np.flatnonzero(tree.children_left >= 0):
            left, right = tree.children_left[node], tree.children_right[node]
            low[[left, right]], high[[left, right]] = low[node], high[node]
            high[left, tree.feature[node]] = low[right, tree.feature[node]] = tree.threshold[node]
        return cls(low[boxes], high[boxes], avoided[boxes])

    def on_rows(self, inputs: FloatArray) -> BoolArray:
        """Return what is avoided, by (row, action)."""
        found = np.zeros((len(inputs), self.avoided.shape[1]), dtype=bool)
        for low, high, avoided in zip(*self, strict=True):
            cut = np.flatnonzero((low > -_FAR) | (high < _FAR))
            found[((low[cut] < inputs[:, cut]) & (inputs[:, cut] <= high[cut])).all(1)] |= avoided
        return found

    def open_to(self, inputs: FloatArray, allowed: BoolArray | None) -> BoolArray:
        """Return the allowed actions by row, less those avoided unless that would leave none."""
        possible = True if allowed is None else allowed
        kept = possible & ~self.on_rows(inputs)
        return np.where(kept.any(axis=1, keepdims=True), kept, possible)


class Fitted(NamedTuple):
    """The `models` are one classifier, or a regressor for each action."""

    models: list[Any]
    #: Turns the frame into numbers, for the guard and for models that do not read labels.
    encoder: Any
    guard: Gaps | None


class Pricing(NamedTuple):
    """With this `chance`, take the action whose rating less its price is highest."""

    chance: float
    prices: tuple[float, ...]


def best_allowed(ratings: FloatArray, allowed: BoolArray | None) -> IntArray:
    """Return each row's allowed action of the highest rating, or `NOTHING`."""
    if allowed is None:
        return np.asarray(ratings.argmax(axis=1))
    best = np.where(allowed, ratings, -np.inf).argmax(axis=1)
    return np.where(allowed.any(axis=1), best, NOTHING)


@dataclass(eq=False, repr=False)
class ModelPolicy(LearnedPolicy):
    """It chooses among `actions`. Prices, for each unit of any cost, keep it to a budget."""

    kind = "model"
    actions: IntArray
    fitted: Fitted
    read_labels: bool
    #: How much lower an action is rated where the guard stops it.
    penalty: float = 0.0
    pricings: tuple[Pricing, ...] = ()

    def ratings(self, frame: "pd.DataFrame") -> FloatArray:
        """Return the ratings by (row, index in `actions`), before any price."""
        _, encoder, guard = self.fitted
        try:
            encoded = encoder.transform(frame)
            ratings = self._predictions(frame if self.read_labels else encoded)
        except (TypeError, ValueError) as error:
            raise OpegymError(f"The policy's model cannot take these rows: {error}") from error
        stopped = 0 if guard is None else guard.on_rows(encoded)
        # Actions come best first, so that a model which rates them alike takes the best on average.
        order = _TIE_BREAK * self.penalty * np.arange(len(self.actions))
        return np.asarray(ratings - self.penalty * stopped - order)

    def _predictions(self, inputs: Any) -> FloatArray:
        from sklearn.base import is_classifier

        first = self.fitted.models[0]
        if not is_classifier(first):
            return np.column_stack([model.predict(inputs) for model in self.fitted.models])
        ratings = np.zeros((len(inputs), len(self.actions)))
        if hasattr(first, "predict_proba"):
            ratings[:, first.classes_] = first.predict_proba(inputs)
        elif hasattr(first, "decision_function"):
            margins = first.decision_function(inputs)
            margins = np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
            ratings[:, first.classes_] = 1 + margins / (1 + np.abs(margins))
        else:
            ratings[:, first.classes_] = first.predict(inputs)[:, None] == first.classes_
        return ratings

    def _chances(self, inputs: Inputs) -> FloatArray:
        ratings = self.ratings(inputs.features.to_frame())
        allowed = None if inputs.allowed is None else inputs.allowed[:, self.actions]
        chances = np.zeros((len(ratings), len(self.schema.action_labels)))
        cost = 1 if self.cap is None else self.cap.costs_on(inputs.features)[:, self.actions]
        for chance, prices in self.pricings:
            best = best_allowed(ratings - cost * np.array(prices), allowed)
            chances[:, self.actions] += chance * (best[:, None] == np.arange(len(self.actions)))
        return chances

    def _worth(self, inputs: Inputs) -> FloatArray:
        worth = np.zeros((len(inputs.features), len(self.schema.action_labels)))
        worth[:, self.actions] = self.ratings(inputs.features.to_frame())
        return worth

    def heading(self) -> str:
        model = " ".join(repr(self.fitted.models[0]).split())
        return f"Each row gets the action whose rating by {model}, less its price, is highest."

    def to_pandas(self) -> "pd.DataFrame":
        labels = [self.schema.action_labels[action] for action in self.actions]
        prices = sum(chance * np.array(prices) for chance, prices in self.pricings)
        return pd.DataFrame({self.schema.action_name: labels, "price": prices})

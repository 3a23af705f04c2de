"""A policy that takes the action that a user's scikit-learn model prefers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray
from opegym_core.data.lazy import pd
from opegym_core.errors import OpegymError
from opegym_core.policies.learned.base import Inputs, LearnedPolicy
from opegym_core.policies.learned.schema import Features, Schema
from opegym_core.policies.learned.stored_models import (
    changed,
    from_text,
    probes_of,
    require_same_ratings,
    to_text,
)
from opegym_core.policies.learned.tree import NOTHING, indices_in, require_chances

_TIE_BREAK = 1e-9


class Guard(NamedTuple):
    """Where the logger all but never took each action: `avoided` is by (node of `tree`, action)."""

    tree: Any
    avoided: BoolArray

    def on_rows(self, encoded: FloatArray) -> BoolArray:
        return np.asarray(self.avoided[self.tree.apply(encoded)])


class Preferences(NamedTuple):
    """Fitted models that rate so many `actions`: one classifier, or a regressor for each."""

    actions: int
    models: Sequence[Any]
    #: Turns the frame into numbers, for the guard and for models that do not `read_labels`.
    encoder: Any
    read_labels: bool
    guard: Guard | None
    #: How much lower an action is rated where the guard stops it.
    penalty: float = 0.0

    def on_rows(self, frame: "pd.DataFrame") -> FloatArray:
        try:
            encoded = self.encoder.transform(frame)
            ratings = self._ratings(frame if self.read_labels else encoded)
            stopped = 0 if self.guard is None else self.guard.on_rows(encoded)
        except (TypeError, ValueError) as error:
            raise OpegymError(f"The policy's model cannot take these rows: {error}") from error
        # Actions come best first, so that a model which rates them alike takes the best on average.
        order = _TIE_BREAK * self.penalty * np.arange(self.actions)
        return np.asarray(ratings - self.penalty * stopped - order)

    def _ratings(self, inputs: Any) -> FloatArray:
        from sklearn.base import is_classifier

        first = self.models[0]
        if not is_classifier(first):
            return np.column_stack([model.predict(inputs) for model in self.models])
        ratings = np.zeros((len(inputs), self.actions))
        if hasattr(first, "predict_proba"):
            ratings[:, first.classes_] = first.predict_proba(inputs)
        elif hasattr(first, "decision_function"):
            margins = first.decision_function(inputs)
            margins = np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
            ratings[:, first.classes_] = 1 + margins / (1 + np.abs(margins))
        else:
            ratings[:, first.classes_] = first.predict(inputs)[:, None] == first.classes_
        return ratings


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


class ModelPolicy(LearnedPolicy):
    """It chooses among `actions`. Prices keep it to a budget, and are otherwise 0."""

    kind = "model"
    uses_step = False

    def __init__(
        self,
        schema: Schema,
        actions: Sequence[int],
        preferences: Preferences,
        pricings: Sequence[Pricing],
        *,
        obeys_masks: bool = False,
    ) -> None:
        super().__init__(schema, obeys_masks=obeys_masks)
        self._choices, self._rater, self._pricings = np.array(actions), preferences, pricings

    def _chances(self, inputs: Inputs) -> FloatArray:
        ratings = self._rater.on_rows(inputs.features.to_frame())
        allowed = None if inputs.allowed is None else inputs.allowed[:, self._choices]
        chances = np.zeros((len(ratings), len(self.schema.action_labels)))
        for chance, prices in self._pricings:
            best = best_allowed(ratings - prices, allowed)
            rows = np.flatnonzero(best != NOTHING)
            chances[rows, self._choices[best[rows]]] += chance
        return chances

    def _label_columns(self) -> list[int]:
        return [index for index, each in enumerate(self.schema.columns) if not each.holds_numbers]

    def _rate(self, rows: Array) -> FloatArray:
        return self._rater.on_rows(Features(self.schema, rows).to_frame())

    def heading(self) -> str:
        model = " ".join(repr(self._rater.models[0]).split())
        return f"Each row gets the action whose rating by {model}, less its price, is highest."

    def to_pandas(self) -> "pd.DataFrame":
        labels = [self.schema.action_labels[action] for action in self._choices]
        prices = sum(chance * np.array(prices) for chance, prices in self._pricings)
        return pd.DataFrame({self.schema.action_name: labels, "price": prices})

    def _contents(self) -> dict[str, Any]:
        rater, guard = self._rater, self._rater.guard
        return {
            "actions": self._choices.tolist(),
            "pricings": [pricing._asdict() for pricing in self._pricings],
            "read_labels": rater.read_labels,
            "penalty": rater.penalty,
            "skops": to_text([list(rater.models), rater.encoder, guard and list(guard)]),
            "probes": probes_of(self.schema, self._rate),
        }

    @classmethod
    def _from_contents(cls, schema: Schema, contents: Mapping[str, Any]) -> Self:
        actions = indices_in(contents["actions"], len(schema.action_labels))
        pricings = [
            Pricing(float(each["chance"]), tuple(np.reshape(each["prices"], len(actions)).tolist()))
            for each in contents["pricings"]
        ]
        require_chances([pricing.chance for pricing in pricings])
        probes = contents["probes"]
        try:
            models, encoder, guard = from_text(contents["skops"])
        except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise changed(probes, f"cannot be loaded ({error})") from error
        preferences = Preferences(
            len(actions),
            models,
            encoder,
            contents["read_labels"],
            guard and Guard(*guard),
            float(contents["penalty"]),
        )
        policy = cls(schema, actions, preferences, pricings)
        require_same_ratings(probes, policy._rate, preferences.penalty)
        return policy

"""Targets that show the same slates whatever is observed."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from opegym_core import limits
from opegym_core.arrays import Array, FloatArray, IntArray, numbers
from opegym_core.data import spaces
from opegym_core.data.spaces import Product
from opegym_core.policies.actions import (
    action_in_words,
    encode_actions,
    is_distribution,
    refuse_short_slate,
    slate_in,
)
from opegym_core.policies.base import Policy, Situations, described
from opegym_core.policies.choices import ChoicePolicy, Choices
from opegym_core.policies.tables import ConstantPolicy

# Up to here a row over all slates is cheap, and lets the evaluators look the target up.
_MOST_IN_A_ROW = 100_000


def slate_form(given: object, actions: Product) -> Policy | None:
    """Return the policy for "uniform", one slate or {slate: probability}, and otherwise None."""
    count = math.prod(actions.counts or ())
    if isinstance(given, str):
        few = count <= _MOST_IN_A_ROW
        return described(
            ConstantPolicy(np.full(count, 1 / count)) if few else _UniformSlates(actions),
            "The target fills each slot uniformly at random, so a slate may repeat an item.",
        )
    if (slate := slate_in(given, actions)) is not None:
        if len(slate) == count and not isinstance(given, Mapping) and is_distribution(slate):
            return None
        encoded = encode_actions([_as_labels(slate, actions)], actions)
        choices = Choices.certain(encoded)
        words = f"The target always takes {action_in_words(encoded[0], actions)}."
    elif isinstance(given, Mapping) and _lists_slates(given):
        chances = numbers("The policy's probabilities", list(given.values()))
        choices = Choices.listed([len(given)], encode_actions(list(given), actions), chances)
        words = "The target draws one of the given slates, whatever is observed."
    else:
        refuse_short_slate(given, actions)
        return None
    if count <= _MOST_IN_A_ROW:
        return described(ConstantPolicy(choices.rows(actions)[0]), words)
    return described(_SameSlates(choices, actions), words)


def _lists_slates(given: Mapping[Any, Any]) -> bool:
    pairs = given.items()
    return bool(given) and all(isinstance(key, tuple) and isinstance(p, Real) for key, p in pairs)


def _as_labels(slate: tuple[Any, ...], actions: Product) -> tuple[Any, ...]:
    """The command line gives every item as text."""
    spelt = [{str(x): x for x in getattr(part, "labels", ())} for part in actions.parts]
    return tuple(labels.get(item, item) for item, labels in zip(slate, spelt, strict=True))


class _SameSlates(ChoicePolicy):
    def __init__(self, choices: Choices, actions: Product) -> None:
        super().__init__(actions)
        self._choices = choices

    def choices(self, situations: Situations) -> Choices:
        return self._choices.take(np.zeros_like(situations.step))


class _UniformSlates(Policy):
    uses_step = False
    builds_rows = False

    def __init__(self, actions: Product) -> None:
        self._actions, self._counts = actions, actions.counts or ()

    def probabilities(self, observation: Any, step: IntArray, memory: Array) -> FloatArray:
        count = spaces.size(self._actions)
        instead = "Use 'wpdis' with recorded propensities."
        limits.check_table("The target's probabilities", len(step) * count, instead)
        return np.full((len(step), count), 1 / count)

    def action_probability(self, situations: Situations, action: Array) -> FloatArray:
        return np.full(len(action), 1 / math.prod(self._counts))

    def draw_actions(self, situations: Situations, rng: np.random.Generator) -> Array:
        return rng.integers(self._counts, size=(len(situations.step), len(self._counts)))

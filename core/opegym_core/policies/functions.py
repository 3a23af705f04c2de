"""A function of one observation as a policy over discrete actions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opegym_core.arrays import distributions, numbers
from opegym_core.data import spaces
from opegym_core.data.spaces import Space
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import (
    encode_actions,
    is_distribution,
    is_slate,
    miscounted,
    slate_in,
)
from opegym_core.policies.base import Situations
from opegym_core.policies.choices import ChoicePolicy, Choices
from opegym_core.policies.tables import by_label, unknown_action


class FunctionPolicy(ChoicePolicy):
    """A function from one observation to an action, or to probabilities: a sequence or a dict."""

    description = "The target is a function of one observation."

    def __init__(self, function: Callable[[Any], Any], observations: Space, actions: Space) -> None:
        super().__init__(actions)
        self._function, self._observations = function, observations
        self._count = math.prod(actions.counts or ())

    def choices(self, situations: Situations) -> Choices:
        space, observation = self._observations, situations.observation
        places = np.arange(len(situations.step))
        if spaces.is_finite(space):  # One call serves all the rows with the same observation.
            index, places = np.unique(
                spaces.to_index(space, space.encode(observation)), return_inverse=True
            )
            observation = spaces.values_at(space, index)
        results = [self._function(value) for value in space.unstack(observation)]
        in_rows = any(map(self._is_row, results))
        return (self._from_rows(results) if in_rows else self._from_lists(results)).take(places)

    def _is_row(self, result: Any) -> bool:
        """Tell a probability for each action from an action, which for a slate is a sequence too."""
        if isinstance(result, str | int | Mapping):
            return False
        if slate_in(result, self._actions) is not None:
            return len(result) == self._count and is_distribution(result)
        if is_slate(self._actions):
            return hasattr(result, "__len__") and np.size(result) == self._count
        return bool(np.ndim(result))

    def _listed(self, result: Any) -> Mapping[Any, Any] | None:
        """Return the result if it is {action: probability}."""
        is_listed = isinstance(result, Mapping) and slate_in(result, self._actions) is None
        return result if is_listed else None

    def _from_rows(self, results: list[Any]) -> Choices:
        rows = distributions("The policy function's result", list(map(self._row, results)))
        if rows.ndim == 2 and rows.shape[1] > self._count:
            raise miscounted(rows.shape[1], self._actions)
        if rows.shape[1:] != (self._count,):
            raise OpegymError(
                f"The policy must give {self._count} probabilities for each of {len(rows)} "
                f"observations; found shape {rows.shape}."
            )
        return Choices.among(spaces.from_index(self._actions, np.arange(self._count)), rows)

    def _row(self, result: Any) -> Any:
        if self._is_row(result):
            return result
        if listed := self._listed(result):
            return by_label(listed, self._actions)
        return self._from_lists([result]).rows(self._actions)[0]

    def _from_lists(self, results: list[Any]) -> Choices:
        lists = [self._listed(result) for result in results]
        if {} in lists:
            raise OpegymError("The policy's probabilities must sum to 1; found an empty dict.")
        named: list[Any] = []
        chances: list[Any] = []
        for result, listed in zip(results, lists, strict=True):
            named.extend(listed or [result])
            chances.extend(listed.values() if listed else [1.0])
        try:
            actions = encode_actions(named, self._actions)
        except OpegymError as error:
            if any(lists):
                raise unknown_action(error) from error
            raise OpegymError(
                "A policy function must return an action, a probability for each action, or "
                f"{{action: probability}}. {error}"
            ) from error
        if not any(lists):
            return Choices.certain(actions)
        if (weights := numbers("The policy's probabilities", chances)).ndim != 1:
            raise OpegymError("The policy must give each action one number as its probability.")
        return Choices.listed([len(listed) if listed else 1 for listed in lists], actions, weights)

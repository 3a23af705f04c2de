"""A function of one observation, or a dict by observation, as a policy."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opegym_core.arrays import (
    SUM_TOLERANCE,
    Array,
    IntArray,
    distributions,
    is_distribution,
    numbers,
)
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import encode_actions, is_slate, miscounted, slate_in
from opegym_core.policies.base import BasePolicy, Situations
from opegym_core.policies.choices import (
    ChoicePolicy,
    Choices,
    DosePolicy,
    FixedDosePolicy,
    FixedDoses,
)
from opegym_core.policies.densities import Densities, Density, is_frozen

# A batch's density is believed if this many of its rows get the same one alone.
_ROWS_COMPARED = 8
_MOST_REMEMBERED = 200_000
#: Enough calls to catch a function that explores one time in twenty, even with two observations.
CALLS_COMPARED = 256


class RandomFunctionError(OpegymError):
    """A function gave two answers for one observation."""


def function_policy(
    function: Callable[[Any], Any], observations: Space, actions: Space, example: object = None
) -> BasePolicy:
    """Return the policy for a function. An `example` of its results tells densities from doses."""
    if not isinstance(actions, Box):
        words = "The target is a function of one observation."
        return ChoicePolicy(_ChoiceFunction(function, observations, actions), actions, words)
    if is_frozen(example):
        words = "The target draws its action from the distribution that the function returns."
        return DosePolicy(_DensityFunction(function, observations, actions), actions, words)
    words = "The target takes the action that the function returns for each observation."
    return FixedDosePolicy(partial(_doses, function, observations), actions, words)


def entry_for(table: Mapping[Any, Any], observations: Space, observation: Any) -> Any:
    """Return the dict's value for one observation. One of several parts is keyed by a tuple."""
    parts = observation.values() if isinstance(observation, dict) else observation
    key = tuple(parts) if isinstance(observations, spaces.Product) else observation
    if key not in table and observations == spaces.CONSTANT:
        raise OpegymError(
            "The policy depends on the observation, but the log has no observation column. "
            "Name yours with observation= (--observation on the command line)."
        )
    if key not in table:
        raise OpegymError(f"The policy has no entry for the observation {key!r}.")
    return table[key]


def listed(lists: Sequence[Collection[tuple[Any, Any]]], actions: Space) -> Choices:
    """Return the choices for some pairs of an action and its probability in each situation."""
    if not all(lists):
        raise OpegymError("The policy's probabilities must sum to 1; found an empty dict.")
    try:
        named = encode_actions([action for each in lists for action, _ in each], actions)
    except OpegymError as error:
        raise OpegymError(
            f"The policy names an unknown action. {error} "
            "Declare actions that the log never shows with actions=."
        ) from error
    weights = numbers("The policy's probabilities", [p for each in lists for _, p in each])
    if weights.ndim != 1:
        raise OpegymError("The policy must give each action one number as its probability.")
    return Choices.listed([len(each) for each in lists], named, weights)


class _ChoiceFunction:
    """A function from one observation to an action, or to probabilities: a sequence or a dict."""

    def __init__(self, function: Callable[[Any], Any], observations: Space, actions: Space) -> None:
        self._function, self._observations, self._actions = function, observations, actions
        self._count = math.prod(actions.counts or ())
        self._compared: set[int] = set()

    def __call__(self, situations: Situations) -> Choices:
        space, observation = self._observations, situations.observation
        if not spaces.is_finite(space):  # Each row gets a draw of its own from a random function.
            return self._answers(observation)
        # One call serves all the rows with the same observation.
        index, inverse = np.unique(
            spaces.to_index(space, space.encode(observation)), return_inverse=True
        )
        answers = self._answers(spaces.values_at(space, index))
        if len(self._compared) < _MOST_REMEMBERED:
            self._refuse_random(index)
        return answers.take(inverse)

    def _refuse_random(self, index: IntArray) -> None:
        """Raise if the function answers in two ways any of these observations that is new to it."""
        space, new = self._observations, sorted(set(index.tolist()) - self._compared)
        if not new:
            return
        self._compared.update(new)
        times = 2 + CALLS_COMPARED // spaces.size(space)
        answers = self._answers(spaces.values_at(space, np.repeat(new, times)))
        by_call = (x.reshape(len(new), times, -1) for x in answers)
        differs = np.any(
            [
                ~np.isclose(x, x[:, :1], rtol=0, atol=SUM_TOLERANCE).all(axis=(1, 2))
                for x in by_call
            ],
            axis=0,
        )
        if differs.any():
            example = spaces.in_words(space, spaces.from_index(space, np.array(new)[differs])[0])
            raise RandomFunctionError(
                f"The policy function gives different answers for the observation {example}, so it "
                "is stochastic or has a memory. Let it return each action's probability, as a list "
                "or as {action: probability}. Give a Stable-Baselines3 model as it is, and a policy "
                "with a memory as a Policy."
            )

    def _answers(self, observation: Any) -> Choices:
        results = [self._function(value) for value in self._observations.unstack(observation)]
        in_rows = any(map(self._is_row, results))
        return self._from_rows(results) if in_rows else self._from_lists(results)

    def _is_row(self, result: Any) -> bool:
        """Return whether this is a probability for each action. A slate is a sequence too."""
        if isinstance(result, str | int | Mapping):
            return False
        if slate_in(result, self._actions) is not None:
            return len(result) == self._count and is_distribution(result)
        if is_slate(self._actions):
            return hasattr(result, "__len__") and np.size(result) == self._count
        return bool(np.ndim(result))

    def _is_listed(self, result: Any) -> bool:
        """Return whether this is {action: probability}. A slate may be a dict too."""
        return isinstance(result, Mapping) and slate_in(result, self._actions) is None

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
        return result if self._is_row(result) else self._from_lists([result]).rows(self._actions)[0]

    def _from_lists(self, results: list[Any]) -> Choices:
        actions = self._actions
        if any(map(self._is_listed, results)):
            return listed([x.items() if self._is_listed(x) else [(x, 1)] for x in results], actions)
        try:
            return Choices.certain(encode_actions(results, actions))
        except OpegymError as error:
            raise OpegymError(
                "A policy function must return an action, a probability for each action, or "
                f"{{action: probability}}. {error}"
            ) from error


def _doses(
    function: Callable[[Any], Any], observations: Space, situations: Situations
) -> FixedDoses:
    chosen = [function(value) for value in observations.unstack(situations.observation)]
    if chosen and is_frozen(chosen[0]):
        raise OpegymError(
            "A function that returns a distribution must do so for every observation, and can "
            "only be the target for a log."
        )
    return FixedDoses(situations.actions.encode(numbers("The policy's actions", chosen)))


class _DensityFunction:
    """SciPy takes half a millisecond to freeze a distribution, so calls are few and remembered."""

    def __init__(self, function: Callable[[Any], Any], observations: Space, actions: Box) -> None:
        self._function, self._observations, self._actions = function, observations, actions
        self._remembered: dict[bytes, Density] = {}
        self._takes_batches = True

    def __call__(self, situations: Situations) -> Density | Densities:
        rows = self._observations.encode(situations.observation)
        if self._takes_batches and len(rows) > _ROWS_COMPARED:
            if (together := self._for_batch(rows)) is not None:
                return together
            self._takes_batches = False
        return Densities([self._for_one(row) for row in rows])

    def _for_batch(self, rows: Array) -> Density | None:
        """Return all rows' densities from one call, if the function works on arrays too."""
        try:
            frozen = self._function(self._observations.decode(rows.copy()))
            together = Density.of(frozen, len(rows), self._actions)
        except Exception:  # The function was written for one observation, and may fail in any way.
            return None
        # If the batch gave one answer, the function may have summarised it, which samples can miss.
        if together.is_shared:
            return None
        for row in np.linspace(0, len(rows) - 1, _ROWS_COMPARED).astype(np.int64):
            if not self._for_one(rows[row]).is_close_to(together.take(row[None])):
                return None
        return together

    def _for_one(self, row: Array) -> Density:
        if (known := self._remembered.get(row.tobytes())) is not None:
            return known
        (value,) = self._observations.unstack(self._observations.decode(row[None]))
        if not is_frozen(frozen := self._function(value)):
            raise OpegymError(
                "The policy function must return a distribution for every observation or for "
                f"none; found {frozen!r} for {value!r}."
            )
        distribution = Density.of(frozen, 1, self._actions)
        if len(self._remembered) < _MOST_REMEMBERED:
            self._remembered[row.tobytes()] = distribution
        return distribution

"""A function of one observation as a policy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opegym_core.arrays import SUM_TOLERANCE, Array, IntArray
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Finite, Space
from opegym_core.errors import OpegymError
from opegym_core.policies.base import BasePolicy, Situations
from opegym_core.policies.choices import ChoicePolicy, DosePolicy, FixedDosePolicy
from opegym_core.policies.densities import Densities, Density, is_frozen
from opegym_core.policies.entries import from_each

# A batch's density is believed if this many of its rows get the same one alone.
_ROWS_COMPARED = 8
_MOST_REMEMBERED = 200_000
#: Enough calls to catch a function that explores one time in twenty, even with two observations.
CALLS_COMPARED = 256


class RandomFunctionError(OpegymError):
    """A function gave two answers for one observation."""


def function_policy(
    function: Callable[[Any], Any],
    observations: Space,
    actions: Space,
    example: object = None,
    words: str = "The target is a function of one observation.",
) -> BasePolicy:
    """Return the policy for a function. An `example` of its results tells densities from doses."""
    if isinstance(actions, Box) and is_frozen(example):
        words += " It draws its action from the distribution that is given for each."
        return DosePolicy(_DensityFunction(function, observations, actions), actions, words)
    if isinstance(actions, Finite) and isinstance(example, list | tuple | np.ndarray):
        words += f" Its lists follow the order of the actions ({actions})."
    kind = FixedDosePolicy if isinstance(actions, Box) else ChoicePolicy
    return kind(_Function(function, observations, actions), actions, words)


class _Function:
    """A function from one observation to an action, or to probabilities: a sequence or a dict."""

    def __init__(self, function: Callable[[Any], Any], observations: Space, actions: Space) -> None:
        self._function, self._observations, self._actions = function, observations, actions
        self._compared: set[int] = set()

    def __call__(self, situations: Situations) -> Any:
        space, observation = self._observations, situations.observation
        if not spaces.is_finite(space) or isinstance(self._actions, Box):
            return self._answers(observation)  # Each row gets its own draw from a random function.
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

    def _answers(self, observation: Any) -> Any:
        results = [self._function(value) for value in self._observations.unstack(observation)]
        try:
            return from_each(results, self._actions)
        except OpegymError as error:
            raise OpegymError(
                "For each observation, a policy must return an action, a probability for each "
                f"action, or {{action: probability}}. {error}"
            ) from error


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

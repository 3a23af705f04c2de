"""A function from one observation to the distribution of a continuous action."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import OpegymError
from opegym_core.policies.base import ContinuousPolicy
from opegym_core.policies.densities import Distribution, grouped, is_frozen

# A batch's answer is believed if this many of its rows get the same answer alone.
_ROWS_COMPARED = 8
_MOST_REMEMBERED = 200_000


class DistributionFunction(ContinuousPolicy):
    """SciPy takes half a millisecond to freeze a distribution, so calls are few and remembered."""

    description = "The target draws its action from the distribution that the function returns."

    def __init__(self, function: Callable[[Any], Any], observations: Space, actions: Box) -> None:
        self._function, self._observations, self._actions = function, observations, actions
        self._remembered: dict[bytes, Distribution] = {}
        self._takes_batches = True

    def sample(self, observation: Any, memory: Array, rng: np.random.Generator) -> Array:
        drawn = np.empty((len(memory), self._actions.width))
        for places, distribution in self._groups(observation):
            drawn[places] = distribution.draw((len(places), self._actions.width), rng)
        return np.asarray(self._actions.decode(drawn))

    def density(self, observation: Any, memory: Array, action: Array) -> FloatArray:
        rows, density = self._actions.encode(action), np.empty(len(action))
        for places, distribution in self._groups(observation):
            density[places] = distribution.density(rows[places])
        return density

    def _groups(self, observation: Any) -> list[tuple[IntArray, Distribution]]:
        rows = self._observations.encode(observation)
        if self._takes_batches and len(rows) > _ROWS_COMPARED:
            if (together := self._for_batch(rows)) is not None:
                return [(np.arange(len(rows)), together)]
            self._takes_batches = False
        return grouped([self._for_one(row) for row in rows])

    def _for_batch(self, rows: Array) -> Distribution | None:
        """Plain arithmetic works on arrays too, and then one call serves every row."""
        try:
            frozen = self._function(self._observations.decode(rows.copy()))
            together = Distribution.of(frozen, len(rows), self._actions.width)
        except Exception:  # The function was written for one observation, and may fail in any way.
            return None
        # If the batch gave one answer, the function may have summarised it, which samples can miss.
        if together.is_shared:
            return None
        for place in np.linspace(0, len(rows) - 1, _ROWS_COMPARED).astype(np.int64):
            if not _same(self._for_one(rows[place]), together.take(place[None])):
                return None
        return together

    def _for_one(self, row: Array) -> Distribution:
        if (known := self._remembered.get(row.tobytes())) is not None:
            return known
        (value,) = self._observations.unstack(self._observations.decode(row[None]))
        if not is_frozen(frozen := self._function(value)):
            raise OpegymError(
                "The policy function must return a distribution for every observation or for "
                f"none; found {frozen!r} for {value!r}."
            )
        distribution = Distribution.of(frozen, 1, self._actions.width)
        if len(self._remembered) < _MOST_REMEMBERED:
            self._remembered[row.tobytes()] = distribution
        return distribution


def _same(a: Distribution, b: Distribution) -> bool:
    if a.family is not b.family or a.names != b.names or len(a.parameters) != len(b.parameters):
        return False
    pairs = zip(a.parameters, b.parameters, strict=True)
    return all(np.allclose(x, y, rtol=1e-9, atol=0) for x, y in pairs)

"""Frozen scipy.stats distributions, taken apart so that many are evaluated in one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array, FloatArray, IntArray, numbers
from opegym_core.errors import OpegymError


def is_frozen(given: object) -> bool:
    """Return whether this is a scipy.stats distribution of real numbers."""
    return hasattr(given, "pdf") and hasattr(given, "rvs")


class Distribution(NamedTuple):
    """A `family` and its parameters, each by (situation or 1, part of the action).

    The parts are independent, unless the family is `joint`, when it holds its own parameters.
    `names` are the keywords of the last few `parameters`.
    """

    family: Any
    parameters: tuple[FloatArray, ...] = ()
    names: tuple[str, ...] = ()
    joint: bool = False

    @classmethod
    def of(cls, frozen: Any, situations: int, width: int) -> "Distribution":
        """Return a distribution whose parameters are shared, or given for each situation."""
        from scipy import stats

        if not hasattr(frozen, "dist"):
            if callable(frozen):
                raise OpegymError("Give the distribution its parameters, as in norm(2, 0.5).")
            if getattr(frozen, "dim", None) != width:
                raise OpegymError(f"The target's distribution must be over {width} number(s).")
            return cls(frozen, joint=True)
        # Freezing copies the family. The shared one lets rows be grouped.
        shared = getattr(stats, str(frozen.dist.name), None)
        family = shared if type(shared) is type(frozen.dist) else frozen.dist
        given = (*frozen.args, *frozen.kwds.values())
        return cls(family, tuple(_shaped(x, situations, width) for x in given), tuple(frozen.kwds))

    @property
    def is_shared(self) -> bool:
        """Whether every situation has the same distribution."""
        return all(len(values) == 1 for values in self.parameters)

    def take(self, situations: IntArray) -> "Distribution":
        taken = (values if len(values) == 1 else values[situations] for values in self.parameters)
        return self._replace(parameters=tuple(taken))

    def density(self, action: Array) -> FloatArray:
        """Return the density of actions of shape (situations, parts)."""
        if self.joint:
            return np.asarray(self.family.pdf(action)).reshape(len(action))
        return np.asarray(self._checked()._call("pdf", x=action).prod(axis=1))

    def draw(self, shape: tuple[int, int], rng: np.random.Generator) -> FloatArray:
        if self.joint:
            return np.asarray(self.family.rvs(size=shape[0], random_state=rng)).reshape(shape)
        return self._checked()._call("rvs", size=shape, random_state=rng)

    def _checked(self) -> "Distribution":
        with np.errstate(invalid="ignore"):
            if np.isnan(self._call("support")).any():
                raise OpegymError(
                    f"The target's {self.family.name} distribution has invalid parameters, such "
                    "as a scale that is not above 0."
                )
        return self

    def _call(self, method: str, x: Array | None = None, **options: Any) -> FloatArray:
        unnamed = len(self.parameters) - len(self.names)
        named = dict(zip(self.names, self.parameters[unnamed:], strict=True))
        arguments = self.parameters[:unnamed] if x is None else (x, *self.parameters[:unnamed])
        return np.asarray(getattr(self.family, method)(*arguments, **named, **options))


def grouped(each: Sequence[Distribution]) -> list[tuple[IntArray, Distribution]]:
    """Return the situations that share a family, with their distributions as one."""
    members: dict[tuple[Any, ...], list[int]] = {}
    for place, one in enumerate(each):
        members.setdefault((id(one.family), len(one.parameters), one.names), []).append(place)
    groups = []
    for places in members.values():
        columns = zip(*(each[place].parameters for place in places), strict=True)
        joined = each[places[0]]._replace(parameters=tuple(map(np.concatenate, columns)))
        groups.append((np.array(places), joined))
    return groups


def _shaped(given: Any, situations: int, width: int) -> FloatArray:
    try:
        values = np.array(given, dtype=np.float64)  # A truncation may be infinite.
    except (TypeError, ValueError):
        values = numbers("The distribution's parameters", given)
    if values.shape == (situations,) and situations != width:
        values = values[:, None]
    values = np.atleast_2d(values)
    if values.ndim > 2 or len(values) not in (1, situations) or values.shape[1] not in (1, width):
        raise OpegymError(
            "Each parameter of the target's distribution must be one number, or one for each of "
            f"{situations:,} row(s); found shape {np.shape(given)}."
        )
    return np.broadcast_to(values, (len(values), width))

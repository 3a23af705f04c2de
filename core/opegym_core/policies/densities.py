"""Frozen scipy.stats distributions, taken apart so that many are evaluated in one call."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, numbers
from opegym_core.data.spaces import Box
from opegym_core.errors import OpegymError


def is_frozen(given: object) -> bool:
    """Return whether this is a scipy.stats distribution of real numbers."""
    return hasattr(given, "pdf") and hasattr(given, "rvs")


def on_bound(actions: Box, action: Array) -> BoolArray:
    """Return which parts lie on a bound. Clipping puts atoms there, where a density has no mass."""
    rows = action.reshape(len(action), actions.width)
    at_an_end = (rows == (actions.low or np.nan)) | (rows == (actions.high or np.nan))
    return np.asarray(at_an_end & (np.dtype(actions.dtype).kind == "f"))


class Density(NamedTuple):
    """A `family` over the `actions` and its parameters, each by (situation or 1, part of the action).

    The parts are independent, unless the family is `joint`, when it holds its own parameters.
    `names` are the keywords of the last few `parameters`.
    """

    family: Any
    actions: Box
    parameters: tuple[FloatArray, ...] = ()
    names: tuple[str, ...] = ()
    joint: bool = False

    @classmethod
    def of(cls, frozen: Any, situations: int, actions: Box) -> "Density":
        """Return a distribution whose parameters are shared, or given for each situation."""
        from scipy import stats

        width = actions.width
        if not hasattr(frozen, "dist"):
            if callable(frozen):
                raise OpegymError("Give the distribution its parameters, as in norm(2, 0.5).")
            if getattr(frozen, "dim", None) != width:
                raise OpegymError(f"The target's distribution must be over {width} number(s).")
            return cls(frozen, actions, joint=True)
        # Freezing copies the family. The shared one lets rows be grouped.
        shared = getattr(stats, str(frozen.dist.name), None)
        family = shared if type(shared) is type(frozen.dist) else frozen.dist
        given = (*frozen.args, *frozen.kwds.values())
        parameters = tuple(_shaped(x, situations, width) for x in given)
        return cls(family, actions, parameters, tuple(frozen.kwds))

    @property
    def is_shared(self) -> bool:
        """Whether every situation has the same distribution."""
        return all(len(values) == 1 for values in self.parameters)

    def take(self, situations: IntArray) -> "Density":
        taken = (values if len(values) == 1 else values[situations] for values in self.parameters)
        return self._replace(parameters=tuple(taken))

    def probability_of(self, action: Array) -> FloatArray:
        if self.joint:
            density = np.reshape(self.family.pdf(action), len(action))
        else:
            density = self._checked()._call("pdf", x=action).prod(axis=1)
        return np.where(on_bound(self.actions, action).any(axis=1), 0.0, density)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        shape = (count, self.actions.width)
        if self.joint:
            return self.actions.encode(
                np.reshape(self.family.rvs(size=count, random_state=rng), shape)
            )
        return self.actions.encode(self._checked()._call("rvs", size=shape, random_state=rng))

    def is_close_to(self, other: "Density") -> bool:
        """Return whether both have one family, and the same parameters but for rounding."""
        pairs = zip(self.parameters, other.parameters, strict=False)
        return self._kind == other._kind and all(np.allclose(*pair, 1e-9, 0) for pair in pairs)

    @property
    def _kind(self) -> Hashable:
        return id(self.family), len(self.parameters), self.names

    def _checked(self) -> "Density":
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


class Densities:
    """Situations with families of their own. Those that share one are evaluated in one call."""

    def __init__(self, each: Sequence[Density]) -> None:
        members: dict[Hashable, list[int]] = {}
        for situation, one in enumerate(each):
            members.setdefault(one._kind, []).append(situation)
        self._groups = []
        for group in members.values():
            columns = zip(*(each[situation].parameters for situation in group), strict=True)
            joined = each[group[0]]._replace(parameters=tuple(map(np.concatenate, columns)))
            self._groups.append((group, joined))
        self._order = np.argsort(np.concatenate(list(members.values())))

    def probability_of(self, action: Array) -> FloatArray:
        found = [density.probability_of(action[group]) for group, density in self._groups]
        return np.concatenate(found)[self._order]

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        found = [density.draw(len(group), rng) for group, density in self._groups]
        return np.concatenate(found)[self._order]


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

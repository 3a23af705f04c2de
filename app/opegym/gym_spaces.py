"""A log's spaces as Gymnasium's."""

import dataclasses
from typing import Any

import gymnasium as gym
import numpy as np

from opegym_core.data.spaces import Box, Finite, Product, Space


def gym_space(space: Space) -> gym.Space[Any]:
    """Return the Gymnasium space. Labels other than a run of whole numbers become their places."""
    if isinstance(space, Finite):
        return gym.spaces.Discrete(len(space.labels), start=getattr(space.labels, "start", 0))
    if isinstance(space, Box):
        kind = np.dtype(space.dtype)
        low, high = (
            np.reshape(given, space.shape) if given else np.full(space.shape, end)
            for given, end in zip((space.low, space.high), _ends(kind), strict=True)
        )
        return gym.spaces.Box(low.astype(kind), high.astype(kind), dtype=kind.type)
    parts: list[Any] = [gym_space(part) for part in space.parts]
    if space.form == "vector":
        return gym.spaces.MultiDiscrete(
            [part.n for part in parts], start=[part.start for part in parts]
        )
    return (
        gym.spaces.Tuple(parts)
        if space.form == "tuple"
        else gym.spaces.Dict(list(zip(space.names, parts, strict=True)))
    )


def _ends(kind: np.dtype[Any]) -> tuple[float, float]:
    """Return the least and greatest value of a type of number."""
    if kind.kind in "iu":
        return np.iinfo(kind).min, np.iinfo(kind).max
    return (0, 1) if kind.kind == "b" else (-np.inf, np.inf)


def numbered(space: Space) -> Space:
    """Return the space with the same rows whose values are those of `gym_space`."""
    if isinstance(space, Product):
        return dataclasses.replace(space, parts=tuple(map(numbered, space.parts)))
    return (
        Finite(range(len(space.labels)))
        if isinstance(space, Finite) and not isinstance(space.labels, range)
        else space
    )

"""A plain sample of the population from a weighted one, for tests that count rows."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data.log import Log
from opegym_evaluators.data.merging import Peak, merged
from opegym_evaluators.data.parts import Piece, Size, narrowed

_NEGLIGIBLE_SHARE = 0.02


def thinned(log: Log) -> Log:
    """Keep each episode in proportion to its weight.

    The episodes are taken at even spaces of weight, so the same log always gives the same ones.
    """
    assert log.weight is not None
    return dataclasses.replace(log[_chosen(_ceiling(log.weight), 0.0, log)], weight=None)


def _spaced(weight: FloatArray, ceiling: float, start: float) -> tuple[BoolArray, float]:
    """Return which episodes to keep, and the sum of their chances, counted on from `start`."""
    passed = np.cumsum(np.append(start, np.minimum(weight / ceiling, 1)))
    return np.diff(np.floor(passed + 0.5)) > 0, float(passed[-1])


def _ceiling(weight: FloatArray) -> float:
    """Return the weight that is always kept. A few outliers must not cost all the other episodes."""
    largest_first = np.sort(weight)[::-1]
    cut_off = np.cumsum(largest_first) - largest_first * np.arange(1, len(weight) + 1)
    lowest = largest_first[cut_off <= _NEGLIGIBLE_SHARE * weight.sum()][-1]
    return float(lowest if lowest < largest_first[0] / 2 else largest_first[0])


def thinned_pieces(
    pieces: list[Piece], each: Callable[..., Iterable[Any]]
) -> tuple[list[Piece], Size]:
    """Keep the same episodes as `thinned`, of a log in parts. `each` reads every part's log."""
    ceiling, start, choices = _ceiling_over_parts(each), 0.0, []
    for piece, (weight, lengths) in zip(pieces, each(_weights_and_lengths), strict=True):
        choose = partial(_chosen, ceiling, start)
        kept, start = _spaced(weight, ceiling, start)
        choices.append((piece, choose, Size.of(lengths[kept])))
    return narrowed(choices, keeps_weights=False)


def _weights_and_lengths(log: Log) -> tuple[FloatArray, IntArray]:
    assert log.weight is not None
    return log.weight, log.lengths


def _chosen(ceiling: float, start: float, log: Log) -> BoolArray:
    assert log.weight is not None
    return _spaced(log.weight, ceiling, start)[0]


def _ceiling_over_parts(each: Callable[..., Iterable[Any]]) -> float:
    """Return `_ceiling` without sorting. Newton's method finds the level that cuts off so much."""
    above = reduce(merged, each(_weights_from, 0.0))
    largest, negligible = float(above.extremes.value[0]), _NEGLIGIBLE_SHARE * above.total
    while (level := (above.total - negligible) / above.episodes) < largest / 2:
        lowest = float(-above.extremes.value[1])
        if lowest >= level:
            return lowest if lowest < largest / 2 else largest
        above = reduce(merged, each(_weights_from, level))
    return largest


class _Above(NamedTuple):
    episodes: int
    total: float
    extremes: Peak  # Of weight and −weight.


def _weights_from(log: Log, level: float) -> _Above:
    assert log.weight is not None
    weight = log.weight[log.weight >= level]
    extremes = np.array([weight.max(initial=0), -weight.min(initial=np.inf)])
    return _Above(len(weight), float(weight.sum()), Peak(extremes))

"""The parts of a log in shards, each narrowed to the episodes that count."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from opegym_core.arrays import BoolArray, IntArray
from opegym_core.data.log import Log
from opegym_core.files.shards import Part

Choice = Callable[[Log], BoolArray]


class Size(NamedTuple):
    episodes: int
    steps: int

    @classmethod
    def of(cls, lengths: IntArray) -> "Size":
        return cls(len(lengths), int(lengths.sum()))


@dataclasses.dataclass(frozen=True)
class Piece:
    """What is left of a `part` after each of the `choices` has picked episodes from it."""

    part: Part
    first_episode: int
    choices: tuple[Choice, ...] = ()
    #: False once the choices have done the weights' work.
    keeps_weights: bool = True

    def load(self) -> Log:
        log = self.part.load()
        for choose in self.choices:
            chosen = choose(log)
            log = log if chosen.all() else log[chosen]
        return log if self.keeps_weights else dataclasses.replace(log, weight=None)


def narrowed(
    choices: Iterable[tuple[Piece, Choice, Size]], keeps_weights: bool = True
) -> tuple[list[Piece], Size]:
    """Apply to each piece a choice that leaves so much of it, and number the episodes anew."""
    pieces, whole = [], Size(0, 0)
    for piece, choose, size in choices:
        if size.episodes:
            every = (*piece.choices, choose)
            pieces.append(Piece(piece.part, whole.episodes, every, keeps_weights))
        whole = Size(whole.episodes + size.episodes, whole.steps + size.steps)
    return pieces, whole

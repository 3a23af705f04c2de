"""What a whole table decides for the parts that are read one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from opegym_core.arrays import Array, IntArray
from opegym_core.data.spaces import Box, Finite, Label, Product, Space
from opegym_core.errors import OpegymError


@dataclass
class Whole:
    """The reader adds what each part shows until this is `settled`, and then only looks it up.

    `types` says what each column of text is read as. `ids_count` is whether episode ids count the
    episodes, and `restarts` whether the step ever starts again. Either is None if it is not needed.
    `time_limit` is the length at which an episode without an end flag was cut short, if any.
    `pays_early` is whether any row before an episode's last has a reward.
    """

    roles: dict[str, list[str]] = field(default_factory=dict)
    types: dict[str, pa.DataType] = field(default_factory=dict)
    spaces: dict[str, Space] = field(default_factory=dict)
    values: dict[str, Array] = field(default_factory=dict)
    text_units: bool = False
    ids_count: bool | None = None
    #: The note on the numbers that those ids skip, if they skip any.
    unused_ids: tuple[str, ...] = ()
    restarts: bool | None = None
    time_limit: int = 0
    pays_early: bool = False
    settled: bool = False

    def share(self, role: str, own: Space) -> Space:
        """Return the space of all parts, given one part's own."""
        if not self.settled:
            self.spaces[role] = _joined(self.spaces.get(role, own), own)
        return self.spaces[role]

    def places(self, key: str, distinct: Array) -> IntArray:
        """Return the places of a part's distinct values among the sorted values of all parts."""
        import pandas as pd

        known = self.values.get(key, distinct[:0])
        if not self.settled:
            both = np.concatenate([known, distinct])
            known = self.values[key] = np.unique(both, axis=0 if both.ndim > 1 else None)
        index = pd.Index if known.ndim == 1 else lambda rows: pd.MultiIndex.from_arrays(rows.T)
        return np.asarray(index(known).get_indexer(index(distinct)), dtype=np.int64)


def _joined(one: Space, other: Space) -> Space:
    """Return the space that the reader would find in the rows of both."""
    if one == other:
        return one
    if isinstance(one, Finite) and isinstance(other, Finite):
        as_text = _is_text(one) or _is_text(other)
        return Finite(sorted({*_labels(one, as_text), *_labels(other, as_text)}))
    if isinstance(one, Product) and isinstance(other, Product) and one.keys == other.keys:
        return Product(tuple(map(_joined, one.parts, other.parts)), one.form, one.names)
    if one.width == other.width:  # One fraction or gap makes measurements of whole numbers.
        for space in (one, other):
            if isinstance(space, Box):
                return space
    raise OpegymError(f"Earlier rows have {one}, and these have {other}.")


def _is_text(space: Finite) -> bool:
    return isinstance(space.labels[0], str)


def _labels(space: Finite, as_text: bool) -> Sequence[Label]:
    """Flags become the words true and false if there is a gap anywhere in their column."""
    if as_text and not _is_text(space):
        return [str(label).lower() for label in space.labels]
    return space.labels


def recoded(rows: Array, own: Space, shared: Space) -> Array:
    """Return the rows of a part's own space as rows of the space of all parts."""
    if own == shared:
        return rows
    if isinstance(own, Finite) and isinstance(shared, Finite):
        places = shared.encode(np.asarray(_labels(own, _is_text(shared))))
        return np.asarray(places[rows.reshape(-1).astype(np.int64)])
    if isinstance(own, Product):
        targets = shared.parts if isinstance(shared, Product) else [Box(())] * len(own.parts)
        return np.column_stack(list(map(recoded, own.split(rows), own.parts, targets)))
    return shared.encode(own.decode(rows))

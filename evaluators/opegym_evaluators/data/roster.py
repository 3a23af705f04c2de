"""The units of a log that is read in parts. A unit may span parts, so all follows from its id."""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data.log import Log
from opegym_evaluators.data.clusters import MOST_TERMS, Clusters, scrambled

_MOST_KEYS = 8_000_000  # Held at once. More units are counted in several passes.


class Roster:
    """How many units there are, and their ids if each has an influence term of its own.

    `each(read, *arguments)` yields `read(log, *arguments)` for each part's log.
    """

    def __init__(self, each: Callable[..., Iterable[Array]]) -> None:
        self.count, least = 0, np.uint64(0)
        while True:
            keys = reduce(_smallest, each(_keys_from, least))
            self.count += len(keys)
            if len(keys) < _MOST_KEYS:
                break
            least = keys[-1] + np.uint64(1)
        self._ids = reduce(np.union1d, each(_ids)) if self.count <= MOST_TERMS else None

    def units(self, ids: Array) -> Clusters:
        """Return the units of some episodes, with the terms that they have in the whole log."""
        if self._ids is None:
            term = (scrambled(ids) % np.uint64(MOST_TERMS)).astype(np.int64)
        else:
            term = np.searchsorted(self._ids, ids)
        return Clusters(self.count, 0, len(ids), term)


def _ids(log: Log) -> Array:
    assert log.unit is not None
    return np.unique(log.unit)


def _keys_from(log: Log, least: np.uint64) -> Array:
    assert log.unit is not None
    keys = scrambled(log.unit)
    return _smallest(np.sort(keys[keys >= least]))


def _smallest(*runs: Array) -> Array:
    """Return the smallest distinct keys of some sorted runs, which a stable sort only merges."""
    keys = np.concatenate(runs)
    keys.sort(kind="stable")
    is_new = np.ones(len(keys), dtype=bool)
    is_new[1:] = keys[1:] != keys[:-1]
    return keys[is_new][:_MOST_KEYS]

"""Observations that repeat are labels, whatever their type. They are restated once, for all methods."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opegym_core.arrays import Array, row_keys
from opegym_core.data import spaces
from opegym_core.data.lazy import pd
from opegym_core.data.log import Log
from opegym_core.data.spaces import Box, Finite, Product, Space
from opegym_core.policies.base import BasePolicy, Policy, Situations
from opegym_core.policies.columns import ColumnPolicy, by_row
from opegym_core.policies.functions import CALLS_COMPARED
from opegym_core.policies.tables import ConstantPolicy
from opegym_core.policies.views import Converted, seen_through
from opegym_evaluators.data.dataset import ROWS_A_STATE, Batch, Dataset
from opegym_evaluators.data.estimand import Partwise
from opegym_evaluators.data.shifted import Shifted


class Labelling:
    """The `space` of labels for some `rows` of an `original` space.

    Each column keeps its name and values. An image, or a vector of too many, is one label.
    """

    def __init__(self, original: Space, rows: Array) -> None:
        self.original = original
        #: For each column of labels, the original columns that each label stands for.
        self._tables: list[Array | None] = []
        self.space = self._labelled(original, rows)

    @classmethod
    def of(cls, data: Dataset) -> "Labelling | None":
        """Return the labels of a log whose real-valued observations recur enough for a table."""
        info, sample = data.info, data.subsample
        if data.finite or not spaces.is_finite(info.action_space):
            return None
        rows, most = sample.log.observation, sample.steps // ROWS_A_STATE
        # Most features are told by the first rows of one column.
        for some in (rows[: 2 * most, -1:], rows[: 2 * most], rows):
            counts = np.unique(row_keys(some), return_counts=True)[1]
            if len(counts) > most:
                return None
        if np.median(counts) < 2:
            return None
        distinct = _distinct(np.concatenate(data.sum(_observations)))
        if np.isnan(distinct).any():
            return None
        labelling = cls(info.observation_space, distinct)
        return labelling if spaces.is_finite(labelling.space) else None

    def _labelled(self, space: Space, rows: Array) -> Space:
        if isinstance(space, Product):
            return replace(space, parts=tuple(map(self._labelled, space.parts, space.split(rows))))
        if isinstance(space, Finite):
            self._tables.append(None)
            return space
        if len(space.shape) == 1 < space.width:
            columns = Product((Box((), space.dtype),) * space.width, "vector")
            if spaces.is_finite(Labelling(columns, rows).space):
                return self._labelled(columns, rows)
        self._tables.append(table := _distinct(rows))
        if space.width == 1:
            values = space.decode(table).ravel()
            return Finite(list(map(str, pd.Series(values))) if space.is_time else values.tolist())
        return Finite([f"#{number:0{len(str(len(table)))}}" for number in range(len(table))])

    def __call__(self, log: Log) -> Log:
        """Return the log with labels for observations."""
        return _restated(log, self.space, self._coded)

    def _coded(self, rows: Array) -> Array:
        edges = np.cumsum([1 if table is None else table.shape[1] for table in self._tables])
        codes = np.column_stack(
            [
                part if table is None else np.searchsorted(row_keys(table), row_keys(part))
                for table, part in zip(self._tables, np.split(rows, edges[:-1], 1), strict=True)
            ]
        ).astype(np.int64)
        return codes[:, 0] if isinstance(self.space, Finite) else codes

    def restored(self, rows: Array) -> Array:
        """Return the original rows for rows of labels."""
        codes = zip(self._tables, rows.reshape(len(rows), len(self._tables)).T, strict=True)
        return np.column_stack([code if table is None else table[code] for table, code in codes])

    def _shown(self, observation: Any) -> Any:
        return self.original.decode(self.restored(self.space.encode(observation)))

    def target(self, policy: BasePolicy) -> BasePolicy:
        """Return the policy for the labelled log."""
        original = partial(_restated, space=self.original, convert=self.restored)
        return seeing_its_own(policy, self._shown, original)


def seeing_its_own(
    policy: BasePolicy, shown: Callable[[Any], Any], original: Callable[[Log], Log]
) -> BasePolicy:
    """Return a policy for a restated log. `shown` undoes that for observations, and `original` for a log."""
    if isinstance(policy, Partwise):
        return Partwise(partial(_read, policy.read, shown, original))
    if by_row(policy) is not None or isinstance(policy, ColumnPolicy | ConstantPolicy | Shifted):
        return policy
    return seen_through(Converted(shown), policy)


def _read(
    read: Callable[[Log], BasePolicy],
    shown: Callable[[Any], Any],
    original: Callable[[Log], Log],
    log: Log,
) -> BasePolicy:
    return seeing_its_own(read(original(log)), shown, original)


def labelled(
    data: Dataset, targets: Mapping[str, BasePolicy]
) -> tuple[Dataset, Mapping[str, BasePolicy]]:
    """Return the dataset with labels if its observations repeat, and the targets for it."""
    labelling = Labelling.of(data)
    if labelling is None or any(_samples(x, data.subsample.log) for x in targets.values()):
        return data, targets
    return data.transformed(labelling), {x: labelling.target(y) for x, y in targets.items()}


def _samples(policy: BasePolicy, log: Log) -> bool:
    """Return whether a policy answers in two ways. A table of it would freeze one of its draws."""
    if not isinstance(policy, Policy) or isinstance(policy, ColumnPolicy | ConstantPolicy):
        return False
    rows = np.linspace(0, log.steps - 1, CALLS_COMPARED).astype(np.int64)
    seen = log.info.observation_space.decode(log.observation[rows])
    some = Situations(seen, log.step[rows], policy.initial_memory(len(rows)), log.info.action_space)
    first, again = (policy.action_probability(some, log.action[rows]) for _ in range(2))
    return not np.allclose(first, again)


def _restated(log: Log, space: Space, convert: Callable[[Array], Array]) -> Log:
    final = np.where(log.final_known, log.final_observation.T, log.observation[log.last_rows].T).T
    return replace(
        log,
        info=replace(log.info, observation_space=space, observations_declared=False),
        observation=convert(log.observation),
        final_observation=convert(final),
    )


def _observations(batch: Batch) -> list[Array]:
    log = batch.log
    return [_distinct(log.observation), _distinct(log.final_observation[log.final_known])]


def _distinct(rows: Array) -> Array:
    return rows[np.unique(row_keys(rows), return_index=True)[1]]

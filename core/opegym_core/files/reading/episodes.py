"""Finding the episodes in a table's rows, and their order."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data.log import NO_TIME_LIMIT
from opegym_core.files.reading import clocks, dates, labels, types, values
from opegym_core.files.reading.declarations import FLAGS
from opegym_core.files.reading.resets import elapsed
from opegym_core.files.reading.table import Table, once

_ONE_STEP = "There is no episode column and no end flag: each row is an episode."


@dataclass(frozen=True)
class Episodes:
    """The rows in `order` of episode and step, and each episode's length.

    `keys` begins and ends with what the first and last episodes are sorted by. `skips` has the
    rows before which steps seem to be missing, and `ids` the episodes' numbers if they have any.
    """

    order: IntArray
    lengths: IntArray
    keys: Array
    skips: IntArray
    ids: Array | None

    @cached_property
    def first_rows(self) -> IntArray:
        return self.order.take(np.cumsum(self.lengths) - self.lengths)

    @cached_property
    def last_rows(self) -> IntArray:
        return self.order[np.cumsum(self.lengths) - 1]


@dataclass(frozen=True, eq=False)
class Rules:
    """How a table's rows make episodes. Its first rows settle that for all its parts.

    `names` has each role's first column. Dates that are not `used` may order the steps, and the
    episodes if `dates_order_episodes`. `limit` splits rows that run on without a flag. `counted` says
    that ids count the episodes, and `restarts` that the step starts again with each. A table that
    `is_whole` has no parts, and so can be read from its last row.
    """

    names: Mapping[str, str]
    used: Collection[str] | None
    dates_order_episodes: bool
    limit: int | None
    is_whole: bool
    counted: bool = False
    restarts: bool = False

    def settled(self, table: Table) -> "Rules":
        """Return the rules with what a table's first rows show."""
        if "episode" in self.names:
            ids = _ids(table, self.names["episode"])[1]
            return dataclasses.replace(self, counted=ids is not None and is_dense(ids, len(ids)))
        _, _, restarts = _sequence(table, self, self.times(table))
        return dataclasses.replace(self, restarts=bool(restarts.any()))

    def times(self, table: Table) -> dates.Times | None:
        step = self.names.get("step")
        return None if step is None else dates.times(table, step, self.names.get("episode"))

    def ends(self, table: Table) -> dict[str, BoolArray]:
        return {role: values.flags(table, self.names[role]) for role in FLAGS if role in self.names}

    def ended(self, table: Table) -> BoolArray:
        return np.asarray(np.any([np.zeros(len(table.data), bool), *self.ends(table).values()], 0))

    @property
    def are_single_rows(self) -> bool:
        return not (self.restarts or self.names.keys() & {"episode", *FLAGS})


def is_dense(ids: Array, count: int) -> bool:
    """Return whether so many ids, of which the least and the greatest are given, count episodes."""
    return bool(len(ids) and ids.max().item() - ids.min().item() < 2 * count)


@once
def _ids(table: Table, name: str) -> tuple[IntArray, Array | None]:
    """Return each row's episode in order of appearance, and the numbers in the episodes' ids."""
    column = labels.ids(table, name, "an episode")
    if types.is_whole(column) and ((given := types.to_numpy(column))[1:] >= given[:-1]).all():
        is_new = np.append(True, given[1:] != given[:-1])[: len(given)]
        return np.cumsum(is_new) - 1, given[is_new]  # The usual case needs no look-up.
    encoded = column.dictionary_encode()
    number, ids = types.to_numpy(encoded.indices).astype(np.int64), encoded.dictionary
    if types.is_text(ids):
        return number, dates.counter(ids)
    return number, types.to_numpy(ids) + 0 if types.is_number(ids) else None


@once
def arrange(table: Table, rules: Rules) -> Episodes:
    """Return the episodes, in the order in which they were most likely collected."""
    rows, episode = np.arange(len(table.data)), rules.names.get("episode")
    steps = rules.times(table)
    if not len(rows):
        return Episodes(rows, rows, rows, rows, None)
    is_dated = steps is not None and steps.are_dates
    unused = [] if is_dated or rules.used is None else clocks.unused(table, rules.used)
    if rules.are_single_rows and not (steps or unused):
        table.notes.append(_ONE_STEP)
        return Episodes(rows, np.ones_like(rows), table.first_row + rows[[0, -1]], rows[:0], None)
    is_flat = not (steps or episode or rules.are_single_rows)
    if is_flat and rules.is_whole and clocks.newest_first(unused):
        steps = dates.Times(-rows, True)
        table.notes.append("The rows are newest first, so they are read from the last.")
    number, ids = _ids(table, episode) if episode else (split_rows(table, rules, steps), None)
    within, order, skips = rows if steps is None else steps.values, rows, rows[:0]
    goes_on = (number[1:] == number[:-1]) & (within[1:] > within[:-1])
    if not (goes_on | (number[1:] > number[:-1])).all():
        order = np.lexsort((within, number))
    lengths, inner = np.bincount(number), np.diff(number[order]) == 0
    if (step := rules.names.get("step")) is not None:
        gaps = np.diff(within[order])
        table.refuse(step, inner & (gaps == 0), "Its episode has that step twice.", order[1:])
        late = inner & (gaps != (gaps[inner].min(initial=gaps.max(initial=0)) if is_dated else 1))
        # Rows that were lost leave their episodes short, where uneven dates do not.
        is_loss = not is_dated or (lengths[number[order][1:][late]] < lengths.max()).all()
        skips = order[1:][late & (is_loss and late.sum() < inner.sum() / 2)]
    elif unused and inner.any():
        ended = rules.ended(table)[order]
        flags_confirm = (ended[1:] & inner).any() and not (ended[:-1] & inner).any()
        if not (episode and flags_confirm):
            order = clocks.order_steps(table, unused, number, order, may_sort=episode is not None)
    found = Episodes(order, lengths, rows, skips, ids)
    return _in_order(table, rules, found, steps, unused, inner)


def _in_order(
    table: Table,
    rules: Rules,
    found: Episodes,
    steps: dates.Times | None,
    unused: list[clocks.Clock],
    inner: BoolArray,
) -> Episodes:
    """Return the episodes by their first dates, or else by ids that count up, or else as in the file."""
    first, episode = found.first_rows, rules.names.get("episode")
    is_newest_first = inner.any() and (np.diff(found.order)[inner] < 0).all()
    places = np.arange(len(first)) if episode else first
    direction = -1 if is_newest_first or places[0] > places[-1] else 1
    ties: Array = direction * (table.first_row + places)
    if rules.counted and found.ids is not None:
        ties = found.ids
    keys: Array | None = None
    if steps is not None and steps.are_dates:
        keys = steps.values[first]
        if episode:
            by_id = pc.rank(labels.ids(table, episode, "an episode").take(first))
            ties = types.to_numpy(by_id) if found.ids is None else found.ids
    elif rules.dates_order_episodes and unused:
        by_ties = np.argsort(ties, kind="stable")
        if (starts := clocks.starts(table, unused, first[by_ties])) is not None:
            direction = -1 if (np.diff(starts) <= 0).all() and starts[0] > starts[-1] else 1
            ranks = np.argsort(by_ties)
            keys, ties = starts[ranks], direction * ranks
    if keys is None and (ties[1:] > ties[:-1]).all():
        return dataclasses.replace(found, keys=ties)
    keys = ties if keys is None else keys
    ranked = np.lexsort((ties, keys))
    lengths = found.lengths[ranked]
    shift = (np.cumsum(found.lengths) - found.lengths)[ranked] - (np.cumsum(lengths) - lengths)
    order = found.order[np.arange(len(found.order)) + np.repeat(shift, lengths)]
    return dataclasses.replace(found, order=order, lengths=lengths, keys=keys[ranked])


def _sequence(
    table: Table, rules: Rules, steps: dates.Times | None
) -> tuple[IntArray, BoolArray, BoolArray]:
    """Return the rows in order of time, one environment after another.

    Also return which of them begin an environment's rows, and at which the step starts again.
    """
    order = np.arange(count := len(table.data))
    starts, restarts = np.zeros((2, count), dtype=bool)
    if steps is not None and steps.are_dates:
        order = np.argsort(steps.values, kind="stable")
    elif steps is not None and 2 * (np.diff(steps.values) < 0).sum() > count - 1:
        order = order[::-1]
    if "env_index" in rules.names:
        streams = labels.ids(table, rules.names["env_index"], "an environment").take(order)
        streams = types.to_numpy(streams.dictionary_encode().indices)
        order = order[np.argsort(streams, kind="stable")]
        starts[1:] = np.diff(np.sort(streams)) != 0
    if steps is not None and not steps.are_dates:
        restarts[1:] = np.diff(steps.values[order]) <= 0
    return order, starts, restarts


def split_rows(table: Table, rules: Rules, steps: dates.Times | None) -> IntArray:
    """Return each row's episode, where no column names it."""
    order, starts, restarts = _sequence(table, rules, steps)
    if restarts.any() and not rules.restarts:
        problem = "The step starts again only here. Add an episode column."
        table.refuse(rules.names["step"], restarts, problem, order)
    starts |= restarts
    starts[1:] |= rules.ended(table)[order][:-1] | rules.are_single_rows
    if rules.are_single_rows:
        table.notes.append(_ONE_STEP)
    elif not (ends := rules.ends(table)):
        table.notes.append("There is no episode column, so episodes start where the step does.")
    else:
        table.notes.append("There is no episode column, so the end flags split the rows.")
        if rules.limit is not None and not rules.restarts:
            starts |= elapsed(starts) % rules.limit == 0
            table.notes.append(
                f"A new episode also starts after {rules.limit:,} steps without a flag."
            )
        elif not (rules.restarts or "truncated" in ends or starts[1:].all()):
            table.notes.append(NO_TIME_LIMIT)
    number = np.empty_like(order)
    number[order] = np.cumsum(np.append(False, starts[1:]))
    return number

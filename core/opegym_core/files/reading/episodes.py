"""Finding the episodes in a table's rows, and their order."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data.log import NO_TIME_LIMIT
from opegym_core.errors import OpegymError
from opegym_core.files import storage
from opegym_core.files.reading import clocks, labels, steps, values
from opegym_core.files.reading.table import Table, is_text
from opegym_core.files.recorded import skips_note, unused_ids_notes

SPLIT_AT_LIMIT = "A new episode starts after {:,} steps without an end flag, {:,} times."
_ONE_STEP = "There is no episode column and no end flag: each row is an episode."


def arrange(
    table: Table,
    episode: str | None,
    step: str | None,
    ends: Mapping[str, BoolArray],
    stream: str | None,
    horizon: int | None,
    dates: Sequence[clocks.Clock],
) -> tuple[IntArray, IntArray]:
    """Return the rows in order of episode and step, and each episode's length.

    Without a `step` column, the unused `dates` order each episode's rows.
    """
    if not len(table.data):
        return np.arange(0), np.arange(0)
    if episode is None and step is None and stream is None and not ends:
        table.notes.append(_ONE_STEP)
        return np.arange(len(table.data)), np.ones(len(table.data), dtype=np.int64)
    times, is_clock = (None, False) if step is None else steps.times(table, step, episode)
    if step is None and episode is None and table.whole is None and clocks.newest_first(dates):
        times, is_clock = -np.arange(len(table.data)), True
        table.notes.append("The rows are newest first, so they are read from the last.")
    if episode is not None:
        number = _numbered_episodes(table, episode, times, is_clock)
    else:
        number = split_rows(table, times, is_clock, ends, stream, horizon)
    within = np.arange(len(number)) if times is None else times
    in_order = (number[1:] > number[:-1]) | (number[1:] == number[:-1]) & (within[1:] > within[:-1])
    order = np.arange(len(number)) if in_order.all() else np.lexsort((within, number))
    if step is not None:
        same_episode, gaps = np.diff(number[order]) == 0, np.diff(within[order])
        table.refuse(
            step, same_episode & (gaps == 0), "Its episode has that step twice.", order[1:]
        )
        skips = _late(number[order], gaps) if is_clock else same_episode & (gaps != 1)
        if 0 < skips.sum() < same_episode.sum() / 2:
            table.notes.append(skips_note(int(skips.sum()), table.where(order[1:][skips][0])))
    elif dates and not (episode and _flags_confirm(ends, number, order)):
        order = clocks.order_steps(table, dates, number, order, may_sort=episode is not None)
    return order, np.bincount(number)


def _late(number: IntArray, gaps: Array) -> BoolArray:
    """Return the rows that come later than usual, if their episodes are all short, as when rows are lost."""
    same_episode, lengths = np.diff(number) == 0, np.bincount(number)
    late = same_episode & (gaps > gaps[same_episode].min(initial=gaps.max(initial=0)))
    return np.asarray(late & (lengths[number[1:][late]] < lengths.max()).all())


def _flags_confirm(ends: Mapping[str, BoolArray], number: IntArray, order: IntArray) -> bool:
    """Return whether episodes of several rows have end flags, and only on their last rows."""
    flagged = np.logical_or.reduce([np.zeros(len(order), dtype=bool), *ends.values()])[order]
    inner = np.diff(number[order]) == 0
    return bool((flagged[1:] & inner).any() and not (flagged[:-1] & inner).any())


def by_date(
    table: Table, dates: Sequence[clocks.Clock], order: IntArray, lengths: IntArray
) -> tuple[IntArray, IntArray]:
    """Return what `arrange` gave, with the episodes in the order of their first dates."""
    firsts = np.cumsum(lengths) - lengths
    if (ranked := clocks.order_episodes(table, dates, order[firsts])) is None:
        return order, lengths
    lengths = lengths[ranked]
    shift = firsts[ranked] - (np.cumsum(lengths) - lengths)
    return order[np.arange(len(order)) + np.repeat(shift, lengths)], lengths


def _numbered_episodes(table: Table, name: str, times: Array | None, is_clock: bool) -> IntArray:
    """Number the episodes in the order that they were most likely collected."""
    column = labels.ids(table, name, "an episode")
    if pa.types.is_nested(column.type):
        raise OpegymError(f"Column {name!r} must hold episode ids; found {column.type}.")
    if pa.types.is_integer(column.type) and not is_clock:
        given = storage.to_numpy(column)
        if (given[1:] >= given[:-1]).all():
            counted = np.cumsum(np.append(False, given[1:] != given[:-1]))
            if is_dense(given[[0, -1]], int(counted[-1]) + 1):
                _note_unused(table, given[[0, -1]], int(counted[-1]) + 1)
                return counted  # The usual case needs no look-up of ids.
    encoded = column.dictionary_encode()
    appearance, ids = storage.to_numpy(encoded.indices), encoded.dictionary
    counter = numbers_in(ids)
    ids_count = None if table.whole is None else table.whole.ids_count
    if ids_count is None:
        ids_count = counter is not None and is_dense(counter, len(ids))
    if counter is not None and ids_count:
        _note_unused(table, counter, len(ids))
    key: Array = np.arange(len(ids))
    if times is not None and is_clock:
        key = pd.Series(times).groupby(appearance).min().to_numpy()
    elif counter is not None and ids_count:
        key = counter  # Sparse ids say nothing of order, so those keep the file's.
    elif times is not None and table.whole is None and newest_first(appearance, times):
        key = -key
    if is_clock:  # Only dates can tie.
        by_id = storage.to_numpy(pc.rank(ids)) if counter is None else counter
        ranked = np.lexsort((by_id, key))
    else:
        ranked = np.argsort(key, kind="stable")
    return np.asarray(np.argsort(ranked, kind="stable")[appearance], dtype=np.int64)


def _note_unused(table: Table, ids: Array, count: int) -> None:
    if table.whole is None:  # The other parts may have them.
        table.notes += unused_ids_notes(ids.min().item(), ids.max().item(), count)


def numbers_in(ids: pa.Array) -> Array | None:
    """Return ids as they are, or for text such as ep1, ep2 its numbers, if it has any."""
    return steps.counter(ids) if is_text(ids) else storage.to_numpy(ids)


def is_dense(ids: Array, count: int) -> bool:
    return ids.dtype.kind in "iuf" and bool(ids.max().item() - ids.min().item() < 2 * count)


def newest_first(episodes: Array, times: Array) -> bool:
    gaps = np.diff(times)[np.diff(episodes) == 0]
    return bool(len(gaps) and (gaps < 0).all())


def split_rows(
    table: Table,
    times: Array | None,
    is_clock: bool,
    ends: Mapping[str, BoolArray],
    stream: str | None,
    horizon: int | None,
) -> IntArray:
    """Return each row's episode, where no column names it."""
    count = len(table.data)
    order = np.argsort(times, kind="stable") if times is not None and is_clock else np.arange(count)
    may_run_backwards = not is_clock and table.whole is None
    if times is not None and may_run_backwards and 2 * (np.diff(times) < 0).sum() > count - 1:
        order = order[::-1]
    starts = np.zeros(count, dtype=bool)
    if stream is not None:
        streams = values.codes(table, stream)
        order = order[np.argsort(streams[order], kind="stable")]
        starts[1:] = np.diff(streams[order]) != 0
    restarts = np.zeros(count - 1, dtype=bool)
    if times is not None and not is_clock:
        restarts = np.diff(times[order]) <= 0
    ever_restarts = restarts.any() or (table.whole is not None and table.whole.restarts)
    if ends:
        starts[1:] |= np.logical_or.reduce(list(ends.values()))[order][:-1] | restarts
        table.notes.append("There is no episode column, so the end flags split the rows.")
        if "truncated" not in ends and not ever_restarts:
            starts |= _time_limits(table, starts, horizon)
    elif ever_restarts:
        starts[1:] |= restarts
        table.notes.append("There is no episode column, so episodes start where the step does.")
    else:
        starts[1:] = True
        table.notes.append(_ONE_STEP)
    number = np.empty(count, dtype=np.int64)
    number[order] = np.cumsum(starts)
    return number if stream is None else pd.factorize(number)[0]


def _time_limits(table: Table, starts: BoolArray, horizon: int | None) -> BoolArray:
    """Return the rows that follow a time limit, where nothing in the table marks one."""
    rows = np.arange(len(starts))
    elapsed = rows - np.maximum.accumulate(np.where(starts, rows, 0))
    if horizon is None:
        if elapsed.any():
            table.notes.append(NO_TIME_LIMIT)
        return np.zeros(len(starts), dtype=bool)
    cuts: BoolArray = (elapsed > 0) & (elapsed % horizon == 0)
    if cuts.any():
        table.notes.append(SPLIT_AT_LIMIT.format(horizon, cuts.sum()))
    return cuts

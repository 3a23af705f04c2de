"""Finding the episodes in a table's rows, and their order."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa

from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.errors import OpegymError
from opegym_core.files import storage
from opegym_core.files.reading import values
from opegym_core.files.reading.table import Table, is_missing, is_text


def arrange(
    table: Table, episode: str | None, step: str | None, ends: BoolArray | None, stream: str | None
) -> tuple[IntArray, IntArray]:
    """Return the rows in order of episode and step, and each episode's length."""
    if not len(table.data):
        return np.arange(0), np.arange(0)
    times, is_clock = (None, False) if step is None else _times(table, step)
    if episode is not None:
        number = _numbered_episodes(table, episode, times, is_clock)
    else:
        number = _split_rows(table, times, is_clock, ends, stream)
    within = np.arange(len(number)) if times is None else times
    in_order = (number[1:] > number[:-1]) | (number[1:] == number[:-1]) & (within[1:] > within[:-1])
    order = np.arange(len(number)) if in_order.all() else np.lexsort((within, number))
    if step is not None:
        same_episode, gaps = np.diff(number[order]) == 0, np.diff(within[order])
        table.refuse(
            step, same_episode & (gaps == 0), "Its episode has that step twice.", order[1:]
        )
        skips = same_episode & (gaps != 1)
        if not is_clock and 0 < skips.sum() < same_episode.sum() / 2:
            table.notes.append(
                f"Steps skip a number {skips.sum():,} times, first at "
                f"{table.where(order[1:][skips][0])}. If rows are missing, results are biased."
            )
    return order, np.bincount(number)


def _times(table: Table, name: str) -> tuple[Array, bool]:
    """Return numbers that order the steps, and whether they are dates."""
    column = table.column(name)
    table.refuse(name, is_missing(column), "Every row needs a step.")
    if pa.types.is_temporal(column.type):
        return pd.factorize(column.to_pandas(), sort=True)[0], True
    if pa.types.is_integer(column.type):
        return storage.to_numpy(column).astype(np.int64, copy=False), False
    if not is_text(column):
        return values.floats(table, name), False
    text = pd.Series(column.to_pandas())
    counter = _counter(text)
    return (_dates(table, name, text), True) if counter is None else (counter, False)


def _counter(text: "pd.Series[str]") -> IntArray | None:
    """Return the numbers in labels such as ep1, ep2, if they share their other characters."""
    parts = text.str.extract(r"^(\D*)(\d{1,18})(\D*)$")
    if parts[1].isna().any() or parts[0].nunique() > 1 or parts[2].nunique() > 1:
        return None
    return np.asarray(parts[1].astype(np.int64), dtype=np.int64)


def _dates(table: Table, name: str, text: "pd.Series[str]") -> Array:
    iso = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if iso.notna().all():
        return pd.factorize(iso, sort=True)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # pandas remarks on the order that it tries.
        readings = [
            pd.to_datetime(text, dayfirst=d, utc=True, errors="coerce") for d in (False, True)
        ]
    ranks = [pd.factorize(dates, sort=True)[0] for dates in readings if dates.notna().all()]
    if not ranks:
        closest = min(readings, key=lambda dates: dates.isna().sum())
        table.refuse(name, closest.isna().to_numpy(), "Expected numbers, or dates in one format.")
    table.refuse(
        name,
        ranks[0] != ranks[-1],
        "The order of these dates depends on whether the day or the month comes first. "
        "Write them as YYYY-MM-DD.",
    )
    return ranks[0]


def _numbered_episodes(table: Table, name: str, times: Array | None, is_clock: bool) -> IntArray:
    """Number the episodes in the order that they were most likely collected."""
    column = table.column(name)
    table.refuse(name, is_missing(column), "Every row needs an episode.")
    if pa.types.is_nested(column.type):
        raise OpegymError(f"Column {name!r} must hold episode ids; found {column.type}.")
    encoded = column.dictionary_encode()
    appearance, ids = storage.to_numpy(encoded.indices), encoded.dictionary.to_pandas()
    counter = _counter(ids) if is_text(column) else ids.to_numpy()
    key: Array = np.arange(len(ids))
    if times is not None and is_clock:
        key = pd.Series(times).groupby(appearance).min().to_numpy()
    elif counter is not None and counter.dtype.kind in "iuf" and np.ptp(counter) < 2 * len(ids):
        key = counter  # Sparse ids say nothing of order, so those keep the file's.
    elif times is not None and _newest_first(appearance, times):
        key = -key
    by_id = ids.argsort().argsort().to_numpy() if counter is None else counter
    return np.asarray(np.argsort(np.lexsort((by_id, key)))[appearance], dtype=np.int64)


def _newest_first(episodes: Array, times: Array) -> bool:
    steps = np.diff(times)[np.diff(episodes) == 0]
    return bool(len(steps) and (steps < 0).all())


def _split_rows(
    table: Table, times: Array | None, is_clock: bool, ends: BoolArray | None, stream: str | None
) -> IntArray:
    count = len(table.data)
    order = np.argsort(times, kind="stable") if times is not None and is_clock else np.arange(count)
    if times is not None and not is_clock and 2 * (np.diff(times) < 0).sum() > count - 1:
        order = order[::-1]
    starts = np.zeros(count, dtype=bool)
    if stream is not None:
        streams = values.codes(table, stream)
        order = order[np.argsort(streams[order], kind="stable")]
        starts[1:] = np.diff(streams[order]) != 0
    restarts = np.zeros(count - 1, dtype=bool)
    if times is not None and not is_clock:
        restarts = np.diff(times[order]) <= 0
    if ends is not None:
        starts[1:] |= ends[order][:-1] | restarts
        table.notes.append("There is no episode column, so the end flags split the rows.")
    elif restarts.any():
        starts[1:] |= restarts
        table.notes.append("There is no episode column, so episodes start where the step does.")
    else:
        starts[1:] = True
        table.notes.append("There is no episode column and no end flag: each row is an episode.")
    number = np.empty(count, dtype=np.int64)
    number[order] = np.cumsum(starts)
    return number if stream is None else pd.factorize(number)[0]

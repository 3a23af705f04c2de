"""Where a long table can be cut without splitting an episode."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core import limits
from opegym_core.arrays import BoolArray
from opegym_core.errors import OpegymError
from opegym_core.files import storage
from opegym_core.files.reading import clocks, episodes, labels, steps, values
from opegym_core.files.reading.roles import FLAGS
from opegym_core.files.reading.sources import open_table
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat
from opegym_core.files.reading.whole import Whole
from opegym_core.files.recorded import unused_ids_notes
from opegym_core.files.scanning.stretches import Stretch

_INSTEAD = "or load the table whole with read_log (--in-memory on the command line)."
_IDS_IN_MEMORY = 1_000_000


def _columns(rows: Stretch, names: Sequence[str], whole: Whole) -> Table:
    """Return a part's named columns."""
    return _opened(rows, rows.table(rows.holders(names)).data, 0, names, whole)


def _opened(rows: Stretch, data: pa.Table, first: int, names: Sequence[str], whole: Whole) -> Table:
    """Return the `data` from row `first` on as a table whose errors name the file and row."""
    table = Table(data, whole=whole, origin=lambda row: rows.where(first + row))
    return open_table(table, names, TextFormat())


def cut(
    rows: Stretch, most: int, whole: Whole, horizon: int | None, dates: Sequence[clocks.Clock]
) -> tuple[list[Stretch], bool]:
    """Return parts of about `most` rows, and whether they have episodes in the order of collection.

    `dates` are the unused columns of times, as the first rows show them.
    """
    name = {role: names[0] for role, names in whole.roles.items()}
    episode, step = name.get("episode"), name.get("step")
    flags = {role: name[role] for role in FLAGS if role in name}
    is_clock = False
    if step is not None:
        first = _columns(rows.cut(0, most), [step, *filter(None, [episode])], whole)
        is_clock = steps.times(first, step, episode)[1]
    if episode is None and step is not None and not is_clock:
        whole.restarts = _restarts(rows, most, step, whole)

    def by_id(table: Table) -> BoolArray:
        ids = labels.ids(table, str(episode), "an episode")
        if pa.types.is_nested(ids.type):
            raise OpegymError(f"Column {episode!r} must hold episode ids; found {ids.type}.")
        return storage.to_numpy(pc.not_equal(ids[1:], ids[:-1]))

    def by_order(table: Table) -> BoolArray:
        times = None if step is None else steps.times(table, step, None)[0]
        if step is not None and times is not None and is_clock:
            problem = (
                f"With no episode column, rows must be in order of time. Sort them, {_INSTEAD}"
            )
            table.refuse(step, np.append(False, np.diff(times) < 0), problem)
        ends = {role: values.flags(table, column) for role, column in flags.items()}
        number = episodes.split_rows(table, times, is_clock, ends, None, horizon)
        return np.asarray(number[1:] != number[:-1])

    if episode is not None:
        edges = list(_edges(rows, most, [episode], whole, by_id))
    elif not (flags or whole.restarts):  # Each row is an episode.
        edges = list(range(0, len(rows), most))
    elif "env_index" in name:
        raise OpegymError(
            f"The episodes in column {name['env_index']!r} run side by side, so the rows cannot be "
            f"cut into parts. Add an episode column and sort by it, {_INSTEAD}"
        )
    else:
        edges = list(_edges(rows, most, [*flags.values(), *filter(None, [step])], whole, by_order))
    found = [rows.cut(*pair) for pair in itertools.pairwise([*edges, len(rows)])]
    in_order = episode is None or _check_ids(found, episode, whole)
    if step is not None and is_clock:
        in_order = _follow_the_clock(found, step, episode, whole)
    elif own := [clock.name for clock in dates if clock.orders_episodes]:
        in_order = any(_follow_the_clock(found, name, episode, whole) for name in own)
    elif step is not None and episode is not None and not whole.ids_count:
        in_order = not _newest_first(found, step, episode, whole)
    return found, in_order


def _edges(
    rows: Stretch,
    most: int,
    names: Sequence[str],
    whole: Whole,
    changes: Callable[[Table], BoolArray],
) -> Iterator[int]:
    """Yield each part's first row. `changes` says whether each row but the first starts an episode.

    A file's end is the likeliest place for a cut, since a file may hold its episodes in any order.
    """
    yield 0
    part = latest = 0
    held: list[pa.Table] = []  # The rows since the latest episode began.
    for block in rows.blocks(names, most):
        data = pa.concat_tables([*held, block])
        before = len(data) - len(block)
        starts = np.flatnonzero(np.append(True, changes(_opened(rows, data, latest, names, whole))))
        edge = latest + int(starts[starts <= before][-1])
        if latest + len(data) - part > most and edge > part:
            yield (part := edge)
        latest, held = latest + int(starts[-1]), [data.slice(starts[-1])]
        if len(held[0]) > max(most, limits.HORIZON):
            raise OpegymError(
                f"The episode that starts at {rows.where(latest)} has over {limits.HORIZON:,} steps, "
                f"which is too many for one part. Split it, {_INSTEAD}"
            )


def _restarts(rows: Stretch, most: int, step: str, whole: Whole) -> bool:
    """Return whether the step ever starts again."""
    falls, restarts, first, last = 0, False, 0, np.zeros(0, dtype=np.int64)
    for block in rows.blocks([step], most):
        times = steps.times(_opened(rows, block, first, [step], whole), step, None)[0]
        gaps = np.diff(np.concatenate([last, times]))
        falls, restarts = falls + int((gaps < 0).sum()), restarts or bool((gaps <= 0).any())
        first, last = first + len(block), times[-1:]
    if 2 * falls > len(rows) - 1:
        raise OpegymError(
            f"Column {step!r} runs backwards, and there is no episode column. Put the oldest rows "
            f"first, {_INSTEAD}"
        )
    return restarts


def _ids(part: Stretch, name: str, whole: Whole) -> pa.Array:
    return _columns(part, [name], whole).column(name)


def _check_ids(found: Sequence[Stretch], name: str, whole: Whole) -> bool:
    """Return False if the ids give another order. An episode with rows in two parts is refused."""
    spans, counted, count = [], [], 0
    for part in found:
        ids = pc.unique(_ids(part, name, whole))
        spans.append([end.as_py() for end in pc.min_max(ids).values()])
        if (numbers := episodes.numbers_in(ids)) is not None and numbers.dtype.kind in "iuf":
            counted += [numbers.min(), numbers.max()]
        count += len(ids)
    if any(a[1] >= b[0] for a, b in itertools.pairwise(sorted(spans))):
        for one, other in _alike(found, name, whole, count):
            ids, table = _ids(one, name, whole), _columns(other, [name], whole)
            again = storage.to_numpy(pc.is_in(table.column(name), ids))
            if again.any():
                earlier = pc.index(ids, table.column(name)[int(np.argmax(again))]).as_py()
                problem = (
                    f"That episode is also at {one.where(earlier)}, with others in between. To scan "
                    f"a table, each episode's rows must be together. Sort them by episode, {_INSTEAD}"
                )
                table.refuse(name, again, problem)
    whole.ids_count = len(counted) == 2 * len(found) and episodes.is_dense(np.array(counted), count)
    if whole.ids_count:
        whole.unused_ids = unused_ids_notes(min(counted).item(), max(counted).item(), count)
    return not whole.ids_count or counted == sorted(counted)


def _alike(
    found: Sequence[Stretch], name: str, whole: Whole, count: int
) -> Iterator[tuple[Stretch, Stretch]]:
    """Yield pairs of parts that have ids with one hash. All ids may not fit in memory at once."""
    with tempfile.TemporaryDirectory() as folder:
        piles = [Path(folder, str(pile)) for pile in range(1 + count // _IDS_IN_MEMORY)]
        for number, part in enumerate(found):
            ids = storage.to_numpy(pc.unique(_ids(part, name, whole)))
            hashes = pd.util.hash_array(ids, categorize=False).view(np.int64)
            pairs, pile_of = (
                np.column_stack([hashes, np.full(len(ids), number)]),
                hashes % len(piles),
            )
            for index, pile in enumerate(piles):
                with pile.open("ab") as file:
                    file.write(pairs[pile_of == index].tobytes())
        for pile in piles:
            hashes, numbers = np.fromfile(pile, np.int64).reshape(-1, 2).T
            order = np.argsort(hashes, kind="stable")
            for twin in np.flatnonzero(np.diff(hashes[order]) == 0):
                one, other = numbers[order[twin : twin + 2]]
                if one != other:
                    yield found[one], found[other]


def _follow_the_clock(
    found: Sequence[Stretch], step: str, episode: str | None, whole: Whole
) -> bool:
    """Return whether each part's episodes start no earlier than those of the part before."""
    names, extremes = [step, *filter(None, [episode])], []
    for part in found:
        table = _columns(part, names, whole)
        try:
            starts = pd.Series(steps.times(table, step, episode)[0])
        except OpegymError:  # Reading the part reports it, if the user named the column.
            return False
        if episode is not None:
            number = storage.to_numpy(table.column(episode).dictionary_encode().indices)
            starts = starts[starts.groupby(number).idxmin().to_numpy()]
        extremes.append(table.column(step).take([starts.idxmin(), starts.idxmax()]))
    try:
        times = steps.times(Table(pa.table({step: pa.concat_arrays(extremes)})), step, None)[0]
    except OpegymError:  # So few dates may not show their format.
        return False
    return bool((np.diff(times) >= 0).all())


def _newest_first(found: Sequence[Stretch], step: str, episode: str, whole: Whole) -> bool:
    """Return whether the steps fall in every episode that has several."""
    falls = False
    for part in found:
        table = _columns(part, [step, episode], whole)
        number = storage.to_numpy(table.column(episode).dictionary_encode().indices)
        if (np.diff(number) == 0).any():
            falls = episodes.newest_first(number, steps.times(table, step, episode)[0])
            if not falls:
                break
    return falls

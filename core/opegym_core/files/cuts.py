"""Where a long table can be cut without splitting an episode."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core import limits
from opegym_core.arrays import BoolArray
from opegym_core.errors import OpegymError
from opegym_core.files.reading import episodes, labels, types
from opegym_core.files.reading.declarations import FLAGS
from opegym_core.files.reading.episodes import Rules
from opegym_core.files.reading.sources import with_fields
from opegym_core.files.reading.stretches import Stretch
from opegym_core.files.reading.table import Table

_INSTEAD = "or load the table whole with read_log (--in-memory on the command line)."


def cut(rows: Stretch, most: int, rules: Rules) -> list[Stretch]:
    """Return parts of whole episodes, each of about `most` rows."""
    is_plain = rules.are_single_rows or len(rows) <= most
    edges = range(0, len(rows), most) if is_plain else _edges(rows, most, rules)
    parts = [rows.cut(*pair) for pair in itertools.pairwise([*edges, len(rows)])]
    if parts[1:] and "episode" in rules.names:
        _refuse_scattered(parts, rules.names["episode"])
    return parts


def _edges(rows: Stretch, most: int, rules: Rules) -> Iterator[int]:
    """Yield each part's first row.

    A file's end is the likeliest place for a cut, since a file may hold its episodes in any order.
    """
    roles = ["episode"] if "episode" in rules.names else ["step", "env_index", *FLAGS]
    names = [rules.names[role] for role in roles if role in rules.names]
    yield 0
    part = latest = stop = 0
    held: list[pa.Table] = []  # The rows since the latest episode began.
    for span in rows.spans:
        for size in np.diff([*range(0, len(span), most), len(span)]).tolist():
            start, stop = stop, stop + size
            data = pa.concat_tables([*held, rows.cut(start, stop).table(names).data])
            table = with_fields(Table(data, rows.cut(latest, stop).where), names)
            starts = latest + np.flatnonzero(np.append(True, _changes(table, rules)))
            if stop - part > most and (edge := int(starts[starts <= start][-1])) > part:
                yield (part := edge)
            latest, held = int(starts[-1]), [data[starts[-1] - latest :]]
            if stop - latest > max(most, limits.HORIZON):
                raise OpegymError(
                    f"The episode that starts at {rows.where(latest)} has over {limits.HORIZON:,} "
                    f"steps, which is too many for one part. Split it, {_INSTEAD}"
                )


def _changes(table: Table, rules: Rules) -> BoolArray:
    """Return whether each row but the first starts an episode."""
    if "episode" in rules.names:
        ids = labels.ids(table, rules.names["episode"], "an episode")
        return types.to_numpy(pc.not_equal(ids[1:], ids[:-1]))
    steps = np.diff(episodes.split_rows(table, rules, rules.times(table)))
    if (steps < 0).any() or "env_index" in rules.names:
        raise OpegymError(
            f"There is no episode column, and from {table.where(0)} the table is not in order of "
            f"time, runs backwards or has episodes side by side. Sort it by episode, {_INSTEAD}"
        )
    return np.asarray(steps > 0)


def _refuse_scattered(parts: Sequence[Stretch], name: str) -> None:
    """Refuse an episode with rows in two parts. Only the ids' hashes fit in memory together."""

    def table_of(part: Stretch) -> Table:
        return with_fields(part.table([name]), [name])

    def ids(part: Stretch) -> pa.Array:
        return labels.ids(table_of(part), name, "an episode")

    spans = sorted(tuple(x.as_py() for x in pc.min_max(ids(part)).values()) for part in parts)
    if all(one[1] < other[0] for one, other in itertools.pairwise(spans)):
        return
    hashes = [
        pd.util.hash_array(types.to_numpy(pc.unique(ids(x))), categorize=False) for x in parts
    ]
    (together := np.concatenate(hashes)).sort()
    for twin in together[1:][together[1:] == together[:-1]]:
        holders = [part for part, own in zip(parts, hashes, strict=True) if twin in own]
        first, last = ids(holders[0]), ids(holders[-1])
        again = types.to_numpy(pc.is_in(last, first)) & (len(holders) > 1)
        earlier = max(pc.index(first, last[int(np.argmax(again))]).as_py(), 0)
        table_of(holders[-1]).refuse(
            name,
            again,
            f"That episode is also at {holders[0].where(earlier)}, with others in between. To scan a "
            f"table, each episode's rows must be together. Sort them by episode, {_INSTEAD}",
        )

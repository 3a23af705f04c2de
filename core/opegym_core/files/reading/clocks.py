"""Columns of times that the user did not name, and what they say about the order of the rows."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data.columns import plain_name
from opegym_core.errors import OpegymError
from opegym_core.files import storage
from opegym_core.files.reading import numerals, steps
from opegym_core.files.reading.table import Table, is_missing, is_text

_EVENT = "(visit|event|decision|action|order|session|transaction|created|(log|record)(g?ed)?)_?"
#: A date with another name, such as birth_date, may belong to something other than the row.
_OWN_TIME = re.compile(
    rf"({_EVENT})?(date|(date_?)?time|timestamp|ts|dt|day|week|month|at|when)(_utc)?"
)
#: Numbers with these names are dates. With the next, they may also be durations or go in cycles.
_STAMP = re.compile(rf"({_EVENT})?(date|datetime|timestamp)")
_COUNTER = re.compile("t|time|day|week|month|year|period|visit|round|stage")
_DATE = r"\d\d?[-/.]\d\d?[-/.]\d\d|^(19|20)\d\d-\d\d$|[a-z]{3}.{0,12}\b(19|20)\d\d\b"


class Clock(NamedTuple):
    """A column's `moments`, from 0 and with NaN in its gaps. It `is_own` if it is named as the row's time."""

    name: str
    moments: FloatArray
    is_date: bool
    is_own: bool

    @property
    def varies(self) -> bool:
        return bool(np.nanmax(self.moments) > 0)

    @property
    def orders_episodes(self) -> bool:
        """Whether it is the row's own time, or a date by which the table is sorted newest first."""
        descends = self.is_date and self.varies and bool((np.diff(self.moments) <= 0).all())
        return self.is_own or descends


def unused(table: Table, roles: Mapping[str, Sequence[str]]) -> list[Clock]:
    """Return the unused columns that may tell the time: those named as the row's own, if any are."""
    used = {name for names in roles.values() for name in names}
    episode = roles.get("episode", [None])[0]
    places = (place for place, name in enumerate(table.data.column_names) if name not in used)
    found = list(filter(None, (_clock(Table(table.data.select([x]))) for x in places)))
    if found and "step" in roles and steps.times(table, roles["step"][0], episode)[1]:
        return []  # The user has named the dates.
    return [clock for clock in found if clock.is_own and clock.varies] or found


def _clock(table: Table) -> Clock | None:
    (name,) = table.data.column_names
    plain, kind = plain_name(name), table.data.schema.types[0]
    is_named = _STAMP.fullmatch(plain) or _COUNTER.fullmatch(plain)
    if not is_named and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return None
    column = table.column(name)
    is_date = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
    if not (is_date or is_named or _looks_like_dates(column)):
        return None
    known = ~is_missing(column)
    if not known.any():
        return None
    if is_date:
        times = storage.to_numpy(column.filter(known)).astype("datetime64[us]").view(np.int64)
    else:
        try:
            times, is_date = steps.times(Table(pa.table({name: column.filter(known)})), name, None)
        except OpegymError:
            return None
        if not (is_date or is_named):
            return None
    moments = np.full(len(column), np.nan)
    moments[known] = times - times.min()
    is_date = is_date or bool(_STAMP.fullmatch(plain))
    is_own = is_date and bool(_OWN_TIME.fullmatch(plain)) and bool(known.all())
    return Clock(name, moments, is_date, is_own)


def _looks_like_dates(column: pa.Array) -> bool:
    if not is_text(column):
        return False
    return bool(numerals.matches(numerals.sample(column.drop_null(), 100), _DATE).all())


def newest_first(clocks: Sequence[Clock]) -> bool:
    """Return whether every row is dated before the row above."""
    falls = [
        bool((np.diff(clock.moments) < 0).all())
        for clock in clocks
        if clock.is_date and clock.varies
    ]
    return bool(falls) and all(falls)


def order_steps(
    table: Table, clocks: Sequence[Clock], number: IntArray, order: IntArray, may_sort: bool
) -> IntArray:
    """Return the `order` of rows by episode `number` with each episode's in order of time.

    Raise if a column runs against the rows, and does not plainly settle their order.
    """
    inner = np.diff(number[order]) == 0
    against = next((x for x in clocks if _falls(x, order, inner).any()), None)
    if against is None:
        return order
    by_time = np.lexsort((against.moments, number))
    is_reversed = (np.diff(against.moments[order])[inner] < 0).all()
    is_plain = against.is_date and (against.is_own or is_reversed)
    is_plain = is_plain and (np.diff(against.moments[by_time])[inner] > 0).all()
    if not (may_sort and is_plain) or any(_falls(x, by_time, inner).any() for x in clocks):
        problem = f"It precedes its episode's row above. {_question(against.name)}"
        table.refuse(against.name, _falls(against, order, inner), problem, order[1:])
    table.notes.append(f"Each episode's rows are put in the order of column {against.name!r}.")
    return by_time


def _falls(clock: Clock, order: IntArray, inner: BoolArray) -> BoolArray:
    """Return where an episode's time goes back. Mere numbers must also look like steps."""
    gaps = np.diff(clock.moments[order])
    falls: BoolArray = inner & (gaps < 0)
    return falls & (clock.is_date or (gaps[inner].all() and _often(falls[inner])))


def _often(falls: BoolArray) -> bool:
    """Return whether times fall too often for a cycle or a few late rows. Shuffled, half do."""
    return bool(3 * falls.sum() > len(falls))


def order_episodes(table: Table, clocks: Sequence[Clock], first_rows: IntArray) -> IntArray | None:
    """Return the episodes in the order of their first dates, or None if they stay as they are."""
    starts = {x.name: x.moments[first_rows] for x in clocks if x.orders_episodes and x.varies}
    if not starts or any((np.diff(x) >= 0).all() for x in starts.values()):
        return None
    name, ties = next(iter(starts)), np.arange(len(first_rows))
    if (np.diff(starts[name]) <= 0).all():
        ties = -ties  # The whole table is newest first.
    ranked = np.lexsort((ties, *reversed(starts.values())))
    for other, moments in starts.items():
        if _often(np.diff(moments[ranked]) < 0):
            raise OpegymError(
                f"Columns {name!r} and {other!r} put the rows in different orders. {_question(other)}"
            )
    table.notes.append(f"The episodes are put in the order of column {name!r}.")
    return ranked


def _question(name: str) -> str:
    return (
        f"If {name!r} is the time of each decision, give step={name!r} (--step on the "
        "command line). If the rows are in order as they stand, give step=False (--file-order)."
    )

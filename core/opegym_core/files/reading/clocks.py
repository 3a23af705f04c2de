"""Columns of times that the user did not name, and what they say about the order of the rows."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from opegym_core.arrays import BoolArray, FloatArray, IntArray
from opegym_core.data.columns import plain_name
from opegym_core.errors import OpegymError
from opegym_core.files.reading import dates, labels, numerals, types
from opegym_core.files.reading.table import Table

_EVENT = "(visit|event|decision|action|order|session|transaction|created|(log|record)(g?ed)?)_?"
#: A date with another name, such as birth_date, may belong to something other than the row.
_OWN_TIME = re.compile(
    rf"({_EVENT})?(date|(date_?)?time|timestamp|ts|dt|day|week|month|at|when)(_utc)?"
)
#: Numbers with these names are dates. With the next, they may also be durations or go in cycles.
_STAMP = re.compile(rf"({_EVENT})?(date|datetime|timestamp)")
_COUNTER = re.compile("t|time|day|week|month|year|period|visit|round|stage")
_QUESTION = (
    "If {0!r} is the time of each decision, give step={0!r} (--step on the command line). If the "
    "rows are in order as they stand, give step=False (--file-order)."
)


class Clock(NamedTuple):
    """A column's `moments`, with NaN in its gaps. It `is_own` if it is named as the row's time."""

    name: str
    moments: FloatArray
    is_date: bool
    is_own: bool

    @property
    def varies(self) -> bool:
        return self.is_date and bool(np.nanmax(self.moments) > np.nanmin(self.moments))


def unused(table: Table, used: Collection[str]) -> list[Clock]:
    """Return the unused columns that may tell the time: those named as the row's own, if any are."""
    places = (place for place, name in enumerate(table.data.column_names) if name not in used)
    alone = (dataclasses.replace(table, data=table.data.select([x]), notes=[]) for x in places)
    found = list(filter(None, map(_clock, alone)))
    return [clock for clock in found if clock.is_own and clock.varies] or found


def _clock(table: Table) -> Clock | None:
    (name,) = table.data.column_names
    plain, some = plain_name(name), types.decoded(types.plain(table.data[name][:1000]))
    is_named = _STAMP.fullmatch(plain) or _COUNTER.fullmatch(plain)
    is_dated = types.is_text(some) and numerals.matches(some.drop_null(), labels.DATE).all()
    if not (is_named or is_dated or types.is_date(some)):
        return None
    known = np.flatnonzero(~types.is_missing(table.column(name)))
    try:
        own = table if len(known) == len(table.data) else table.some([name], known)
        times, is_date = dates.times(own, name, None) if len(known) else (known, False)
    except OpegymError:
        return None
    if not (len(known) and (is_date or is_named)):
        return None
    moments = np.full(len(table.data), np.nan)
    moments[known] = times
    is_date = is_date or bool(_STAMP.fullmatch(plain))
    is_own = is_date and bool(_OWN_TIME.fullmatch(plain)) and len(known) == len(moments)
    return Clock(name, moments, is_date, is_own)


def newest_first(clocks: Sequence[Clock]) -> bool:
    """Return whether every row is dated before the row above."""
    falls = [(np.diff(clock.moments) < 0).all() for clock in clocks if clock.varies]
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
        problem = f"It precedes its episode's row above. {_QUESTION.format(against.name)}"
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


def starts(table: Table, clocks: Sequence[Clock], first_rows: IntArray) -> FloatArray | None:
    """Return when the episodes began, by the row's own time or a date that is sorted newest first."""
    telling = (x for x in clocks if x.is_own or (x.varies and (np.diff(x.moments) <= 0).all()))
    found = {clock.name: clock.moments[first_rows] for clock in telling}
    for moments in found.values():
        if (np.diff(moments) >= 0).all():
            return moments
    if not found:
        return None
    name, ranked = next(iter(found)), np.lexsort(list(found.values())[::-1])
    for other, moments in found.items():
        if _often(np.diff(moments[ranked]) < 0):
            problem = f"Columns {name!r} and {other!r} put the rows in different orders."
            raise OpegymError(f"{problem} {_QUESTION.format(other)}")
    table.notes.append(f"The episodes are put in the order of column {name!r}.")
    return found[name]

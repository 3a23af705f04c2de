"""The order of steps, from numbers or dates. Text is never sorted as text.

Text may have several readings, as 01/02/24 has. Where they order the rows differently, that is an error.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import Array, IntArray
from opegym_core.files.reading import numerals, types, values
from opegym_core.files.reading.table import Table, once

_DAYS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d"),
    *("%d %m %y", "%m %d %y", "%d %b %y", "%b %d %y", "%Y %m", "%m %Y", "%b %Y", "%Y %b"),
    *("%Y%m%dT%H%M%S", "%Y%m%dT%H%M%SZ", "%Y%m%d %H%M", "%Y%m%d %H%M%S", "%y %m %d", "%y %b %d"),
)
_DIGITS = {6: ("%m%Y", "%y%m%d", "%d%m%y", "%m%d%y"), 8: ("%Y%m%d", "%d%m%Y", "%m%d%Y")}
_PARTIAL = ("%b %y", "%b %d", "%d %b", "%b")  # These lack the year or the day.
_TIMES = ("ISO8601", "%Y-%m-%d %H:%M", "%Y-%m-%d %I:%M %p", "%Y-%m-%d %I:%M:%S %p", "mixed")
_DAY_AND_TIME = r"^(?P<day>.*?)(?:(?:^|T|\s)(?P<time>\d\d?:\d\d.*))?$"
_PLAIN_DAY = {
    r"\b(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|\b(AT|OF)\b": "",
    r"(\d)(ST|ND|RD|TH)\b": r"\1",
    r"(JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)[A-Z]*": r" \1 ",
    r"[-/.,\s]+": " ",
    r"^ ?([QW]\d\d?) (\d{4}) ?$": r"\2 \1",
    "^ | $": "",
    "^(NOW|TODAY)$": "?",
}
_CLOCK_AND_ZONE = (
    r"^(?P<clock>[\d:.,]*(?: ?[AP]M\b)?)\s*(?P<zone>[A-Z][A-Z/_]*)?\s*"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?:\s*[A-Z\[(].*)?$"
)
# BST, CST, CDT and IST are left out, since each is the name of several zones.
_ZONE_HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AEST": 10, "AEDT": 11},
}
# Dates that would pass for numbers, such as 31122023 and 12.2023.
_NUMERIC_DATE = r"^(\d{1,4}|\d\d?\.)(19|20)\d\d$"
_DAY_AND_MONTH = r"^(0?[1-9]|[12]\d|3[01])\.(0?[1-9]|1[0-2])$"
DURATION = r"^-?(\d+ days?,?( \+?\d?\d:\d\d:\d\d(\.\d+)?)?|P[\dT][\d.DTHMS]*[DHMS])$"
CLOCK = r"^\d+:\d\d(:\d\d(\.\d+)?)?( ?[AP]M)?$"
_FIVE_YEARS = np.timedelta64(5 * 365, "D")
_AS_ISO = "Write them as YYYY-MM-DD."
_INCOMPLETE = f"only a whole date can tell. {_AS_ISO}"


class Times(NamedTuple):
    """Numbers that order the rows. Dates are the same in all episodes, and steps may start again."""

    values: Array
    are_dates: bool


@once
def times(table: Table, name: str, episode: str | None) -> Times:
    """Return a column's steps. The `episode` column helps to tell which reading is meant."""
    column = table.column(name)
    table.refuse(name, types.is_missing(column), "Every row needs a step.")
    if pa.types.is_temporal(column.type):
        return Times(
            types.to_numpy(column.view(f"int{column.type.bit_width}")),
            not pa.types.is_duration(column.type),
        )
    if (ordered := table.categorical(name)).type != column.type:
        periods = getattr(table.data[name].type, "extension_name", "") == "pandas.period"
        places = table.data[name].combine_chunks().storage if periods else ordered.indices
        return Times(types.to_numpy(places).astype(np.int64), periods)
    some = pc.unique(numerals.sample(column)) if types.is_text(column) else None
    if some is None or numerals.look_numeric(some).mean() > 0.5:
        return _numbers_or_dates(table, name, episode)
    if (counted := counter(column)) is not None:
        if numerals.matches(some, r"[-−–]\d").all():
            _confirm(table, name, counted, episode, "its dash may be a minus sign. Write numbers.")
        return Times(counted, False)
    if numerals.matches(some, DURATION).all():
        return Times(types.to_numpy(durations(table, name)).view(np.int64), False)
    found = moments(table, name, episode, required=True)
    assert found is not None
    return Times(found, True)


@once
def durations(table: Table, name: str) -> pa.Array:
    """Return text such as "2 days 01:00:00", "PT9S" or "1:30 PM" as durations."""
    cells = table.column(name)
    text = cells.to_pandas().str.replace(
        r"^(\d+:\d\d)(?=\s*([AP]M)?$)", r"\1:00", case=False, regex=True
    )
    half = text.str.extract(r"(?i)([AP])M$", expand=False).str.upper()
    found = pd.to_timedelta(text.str.replace(r"(?i)\s*[AP]M$", "", regex=True), errors="coerce")
    noon = pd.Timedelta(hours=12)
    spans = pa.array(
        found.where(half.isna(), found % noon + noon * (half == "P").astype(int)).dt.as_unit("ns")
    )
    odd = types.is_missing(spans) & ~numerals.among(cells, (*numerals.NO_NUMBER, "nat"))
    table.refuse(name, odd, "Expected a duration, as in the other rows.")
    return spans


def counter(text: pa.Array) -> IntArray | None:
    """Return the numbers in labels such as ep1, ep2, if they share their other characters."""
    first = pc.extract_regex(text[:1], r"^(?P<before>\D*)\d{1,18}(?P<after>\D*)$")[0].as_py()
    if first is None:
        return None
    before, after = first["before"], first["after"]
    if not pc.all(pc.and_(pc.starts_with(text, before), pc.ends_with(text, after))).as_py():
        return None
    digits = pc.utf8_slice_codeunits(text, len(before), -len(after) if after else 2**31)
    found = types.cast(digits, pa.int64())
    return None if found is None else types.to_numpy(found)


def _numbers_or_dates(table: Table, name: str, episode: str | None) -> Times:
    """Return numerals as numbers, unless they are dates such as 31122023 with another order."""
    column = table.column(name)
    whole = numerals.parse(table, name) if types.is_text(column) else column
    is_exact = types.is_whole(whole) and not whole.null_count  # Floats would round nanoseconds.
    numbers = types.to_numpy(whole).astype(np.int64) if is_exact else values.floats(table, name)
    table.refuse(name, ~np.isfinite(numbers), "Every row needs a step.")
    some = pc.unique(numerals.sample(column)).cast(pa.large_string())
    if types.is_text(column) and _may_be_pairs(some):
        _confirm(table, name, numbers, episode, f"its point may separate two numbers. {_AS_ISO}")
    is_padded = numerals.matches(some, "^0[1-9]").any()
    may_be_dates = is_padded and numerals.matches(some, r"^\d{6}$").all()
    if may_be_dates or numerals.matches(some, _NUMERIC_DATE).all():
        found = moments(table, name, episode, required=False)
        if found is not None and (np.diff(found[np.argsort(numbers)]) < 0).any():
            if not (is_padded or numerals.matches(some, r"^\d{8}$").any()):
                _confirm(table, name, found, episode, _INCOMPLETE, restarts=False)
            table.notes.append(f"Column {name!r} is read as dates.")
            return Times(found, True)
    return Times(numbers, False)


def _may_be_pairs(spellings: pa.Array) -> bool:
    """Return whether decimals may be pairs with another order, as 30.11 or 2023.9 and 2023.10."""
    if not numerals.matches(spellings, r"^\d+\.\d\d?$").all():
        return False
    if numerals.matches(spellings, _DAY_AND_MONTH).all():
        return len(pc.unique(pc.replace_substring_regex(spellings, r"^\d+", ""))) > 1
    counts_on = numerals.matches(spellings, r"\.10$|^(19|20)\d\d\.\d\d$")
    return bool(numerals.matches(spellings, r"\.\d$").any() and counts_on.any())


def moments(
    table: Table, name: str, episode: str | None, required: bool, exact: bool = False
) -> IntArray | None:
    """Return nanoseconds since 1970, or None if the cells are no dates and none are `required`.

    Several readings must give the same order, or if the dates must be `exact` the same dates.
    """
    cells = table.column(name).cast(pa.large_string())
    for zone in (None, "UTC"):
        if (stamps := types.cast(cells, pa.timestamp("ns", zone))) is not None:
            return types.to_numpy(stamps.cast(pa.int64()))
    day, time = pc.extract_regex(pc.utf8_upper(cells), f"(?s){_DAY_AND_TIME}").flatten()
    (days, rows), clock = _distinct(day), _time_of_day(table, name, time)
    for pattern, plain in _PLAIN_DAY.items():
        days = days.str.replace(pattern, plain, regex=True)
    formats: tuple[str, ...] = _DAYS
    if days.str.isdigit().all():
        digits = 8 if days.str.len().max() > 6 else 6
        days, formats = days.str.zfill(digits), _DIGITS[digits]
    if (periods := days.str.extract(r"^(\d{4}) ?[QW](\d\d?)$")).notna().all(axis=None):
        days, formats = periods[0] + " " + periods[1], ("%Y %j",)  # Only their order matters.
    tried = {form: _parsed(days, form)[rows] for form in (*formats, *_PARTIAL * required)}
    if required and (days == "").all():
        tried = {_PARTIAL[0]: np.zeros(len(rows), "datetime64[ns]")}
    readings = {form: x + clock for form, x in tried.items() if not np.isnat(x).any()}
    if not readings:
        unread = min(map(np.isnat, tried.values()), key=np.count_nonzero)
        table.refuse(
            name, unread & required, f"Expected numbers, or dates in one format. {_AS_ISO}"
        )
        return None
    if next(iter(readings)) in _PARTIAL:
        found = next(iter(readings.values())).view(np.int64)
        _confirm(table, name, found, episode, _INCOMPLETE, restarts=False)
        return np.asarray(found)
    first, *others = _likely(table, {x: readings[x] for x in formats if x in readings}, episode)
    problem = "What these dates mean depends on whether the year, the day or the month comes first."
    for other in others:
        ranks = [x if exact else pd.factorize(x, sort=True)[0] for x in (first, other)]
        table.refuse(name, ranks[0] != ranks[1], f"{problem} {_AS_ISO}")
    return np.asarray(first.view(np.int64))


def _likely(table: Table, readings: dict[str, Array], episode: str | None) -> list[Array]:
    """Return the readings that remain of dates such as 24/01/31, whose year may come first.

    Taking a day for a year spreads a log over decades. Yet a long monthly log shrinks if it is read
    that way, so a short span alone never puts the year first.
    """
    spans = {form: np.ptp(x.astype("datetime64[D]")) for form, x in readings.items()}
    short = {form for form in readings if spans[form] < min(spans.values()) + _FIVE_YEARS}
    in_order = {form for form, x in readings.items() if not len(_falls(table, x, episode))}
    usual, kept = {form for form in readings if not form.startswith("%y")}, set(readings)
    if in_order and not in_order & usual:
        kept = kept if short & usual else short
    elif (in_order and in_order <= usual) or short <= usual:
        kept = usual
    return [x for form, x in readings.items() if form in kept]


def _distinct(text: pa.Array) -> tuple["pd.Series[str]", IntArray]:
    encoded = text.dictionary_encode()
    return pd.Series(encoded.dictionary.to_pylist(), dtype=object), types.to_numpy(encoded.indices)


def _parsed(text: "pd.Series[str]", form: str) -> Array:
    """Return moments in UTC, or NaT where the text lacks the form or is beyond nanoseconds' range."""
    found = pd.to_datetime(text, format=form, errors="coerce")
    return found.where(found.dt.year.between(1678, 2261)).to_numpy("datetime64[ns]")


def _time_of_day(table: Table, name: str, text: pa.Array) -> Array:
    """Return how long after midnight each row is, in one time zone for all rows."""
    clock, rows = _distinct(text)
    parts = clock.str.extract(_CLOCK_AND_ZONE)
    # pandas 2 would give a time without an offset that of the row before.
    minutes = 60 * parts["hours"].astype(float) + parts["minutes"].astype(float).fillna(0)
    ahead = minutes.mask(parts["sign"] == "-", -minutes).fillna(
        60.0 * parts["zone"].map(_ZONE_HOURS)
    )
    if parts["zone"].nunique(dropna=False) > 1 or minutes.notna().any():
        problem = "Other rows have another time zone. Give each an offset, such as -05:00."
        table.refuse(name, ahead.isna().to_numpy()[rows], problem)
    clock = parts["clock"].fillna("?").str.replace(",", ".").replace("", "00:00")
    found = np.full(len(clock), np.datetime64("NaT", "ns"))
    for form in _TIMES:
        if (left := np.isnat(found)).any():
            found[left] = _parsed("1970-01-01 " + clock[left], form)
    table.refuse(name, np.isnat(found)[rows], "Expected a time of day, such as 13:30.")
    offset = ahead.fillna(0).to_numpy(np.int64).astype("timedelta64[m]")
    return np.asarray((found - np.datetime64(0, "ns") - offset)[rows])


def _confirm(
    table: Table, name: str, steps: Array, episode: str | None, doubt: str, restarts: bool = True
) -> None:
    """Refuse steps whose reading is in `doubt`, unless each episode's are in order already."""
    rows = _falls(table, steps, episode)
    is_restart = (steps[rows] == steps[0]) & (2 * len(rows) < len(steps) - 1)
    problem = f"It seems to precede the episode's row above, but {doubt}"
    table.refuse(name, ~(is_restart & (restarts and episode is None)), problem, rows)


def _falls(table: Table, steps: Array, episode: str | None) -> IntArray:
    """Return the rows that are earlier than their episode's row above."""
    groups = np.zeros(len(steps), dtype=np.int64)
    if episode is not None and not pa.types.is_nested(table.column(episode).type):
        groups = pd.factorize(table.column(episode).to_pandas())[0]
    order = np.argsort(groups, kind="stable")
    falls = steps[order][1:] < steps[order][:-1]
    return np.asarray(order[1:][(np.diff(groups[order]) == 0) & falls])

"""The order of steps, from numbers or dates. Text is never sorted as text."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import Array, IntArray
from opegym_core.files import storage
from opegym_core.files.reading import numerals, values
from opegym_core.files.reading.table import Table, is_missing, is_text

# Dates that would pass for numbers, such as 31122023 and 12.2023.
_NUMERIC_DATE = r"^(\d{1,4}|\d\d?\.)(19|20)\d\d$"
_CLOCK = (
    r"(?:^|T|\s)(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[AP]M\b)?"
    r"\s*(?P<zone>[A-Z]+/[A-Z_/]+|[A-Z]{1,5}\b)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
    r"(?:\s*(?:[A-Z]{3,5}\b|[\[(].*[\])]))?"
)
_ZONE_HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2},
    **{"EET": 2, "EEST": 3, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6},
    **{"PST": -8, "PDT": -7, "AEST": 10, "AEDT": 11},
}
_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d"),
    *("%y %m %d", "%d %m %y", "%m %d %y", "%d %b %y", "%b %d %y", "%y %b %d"),
    *(
        "%Y %m",
        "%m %Y",
        "%b %Y",
        "%Y %b",
        "%Y%m%dT%H%M%S",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%d %H%M",
        "%Y%m%d %H%M%S",
    ),
)
_FORMATS_BY_DIGITS = {6: ("%m%Y", "%y%m%d", "%d%m%y", "%m%d%y"), 8: ("%Y%m%d", "%d%m%Y", "%m%d%Y")}
# These may lack the year or the day, so only the file's own order can confirm them.
_PARTIAL_FORMATS = ("%b %y", "%b %d", "%d %b", "%b")
_SECONDS_IN_YEAR = 365 * 86_400
_AS_ISO = "Write them as YYYY-MM-DD."


def times(table: Table, name: str, episode: str | None) -> tuple[Array, bool]:
    """Return numbers that order the steps, and whether they are dates."""
    column = table.column(name)
    table.refuse(name, is_missing(column), "Every row needs a step.")
    if pa.types.is_temporal(column.type):
        return pd.factorize(column.to_pandas(), sort=True)[0], True
    if not is_text(column):
        is_whole = pa.types.is_integer(column.type)
        numbers = (
            storage.to_numpy(column).astype(np.int64) if is_whole else values.floats(table, name)
        )
        # A data frame's reader may have made numbers of such dates.
        spelled = numerals.sample(column).cast(pa.large_string())
        if not numerals.matches(spelled, _NUMERIC_DATE).all():
            return numbers, False
        column = column.cast(pa.large_string())
    some = pc.unique(numerals.sample(column))
    if numerals.look_numeric(some).mean() > 0.5:
        return _numbers_or_dates(table, name, column, episode)
    if (counted := counter(column)) is not None:
        return counted, False
    dates = _dates(table, name, column, episode, True)
    assert dates is not None
    return dates, True


def _numbers_or_dates(
    table: Table, name: str, cells: pa.Array, episode: str | None
) -> tuple[Array, bool]:
    """Return numerals as numbers, unless they are dates such as 31122023 with another order."""
    if (whole := numerals.cast(cells, pa.int64())) is not None:
        numbers = storage.to_numpy(whole)
    else:
        numbers = values.floats(table, name)
        table.refuse(name, ~np.isfinite(numbers), "Every row needs a step.")
    some = pc.unique(numerals.sample(cells))
    is_padded = numerals.matches(some, "^0[1-9]").any()
    may_be_dates = numerals.matches(some, r"^\d{6}$").all() and is_padded
    may_be_dates |= numerals.matches(some, _NUMERIC_DATE).all()
    dates = _dates(table, name, cells, episode, False) if may_be_dates else None
    if dates is None or (np.diff(dates[np.argsort(numbers)]) >= 0).all():
        return numbers, False
    if not is_padded and not numerals.matches(some, r"^\d{8}$").any():  # They may be just numbers.
        _confirm_by_file_order(table, name, dates, episode)
    table.notes.append(f"Column {name!r} is read as dates.")
    return dates, True


def counter(text: pa.Array) -> IntArray | None:
    """Return the numbers in labels such as ep1, ep2, if they share their other characters."""
    first = pc.extract_regex(text[:1], r"^(?P<before>\D*)\d{1,18}(?P<after>\D*)$")[0].as_py()
    if first is None:
        return None
    before, after = first["before"], first["after"]
    if not pc.all(pc.and_(pc.starts_with(text, before), pc.ends_with(text, after))).as_py():
        return None
    digits = pc.utf8_slice_codeunits(text, len(before), -len(after) if after else 2**31)
    found = numerals.cast(digits, pa.int64())
    return None if found is None else storage.to_numpy(found)


def _dates(
    table: Table, name: str, cells: pa.Array, episode: str | None, required: bool
) -> IntArray | None:
    """Return numbers in the order of the dates, or None if they are none and none are `required`."""
    for zone in (None, "UTC"):
        if (stamps := numerals.cast(cells, pa.timestamp("ns", zone))) is not None:
            return storage.to_numpy(stamps.cast(pa.int64()))
    text = pc.ascii_upper(cells)
    seconds, nanoseconds = _time_of_day(table, name, text)
    encoded = pc.replace_substring_regex(text, _CLOCK, " ").dictionary_encode()
    days, rows = _plain_days(encoded.dictionary), storage.to_numpy(encoded.indices)

    if (days == "").all():
        readings, is_partial = [np.zeros(len(days))], True
    elif (periods := days.str.extract(r"^(\d{4}) ?[QW](\d\d?)$")).notna().all(axis=None):
        readings, is_partial = [periods.astype(int).to_numpy() @ [100, 1] * 86_400.0], False
    else:
        formats: tuple[str, ...] = _FORMATS
        if days.str.isdigit().all():
            digits = 8 if days.str.len().max() > 6 else 6
            days, formats = days.str.zfill(digits), _FORMATS_BY_DIGITS[digits]
        tried = [_midnights(days, form) for form in formats]
        readings = [found for found in tried if not np.isnan(found).any()]
        if is_partial := not readings and required:
            tried += [_midnights(days, form) for form in _PARTIAL_FORMATS]
            readings = [found for found in tried if not np.isnan(found).any()][:1]
        if not readings:
            unread = min((np.isnan(found)[rows] for found in tried), key=np.count_nonzero)
            table.refuse(name, unread & required, "Expected numbers, or dates in one format.")
            return None

    # Taking the day of 31/12/23 for its year spreads a log over decades.
    shortest = min(np.ptp(found) for found in readings)
    ranks = [
        pd.factorize(found[rows] + seconds, sort=True)[0]
        for found in readings
        if np.ptp(found) < shortest + 5 * _SECONDS_IN_YEAR
    ]
    table.refuse(
        name,
        np.any([other != ranks[0] for other in ranks], axis=0),
        f"The order of these dates depends on whether the day or the month comes first. {_AS_ISO}",
    )
    moments = np.asarray(ranks[0] * 10**9 + nanoseconds, dtype=np.int64)
    if is_partial:
        _confirm_by_file_order(table, name, moments, episode)
    return moments


def _time_of_day(table: Table, name: str, text: pa.Array) -> tuple[IntArray, IntArray]:
    """Return the seconds after midnight in one zone for all rows, and the nanoseconds."""
    found = pc.extract_regex(text, _CLOCK)
    parts = {f.name: x.fill_null("") for f, x in zip(found.type, found.flatten(), strict=True)}

    def number(part: str) -> IntArray:
        return storage.to_numpy(pc.utf8_lpad(parts[part], 1, "0").cast(pa.int64()))

    def spelled(part: str, word: str) -> Array:
        return np.asarray(pc.equal(parts[part], word))

    hour = np.where(spelled("half", ""), number("hour"), number("hour") % 12)
    hour = hour + 12 * spelled("half", "PM")
    ahead = (60 * number("hours") + number("minutes")) * np.where(spelled("sign", "-"), -1, 1)
    zones = pc.if_else(spelled("sign", ""), parts["zone"], "UTC").dictionary_encode()
    if len(zones.dictionary) > 1:
        hours = np.array([_ZONE_HOURS.get(x, np.nan) for x in zones.dictionary.to_pylist()])
        hours = hours[storage.to_numpy(zones.indices)]
        problem = "Other rows have another time zone. Give each an offset, such as -05:00."
        table.refuse(name, np.isnan(hours), problem)
        ahead = ahead + 60 * hours.astype(np.int64)
    parts["fraction"] = pc.utf8_slice_codeunits(pc.utf8_rpad(parts["fraction"], 9, "0"), 0, 9)
    return 60 * (60 * hour + number("minute") - ahead) + number("second"), number("fraction")


def _plain_days(days: pa.Array) -> "pd.Series[str]":
    """Return dates as their parts between single spaces, with months in three letters."""
    for pattern, replacement in (
        (r"\b(MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|\b(AT|OF)\b", ""),
        (r"(\d)(ST|ND|RD|TH)\b", r"\1"),
        (r"(JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)[A-Z]*", r" \1 "),
        (r"[-/.,\s]+", " "),
        (r"^ ?([QW]\d\d?) (\d{4}) ?$", r"\2 \1"),
    ):
        days = pc.replace_substring_regex(days, pattern, replacement)
    return pd.Series(pc.utf8_trim_whitespace(days).to_pylist(), dtype=object)


def _midnights(days: "pd.Series[str]", form: str) -> Array:
    """Return the seconds from 1970 to each day, or NaN where it does not have the form."""
    found = pd.to_datetime(days, format=form, errors="coerce").to_numpy().astype("datetime64[s]")
    return np.where(np.isnat(found) | days.isin(["NOW", "TODAY"]), np.nan, found.astype(np.int64))


def _confirm_by_file_order(table: Table, name: str, moments: IntArray, episode: str | None) -> None:
    groups = np.zeros(len(moments), dtype=np.int64)
    if episode is not None and not pa.types.is_nested(table.data[episode].type):
        groups = pd.factorize(table.column(episode).to_pandas())[0]
    order = np.argsort(groups, kind="stable")
    table.refuse(
        name,
        (np.diff(groups[order]) == 0) & (np.diff(moments[order]) < 0),
        f"It seems to precede the episode's row above, but only a whole date can tell. {_AS_ISO}",
        order[1:],
    )

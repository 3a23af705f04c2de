"""The order of dates and times that are written as text."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import Array, IntArray
from opegym_core.files import storage
from opegym_core.files.reading import numerals
from opegym_core.files.reading.table import Table

_CLOCK = (
    r"(?:^|T|\s)(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-6]\d)(?:[.,](?P<fraction>\d+))?)?\s*(?P<half>[AP]M\b)?"
    r"\s*(?P<zone>[A-Z]+/[A-Z_/]+|[A-Z]{1,5}\b)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
    r"(?:\s*(?:[A-Z]{3,5}\b|[\[(].*[\])]))?"
)
# BST, CST, CDT and IST are left out, since each is the name of several zones.
_ZONE_HOURS = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AEST": 10, "AEDT": 11},
}
_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d"),
    *("%y %m %d", "%d %m %y", "%m %d %y", "%d %b %y", "%b %d %y", "%y %b %d"),
    *("%Y %m", "%m %Y", "%b %Y", "%Y %b"),
    *("%Y%m%dT%H%M%S", "%Y%m%dT%H%M%SZ", "%Y%m%d %H%M", "%Y%m%d %H%M%S"),
)
_FORMATS_BY_DIGITS = {6: ("%m%Y", "%y%m%d", "%d%m%y", "%m%d%y"), 8: ("%Y%m%d", "%d%m%Y", "%m%d%Y")}
# These may lack the year or the day, so only the file's own order can confirm them.
_PARTIAL_FORMATS = ("%b %y", "%b %d", "%d %b", "%b")
_FIVE_YEARS = 5 * 365 * 86_400
_AS_ISO = "Write them as YYYY-MM-DD."
_INCOMPLETE = f"only a whole date can tell. {_AS_ISO}"


def in_order(
    table: Table, name: str, cells: pa.Array, episode: str | None, required: bool
) -> IntArray | None:
    """Return numbers in the order of the dates, or None if they are none and none are `required`."""
    for zone in (None, "UTC"):
        if (stamps := numerals.cast(cells, pa.timestamp("ns", zone))) is not None:
            return storage.to_numpy(stamps.cast(pa.int64()))
    text = pc.utf8_upper(cells)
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
        fitting = {form: x for form, x in zip(formats, tried, strict=True) if not np.isnan(x).any()}
        readings = _settle_year(
            [found for form, found in fitting.items() if not form.startswith("%y")],
            [found for form, found in fitting.items() if form.startswith("%y")],
            lambda found: not len(_rows_out_of_order(table, found[rows] + seconds, episode)),
        )
        if is_partial := not readings and required:
            tried += [_midnights(days, form) for form in _PARTIAL_FORMATS]
            readings = [found for found in tried if not np.isnan(found).any()][:1]
        if not readings:
            unread = min((np.isnan(found)[rows] for found in tried), key=np.count_nonzero)
            problem = f"Expected numbers, or dates in one format. {_AS_ISO}"
            table.refuse(name, unread & required, problem)
            return None

    ranks = [pd.factorize(found[rows] + seconds, sort=True)[0] for found in readings]
    table.refuse(
        name,
        np.any([other != ranks[0] for other in ranks], axis=0),
        "The order of these dates depends on whether the year, the day or the month comes first. "
        + _AS_ISO,
    )
    moments = np.asarray(ranks[0] * 10**9 + nanoseconds, dtype=np.int64)
    if is_partial:
        confirm_by_file_order(table, name, moments, episode)
    return moments


def _settle_year(
    usual: list[Array], year_first: list[Array], is_in_file_order: Callable[[Array], bool]
) -> list[Array]:
    """Return the readings that remain of dates such as 24/01/31, whose year may come first.

    Taking a day for a year spreads a log over decades. Yet a long monthly log shrinks if it is read
    that way, so a short span alone never puts the year first.
    """
    if not usual:
        return year_first
    span = min(map(np.ptp, usual))
    usual = [found for found in usual if np.ptp(found) < span + _FIVE_YEARS]
    if not year_first:
        return usual
    longer_by = min(map(np.ptp, year_first)) - span
    usual_fits, first_fits = (any(map(is_in_file_order, x)) for x in (usual, year_first))
    if first_fits and not usual_fits:
        return year_first if longer_by < -_FIVE_YEARS else usual + year_first
    if (usual_fits and not first_fits) or longer_by > _FIVE_YEARS:
        return usual
    return usual + year_first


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


def confirm_by_file_order(
    table: Table, name: str, moments: Array, episode: str | None, doubt: str = _INCOMPLETE
) -> None:
    """Refuse steps whose reading is in `doubt`, unless each episode's are in order already."""
    rows = _rows_out_of_order(table, moments, episode)
    problem = f"It seems to precede the episode's row above, but {doubt}"
    table.refuse(name, np.ones(len(rows), dtype=bool), problem, rows)


def _rows_out_of_order(table: Table, moments: Array, episode: str | None) -> Array:
    groups = np.zeros(len(moments), dtype=np.int64)
    if episode is not None and not pa.types.is_nested(table.data[episode].type):
        groups = pd.factorize(table.column(episode).to_pandas())[0]
    order = np.argsort(groups, kind="stable")
    return np.asarray(order[1:][(np.diff(groups[order]) == 0) & (np.diff(moments[order]) < 0)])

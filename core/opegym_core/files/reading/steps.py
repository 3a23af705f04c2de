"""The order of steps, from numbers or dates. Text is never sorted as text."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import Array, IntArray
from opegym_core.files import storage
from opegym_core.files.reading import dates, numerals, values
from opegym_core.files.reading.table import Table, is_missing, is_text

# Dates that would pass for numbers, such as 31122023 and 12.2023.
_NUMERIC_DATE = r"^(\d{1,4}|\d\d?\.)(19|20)\d\d$"
_DAY_AND_MONTH = r"^(0?[1-9]|[12]\d|3[01])\.(0?[1-9]|1[0-2])$"
_YEAR_AND_PERIOD = r"^(19|20)\d\d\.\d\d?$"
_DURATION = r"^-?\d+ days? \+?\d\d:\d\d:\d\d(\.\d+)?$"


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
        if numerals.matches(some, r"[-−–]\d").all():
            _confirm(table, name, counted, episode, "its dash may be a minus sign")
        return counted, False
    if numerals.matches(some, _DURATION).all():
        spans = pd.to_timedelta(column.to_pandas(), errors="coerce")
        table.refuse(name, spans.isna().to_numpy(), "Expected a duration, as in the other rows.")
        return pd.factorize(spans, sort=True)[0], False
    moments = dates.in_order(table, name, column, episode, True)
    assert moments is not None
    return moments, True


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
    if _may_be_pairs(some):
        _confirm(table, name, numbers, episode, "its point may separate two numbers")
    is_padded = numerals.matches(some, "^0[1-9]").any()
    may_be_dates = numerals.matches(some, r"^\d{6}$").all() and is_padded
    may_be_dates |= numerals.matches(some, _NUMERIC_DATE).all()
    moments = dates.in_order(table, name, cells, episode, False) if may_be_dates else None
    if moments is None or (np.diff(moments[np.argsort(numbers)]) >= 0).all():
        return numbers, False
    if not is_padded and not numerals.matches(some, r"^\d{8}$").any():  # They may be just numbers.
        dates.confirm_by_file_order(table, name, moments, episode)
    table.notes.append(f"Column {name!r} is read as dates.")
    return moments, True


def _may_be_pairs(spellings: pa.Array) -> bool:
    """Return whether decimals may be pairs with another order, as 30.11 or 2023.9 and 2023.10."""
    if not numerals.matches(spellings, r"^\d+\.\d\d?$").all():
        return False
    if numerals.matches(spellings, _DAY_AND_MONTH).all():
        return len(pc.unique(pc.replace_substring_regex(spellings, r"^\d+", ""))) > 1
    is_short = numerals.matches(spellings, r"\.\d$")
    counts_on = numerals.matches(spellings, rf"\.10$|{_YEAR_AND_PERIOD}")
    return bool(is_short.any() and (counts_on & ~is_short).any())


def _confirm(table: Table, name: str, numbers: Array, episode: str | None, doubt: str) -> None:
    """Accept steps that have a second reading only if the rows are in the order of this one."""
    gaps = np.diff(numbers)
    only_restarts = (numbers[1:][gaps < 0] == numbers[0]).all()
    if episode is None and only_restarts and (gaps > 0).sum() > (gaps < 0).sum():
        return  # Each fall is a new episode, which starts as the first did.
    advice = "Write steps as whole numbers, or as YYYY-MM-DD."
    dates.confirm_by_file_order(table, name, numbers, episode, f"{doubt}. {advice}")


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

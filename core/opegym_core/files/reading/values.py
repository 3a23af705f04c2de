"""Columns of numbers, flags and propensities, each checked."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core.arrays import BoolArray, FloatArray
from opegym_core.errors import OpegymError
from opegym_core.files.reading import numerals
from opegym_core.files.reading.table import Table, once
from opegym_core.files.reading.types import is_missing, is_number, is_text, to_numpy

_TRUE = ("true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "ja", "vrai", "oui", "verdadero")
_FALSE = ("false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "nein", "faux", "non", "falso")


@once
def floats(table: Table, name: str) -> FloatArray:
    """Return a column of numbers, with NaN where one is missing. Yes and no are 1 and 0."""
    column = table.column(name)
    if is_text(column):
        cells, column = column, numerals.parse(table, name)
        if column.null_count > cells.null_count:
            missing = numerals.among(cells, numerals.NO_NUMBER)
            if (missing | numerals.among(cells, _TRUE + _FALSE)).all():
                return np.where(missing, np.nan, numerals.among(cells, _TRUE))
            if (odd := is_missing(column) & ~missing).any():
                percent = numerals.matches(cells, "%$")
                table.refuse(name, percent, "Percentages are ambiguous: write 25% as 0.25.")
                table.refuse(name, odd & ~numerals.look_numeric(cells), "Expected a number.")
                table.refuse(name, odd, "Expected numbers with one kind of decimal mark.")
    if not is_number(column):
        raise OpegymError(f"Column {name!r} must hold numbers; found {column.type}.")
    return to_numpy(column.cast(pa.float64(), safe=False))


@once
def flags(table: Table, name: str) -> BoolArray:
    """Return a column of true and false. An empty cell is false."""
    column = table.column(name)
    if column.type == pa.bool_():
        return to_numpy(column.fill_null(False))
    if not (is_text(column) or is_number(column)):
        raise OpegymError(f"Column {name!r} must hold true or false; found {column.type}.")
    encoded = table.encoded(name)
    words = numerals.trimmed(encoded.dictionary.cast(pa.large_string())).fill_null("0")
    words, rows = pc.replace_substring_regex(words, r"^([01])[.,]0+$", r"\1"), encoded.indices
    known = numerals.among(words, (*_TRUE, *_FALSE, *numerals.MISSING, "none"))
    table.refuse(name, ~known.take(rows), "Expected true or false, yes or no, or 1 or 0.")
    return np.asarray(numerals.among(words, _TRUE).take(rows))


def propensities(table: Table, name: str, densities: bool) -> FloatArray:
    """Return a column of probabilities or `densities`, with NaN where one is unknown."""
    values = floats(table, name)
    table.refuse(name, values < 0, "These look like log-probabilities: take their exponential.")
    table.refuse(
        name,
        values == 0,
        "An action that was taken cannot have probability 0. It may have been rounded, be a "
        "log-probability, or stand for unknown: leave unknown ones empty.",
    )
    table.refuse(name, np.isinf(values), "A propensity must be finite.")
    table.refuse(
        name,
        (values > 1 + 1e-6) & (not densities),
        "A probability is at most 1. These may be percentages (divide by 100), or inverse "
        "weights (take 1 / weight).",
    )
    return values

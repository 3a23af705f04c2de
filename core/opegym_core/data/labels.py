"""Which known label a cell stands for, however a file or a data frame spells it."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opegym_core.arrays import Array, IntArray
from opegym_core.data.columns import plain_name
from opegym_core.data.lazy import pd

#: The label of an empty cell.
MISSING_LABEL = "(missing)"
#: The index of a cell that stands for none of the labels.
UNSEEN = -1
#: What follows the local time in a date with a time zone. The first group keeps the time's end.
OFFSET = r"(:\d\d[\d.]*) ?(Z|UTC|[+-]\d\d(:?\d\d)?)$"

_FLAGS = {"true": 1, "false": 0}
_WHOLE = re.compile(r"([+-]?\d{1,100})(\.0)?")
# The comma in 1,250 may group thousands, so that is no number here.
_FRACTION = re.compile(r"(?![+-]?[1-9]\d{0,2},\d{3}$)[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ t]\d\d:\d\d[\d:.]*(z|[+-][\d:]+)?)?")
_MIDNIGHT = re.compile(r"(\d{4}-\d\d-\d\d)[ T]00:00:00(\.0+)?")


def spelling(label: object) -> str:
    """Return a label without what typing varies: case, spacing, Unicode form and a final stop."""
    return " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split()).rstrip(".")


def for_print(label: Any) -> Any:
    """Return a label, without the time if it is a date at midnight."""
    midnight = isinstance(label, str) and _MIDNIGHT.fullmatch(label)
    return midnight[1] if midnight else label


def _words(cell: object) -> str:
    return plain_name(spelling(cell))


def _meaning(cell: object) -> Hashable:
    """Return the number, moment or gap that a cell stands for, or None. True is the number 1."""
    text = "" if cell is None else str(cell).strip().lower()
    if text in ("", MISSING_LABEL):
        return MISSING_LABEL
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if _FRACTION.fullmatch(text):
        return float(text.replace(",", "."))
    if _DATE.fullmatch(text):
        with contextlib.suppress(ValueError):
            return pd.Timestamp(text.upper())
    return _FLAGS.get(text)


def _is_decimal_text(cell: object) -> bool:
    text = cell.strip().lower() if isinstance(cell, str) else ""
    return bool(_FRACTION.fullmatch(text) and not _WHOLE.fullmatch(text))


class Matcher:
    """Finds cells among labels, by the strictest likeness that any label has to the cell.

    A cell that is equally like two labels stands for neither.
    """

    def __init__(self, labels: Sequence[Any]) -> None:
        self._labels = labels
        is_range = isinstance(labels, range)  # It may be too long to list.
        self._exact = {} if is_range else {label: index for index, label in enumerate(labels)}
        self._tables: dict[object, dict[Hashable, int]] = {}

    def index(self, cell: object) -> int:
        """Return the index of the cell's label, or `UNSEEN`. An empty cell is None."""
        if isinstance(run := self._labels, range):
            number = cell if isinstance(cell, int) else _meaning(cell)
            if isinstance(number, int | float) and number % 1 == 0 and int(number) in run:
                return run.index(int(number))
            return UNSEEN
        given = MISSING_LABEL if cell is None else cell
        if isinstance(given, Hashable) and given in self._exact:
            return self._exact[given]
        for likeness in (str, spelling, _words):
            if (index := self._by(likeness).get(likeness(given))) is not None:
                return index
        index = self._by(_meaning).get(_meaning(cell), UNSEEN)
        pair = (cell, self._labels[index]) if index != UNSEEN else ()
        # As text on both sides, 1.1 and 1.10 are different codes.
        are_codes = all(isinstance(x, str) for x in pair) and any(map(_is_decimal_text, pair))
        return UNSEEN if are_codes else index

    def _by(self, likeness: Callable[[object], Hashable]) -> dict[Hashable, int]:
        if likeness not in self._tables:
            table: dict[Hashable, int] = {}
            for index, label in enumerate(self._labels):
                if (key := likeness(label)) is not None:
                    table[key] = UNSEEN if key in table else index
            self._tables[likeness] = table
        return self._tables[likeness]


def places(labels: Sequence[Any], cells: Sequence[Any] | Array) -> IntArray:
    """Return each cell's index among the labels, or `UNSEEN`."""
    codes, distinct = pd.factorize(pd.Series(cells))
    # An empty cell has the code -1, which picks the last entry.
    wanted = distinct.tolist() + [None] * bool((codes < 0).any())
    return np.fromiter(map(Matcher(labels).index, wanted), np.int64, len(wanted))[codes]

"""Results as short text and as plain data."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opegym_evaluators.results.score import Interval

#: The metadata of a field that `plain` leaves out.
INTERNAL = {"internal": True}
_WIDTH, _LABEL_WIDTH = 100, 8


def short(value: float) -> str:
    """Return a number with about three significant digits, and no needless exponent."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def span(interval: Interval, *, commas: bool = False) -> str:
    """Return "low to high". An end near 0 keeps a digit more, since its sign may decide."""

    def shown(end: float) -> str:
        texts = [interval.show(end, commas=commas, extra_digits=extra) for extra in range(3)]
        return next((text for text in texts if text.strip("0.")), texts[0])

    return f"{shown(interval.low)} to {shown(interval.high)}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's lines, with each column as wide as its longest text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False)


def labelled(details: Iterable[tuple[str, str]]) -> list[str]:
    """Return each (label, text) as a paragraph that hangs beside its label."""
    return [
        textwrap.fill(
            text,
            _WIDTH,
            initial_indent=f"  {label:<{_LABEL_WIDTH}} ",
            subsequent_indent=" " * (_LABEL_WIDTH + 3),
            break_on_hyphens=False,
        )
        for label, text in details
    ]


def percent(share: float) -> str:
    """Return a share in whole percent, without rounding some to none or to all."""
    if 0 < share < 0.005:
        return "under 1%"
    return "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def plain(value: Any) -> Any:
    """Return results as dicts, lists, text and finite numbers."""
    if isinstance(value, Interval):
        return plain(value._asdict())
    if dataclasses.is_dataclass(value):
        shown = (field.name for field in dataclasses.fields(value) if field.metadata != INTERNAL)
        return {name: plain(getattr(value, name)) for name in shown}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""The errors that bad input raises, and checks of plain arguments."""

import difflib
import inspect
import math
import numbers
import warnings
from collections.abc import Iterable


class OpegymError(ValueError):
    """The error that bad input raises. It is a `ValueError`, and its message says what was wrong.

    Examples
    --------
    >>> import opegym
    >>> try:
    ...     opegym.SARSA(epsilon=2)
    ... except opegym.OpegymError as error:
    ...     print(error)
    epsilon must be a finite number in [0, 1]; found 2.
    """


class NotApplicableError(OpegymError):
    """The input is sound, but this method cannot use it. Another method may."""


def warn(message: str) -> None:
    """Warn at the user's own line, since Python shows a warning only once for each line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and (frame.f_globals.get("__package__") or "").startswith("opegym"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def listing(values: Iterable[object], most: int = 12) -> str:
    """Return values as text for a message, cut short when there are many."""
    items = values if isinstance(values, range) else list(values)
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def unknown(kind: str, name: object, known: Iterable[object]) -> OpegymError:
    """Return the error for a name that is not among the known ones, with the nearest match."""
    choices = list(known)
    close = difflib.get_close_matches(str(name), [str(choice) for choice in choices], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return OpegymError(f"Unknown {kind} {name!r}.{hint} Known: {listing(choices, 24) or 'none'}.")


def whole_number(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    """Return `value` as an int in [low, high], or raise."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):  # noqa: SIM102
        if low <= int(value) <= high:
            return int(value)
    span = f"of at least {low}" if high == math.inf else f"from {low} to {int(high):,}"
    raise OpegymError(f"{name} must be a whole number {span}; found {value!r}.")


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a finite float in [low, high], or raise."""
    if isinstance(value, numbers.Real) and math.isfinite(value) and low <= float(value) <= high:
        return float(value)
    raise OpegymError(f"{name} must be a finite number in [{low:g}, {high:g}]; found {value!r}.")


def flag(name: str, value: object) -> bool:
    """Return `value` if it is True or False. Text such as "no" would count as true."""
    if value not in (True, False):
        raise OpegymError(f"{name} must be True or False; found {value!r}.")
    return bool(value)


def number_range(name: str, value: object) -> tuple[float, float]:
    """Return `value` as a (low, high) pair, or raise."""
    pair = list(value) if isinstance(value, Iterable) else []
    if len(pair) != 2:
        raise OpegymError(f"{name} must be a pair (low, high); found {value!r}.")
    low = number(f"The low end of {name}", pair[0])
    return low, number(f"The high end of {name}", pair[1], low)

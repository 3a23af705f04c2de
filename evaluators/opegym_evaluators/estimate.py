"""The result of an evaluation."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

Verdict = Literal["supported", "doubtful", "unidentified"]


class Interval(NamedTuple):
    """`value in interval` tests whether it lies between the ends."""

    low: float
    high: float

    @property
    def width(self) -> float:
        return self.high - self.low

    def __contains__(self, value: Any) -> bool:
        return bool(self.low <= value <= self.high)

    def __str__(self) -> str:
        return f"[{self.low:.6g}, {self.high:.6g}]"


@dataclass(frozen=True)
class Notice:
    """A warning: a stable `code`, and a `message` that says what to do.

    A `serious` one is a failed check, and makes the result doubtful.
    """

    code: str
    message: str
    serious: bool = True


@dataclass(frozen=True, repr=False)
class Estimate:
    """A policy's value, with an interval and a verdict.

    `supported`: no check failed, given `assumptions`. `doubtful`: a check failed, and a warning
    says which. `unidentified`: the log cannot give a value, so it is NaN and the interval is a bound.
    """

    value: float
    interval: Interval
    method: str
    verdict: Verdict
    level: float
    warnings: tuple[Notice, ...] = ()
    assumptions: tuple[str, ...] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    explanation: str = ""

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that is valid JSON: NaN and infinity become None."""
        return dict(plain(self))

    def headline(self) -> str:
        if self.verdict == "unidentified":
            return f"unidentified: the value lies in {self.interval} (method {self.method})"
        return (
            f"{self.verdict}: value {self.value:.6g}, {100 * self.level:g}% interval "
            f"{self.interval} (method {self.method})"
        )

    def _details(self) -> list[tuple[str, str]]:
        details = [("why", self.explanation)] if self.explanation else []
        details += [
            ("warning" if w.serious else "note", f"{w.code}: {w.message}") for w in self.warnings
        ]
        details += [("assumes", assumption) for assumption in self.assumptions]
        numbers = [
            f"{name.replace('_', ' ')} {value if isinstance(value, Interval) else short(value)}"
            for name, value in self.diagnostics.items()
            if isinstance(value, int | float | Interval)
        ]
        return [*details, ("checks", "; ".join(numbers))]

    def __str__(self) -> str:
        lines = [
            textwrap.fill(text, 100, initial_indent=f"  {label:<8} ", subsequent_indent=" " * 11)
            for label, text in self._details()
        ]
        return "\n".join([self.headline(), *lines])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{label}</th><td style="text-align:left">{html.escape(text)}</td></tr>'
            for label, text in self._details()
        )
        return f"<p><strong>{html.escape(self.headline())}</strong></p><table>{rows}</table>"


def short(value: float) -> str:
    """Return a number with about three significant digits, and no needless exponent."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def plain(value: Any) -> Any:
    """Return results as dicts, lists, text and finite numbers."""
    if isinstance(value, Interval):
        return plain(value._asdict())
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

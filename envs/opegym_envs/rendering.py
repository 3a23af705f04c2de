"""Drawing an environment's present as text or as a picture."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array

_WIDEST_ROW = 6
_INK, _PALE, _ACCENT = "#22303c", "#e6ebef", "#1f6fb2"
_GREY = "#aab4bd"


class Gauge(NamedTuple):
    """A number's name, and the range in which it is drawn."""

    name: str
    low: float
    high: float


@dataclass(frozen=True)
class Scene:
    """A title, rows of (caption, choices, the present choice), and numbers to draw as bars.

    With `gauges`, each bar has a name and a range of its own.
    """

    title: str
    rows: tuple[tuple[str, tuple[str, ...], int], ...] = ()
    bars: tuple[float, ...] = ()
    visible_bars: int = 0
    gauges: tuple[Gauge, ...] = ()

    def render(self, mode: str | None) -> str | Array | None:
        return None if mode is None else self._text() if mode == "ansi" else self._picture()

    def _text(self) -> str:
        lines = [self.title, *(f"{caption}: {names[now]}" for caption, names, now in self.rows)]
        numbers = [f"{value:+.2f}" for value in self.bars]
        if self.gauges:
            lines += self._readings()
        elif numbers:
            lines.append("in old logs: " + " ".join(numbers[: self.visible_bars]))
            lines.append("hidden from them: " + " ".join(numbers[self.visible_bars :]))
        return "\n".join(lines) + "\n"

    def _readings(self) -> list[str]:
        return [
            f"{gauge.name}: {value:.2f}" + " (hidden)" * (row >= self.visible_bars)
            for row, (gauge, value) in enumerate(zip(self.gauges, self.bars, strict=True))
        ]

    def _draw_gauges(self, axes: Any) -> None:
        rows, (_, low, high) = np.arange(len(self.bars)), zip(*self.gauges, strict=True)
        filled = np.clip(np.subtract(self.bars, low) / np.subtract(high, low), 0, 1)
        axes.barh(rows, 1, height=0.6, color=_PALE)
        axes.barh(
            rows, filled, height=0.6, color=np.where(rows < self.visible_bars, _ACCENT, _GREY)
        )
        for row, reading in enumerate(self._readings()):
            axes.text(-1.1, row, reading, va="center", color=_INK)
        axes.set(xlim=(-1.1, 1), ylim=(len(rows) - 0.5, -0.5))

    def _picture(self) -> Array:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4.8, 2.4), dpi=100)
        axes = figure.add_axes((0.03, 0.05, 0.94, 0.78))
        axes.set_axis_off()
        figure.text(0.03, 0.89, self.title, color=_INK, weight="bold", parse_math=False)
        if self.gauges:
            self._draw_gauges(axes)
        elif self.bars:
            positions, split = np.arange(len(self.bars)), self.visible_bars
            axes.bar(positions[:split], self.bars[:split], color=_ACCENT, label="in old logs")
            axes.bar(positions[split:], self.bars[split:], color=_GREY, label="hidden from them")
            axes.set_ylim(-1, 1.2)
            axes.legend(loc="upper right", ncols=2, frameon=False, fontsize=8)
        for row, (caption, names, now) in enumerate(self.rows):
            height = 1 - (row + 0.5) / len(self.rows)
            axes.text(0, height, caption, va="center", color=_INK)
            shown = range(len(names)) if len(names) <= _WIDEST_ROW else [now]
            for position, choice in enumerate(shown):
                axes.text(
                    0.3 + 0.7 * (position + 0.5) / len(shown),
                    height,
                    names[choice],
                    ha="center",
                    va="center",
                    parse_math=False,
                    fontsize=10 if len(shown) <= 4 else 8,
                    color="white" if choice == now else _INK,
                    bbox={
                        "boxstyle": "round,pad=0.6",
                        "lw": 0,
                        "fc": _ACCENT if choice == now else _PALE,
                    },
                )
        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3].copy()

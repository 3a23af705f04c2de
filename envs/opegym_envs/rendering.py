"""Drawing an environment's present as text or as a picture."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opegym_core.arrays import Array

_WIDEST_ROW = 6
_INK, _PALE, _ACCENT = "#22303c", "#e6ebef", "#1f6fb2"


@dataclass(frozen=True)
class Scene:
    """A title, rows of (caption, choices, the present choice), and numbers to draw as bars."""

    title: str
    rows: tuple[tuple[str, tuple[str, ...], int], ...] = ()
    bars: tuple[float, ...] = ()
    visible_bars: int = 0

    def render(self, mode: str | None) -> str | Array | None:
        return None if mode is None else self._text() if mode == "ansi" else self._picture()

    def _text(self) -> str:
        lines = [self.title, *(f"{caption}: {names[now]}" for caption, names, now in self.rows)]
        numbers = [f"{value:+.2f}" for value in self.bars]
        if numbers:
            lines.append("in old logs: " + " ".join(numbers[: self.visible_bars]))
            lines.append("hidden from them: " + " ".join(numbers[self.visible_bars :]))
        return "\n".join(lines) + "\n"

    def _picture(self) -> Array:
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4.8, 2.4), dpi=100)
        axes = figure.add_axes((0.03, 0.05, 0.94, 0.78))
        axes.set_axis_off()
        figure.text(0.03, 0.89, self.title, color=_INK, weight="bold", parse_math=False)
        if self.bars:
            positions, split = np.arange(len(self.bars)), self.visible_bars
            axes.bar(positions[:split], self.bars[:split], color=_ACCENT, label="in old logs")
            axes.bar(
                positions[split:], self.bars[split:], color="#aab4bd", label="hidden from them"
            )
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

"""The page's table of observations, cut to those that matter most."""

import math
from typing import Any, NamedTuple

from opegym_core.errors import OpegymError
from opegym_evaluators.data import Estimand
from opegym_evaluators.decisions.observations import observation_table
from opegym_evaluators.results.formatting import percent, short

MOST_ROWS, _LONGEST_LABEL = 20, 60
_HEADINGS = ("target's visits", "value", "share of variance", "meets a gap", "verdict")


class Observations(NamedTuple):
    """`rows` of text under a row of headings, and how many observations are `left_out`."""

    policy: str
    rows: list[tuple[str, ...]]
    left_out: int
    hidden_state: bool


def observations(policy: str, estimand: Estimand, width: float) -> Observations | None:
    """Return the table, unless counts are no way to see this log. `width` is the interval's."""
    if not estimand.counts_serve or estimand.data.numbering.states < 2:
        return None
    try:
        table = observation_table(estimand)
    except OpegymError:  # Another method may serve where the counted model refuses.
        return None
    hidden_state = bool(table["target_visits"].isna().all())
    # A gap has no variance, so it counts by the share of the interval that it could fill.
    guessed = table["unvisited"] * table["target_visits"] / estimand.data.whole.episodes
    guessed *= estimand.returns.possible.width / (width or 1)
    ranked = table.assign(weight=table["uncertainty"].fillna(0) + guessed.fillna(0))
    ranked = ranked.rename_axis([None] * table.index.nlevels)  # A user's name may be a column's.
    ranked = ranked.sort_values(["weight", "visits"], ascending=False).head(MOST_ROWS)
    names = ", ".join(str(name) for name in table.index.names if name is not None)
    rows: list[tuple[str, ...]] = [(names or "observation", "visits", *_HEADINGS)]
    rows += map(_row, ranked.itertuples())
    shown = [row[:2] for row in rows] if hidden_state else rows
    return Observations(policy, shown, len(table) - len(ranked), hidden_state)


def _row(row: Any) -> tuple[str, ...]:
    return (
        shortened(row.Index),
        f"{row.visits:,}",
        f"{row.target_visits:,.0f}",
        "none" if math.isnan(row.value) else short(row.value),
        *("none" if math.isnan(x) else percent(x) for x in (row.uncertainty, row.unvisited)),
        row.verdict + f" ({row.note})" * bool(row.note),
    )


def shortened(observation: object) -> str:
    text = ", ".join(map(str, observation)) if isinstance(observation, tuple) else str(observation)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"

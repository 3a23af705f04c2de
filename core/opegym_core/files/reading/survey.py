"""One pass through a table's parts, for what no one of them can tell."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from opegym_core.arrays import outside
from opegym_core.files.reading import episodes, totals, types, values
from opegym_core.files.reading.plan import Plan
from opegym_core.files.reading.table import Table
from opegym_core.files.recorded import skips_note, unused_ids_notes

UNORDERED = (
    "The files do not hold the episodes in the order of collection, and a scan cannot sort them, "
    "so that order is taken as unknown."
)


def survey(tables: Iterable[Table], plan: Plan) -> None:
    """Complete the plan from the parts, each of which holds whole episodes."""
    found = _Survey(plan)
    for table in tables:
        plan.encoding.widen(table)
        found.add(table)
        plan.notes += table.notes
    found.settle()
    plan.describe_actions()


class _Survey:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.earlier = plan, totals.Earlier()
        self.episodes, self.skips, self.first_skip, self.pays_early = 0, 0, "", False
        self.unflagged: Counter[int] = Counter()  # Episodes, by length.
        self.gaps: Counter[str] = Counter()  # Rows, by column.
        # Those of each part's first and last episodes.
        self.keys: list[Any] = []
        self.ids: list[Any] = []

    def add(self, table: Table) -> None:
        plan, name = self.plan, self.plan.names["reward"]
        reward = values.floats(table, name)
        if plan.stored is None:
            self.earlier = totals.refuse_totals(table, name, reward, self.earlier)
        elif plan.stored.reward_range and name != "reward":
            plan.keeps_range &= not outside(reward, *plan.stored.reward_range).any()
        found, is_paid = episodes.arrange(table, plan.rules), ~np.isnan(reward)
        plan.encoding.add_codes(table, found.first_rows)
        plan.longest = max(plan.longest, int(found.lengths.max(initial=0)))
        self.episodes, self.skips = (
            self.episodes + len(found.lengths),
            self.skips + len(found.skips),
        )
        self.first_skip = self.first_skip or "".join(map(table.where, found.skips[:1]))
        self.pays_early |= bool(is_paid.sum() > is_paid[found.last_rows].sum())
        times = ~np.logical_or(*plan.endings(table, found)) * 1.0
        if "count" in plan.names:
            times *= values.floats(table, plan.names["count"])[found.first_rows]
        by_length = np.bincount(found.lengths, times)
        self.unflagged.update({int(x): int(by_length[x]) for x in np.flatnonzero(by_length)})
        self.keys += [*found.keys[:1], *found.keys[-1:]]
        self.ids += [np.nan] if found.ids is None else [found.ids.min(), found.ids.max()]
        for name in plan.roles["observation"] if "observation" in plan.encoding.inferred else ():
            self.gaps[name] += types.is_missing(
                plan.encoding.cells(table, "observation", name)
            ).sum()

    def settle(self) -> None:
        plan, notes = self.plan, self.plan.notes
        # A saved log has told its zeros from its pending rewards.
        plan.is_final = plan.stored is None and plan.longest > 1 and not self.pays_early
        for name, count in (+self.gaps).items():
            notes.append(f"Column {name!r} has {count:,} missing values, kept as missing.")
        if self.skips:
            notes.append(skips_note(self.skips, self.first_skip))
        if plan.stored and not plan.keeps_range:
            old, new = plan.stored.outcome, plan.names["reward"]
            notes.append(f"The reward range of {old!r} does not hold for {new!r}.")
        plan.is_ordered = self.keys == sorted(self.keys)
        if episodes.is_dense(np.array(self.ids), self.episodes):
            notes += unused_ids_notes(min(self.ids).item(), max(self.ids).item(), self.episodes)
            plan.is_ordered &= plan.rules.counted or self.ids == sorted(self.ids)
        length = plan.horizon or plan.longest
        has_flag = "truncated" in plan.roles and plan.declared.ending != "truncated"
        count = self.unflagged[length]
        if count and (plan.horizon or plan.rules.limit or (count > 1 and not has_flag)):
            plan.time_limit = length
            notes.append(
                f"{count:,} episodes end without a flag after {length} steps, "
                "which is taken for the time limit."
            )

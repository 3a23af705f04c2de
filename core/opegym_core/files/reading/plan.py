"""What a whole table decides for its rows. A table in memory is one part, and a scan has many."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from opegym_core.arrays import Array, BoolArray, IntArray, outside, row_keys
from opegym_core.data import spaces
from opegym_core.data.columns import find_column
from opegym_core.data.log import NO_END_FLAGS, LogInfo
from opegym_core.data.spaces import Box, Space
from opegym_core.errors import OpegymError
from opegym_core.files import storage
from opegym_core.files.reading import episodes, features, labels, numerals, totals, types, values
from opegym_core.files.reading.declarations import FLAGS, Declarations, assign
from opegym_core.files.reading.episodes import Episodes, Rules
from opegym_core.files.reading.table import Table, once
from opegym_core.files.recorded import skips_note, unused_ids_notes

UNORDERED = (
    "The files do not hold the episodes in the order of collection, and a scan cannot sort them, "
    "so that order is taken as unknown."
)
_MAY_HAVE_GAPS = ("reward", "propensity", "next_observation")  # They have checks of their own.
_MEASURED = ("reward", "propensity", "observation")
BY_STEP, BY_EPISODE = ("policy_version", "hidden_state"), ("env_index", "prior_observation")


class Plan:
    """The roles and rules that a table's first rows show, and what a `survey` of all its parts finds.

    `stored` is the metadata of a saved log. `codes` has the values that stand for their places, by
    role. An episode without an end flag was cut short if it reaches the `time_limit`.
    """

    def __init__(self, first: Table, declared: Declarations, is_whole: bool = True) -> None:
        self.declared, self.stored = declared, storage.stored_info(first.data.schema)
        columns = dict(declared.columns)
        name = columns.get("reward")
        if self.stored and not first.find(name) and find_column([self.stored.outcome], name):
            del columns["reward"]  # That is the user's own name for a saved log's rewards.
        self.roles = assign(first, columns, plurals=self.stored is None)
        self.used = set(itertools.chain(*self.roles.values()))
        if storage.SLOT_PROPENSITY in first.data.column_names and not declared.renames(
            "propensity"
        ):
            self.roles["propensity"] = [storage.SLOT_PROPENSITY]
        self.names = {role: names[0] for role, names in self.roles.items()}
        self._check_columns(first)
        self.horizon = declared.horizon or (self.stored.horizon if self.stored else None)
        self.spaces = self._known_spaces()
        self.unknown = {"observation", "action"} - self.spaces.keys()
        self._add_spaces(first)
        if self.spaces["action"].counts is None and "action_mask" not in columns:
            self.used -= set(self.roles.pop("action_mask", ()))
        self.rules = self._rules(first, is_whole)
        self.codes: dict[str, Array] = {}
        self.time_limit = self.longest = 0
        self.is_final, self.ordered, self._leaves_range = False, True, False
        self.notes = list(first.notes)

    def _check_columns(self, first: Table) -> None:
        if not len(first.data) and self.stored is None:
            raise OpegymError("The table has a header but no rows.")
        declared = map(first.find, (self.declared.unit, self.declared.weight))
        for role, names in (*self.roles.items(), ("", filter(None, declared))):
            faults = (
                first.faults | first.unlike
                if role.endswith(("observation", "action"))
                else first.faults
            )
            for name in names:
                if name in faults:
                    raise OpegymError(faults[name])
                if name in first.absent and role not in _MAY_HAVE_GAPS:
                    first.notes.append(first.absent[name])
                first.measured += [first.data[name]] * (role in _MEASURED)

    def _known_spaces(self) -> dict[str, Space]:
        declared, stored, known = self.declared, self.stored, dict[str, Space]()
        if stored and declared.observations is None and not declared.renames("observation"):
            known["observation"] = stored.observation_space
        if stored and not (declared.actions or declared.doses or declared.renames("action")):
            known["action"] = stored.action_space
        return known if "observation" in self.roles else known | {"observation": spaces.CONSTANT}

    def _add_spaces(self, table: Table) -> None:
        """Widen the spaces to hold a part's observations and actions."""
        for role, space in _spaces_in(table, self):
            self.spaces[role] = features.joined(
                self.names[role], self.spaces.get(role, space), space
            )

    def cells(self, table: Table, role: str, name: str) -> Any:
        """Return a column of observations or actions, with its text typed unless its labels are known."""
        if role not in self.unknown or getattr(self.declared, f"{role}s") is not None:
            return table.column(name)
        return labels.typed(table, name, "action" if role == "action" else "feature")

    def _rules(self, first: Table, is_whole: bool) -> Rules:
        by_dates = self.stored is None and self.declared.columns.get("step") is not False
        limit = None if "truncated" in self.roles else self.horizon
        used, may_sort = self.used if by_dates else None, self.declared.ordered is None
        rules = Rules(self.names, used, may_sort, limit, is_whole).settled(first)
        is_flat = not (
            rules.are_single_rows or self.roles.keys() & {"episode", "step", "env_index"}
        )
        if not (is_flat and "next_observation" in self.roles):
            return rules
        now, jumps = (
            row_keys(self.observations(first)[0].reshape(len(first.data), -1)),
            self.jumps(first),
        )
        resets = episodes.limit_of_resets(
            rules.ended(first),
            jumps,
            lambda rows, starts: bool(np.isin(now[rows], now[starts]).all()),
        )
        return dataclasses.replace(rules, limit=resets or limit)

    def observations(self, table: Table) -> tuple[Array, Array, BoolArray]:
        """Return the rows of the observations and of the next ones, and which of those are known."""
        return _observations(table, self, self.spaces["observation"])

    def jumps(self, table: Table, order: IntArray | None = None) -> BoolArray:
        """Return which rows in this order observe something other than what the row before led to."""
        now, later, known = (x if order is None else x[order] for x in self.observations(table))
        same = (
            np.isclose(later[:-1], now[1:], equal_nan=True)
            if now.dtype.kind == "f"
            else later[:-1] == now[1:]
        )
        return np.append(False, known[:-1] & ~(same if same.ndim == 1 else same.all(axis=1)))

    def survey(self, tables: Iterable[Table]) -> None:
        """Go through the parts, which hold whole episodes, for what no one of them can tell."""
        unflagged, gaps = Counter[int](), Counter[str]()
        skips, first_skip, count = 0, "", 0
        earlier, keys, ids, pays_early = totals.Earlier(), list[Any](), list[Any](), False
        for table in tables:
            self._add_spaces(table)
            reward = values.floats(table, self.names["reward"])
            if self.stored is None:
                finite = np.where(np.isfinite(reward), reward, 0)
                earlier = totals.refuse_totals(table, self.names["reward"], finite, earlier)
            elif self.stored.reward_range and self.names["reward"] != "reward":
                self._leaves_range |= bool(outside(reward, *self.stored.reward_range).any())
            found = episodes.arrange(table, self.rules)
            self._add_codes(table, found)
            pays_early |= (is_paid := ~np.isnan(reward)).sum() > is_paid[found.last_rows].sum()
            lengths = found.lengths[~np.logical_or(*self.endings(table, found))]
            unflagged.update(dict(zip(*np.unique(lengths, return_counts=True), strict=True)))
            for name in self.roles["observation"] if "observation" in self.unknown else ():
                gaps[name] += int(types.is_missing(self.cells(table, "observation", name)).sum())
            first_skip = first_skip or "".join(map(table.where, found.skips[:1]))
            skips, count = skips + len(found.skips), count + len(found.lengths)
            self.longest = max(self.longest, int(found.lengths.max(initial=0)))
            keys += [*found.keys[:1], *found.keys[-1:]]
            ids += (
                [np.nan] if found.ids is None or not count else [found.ids.min(), found.ids.max()]
            )
            self.notes += table.notes
        # A saved log has told its zeros from its pending rewards.
        self.is_final = self.stored is None and self.longest > 1 and not pays_early
        self.notes += [
            f"Column {x!r} has {n:,} missing values, kept as missing." for x, n in gaps.items() if n
        ]
        self.notes += [skips_note(skips, first_skip)] * (skips > 0)
        if self.stored and self._leaves_range:
            self.notes.append(
                f"The reward range of {self.stored.outcome!r} does not hold for {self.names['reward']!r}."
            )
        are_counted = episodes.is_dense(np.array(ids), count)
        if are_counted:
            self.notes += unused_ids_notes(min(ids).item(), max(ids).item(), count)
        self.ordered = keys == sorted(keys) and (
            self.rules.counted or not are_counted or ids == sorted(ids)
        )
        self._settle_limit(self.horizon or self.longest, unflagged)

    def _settle_limit(self, length: int, unflagged: Counter[int]) -> None:
        has_flag = "truncated" in self.roles and self.declared.ending != "truncated"
        count, is_known = unflagged[length], self.horizon or self.rules.limit
        if count and (is_known or (not has_flag and count > 1)):
            self.time_limit = length
            self.notes.append(
                f"{count:,} episodes end without a flag after {length} steps, "
                "which is taken for the time limit."
            )

    def endings(self, table: Table, found: Episodes) -> tuple[BoolArray, BoolArray]:
        """Return which episodes are terminated and truncated, by their flags and what was declared."""
        last, nowhere = found.last_rows, np.zeros(len(found.lengths), dtype=bool)
        ends = {role: flags[last] for role, flags in self.rules.ends(table).items()}
        if (
            self.is_told and self.stored and NO_END_FLAGS in self.stored.notes
        ):  # Its own were filled in.
            ends = {role: flags for role, flags in ends.items() if self.names[role] != role}
        truncated, done = ends.get("truncated", nowhere), ends.get("done", nowhere)
        terminated = ends.get("terminated", done & ~truncated)
        if self.declared.ending == "terminated":
            return ~nowhere, nowhere
        if (
            self.declared.ending == "truncated"
        ):  # Those that stop short of the limit are unfinished.
            truncated = done = nowhere
        elif not ends.keys() & {"terminated", "done"}:
            return ~truncated, truncated
        at_limit = found.lengths == self.time_limit
        return terminated, truncated | (done | at_limit) & ~terminated

    @property
    def is_told(self) -> bool:
        """Whether the user has said how episodes end, or has flags under other names."""
        return bool(self.declared.ending) or any(self.names.get(x, x) != x for x in FLAGS)

    def _add_codes(self, table: Table, found: Episodes) -> None:
        for role in self.roles.keys() & {*BY_STEP, *BY_EPISODE}:
            given = _codes(
                table, self.names[role], found.first_rows if role in BY_EPISODE else None
            )
            if role in BY_EPISODE or given.dtype == object:
                distinct = pd.unique(row_keys(given) if given.ndim > 1 else given)
                self.codes[role] = np.union1d(self.codes.get(role, distinct), distinct)

    def coded(self, table: Table, role: str, rows: IntArray) -> Array:
        """Return a role's numbers as they are. Labels, and what cannot be an index, become their places."""
        name, known = self.names[role], self.codes.get(role)
        given = _codes(table, name, rows)
        if known is None or (known.dtype.kind == "i" and known.min(initial=0) >= 0):
            return given
        return np.asarray(
            pd.Index(known).get_indexer(pd.Index(row_keys(given) if given.ndim > 1 else given))
        )

    def info(self) -> LogInfo:
        """Return the log's metadata, but for its notes, units and weights."""
        declared, stored = self.declared, self.stored
        changes: dict[str, Any] = {f"{role}_space": space for role, space in self.spaces.items()}
        for role in ("observation", "action"):
            if (names := self.roles.get(role, [])) != [role]:  # Else a saved log keeps its own.
                changes[f"{role}_name"] = names[0] if len(names) == 1 else role
        if "observation" in self.unknown or "observation" not in self.roles:
            changes["observations_declared"] = (
                bool(declared.observations) or "observation" not in self.roles
            )
        if stored is None or self.names["reward"] != "reward":
            changes["outcome"] = self.names["reward"]
        if stored is None or declared.ending == "truncated":
            changes["from_table"] = True
        if self._leaves_range:
            changes["reward_range"] = None
        for name in ("horizon", "reward_range", "ordered"):
            changes |= {} if getattr(declared, name) is None else {name: getattr(declared, name)}
        return LogInfo(**changes) if stored is None else dataclasses.replace(stored, **changes)


@once
def _spaces_in(table: Table, plan: Plan) -> list[tuple[str, Space]]:
    """Return the spaces that a part's actions, observations and next observations show."""
    found, declared, name = list[tuple[str, Space]](), plan.declared, plan.names["action"]
    table.refuse(
        name, types.is_missing(plan.cells(table, "action", name)), "Every row needs an action."
    )
    if "action" in plan.unknown:
        space = features.space_of(table, plan.roles["action"], "action", declared.actions)
        amounts = Box((space.width,) if isinstance(space, spaces.Product) else ())
        found.append(("action", amounts if declared.doses and space.counts else space))
    if "observation" in plan.unknown:
        names, (later, known) = plan.roles["observation"], _following(table, plan)
        gaps = types.is_missing(plan.cells(table, "observation", names[0]))
        table.refuse(
            names[0],
            gaps & (gaps.all() and not (names[1:] or table.first_row)),
            "Every row needs one.",
        )
        for rows in [table, later] if len(known) else [table]:
            found.append(
                ("observation", features.space_of(rows, names, "feature", declared.observations))
            )
    return found


@once
def _following(table: Table, plan: Plan) -> tuple[Table, IntArray]:
    """Return the known next observations under the observations' names, and their rows."""
    names, later = plan.roles["observation"], plan.roles.get("next_observation", [])
    if later and len(later) != len(names):
        raise OpegymError(f"next_observation must name {len(names)} columns; found {len(later)}.")
    known = np.zeros(len(table.data), dtype=bool)
    for name, after in zip(names, later, strict=False):
        column = table.column(after)
        if types.is_text(column) and not types.is_text(plan.cells(table, "observation", name)):
            known |= ~numerals.among(
                column, numerals.NO_NUMBER
            )  # None often follows the last step.
        else:  # A saved log tells a feature's gap from an unknown observation.
            known |= ~np.asarray(column.is_null(nan_is_null=plan.stored is None))
    rows = np.flatnonzero(known)
    columns = {name: table.categorical(after) for name, after in zip(names, later, strict=False)}
    return table.of(columns, rows if later and not known.all() else None), rows


@once
def _observations(table: Table, plan: Plan, space: Space) -> tuple[Array, Array, BoolArray]:
    known = np.full(len(table.data), "observation" not in plan.roles)
    if "observation" not in plan.roles:
        return np.zeros(len(known), np.int64), np.zeros(len(known), np.int64), known
    now = later = features.rows_in(space, table, plan.roles["observation"], "feature")
    after, rows = _following(table, plan)
    if len(rows):
        later, known[rows] = now.copy(), True
        later[rows] = features.rows_in(space, after, plan.roles["observation"], "feature")
    return now, later, known


def _codes(table: Table, name: str, rows: IntArray | None) -> Array:
    """Return some rows of a column of numbers, vectors or labels."""
    table = table if rows is None else table.of({name: table.column(name)}, rows)
    column = labels.typed(table, name, "action")
    table.refuse(name, types.is_missing(column), "Every row needs one.")
    if types.is_list(column):
        return features.array_of(table, name)
    if column.type.num_fields:
        raise OpegymError(f"Column {name!r} cannot hold values of type {column.type}.")
    if not types.is_number(column):
        return np.asarray(column.to_pandas(), dtype=object)
    table.refuse(name, np.isinf(types.to_numpy(column)), "Expected a finite number.")
    return types.to_numpy(column)

"""How a table is read. A table in memory is one part, and a scan has many, which all follow one plan."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from opegym_core.arrays import BoolArray
from opegym_core.data.columns import find_column
from opegym_core.data.log import NO_END_FLAGS, ActionFeatures, LogInfo
from opegym_core.errors import OpegymError
from opegym_core.files import storage
from opegym_core.files.reading import action_features, encoding, numerals, resets, types
from opegym_core.files.reading.declarations import FLAGS, Declarations, all_others, assign
from opegym_core.files.reading.episodes import Episodes, Rules
from opegym_core.files.reading.table import Table

_LABELS = ("observation", "next_observation", "action")
_MAY_HAVE_GAPS = ("reward", "propensity", "next_observation")  # They have checks of their own.
_MEASURED = ("reward", "propensity", "observation")


class Plan:
    """The roles and rules that a table's `first` rows show. A survey of all its parts adds the rest.

    `stored` is the metadata of a saved log.
    """

    #: The length of the longest episode, and that at which one without an end flag was cut short.
    longest = time_limit = 0
    #: Whether only the episodes' last rows have rewards.
    is_final = False
    #: Whether the parts follow each other in the order of collection.
    is_ordered = True
    #: Whether a saved log's range of rewards holds for the column that is now its outcome.
    keeps_range = True
    #: The rows at a time limit, if other episodes lack theirs. The table must be read without them.
    surplus: BoolArray | None = None
    action_features: ActionFeatures | None = None

    def __init__(self, first: Table, declared: Declarations, is_whole: bool = True) -> None:
        self.declared, self.stored = declared, storage.stored_info(first.data.schema)
        columns, outcome = dict(declared.columns), declared.columns.get("reward")
        if self.stored and not first.find(outcome) and find_column([self.stored.outcome], outcome):
            del columns["reward"]  # That is the user's own name for a saved log's rewards.
        # A saved log holds the single rows already.
        if declared.count and not (self.stored and ("count", declared.count) in self.stored.roles):
            columns["count"] = declared.count
        self.roles = assign(first, columns, plurals=self.stored is None)
        if declared.observation_except is not None:
            self.roles["observation"] = all_others(first, self.roles, declared, self.stored)
        self.used = set(itertools.chain(*self.roles.values()))
        if first.find(storage.SLOT_PROPENSITY) and not declared.renames("propensity"):
            self.roles["propensity"] = [storage.SLOT_PROPENSITY]
        self.names = {role: names[0] for role, names in self.roles.items()}
        self.horizon = declared.horizon or (self.stored.horizon if self.stored else None)
        self.encoding = encoding.Encoding(self.roles, declared, self.stored)
        self._check_columns(first, is_whole)
        self.encoding.widen(first)
        if self.encoding.spaces["action"].counts is None and "action_mask" not in columns:
            self.used -= set(self.roles.pop("action_mask", ()))
        self.rules = self._rules(first, is_whole)
        self.notes, self.columns = list(first.notes), tuple(first.data.column_names)

    def _check_columns(self, first: Table, is_whole: bool) -> None:
        if not len(first.data) and self.stored is None:
            raise OpegymError("The table has a header but no rows.")
        counting = [x for x in map(first.find, (self.declared.unit, self.declared.weight)) if x]
        for role, names in (self.roles | {"unit or weight": counting}).items():
            for name in names:
                if name in first.faults or (role in _LABELS and name in first.unlike):
                    raise OpegymError((first.unlike | first.faults)[name])
                if name in first.absent and role not in _MAY_HAVE_GAPS:
                    first.notes.append(first.absent[name])
        measured = [first.data[name] for role in _MEASURED for name in self.roles.get(role, ())]
        first.marks = functools.cache(functools.partial(numerals.marks_in, measured))
        if is_whole and self.stored is None and len(self.roles.get("observation", ())) == 1:
            name = self.names["observation"]
            gaps = types.is_missing(self.encoding.cells(first, "observation", name))
            first.refuse(name, gaps & gaps.all(), "Every row needs one.")

    def _rules(self, first: Table, is_whole: bool) -> Rules:
        by_dates = self.stored is None and self.declared.columns.get("step") is not False
        limit = None if "truncated" in self.roles else self.horizon
        used, may_sort = self.used if by_dates else None, self.declared.ordered is None
        rules = Rules(self.names, used, may_sort, limit, is_whole).settled(first)
        is_numbered = self.roles.keys() & {"episode", "step", "env_index"}
        if is_numbered or rules.are_single_rows or "next_observation" not in self.roles:
            return rules
        now, later, known = self.encoding.observations(first)
        jumps = resets.jumps(now, later, known)
        limit, past = resets.find_resets(now, jumps, rules.ended(first), limit)
        if limit and self.horizon and limit < self.horizon:
            raise OpegymError(
                f"A time limit ends episodes after {limit} rows, so the table does not show all of "
                f"the horizon's {self.horizon} steps. Give horizon={limit} for the value of that many."
            )
        self.surplus = past if is_whole and past.any() else None
        return dataclasses.replace(rules, limit=None if past.any() else limit)

    def describe_actions(self) -> None:
        """Find the actions' features, once all parts have shown their actions."""
        spaces, declared = self.encoding.spaces, self.declared
        if declared.action_features is not None:
            spaces["action"], self.action_features = action_features.read_features(
                declared, spaces["action"], self.info().action_name, self.notes
            )
        elif self.stored and self.roles["action"] == ["action"]:
            self.action_features = action_features.carried_over(self.stored, spaces["action"])

    @property
    def is_told(self) -> bool:
        """Whether the user has said how episodes end, or has flags under other names."""
        return bool(self.declared.ending) or any(self.names.get(x, x) != x for x in FLAGS)

    def endings(self, table: Table, found: Episodes) -> tuple[BoolArray, BoolArray]:
        """Return which episodes are terminated and truncated, by their flags and what was declared."""
        nowhere = np.zeros(len(found.lengths), dtype=bool)
        ends = {role: flags[found.last_rows] for role, flags in self.rules.ends(table).items()}
        if self.is_told and self.stored and NO_END_FLAGS in self.stored.notes:
            # The saved log's own flags were only filled in.
            ends = {role: flags for role, flags in ends.items() if self.names[role] != role}
        truncated, done = ends.get("truncated", nowhere), ends.get("done", nowhere)
        terminated = ends.get("terminated", done & ~truncated)
        if self.declared.ending == "terminated":
            return ~nowhere, nowhere
        if self.declared.ending == "truncated":
            truncated = done = nowhere  # Those that stop short of the limit are unfinished.
        elif not ends.keys() & {"terminated", "done"}:
            return ~truncated, truncated
        return terminated, truncated | (done | (found.lengths == self.time_limit)) & ~terminated

    def _own_names(self) -> tuple[tuple[str, str], ...]:
        """Return each role with the user's columns for it, which a saved log may remember."""
        pairs = [(role, name) for role, names in self.roles.items() for name in names]
        if self.stored is None:
            return tuple(pairs)
        kept = [pair for pair in self.stored.roles if not self.declared.renames(pair[0])]
        return (
            (*kept, *(x for x in pairs if x[0] == "count" or self.declared.renames(x[0])))
            if kept
            else ()
        )

    def info(self) -> LogInfo:
        """Return the log's metadata, but for its notes, units and weights."""
        declared, stored, is_seen = self.declared, self.stored, "observation" in self.roles
        changes: dict[str, Any] = {f"{role}_space": x for role, x in self.encoding.spaces.items()}
        changes |= {"action_features": self.action_features, "roles": self._own_names()}
        changes["columns"] = (stored and stored.columns) or self.columns
        for role in ("observation", "action"):
            if (names := self.roles.get(role, [])) != [role]:  # Else a saved log keeps its own.
                changes[f"{role}_name"] = names[0] if len(names) == 1 else role
        if "observation" in self.encoding.inferred or not is_seen:
            changes["observations_declared"] = bool(declared.observations) or not is_seen
        if stored is None or self.names["reward"] != "reward":
            changes["outcome"] = self.names["reward"]
        if stored is None or declared.ending == "truncated":
            changes["from_table"] = True
        if not self.keeps_range:
            changes["reward_range"] = None
        for name in ("horizon", "reward_range", "ordered"):
            if getattr(declared, name) is not None:
                changes[name] = getattr(declared, name)
        return LogInfo(**changes) if stored is None else dataclasses.replace(stored, **changes)

"""What the user says about a table, and which of its columns then plays which role."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from opegym_core import limits
from opegym_core.data.log import LogInfo
from opegym_core.data.spaces import Finite
from opegym_core.errors import OpegymError, flag, listing, number_range, unknown, whole_number
from opegym_core.files import storage
from opegym_core.files.reading import values
from opegym_core.files.reading.table import Table
from opegym_core.files.reading.text import TextFormat

Roles = dict[str, list[str]]
ROLES = (*storage.COLUMNS, "done")
FLAGS = ("terminated", "truncated", "done")
_SEVERAL_COLUMNS = ("observation", "next_observation", "action", "propensity", "action_mask")
_MOST_LISTED = 100
_OTHER_NAMES = {
    "episode": ("episode_id", "eps_id"),
    "step": ("timestep",),
    "observation": ("obs", "state"),
    "next_observation": ("next_obs", "next_state", "new_obs"),
}
# The names in D4RL, d3rlpy, Minari, RLlib and Stable-Baselines3.
_PLURALS = {
    "observation": ("observations",),
    "next_observation": ("next_observations",),
    "action": ("actions",),
    "reward": ("rewards",),
    "terminated": ("terminals", "terminations", "terminateds"),
    "truncated": ("timeouts", "truncations", "truncateds"),
    "done": ("dones",),
}


@dataclass(frozen=True)
class Declarations:
    """`read_log`'s keywords, checked. None leaves in force what a saved log remembers."""

    #: The columns that were named for each role. False names none.
    columns: Mapping[str, Any]
    #: "terminated" or "truncated", if that keyword is True and so speaks for all episodes.
    ending: str | None
    observation_except: list[str] | None = None
    unit: str | bool | None = None
    weight: str | bool | None = None
    count: str | bool | None = None
    pending: str | bool | None = None
    horizon: int | None = None
    actions: Finite | None = None
    observations: Finite | None = None
    action_features: Any = None
    doses: bool = False
    reward_range: tuple[float, float] | None = None
    ordered: bool | None = None
    encoding: str = TextFormat.encoding
    decimal: str | None = None
    skip_damaged: bool = False

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Declarations":
        check_keywords(keywords)
        given = {name: value for name, value in keywords.items() if value is not None}
        endings = [role for role in FLAGS[:2] if given.get(role) is True]
        if endings[1:]:
            raise OpegymError(
                "Give terminated=True or truncated=True, not both. If some episodes ended and others "
                "dropped out, flag their last rows in a column."
            )
        if given.get("doses") and "actions" in given:
            raise OpegymError("Give actions= for labels or doses=True for amounts, not both.")
        if "observation_except" in given:
            if "observation" in given:
                raise OpegymError("Give observation= or observation_except=, not both.")
            given["observation"] = False  # Until the other roles have their columns.
        if given.get("count"):
            if given.get("ordered"):
                raise OpegymError("Counted rows are in no order, so ordered=True cannot hold.")
            given["ordered"] = False
        columns = {role: x for role, x in given.items() if role in ROLES and role not in endings}
        others = {name: _checked(name, x) for name, x in given.items() if name not in ROLES}
        return cls(columns, endings[0] if endings else None, **others)

    @property
    def header(self) -> list[str]:
        """The names by which to know a file's header."""
        others = [
            x for x in (self.unit, self.weight, self.count, self.pending) if isinstance(x, str)
        ]
        named = [name for role in ROLES for name in names_in(self.columns.get(role, role))]
        return [*named, *others, *(f"{x}s" for x in ("action", "reward") if x not in self.columns)]

    def renames(self, role: str) -> bool:
        return bool(names_in(self.columns.get(role, role)) != [role])


KEYWORDS = (*ROLES, *(field.name for field in dataclasses.fields(Declarations)[2:]))


def check_keywords(keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if keyword not in KEYWORDS:
            raise unknown("keyword", keyword, KEYWORDS)


def _checked(name: str, given: Any) -> Any:
    if name in ("unit", "weight", "count", "pending"):
        are_several = isinstance(given, Iterable) and not isinstance(given, str)
        if are_several or (given is True and name != "pending"):
            raise OpegymError(f"{name} must be the name of one column; found {given!r:.40}.")
        return given if isinstance(given, bool) else str(given)
    if name in ("actions", "observations"):
        return _labels(name, given)
    if name == "observation_except":
        return names_in(given)
    if name == "horizon":
        return whole_number(name, given, 1, limits.HORIZON)
    if name == "reward_range":
        return number_range(name, given)
    return given if name in ("encoding", "decimal", "action_features") else flag(name, given)


def _labels(name: str, declared: Any) -> Finite:
    if isinstance(declared, str) or not isinstance(declared, Iterable):
        return Finite(
            range(whole_number(f"{name} (a count or a list)", declared, 1, limits.LABELS))
        )
    first = itertools.islice(declared, limits.LABELS + 1)
    given = [label.item() if isinstance(label, np.generic) else label for label in first]
    if len(given) > limits.LABELS:
        raise OpegymError(f"{name} lists more labels than the limit of {limits.LABELS:,}.")
    given = [x if isinstance(x, int | float) else str(x) for x in given]
    if len({isinstance(label, str) for label in given}) != 1 or len(set(given)) < len(given):
        raise OpegymError(
            f"{name} must be distinct labels, all text or all numbers; found [{listing(given)}]."
        )
    return Finite(given)


def names_in(given: object) -> list[str]:
    """Return the columns that a keyword names."""
    if isinstance(given, Mapping):
        given = list(given.values())
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [] if given is False else [str(given)]
    return [str(name) for name in given]


def assign(table: Table, columns: Mapping[str, object], plurals: bool) -> Roles:
    """Return the table's columns for each role that has any."""
    roles: Roles = {}
    for role, given in columns.items():
        for name in names_in(given):
            if (found := table.find(name)) is None:
                raise unknown(f"{role} column", name, table.data.column_names)
            roles.setdefault(role, []).append(found)
        if len(roles.get(role, ())) > 1 and role not in _SEVERAL_COLUMNS:
            raise OpegymError(f"{role} must name one column; found {given!r}.")
    named = set(itertools.chain(*roles.values()))
    for role in ROLES:
        is_unrelated = role == "next_observation" and "observation" in columns.keys() - named
        for name in () if role in columns or is_unrelated else (role, *_OTHER_NAMES.get(role, ())):
            if (found := table.find(name)) is not None and found not in named:
                roles.setdefault(role, [found])
    if plurals:
        roles |= _by_plural_names(table, columns, roles)
    for role in ("action", "reward"):
        if role not in roles:
            raise OpegymError(
                f"There is no {role} column. Name yours with {role}= (--{role} on the command "
                f"line). The columns are {listing(table.data.column_names, 20)}."
            )
    if said := [f"{role} is {listing(names)}" for role, names in roles.items() if names != [role]]:
        table.notes.append(f"Columns: {'; '.join(said)}.")
    return roles


def all_others(
    table: Table, roles: Roles, declared: Declarations, stored: LogInfo | None
) -> list[str]:
    """Return the columns that are not excepted, play no part, and are not named like another role."""
    names = table.data.column_names
    for name in declared.observation_except or ():
        if table.find(name) is None:
            raise unknown("observation_except column", name, names)
    parts = [declared.unit, declared.weight, declared.pending, *itertools.chain(*roles.values())]
    parts += [stored.unit_name, stored.weight_name] if stored else []
    taken = [x for x in (*parts, *(declared.observation_except or ())) if isinstance(x, str)]
    # A record such as "out" holds its field "out.reward".
    taken += [name.partition(".")[0] for name in taken if _is_field(table, name)]
    for role in (role for role in ROLES if role != "observation"):
        taken += [role, f"other_{role}", *_OTHER_NAMES.get(role, ())]
    left_out = set(map(table.find, taken))
    found = [x for x in names if x not in left_out and x.partition("/")[0] not in storage.RESERVED]
    if not found:
        raise OpegymError("observation_except leaves no column. Say that with observation=False.")
    table.notes.append(
        f"The observation is all {len(found):,} other columns, which must have been known before "
        f"the action: {listing(found, _MOST_LISTED)}."
    )
    return found


def _by_plural_names(table: Table, columns: Mapping[str, object], roles: Roles) -> Roles:
    """Return the further roles that have a column under a name such as D4RL's."""
    taken = set(itertools.chain(*roles.values()))
    found: Roles = {}
    for role, names in _PLURALS.items():
        for column in map(table.find, () if role in roles or role in columns else names):
            if column and column not in taken and (role not in FLAGS or _is_flags(table, column)):
                found.setdefault(role, [column])
    if (found | roles).get("observation") != [table.find("observations")]:
        found.pop("next_observation", None)
    # A lone column of "observations" is more likely somebody's remarks.
    return {} if set(found) == {"observation"} else found


def _is_field(table: Table, name: str) -> bool:
    outer = table.find(name.partition(".")[0])
    return outer is not None and pa.types.is_struct(table.data[outer].type)


def _is_flags(table: Table, name: str) -> bool:
    try:
        values.flags(table, name)
    except OpegymError:
        return False
    return True

"""Which of a table's columns plays which part in a log."""

from collections.abc import Mapping

from opegym_core.errors import OpegymError, listing, unknown
from opegym_core.files import storage
from opegym_core.files.reading import values
from opegym_core.files.reading.table import Table

ROLES = (*storage.COLUMNS, "done")
_OTHER_NAMES = {
    "episode": ("episode_id",),
    "step": ("timestep",),
    "observation": ("obs", "state"),
    "next_observation": ("next_obs", "next_state"),
}
# The names in D4RL, d3rlpy, Minari and Stable-Baselines3.
_PLURALS = {
    "observation": ("observations",),
    "next_observation": ("next_observations",),
    "action": ("actions",),
    "reward": ("rewards",),
    "terminated": ("terminals", "terminations"),
    "truncated": ("timeouts", "truncations"),
    "done": ("dones",),
}
FLAGS = ("terminated", "truncated", "done")
_SEVERAL_COLUMNS = ("observation", "next_observation", "action", "propensity", "action_mask")
Roles = dict[str, list[str]]


def header_names(columns: Mapping[str, object]) -> list[str]:
    """Return the names by which to know a file's header, given the user's keywords."""
    header = [name for role in ROLES for name in names_in(columns.get(role) or role)]
    header += [
        name for role in ("action", "reward") if role not in columns for name in _PLURALS[role]
    ]
    return header


def names_in(given: object) -> list[str]:
    if isinstance(given, Mapping):
        given = list(given.values())
    return [str(name) for name in given] if isinstance(given, list | tuple) else [str(given)]


def assign(table: Table, columns: Mapping[str, object], plurals: bool) -> Roles:
    """Return the table's columns for each role that has any."""
    roles: Roles = {}
    # True speaks of the episodes, and leaves the columns to be found by their names.
    columns = {x: y for x, y in columns.items() if y is not True or x not in FLAGS[:2]}
    for role, given in columns.items():
        for name in names_in(given) if given not in (None, False) else ():
            if (found := table.find(name)) is None:
                raise unknown(f"{role} column", name, table.data.column_names)
            roles.setdefault(role, []).append(found)
        if len(roles.get(role, ())) > 1 and role not in _SEVERAL_COLUMNS:
            raise OpegymError(f"{role} must name one column; found {given!r}.")
    taken = {name for names in roles.values() for name in names}
    for role in ROLES:
        own_observation = role == "next_observation" and columns.get("observation") is not None
        if columns.get(role) is not None or (own_observation and "observation" not in taken):
            continue
        for name in (role, *_OTHER_NAMES.get(role, ())):
            if (found := table.find(name)) is not None and found not in taken:
                roles.setdefault(role, [found])
    if plurals:
        roles |= _by_plural_names(table, columns, roles)
    for role in ("action", "reward"):
        if role not in roles:
            raise OpegymError(
                f"There is no {role} column. Name yours with {role}= (--{role} on the command "
                f"line). The columns are {listing(table.data.column_names, 20)}."
            )
    named = [f"{role} is {listing(names)}" for role, names in roles.items() if names != [role]]
    if named:
        table.notes.append(f"Columns: {'; '.join(named)}.")
    table.notes += table.layout.check(roles)
    return roles


def _by_plural_names(table: Table, columns: Mapping[str, object], roles: Roles) -> Roles:
    """Return the further roles that have a column under a name such as D4RL's."""
    taken = {name for names in roles.values() for name in names}
    found: Roles = {}
    for role, names in _PLURALS.items():
        for name in names if role not in roles and columns.get(role) is None else ():
            column = table.find(name)
            if column and column not in taken and (role not in FLAGS or _is_flags(table, column)):
                found.setdefault(role, [column])
    # A lone column of "observations" is more likely somebody's remarks.
    if set(found) == {"observation"}:
        return {}
    if "observation" not in found and roles.get("observation") != [table.find("observations")]:
        found.pop("next_observation", None)
    return found


def _is_flags(table: Table, name: str) -> bool:
    try:
        values.flags(table, name)
    except OpegymError:
        return False
    return True

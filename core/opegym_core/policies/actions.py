"""Actions as users write them: a label, or a slate as a tuple or a dict by slot."""

from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data.spaces import Finite, Product, Space
from opegym_core.errors import OpegymError

_NUMBER = (int, float, np.integer, np.floating)


def is_slate(actions: Space) -> TypeGuard[Product]:
    """Return whether an action is one item for each of several slots."""
    return isinstance(actions, Product) and all(isinstance(part, Finite) for part in actions.parts)


def as_doses(actions: Space) -> str:
    """Return a message's last words, on reading the actions as amounts if they could be."""
    if not isinstance(actions, Finite) or type(actions.labels[0]) is not int:
        return ""
    return (
        " The log's actions are whole numbers, so they are read as labels. If they are amounts, "
        "read the table with doses=True (--doses on the command line)."
    )


def keys_of(space: Space) -> Any:
    """Return what may head a column of values for the space: its labels, or its slots' names."""
    return space.names if isinstance(space, Product) else getattr(space, "labels", ())


def by_slot(given: object, actions: Space) -> list[Any] | None:
    """Return a dict's values in the order of the slots, if its keys name slots."""
    if not isinstance(given, Mapping) or not is_slate(actions):
        return None
    if not given or not set(given) <= set(actions.names):
        return None
    if missing := [name for name in actions.names if name not in given]:
        raise _not_a_slate(actions, f"slot {missing[0]!r} is missing")
    return [given[name] for name in actions.names]


def encode_actions(values: Array, actions: Space) -> Array:
    """Return actions as a `Log` holds them, or raise an error that names an unknown one."""
    if not is_slate(actions):
        return _encode_labels(values, actions)
    slates = values.reshape(len(values), -1)
    if slates.shape[1] != actions.width:
        missing = actions.keys[slates.shape[1] :]
        problem = f"slot {missing[0]!r} is missing" if missing else f"found {slates[0].tolist()}"
        raise _not_a_slate(actions, problem)
    encoded = []
    for key, part, items in zip(actions.keys, actions.parts, slates.T, strict=True):
        try:
            encoded.append(_encode_labels(items.tolist() if items.dtype == object else items, part))
        except OpegymError as error:
            raise OpegymError(f"In slot {key!r}: {error}") from error
    return np.column_stack(encoded)


def _not_a_slate(actions: Space, problem: str) -> OpegymError:
    return OpegymError(
        f"A slate needs an item for each of its {actions.width} slots; {problem}. Where the log has "
        "empty slots, their item is -1, or '(missing)' among text. To leave a slot as it was logged, "
        "use opegym.Shift."
    )


def _encode_labels(values: Any, actions: Space) -> Array:
    try:
        return actions.encode(actions.stack(values))
    except OpegymError as error:
        advice = "Declare actions that the log never shows with actions=."
        raise OpegymError(f"{error} {advice}{as_doses(actions)}") from error
    except (TypeError, ValueError, LookupError) as error:
        raise OpegymError(f"Expected single actions out of {actions}: {error}") from error


def are_values(space: Space, keys: Any) -> bool:
    """Return whether all are labels of the space, or tuples with a label for each of its parts."""
    if isinstance(space, Product):
        are_tuples = all(isinstance(key, tuple) and len(key) == len(space.parts) for key in keys)
        return are_tuples and all(map(are_values, space.parts, zip(*keys, strict=True)))
    labels = keys_of(space)
    if isinstance(labels, range):  # It may be too long to search.
        return all(isinstance(x, _NUMBER) and x % 1 == 0 and int(x) in labels for x in keys)
    return set(keys) <= set(labels)


def may_be_action(text: str, actions: Space) -> bool:
    """Return whether text spells a number, an action, or an item of a slate."""
    parts = actions.parts if is_slate(actions) else [actions]
    return number_in(text) is not None or any(are_values(x, [spelt(text, x)]) for x in parts)


def spelt(given: object, space: Space) -> object:
    """Return the label or number that text stands for, since the command line gives all as text."""
    if not isinstance(given, str):
        return given
    labels = getattr(space, "labels", ())
    if not isinstance(labels, range):  # It may be too long to search, and equal numbers match it.
        if given in labels:
            return given
        if (label := next((x for x in labels if str(x) == given), None)) is not None:
            return label
    number = number_in(given)
    if number is None:
        return given
    return int(given) if given.removeprefix("-").isdecimal() else number


def number_in(text: str) -> float | None:
    """Return the number that text from the command line spells, if any."""
    try:
        return float(text)
    except ValueError:
        return None

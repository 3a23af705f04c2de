"""Single actions as users write them: a label, or a slate as a tuple or a dict by column."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeGuard

import numpy as np

from opegym_core.arrays import Array
from opegym_core.data.spaces import Finite, Product, Space, size
from opegym_core.errors import OpegymError, listing

AS_A_DOSE = (
    "The log's actions are all whole numbers, so they are read as labels. If they are doses, store "
    "them as non-integers, for example by adding 1e-9, and read the table again."
)


def is_slate(actions: Space) -> TypeGuard[Product]:
    """Return whether an action is one item for each of several slots."""
    return isinstance(actions, Product) and all(isinstance(part, Finite) for part in actions.parts)


def slate_in(value: object, actions: Space) -> tuple[Any, ...] | None:
    """Return the items by slot, if the value has the shape of one slate."""
    if not is_slate(actions):
        return None
    if isinstance(value, Mapping):
        if not actions.names or set(value) != set(actions.names):
            return None
        value = [value[name] for name in actions.names]
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple) or len(value) != len(actions.parts):
        return None
    return tuple(value) if all(map(np.isscalar, value)) else None


def refuse_short_slate(value: object, actions: Space) -> None:
    """Raise if the value fills only some slots of a slate, and name the others."""
    if not is_slate(actions):
        return
    missing: Sequence[object] = ()
    if isinstance(value, Mapping) and value and set(value) < set(actions.names):
        missing = [name for name in actions.names if name not in value]
    elif isinstance(value, list | tuple) and all(isinstance(x, str | Integral) for x in value):
        missing = actions.keys[len(value) :]
    if missing:
        slots = f"slots {listing(missing)} are" if missing[1:] else f"slot {missing[0]!r} is"
        raise OpegymError(
            f"A slate needs an item for each of its {len(actions.parts)} slots, but {slots} missing."
        )


def encode_actions(values: Sequence[Any] | Array, actions: Space) -> Array:
    """Return actions as a `Log` holds them, or raise an error that names an unknown one."""
    if isinstance(actions, Finite):
        return encode_labels(values, actions)
    if not is_slate(actions):
        return actions.encode(actions.stack(list(values)))
    slates = []
    for value in values:
        if (slate := slate_in(value, actions)) is None:
            refuse_short_slate(value, actions)
            raise OpegymError(
                f"A slate needs an item for each of its {len(actions.parts)} slots, as a tuple or "
                f"a dict by column; found {value!r}. The slots are {actions}."
            )
        slates.append(slate)
    return encode_slots(list(zip(*slates, strict=True)), actions)


def encode_slots(slots: Sequence[Any], actions: Product) -> Array:
    """Return slates as a `Log` holds them, from one column of items for each slot."""
    encoded = []
    for key, part, items in zip(actions.keys, actions.parts, slots, strict=True):
        assert isinstance(part, Finite)
        try:
            encoded.append(encode_labels(items, part))
        except OpegymError as error:
            raise OpegymError(f"In slot {key!r}: {error}") from error
    return np.column_stack(encoded)


def encode_labels(values: Any, actions: Finite) -> Array:
    """Return each label's index among the actions."""
    try:
        return actions.encode(actions.stack(values))
    except OpegymError as error:
        if any(lies_between(value, actions) for value in values):
            raise OpegymError(f"{error} {AS_A_DOSE}") from error
        raise
    except (TypeError, ValueError) as error:
        raise OpegymError(f"Expected single actions out of {actions}: {error}") from error


def lies_between(value: object, actions: Space) -> bool:
    """Return whether a value that is no action lies among actions that could be doses."""
    if not isinstance(actions, Finite) or type(actions.labels[0]) is not int:
        return False
    if not isinstance(value, Real):
        return False
    inside = float(actions.labels[0]) < float(value) < float(actions.labels[-1])
    return inside and value not in actions.labels


def miscounted(given: int, actions: Space) -> OpegymError:
    """Return the error for a row of probabilities that is not as long as the actions are many."""
    count = size(actions)
    problem = (
        f"The policy gives {given:,} probabilities, but there are {count:,} actions ({actions})."
    )
    if given < count:
        return OpegymError(f"{problem} Give one for each, or a dict by action.")
    return OpegymError(
        f"{problem} If the log never shows some actions, declare them all when you read it, with "
        f"actions={given} or a list of labels (--actions on the command line)."
    )


def number_in(text: str) -> float | None:
    """Return the number that text from the command line spells, if any."""
    try:
        return float(text)
    except ValueError:
        return None

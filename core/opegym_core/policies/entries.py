"""From what a user writes for each of some situations to the distributions of their actions.

The situations may be observations, a log's rows, or a lone one that stands for all.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opegym_core.arrays import Array, distributions, is_distribution, numbers
from opegym_core.data import spaces
from opegym_core.data.spaces import Box, Finite, Space
from opegym_core.errors import OpegymError
from opegym_core.policies.actions import as_doses, by_slot, encode_actions, is_slate
from opegym_core.policies.choices import Choices, FixedDoses
from opegym_core.policies.densities import Density, is_frozen
from opegym_core.policies.readings import two_readings

_DICT = -1
_NESTED = {dict, list, tuple, np.ndarray}


def as_array(values: Any) -> Array:
    """Return values as an array. Text and numbers in nested lists keep their types."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise OpegymError(f"The policy must have rows of one length: {error}") from error
    may_be_mixed = array.dtype.kind == "U" and array.ndim > 1 and isinstance(values, Sequence)
    return np.array(values, dtype=object) if may_be_mixed else array


def from_frozen(given: Any, situations: int, actions: Space) -> Density:
    """Return the distributions for one from scipy.stats, whose parameters may vary by situation."""
    if not isinstance(actions, Box):
        raise OpegymError(
            f"A density needs continuous actions; found {actions}.{as_doses(actions)}"
        )
    return Density.of(given, situations, actions)


def from_array(values: Array, actions: Space) -> Choices | FixedDoses:
    """Return the distributions for an action, a slate or a row of probabilities in each situation."""
    if isinstance(actions, Box):
        doses = values.tolist() if values.dtype == object else values
        return FixedDoses(actions.encode(numbers("The policy's actions", doses)))
    if values.dtype == object and values.ndim == 1 and _NESTED & set(map(type, values)):
        return from_each(values.tolist(), actions)
    width, count = math.prod(values.shape[1:]), math.prod(actions.counts or ())
    if (
        values.ndim == 2
        and width == count
        and (width > actions.width or is_distribution(values[0]))
    ):
        if is_slate(actions) and width == actions.width:
            raise two_readings(("a slate", "give {slate: 1}"), ("chances", "give {slate: chance}"))
        return Choices.over(actions, distributions("The policy's probabilities", values))
    if width != 1 and isinstance(actions, Finite):
        refuse_miscounted(values[0], actions)
        raise OpegymError(
            f"Expected one action, or {count:,} probabilities ({actions}); found {width:,} values."
        )
    return Choices.certain(encode_actions(values, actions))


def refuse_miscounted(row: Any, actions: Space) -> None:
    """Raise if these are probabilities, but not as many as there are actions."""
    if is_slate(actions) or not is_distribution(row) or len(row) == spaces.size(actions):
        return
    advice = "Give one for each, or a dict by action."
    if len(row) > spaces.size(actions):
        advice = (
            "If the log never shows some actions, declare them all when you read it, with "
            f"actions={len(row)} or a list of labels (--actions on the command line)."
        )
    raise OpegymError(
        f"The policy gives {len(row):,} probabilities, but there are {spaces.size(actions):,} "
        f"actions ({actions}). {advice}"
    )


def from_each(entries: Sequence[Any], actions: Space) -> Choices | FixedDoses:
    """Return the distributions for entries that may differ in form, or be {action: probability}."""
    if isinstance(actions, Box) and any(map(is_frozen, entries[:1])):
        raise OpegymError(
            "A function that returns a distribution must do so for every observation, and can "
            "only be the target for a log."
        )
    if is_slate(actions):
        entries = [by_slot(entry, actions) or entry for entry in entries]
    lengths = set(map(_length, entries))
    if isinstance(actions, Box) or (len(lengths) <= 1 and _DICT not in lengths):
        return from_array(as_array(entries), actions)
    lists = [_pairs(entry, actions) for entry in entries]
    if not all(lists):
        raise OpegymError("The policy's probabilities must sum to 1; found an empty dict.")
    named = encode_actions(as_array([action for pairs in lists for action, _ in pairs]), actions)
    weights = numbers("The policy's probabilities", [p for pairs in lists for _, p in pairs])
    if weights.ndim != 1:
        raise OpegymError("The policy must give each action one number as its probability.")
    return Choices.listed([len(pairs) for pairs in lists], named, weights)


def _length(entry: Any) -> int:
    """Return the length of a sequence, 0 for a single value, or `_DICT`."""
    if isinstance(entry, str) or not hasattr(entry, "__len__") or getattr(entry, "ndim", 1) == 0:
        return 0
    return _DICT if isinstance(entry, Mapping) else len(entry)


def _pairs(entry: Any, actions: Space) -> Any:
    """Return one situation's actions, each with its probability."""
    if not _length(entry):
        return [(entry, 1)]
    if isinstance(entry, Mapping):
        return entry.items()
    if isinstance(actions, Finite) and len(entry) == len(actions.labels):
        return list(zip(actions.labels, entry, strict=True))
    choices = from_array(as_array([entry]), actions)
    assert isinstance(choices, Choices)
    named = actions.unstack(actions.decode(choices.actions[0]))
    slates = (by_slot(action, actions) or action for action in named)
    return list(zip(slates, choices.probabilities[0], strict=True))

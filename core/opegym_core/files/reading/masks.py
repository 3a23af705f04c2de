"""Which actions each row allowed, from the forms in which tables say so."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.labels import UNSEEN, Matcher, spelling
from opegym_core.data.spaces import Finite, Label, Space
from opegym_core.errors import OpegymError, listing
from opegym_core.files import storage
from opegym_core.files.reading import numerals, values
from opegym_core.files.reading.table import Table, is_missing, is_text

_QUOTED = r"""'([^']*)'|"([^"]*)"|"""
_ITEM = re.compile(_QUOTED + r"([^\s,;|][^,;|\n\t]*)")
_SPACED_ITEM = re.compile(_QUOTED + r"(\S+)")  # NumPy prints a list without commas.
_WORD = re.compile(r"\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
NEVER_TAKEN = "With those that were allowed but never taken, actions have"
FLAG_FOR_EACH = "has a flag for each action, in sorted order."
_NEEDED = "Every row needs a mask."
_BY_DICT = "Give action_mask={action: column} (--action-mask ACTION=COLUMN on the command line)."


@dataclass(frozen=True)
class _Lists:
    """A column of lists, end to end: each entry's row, and its place among the distinct items."""

    rows: IntArray
    places: IntArray
    items: list[Any]
    sizes: IntArray


def read_mask(
    table: Table, names: list[str], given: object, space: Space, action: Array, closed: bool
) -> tuple[Space, Array, BoolArray]:
    """Return the action space, the actions' rows in it, and the mask by (row, action).

    Allowed actions that were never taken join the space, unless it is `closed`.
    """
    wider, mask, names = allowed_actions(table, names, given, space, action, closed)
    if isinstance(space, Finite) and wider != space:
        action = wider.encode(np.asarray(space.labels))[action]
        table.notes.append(f"{NEVER_TAKEN} {wider}.")
    _check_taken(table, names, mask, wider, action)
    return wider, action, mask


def allowed_actions(
    table: Table, names: list[str], given: object, space: Space, action: Array | None, closed: bool
) -> tuple[Space, BoolArray, list[str]]:
    """Return the action space, the mask, and its columns in the actions' order.

    `action` holds the actions taken, if there are any yet. They can tell flags from labels.
    """
    if not spaces.is_finite(space):
        raise OpegymError(f"A mask needs discrete actions; found {space}.")
    _check_size(table, spaces.size(space))
    by_column = isinstance(given, Mapping) or len(names) > 1
    for name in names:
        cells = table.column(name)
        is_flags = by_column and is_text(cells)
        gaps = numerals.among(cells, (*numerals.MISSING, "none")) if is_flags else is_missing(cells)
        table.refuse(name, gaps, _NEEDED)
    if not by_column:
        wider, mask = _from_lists(table, names[0], space, action, closed)
    elif isinstance(space, Finite):
        keys = list(given) if isinstance(given, Mapping) else _actions_of(table, names, space)
        wider, names = _columns_in_order(table, names, keys, space, closed)
        mask = np.column_stack([values.flags(table, name) for name in names])
    else:
        raise OpegymError("A slate's mask must be one column, with a flag for each whole slate.")
    others = f" Nor does any of {listing(names[1:])}." if names[1:] else ""
    table.refuse(names[0], mask.sum(axis=1) == 0, f"That allows no action.{others}")
    return wider, mask, names


def rearranged(mask: Array, old: Space, new: Space) -> Array:
    """Return a saved mask for actions that were declared anew. It allows none that it never had."""
    if not (isinstance(old, Finite) and isinstance(new, Finite)) or old == new:
        return mask
    if mask.shape[1:] != old.counts:
        return mask
    limits.check_table("The action mask", len(mask) * len(new.labels), "Declare fewer actions.")
    places = {label: place for place, label in enumerate(old.labels)}
    sources = np.array([places.get(label, -1) for label in new.labels])
    return np.asarray(mask[:, sources].astype(bool) & (sources >= 0))


def _check_size(table: Table, actions: int) -> None:
    instead = "Read fewer rows, or ignore the mask with action_mask=False."
    limits.check_table("The action mask", len(table.data) * actions, instead)


def _check_taken(
    table: Table, names: list[str], mask: BoolArray, space: Space, action: Array
) -> None:
    """Refuse a row that forbids what was done. `names` is one, or one an action."""
    taken = spaces.to_index(space, action)
    forbidden = ~mask[np.arange(len(mask)), taken]
    if forbidden.any():
        row = int(np.argmax(forbidden))
        label = space.unstack(space.decode(action[row : row + 1]))[0]
        table.refuse(
            names[taken[row]] if names[1:] else names[0],
            forbidden,
            f"That forbids the logged action {label!r}. A mask marks the allowed actions, and "
            "a list of flags follows their sorted order. action_mask=False ignores it.",
        )


def _from_lists(
    table: Table, name: str, space: Space, action: Array | None, closed: bool
) -> tuple[Space, BoolArray]:
    lists = _lists(table, name)
    table.refuse(name, lists.sizes == 0, "That allows no action.")
    flags = _as_flags(name, lists, space, action)
    if flags is not None:
        width = int(np.bincount(lists.sizes).argmax())
        table.refuse(name, lists.sizes != width, f"Other rows have {width} flags.")
        table.notes.append(f"Column {name!r} {FLAG_FOR_EACH}")
        return _space_of_flags(name, width, space, closed), flags.reshape(-1, width)
    if not isinstance(space, Finite):
        raise OpegymError(f"Column {name!r} must hold a flag for each whole slate.")
    labels = _as_labels(lists.items, space)
    if not closed and isinstance(space.labels[0], str):
        # Spellings that are each an action of their own are no slip.
        uses = Counter(labels)
        merged = [str(x) for x, label in zip(lists.items, labels, strict=True) if uses[label] > 1]
        values.refuse_near_twins(name, merged)
    known = set(space.labels)
    strange = np.array([x is None or (closed and x not in known) for x in labels])[lists.places]
    problem = f"Expected a flag for each action, or a list of actions like {listing(space.labels)}."
    table.refuse(name, _in_rows(lists, strange), problem)
    wider = _joined(table, space, labels)
    mask = np.zeros((len(table.data), len(wider.labels)), dtype=bool)
    mask[lists.rows, wider.encode(labels)[lists.places]] = True
    table.notes.append(f"Column {name!r} lists the allowed actions.")
    return wider, mask


def _in_rows(lists: _Lists, entries: BoolArray) -> BoolArray:
    return np.bincount(lists.rows[entries], minlength=len(lists.sizes)) > 0


def _lists(table: Table, name: str) -> _Lists:
    column = table.column(name)
    if is_text(column):
        encoded = column.dictionary_encode()
        split = [_split(text) for text in encoded.dictionary.to_pylist()]
        column = pa.array(split, pa.large_list(pa.large_string())).take(encoded.indices)
    inner = getattr(column.type, "value_type", None)
    if inner is None or pa.types.is_nested(inner) or pa.types.is_map(column.type):
        raise OpegymError(
            f"Column {name!r} must hold lists of flags or of allowed actions, such as 'a|b'; "
            f"found {column.type}. With a column for each action, name them all. "
            "action_mask=False ignores it."
        )
    sizes = storage.to_numpy(pc.list_value_length(column)).astype(np.int64)
    places, items = pd.factorize(column.flatten().to_pandas())
    lists = _Lists(np.repeat(np.arange(len(sizes)), sizes), places, items.tolist(), sizes)
    table.refuse(name, _in_rows(lists, places < 0), "An entry of that list is missing.")
    return lists


def _split(text: str) -> list[str]:
    """Return the items of a list that is written as a|b, a;b, [0, 2], ['a', 'b'] or [0 2]."""
    text = text.strip()
    bracketed = text[:1] + text[-1:] in ("[]", "()", "{}")
    spaced = bracketed and not re.search("[,;|]", text)
    found = (_SPACED_ITEM if spaced else _ITEM).findall(text[1:-1] if bracketed else text)
    return ["".join(groups).strip() for groups in found]


def _as_flags(name: str, lists: _Lists, space: Space, action: Array | None) -> BoolArray | None:
    """Return the entries as flags, or None if they are labels."""
    meanings = [_FLAGS.get(str(item).lower()) for item in lists.items]
    if None in meanings:
        return None
    flags: BoolArray = np.array(meanings, dtype=bool)[lists.places]
    if not isinstance(space, Finite):
        return flags
    # Labels do not repeat in a list, and would be the actions 0 and 1.
    ones = np.bincount(lists.rows[flags], minlength=len(lists.sizes))
    repeats = (ones > 1).any() or (lists.sizes - ones > 1).any()
    if repeats or not _may_be_actions(lists.items, space):
        return flags
    if (lists.sizes != 2).any() or len(space.labels) > 2:
        return None
    if action is not None and not flags.reshape(-1, 2)[np.arange(len(action)), action].all():
        return flags if isinstance(lists.items[0], bool) else None
    if isinstance(lists.items[0], bool):
        return flags
    raise OpegymError(
        f"Column {name!r} holds only [0, 1] or [1, 0], which may be flags or the actions 0 and 1. "
        "Write flags as true and false, or give a column for each action."
    )


def _may_be_actions(flags: Sequence[Any], space: Finite) -> bool:
    """Where either could be meant, true is a flag and not the action 1."""
    if isinstance(space.labels[0], str):
        return bool(set(map(spelling, flags)) & set(map(spelling, space.labels)))
    if not isinstance(space.labels[0], bool):
        flags = [flag for flag in flags if not str(flag).isalpha()]
    return bool(set(_as_labels(flags, space)) & set(space.labels))


def _space_of_flags(name: str, width: int, space: Space, closed: bool) -> Space:
    if width == spaces.size(space):
        return space
    if not closed and isinstance(space, Finite) and type(space.labels[0]) is int:
        # Only a numbering from 0, or from 1 up to the last flag, says which actions are unseen.
        first, last = int(space.labels[0]), int(space.labels[-1])
        if (first == 0 and last < width) or (first == 1 and last == width):
            return Finite(range(first, first + width))
    raise OpegymError(
        f"Column {name!r} has {width} flags in a row, but the actions have {space}. "
        "Declare all the actions with actions=, or list the allowed ones by label."
    )


def _as_labels(items: Sequence[Any], space: Finite) -> list[Any]:
    """Return items as the space spells them, or as new labels of its kind, or else None."""
    matcher = Matcher(space.labels)
    new: dict[str, str] = {}

    def label_of(text: str) -> Label | None:
        if text and (place := matcher.index(text)) != UNSEEN:
            return space.labels[place]
        if isinstance(space.labels[0], str):
            return new.setdefault(spelling(text), text) or None
        number = pd.to_numeric(text, errors="coerce")
        if isinstance(space.labels[0], bool):
            return _FLAGS.get(text.lower())
        if isinstance(space.labels[0], float):
            return float(number) if np.isfinite(number) else None
        return int(number) if float(number).is_integer() else None

    return [label_of(str(item)) for item in items]


def _joined(table: Table, space: Finite, labels: Sequence[Label]) -> Finite:
    union = sorted({*space.labels, *labels})
    _check_size(table, len(union))
    return space if len(union) == len(space.labels) else Finite(union)


def _actions_of(table: Table, names: list[str], space: Finite) -> list[Any]:
    """Return each column's action: the one in its name, or else the next in sorted order."""
    by_words = {_words(label): label for label in space.labels}
    stems = _stems([_words(name) for name in names])
    named = [
        _named_in(_words(name), stem, by_words) for name, stem in zip(names, stems, strict=True)
    ]
    found = [label for label in named if label is not None]
    if len(found) == len(set(found)) == len(space.labels):
        how = "by name"
        labels = ["_".join(stem) if x is None else x for x, stem in zip(named, stems, strict=True)]
    elif len(names) == len(space.labels):
        how, labels = "in sorted order", list(space.labels)
        # A number in a name may just count the columns, but a word means what it says.
        for name, says, label in zip(names, named, labels, strict=True):
            if isinstance(says, str) and says != label:
                raise OpegymError(
                    f"Column {name!r} names the action {says!r}, but not every action is named, "
                    f"and in sorted order it would stand for {label!r}. {_BY_DICT}"
                )
    else:
        raise OpegymError(
            f"action_mask names {len(names)} columns, but the actions have {space}. {_BY_DICT}"
        )
    pairs = [f"{name!r} for {label!r}" for name, label in zip(names, labels, strict=True)]
    shown = ", ".join(pairs[:8]) + " and so on" * (len(pairs) > 8)
    table.notes.append(f"The mask's columns are matched to actions {how}: {shown}.")
    return labels


def _words(text: object) -> tuple[str, ...]:
    return tuple(word.casefold() for word in _WORD.findall(str(text)))


def _stems(names: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Return the names without the first and last words that they all share."""
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, names)) > 1 and len({words[end] for words in names}) == 1:
            names = [words[rest] for words in names]
    return names


def _named_in(
    words: tuple[str, ...], stem: tuple[str, ...], labels: Mapping[tuple[str, ...], Label]
) -> Label | None:
    """Return the label that is the longest run of words that holds the stem or lies in it."""
    for size in range(len(words), 0, -1):
        for start in range(len(words) - size + 1):
            run = words[start : start + size]
            if run in labels and (set(stem) <= set(run) or set(run) <= set(stem)):
                return labels[run]
    return None


def _columns_in_order(
    table: Table, names: list[str], keys: list[Any], space: Finite, closed: bool
) -> tuple[Space, list[str]]:
    """Return the space with all the keys, and each of its actions' columns."""
    labels, known = _as_labels(keys, space), set(space.labels)
    for name, key, label in zip(names, keys, labels, strict=True):
        if label is None or (closed and label not in known):
            raise OpegymError(
                f"Column {name!r} is the mask of {key!r}, but the actions have {space}."
            )
    columns = dict(zip(labels, names, strict=True))
    if len(columns) < len(names):
        raise OpegymError(f"action_mask has two columns for one action, among {listing(keys)}.")
    if lacking := [label for label in space.labels if label not in columns]:
        raise OpegymError(f"action_mask has no column for {listing(lacking)}.")
    wider = _joined(table, space, labels)
    return wider, [columns[label] for label in wider.labels]

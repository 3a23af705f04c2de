"""Which actions each row allowed, from the forms in which tables say so."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from opegym_core import limits
from opegym_core.arrays import Array, BoolArray, IntArray
from opegym_core.data import spaces
from opegym_core.data.labels import UNSEEN, places
from opegym_core.data.spaces import Finite, Space
from opegym_core.errors import OpegymError, listing
from opegym_core.files.reading import features, numerals, types, values
from opegym_core.files.reading.table import Table

_QUOTED = r"""'([^']*)'|"([^"]*)"|"""
_ITEM = re.compile(_QUOTED + r"([^\s,;|][^,;|\n\t]*)")
_SPACED_ITEM = re.compile(_QUOTED + r"(\S+)")  # NumPy prints a list without commas.
_WORD = re.compile(r"\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
AS_FLAGS, AS_LABELS = "has a flag for each action, in their order.", "lists the allowed actions."
_BY_DICT = "Give action_mask={action: column} (--action-mask ACTION=COLUMN on the command line)."


class _Reading(NamedTuple):
    """The actions, with any that were allowed but never taken, and each one's column."""

    space: Space
    mask: BoolArray
    columns: list[str]
    note: str


class _Lists(NamedTuple):
    """A column of lists, end to end: each entry's place among the distinct `items`."""

    sizes: IntArray
    places: IntArray
    items: list[Any]

    def rows_with(self, entries: BoolArray) -> BoolArray:
        return np.bincount(self.rows[entries], minlength=len(self.sizes)) > 0

    @property
    def rows(self) -> IntArray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)


def allowed_actions(
    table: Table, names: list[str], given: object, space: Space, action: Array | None, closed: bool
) -> tuple[Space, BoolArray]:
    """Return the action space and the mask, which must allow the `action` taken, if there is one yet.

    Allowed actions that were never taken join the space, unless it is `closed`.
    """
    if not spaces.is_finite(space):
        raise OpegymError(f"A mask needs discrete actions; found {space}.")
    _check_size(table, spaces.size(space))
    by_column = isinstance(given, Mapping) or len(names) > 1
    for name in names:
        gaps = types.is_missing(cells := table.column(name))
        if by_column and types.is_text(cells):
            gaps = numerals.among(cells, (*numerals.MISSING, "none"))
        table.refuse(name, gaps, "Every row needs a mask.")
    if by_column:
        found = _from_columns(table, names, given, space, closed)
        found = _checked(table, found, space, action)
    else:
        found = _from_lists(table, names[0], space, action, closed)
    table.notes += [found.note] * bool(found.note)
    table.notes += ["Actions that were allowed but never taken join the others."] * (
        found.space != space
    )
    return found.space, found.mask


def renumbered(action: Array, old: Space, new: Space) -> Array:
    """Return the rows of the actions in a space that has more of them."""
    return (
        action
        if old == new
        else new.encode(spaces.values_at(old, np.arange(spaces.size(old))))[action]
    )


def rearranged(mask: Array, old: Space, new: Space) -> Array:
    """Return a saved mask for actions that were declared anew. It allows none that it never had."""
    if old == new or not isinstance(old, Finite) or not isinstance(new, Finite):
        return mask
    limits.check_table("The action mask", len(mask) * len(new.labels), "Declare fewer actions.")
    sources = places(old.labels, list(new.labels))
    return np.asarray(mask[:, sources].astype(bool) & (sources != UNSEEN))


def _check_size(table: Table, actions: int) -> None:
    instead = "Read fewer rows, or ignore the mask with action_mask=False."
    limits.check_table("The action mask", len(table.data) * actions, instead)


def _checked(table: Table, found: _Reading, space: Space, action: Array | None) -> _Reading:
    """Return the reading, unless a row allows nothing or forbids what was done."""
    first, *others = found.columns
    nor = f" Nor does any of {listing(others)}." if others else ""
    table.refuse(first, found.mask.sum(axis=1) == 0, f"That allows no action.{nor}")
    if action is not None:
        taken = spaces.to_index(found.space, renumbered(action, space, found.space))
        forbidden = ~found.mask[np.arange(len(taken)), taken]
        for row in np.flatnonzero(forbidden)[:1]:
            table.refuse(
                found.columns[taken[row]] if others else first,
                forbidden,
                f"That forbids the logged action {spaces.in_words(space, action[row])}. A mask marks "
                "the allowed actions, and a list of flags follows their order. action_mask=False "
                "ignores it.",
            )
    return found


def _from_lists(
    table: Table, name: str, space: Space, action: Array | None, closed: bool
) -> _Reading:
    """Return lists as flags or as labels, whichever fits. Lists of 0 and 1 may fit as both."""
    lists, readings, errors = _lists(table, name), [], []
    table.refuse(name, lists.sizes == 0, "That allows no action.")
    flags = places(range(2), lists.items)
    are_flags = (flags != UNSEEN).all()
    may_be_labels = isinstance(space, Finite) and not (are_flags and _are_no_labels(lists, space))
    for read in [_as_flags] * bool(are_flags) + [_as_labels] * may_be_labels:
        try:
            readings.append(_checked(table, read(table, name, lists, space, closed), space, action))
        except OpegymError as error:
            errors.append(error)
    if not readings:
        raise errors[0] if errors else OpegymError(f"Column {name!r} needs a flag for each slate.")
    if not np.array_equal(readings[0].mask, readings[-1].mask):
        raise OpegymError(
            f"Column {name!r} holds lists that may be flags or the actions 0 and 1. "
            "Write flags as true and false, or give a column for each action."
        )
    return readings[0]


def _are_no_labels(lists: _Lists, space: Finite) -> bool:
    """Return whether a list repeats a flag, or has true or false where the actions are numbers."""
    ones = np.bincount(lists.rows, places(range(2), lists.items)[lists.places])
    are_words = any(str(item).isalpha() for item in lists.items) and type(space.labels[0]) is int
    return bool(are_words or max(ones.max(), (lists.sizes - ones).max()) > 1)


def _lists(table: Table, name: str) -> _Lists:
    column = table.column(name)
    if types.is_text(column):
        encoded = column.dictionary_encode()
        split = [_split(text) for text in encoded.dictionary.to_pylist()]
        column = pa.array(split, pa.large_list(pa.large_string())).take(encoded.indices)
    if not types.is_list(column) or pa.types.is_nested(column.type.value_type):
        raise OpegymError(
            f"Column {name!r} must hold lists of flags or of allowed actions, such as 'a|b'; "
            f"found {column.type}. With a column for each action, name them all. "
            "action_mask=False ignores it."
        )
    entries, items = pd.factorize(column.flatten().to_pandas())
    lists = _Lists(types.list_sizes(column), entries, items.tolist())
    table.refuse(name, lists.rows_with(entries < 0), "An entry of that list is missing.")
    return lists


def _split(text: str) -> list[str]:
    """Return the items of a list that is written as a|b, a;b, [0, 2], ['a', 'b'] or [0 2]."""
    text = text.strip()
    bracketed = text[:1] + text[-1:] in ("[]", "()", "{}")
    spaced = bracketed and not re.search("[,;|]", text)
    found = (_SPACED_ITEM if spaced else _ITEM).findall(text[1:-1] if bracketed else text)
    return ["".join(groups).strip() for groups in found]


def _as_flags(table: Table, name: str, lists: _Lists, space: Space, closed: bool) -> _Reading:
    width = int(np.bincount(lists.sizes).argmax())
    table.refuse(name, lists.sizes != width, f"Other rows have {width} flags.")
    if not closed and isinstance(space, Finite) and type(space.labels[0]) is int:
        # Only a numbering from 0, or from 1 up to the last flag, says which actions are unseen.
        first, last = int(min(space.labels)), int(max(space.labels))
        if len(space.labels) < width and (
            first == 0 <= last < width or (first, last) == (1, width)
        ):
            space = Finite(range(first, first + width))
    if width != spaces.size(space):
        raise OpegymError(
            f"Column {name!r} has {width} flags in a row, but the actions have {space}. "
            "Declare all the actions with actions=, or list the allowed ones by label."
        )
    mask = (places(range(2), lists.items) == 1)[lists.places].reshape(-1, width)
    return _Reading(space, mask, [name], f"Column {name!r} {AS_FLAGS}")


def _as_labels(table: Table, name: str, lists: _Lists, space: Any, closed: bool) -> _Reading:
    wider, columns = _widened(table, name, space, lists.items, closed)
    problem = f"Expected a flag for each action, or a list of actions like {listing(space.labels)}."
    table.refuse(name, lists.rows_with(columns[lists.places] == UNSEEN), problem)
    if not closed:  # Spellings that are each an action of their own are no slip.
        uses = Counter(columns.tolist())
        merged = [
            x.strip()
            for x, n in zip(lists.items, columns, strict=True)
            if uses[n] > 1 and isinstance(x, str)
        ]
        features.refuse_twins(name, merged)
    mask = np.zeros((len(table.data), len(wider.labels)), dtype=bool)
    mask[lists.rows, columns[lists.places]] = True
    return _Reading(wider, mask, [name], f"Column {name!r} {AS_LABELS}")


def _widened(
    table: Table, name: str, space: Finite, items: Sequence[Any], closed: bool
) -> tuple[Finite, IntArray]:
    """Return the space with any new items, unless it is `closed`, and each item's place."""
    if not closed:
        space = features.widened(name, space, items)
        _check_size(table, len(space.labels))
    return space, places(space.labels, items)


def _from_columns(
    table: Table, names: list[str], given: object, space: Space, closed: bool
) -> _Reading:
    if not isinstance(space, Finite):
        raise OpegymError("A slate's mask must be one column, with a flag for each whole slate.")
    keys, note = (list(given), "") if isinstance(given, Mapping) else _actions_of(names, space)
    wider, columns = _widened(table, names[0], space, keys, closed)
    for name, key, place in zip(names, keys, columns, strict=True):
        if place == UNSEEN:
            raise OpegymError(
                f"Column {name!r} is the mask of {key!r}, but the actions have {space}."
            )
    if len(set(columns)) < len(names):
        raise OpegymError(f"action_mask has two columns for one action, among {listing(keys)}.")
    if lacking := [label for place, label in enumerate(wider.labels) if place not in columns]:
        raise OpegymError(f"action_mask has no column for {listing(lacking)}.")
    names = [names[place] for place in np.argsort(columns)]
    return _Reading(wider, np.column_stack([values.flags(table, x) for x in names]), names, note)


def _actions_of(names: list[str], space: Finite) -> tuple[list[Any], str]:
    """Return each column's action, which is the one in its name or else the next, and a note."""
    stems, labels = _stems(names), dict(zip(_stems(space.labels), space.labels, strict=True))
    held = ([words for words in labels if words and set(words) <= set(stem)] for stem in stems)
    named = [labels[max(each, key=len)] if each else None for each in held]
    found = [label for label in named if label is not None]
    if len(found) == len(set(found)) == len(space.labels):
        how = "by name"
        keys = ["_".join(stem) if x is None else x for x, stem in zip(named, stems, strict=True)]
    elif len(names) == len(space.labels):
        how, keys = "in their order", list(space.labels)
        # A number in a name may just count the columns, but a word means what it says.
        for name, says, label in zip(names, named, keys, strict=True):
            if isinstance(says, str) and says != label:
                raise OpegymError(
                    f"Column {name!r} names the action {says!r}, but not every action is named, "
                    f"and by its place it would stand for {label!r}. {_BY_DICT}"
                )
    else:
        raise OpegymError(
            f"action_mask names {len(names)} columns, but the actions have {space}. {_BY_DICT}"
        )
    pairs = listing(zip(names, keys, strict=True), 8)
    return keys, f"The mask's columns are matched to actions {how}: {pairs}."


def _stems(names: Sequence[object]) -> list[tuple[str, ...]]:
    """Return each name's words, without the first and last ones that they all share."""
    stems = [tuple(word.casefold() for word in _WORD.findall(str(name))) for name in names]
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, stems)) > 1 and len({words[end] for words in stems}) == 1:
            stems = [words[rest] for words in stems]
    return stems

"""What observations and actions can be, described without Gymnasium.

A value has three forms. A *value* is what an environment gives or takes. A *batch* is values
stacked as a vector environment stacks them. *Rows* are what a `Log` holds: one array, with
each label replaced by its index.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Literal

import numpy as np

from opegym_core.arrays import Array, IntArray
from opegym_core.errors import NotApplicableError, OpegymError, listing, whole_number

Label = int | float | str | bool


@dataclass(frozen=True)
class Finite:
    """One of some labels, which are in the order that was declared, or else sorted. Rows have shape (n,)."""

    labels: Sequence[Label]

    def __post_init__(self) -> None:
        labels, first = self.labels, self.labels[0]
        if not isinstance(labels, range):
            is_whole = type(first) is int and first + len(labels) < 2**63
            run = range(int(first), int(first) + len(labels)) if is_whole else ()
            object.__setattr__(self, "labels", run if list(run) == list(labels) else tuple(labels))

    @property
    def width(self) -> int:
        return 1

    @property
    def counts(self) -> tuple[int, ...] | None:
        """The number of labels on each axis of a table over this space; None if continuous."""
        return (len(self.labels),)

    @cached_property
    def _array(self) -> Array:
        return np.asarray(self.labels)

    def stack(self, values: Sequence[Any]) -> Any:
        return np.asarray(values).reshape(len(values))

    def unstack(self, batch: Any) -> list[Any]:
        return list(batch.tolist())

    def encode(self, batch: Any) -> Array:
        values = np.asarray(batch).reshape(-1)
        if isinstance(self.labels, range) and values.dtype.kind in "iub":
            rows = values.astype(np.int64) - self.labels.start
            wrong = (rows < 0) | (rows >= len(self.labels))
        elif isinstance(self.labels, range):  # It may be too long to list.
            start, stop = self.labels.start, self.labels.stop
            whole = (
                int(x)
                if isinstance(x, int | float | np.number) and start <= x < stop and x == int(x)
                else start - 1
                for x in values.tolist()
            )
            rows = np.fromiter(whole, np.int64, len(values)) - start
            wrong = rows < 0
        else:
            indices = {label: index for index, label in enumerate(self.labels)}
            # Beside a label such as "none", 10 is the text "10".
            found = (indices.get(x, indices.get(str(x), -1)) for x in values.tolist())
            rows = np.fromiter(found, np.int64, len(values))
            wrong = rows < 0
        if wrong.any():
            odd = values[wrong].tolist()[0]
            raise OpegymError(f"Expected one of {listing(self.labels)}; found {odd!r}.")
        return rows

    def decode(self, rows: Array) -> Any:
        codes = rows.reshape(-1).astype(np.int64, copy=False)
        return codes + self.labels.start if isinstance(self.labels, range) else self._array[codes]

    def __str__(self) -> str:
        if isinstance(self.labels, range) and len(self.labels) > 2:
            return f"{len(self.labels)} values: {self.labels[0]} to {self.labels[-1]}"
        return f"{len(self.labels)} value{'s' * (len(self.labels) > 1)}: {listing(self.labels, 8)}"


@dataclass(frozen=True)
class Box:
    """An array of numbers. Rows have shape (n, width). Only actions keep their bounds.

    Dates and durations have NumPy's types for them, and their rows hold seconds.
    """

    shape: tuple[int, ...]
    dtype: str = "float64"
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def counts(self) -> tuple[int, ...] | None:
        return None

    @property
    def is_time(self) -> bool:
        return self.dtype in ("datetime64[us]", "timedelta64[us]")

    def stack(self, values: Sequence[Any]) -> Any:
        return np.asarray(values)

    def unstack(self, batch: Any) -> list[Any]:
        return list(batch)

    def encode(self, batch: Any) -> Array:
        values = np.array(batch, dtype=self.dtype)
        if values.size != len(values) * self.width:
            raise OpegymError(f"Expected values of shape {self.shape}; found {values.shape[1:]}.")
        return (seconds(values) if self.is_time else values).reshape(len(values), self.width)

    def decode(self, rows: Array) -> Any:
        if self.is_time:
            rows = np.round(rows * 1e6)
        return rows.astype(self.dtype, copy=False).reshape(len(rows), *self.shape)

    def __str__(self) -> str:
        if self.is_time:
            return "a date" if "date" in self.dtype else "a duration"
        return f"numbers of shape {self.shape}" if self.shape else "a number"


@dataclass(frozen=True)
class Product:
    """Several parts side by side. Rows have shape (n, width).

    A value is a vector of whole numbers (`MultiDiscrete`), a tuple, or a dict with keys `names`.
    """

    parts: tuple["Space", ...]
    form: Literal["vector", "tuple", "dict"]
    names: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @property
    def counts(self) -> tuple[int, ...] | None:
        counts = [part.counts for part in self.parts]
        return None if None in counts else tuple(n for axes in counts for n in axes or ())

    @property
    def keys(self) -> Sequence[Any]:
        return self.names if self.form == "dict" else range(len(self.parts))

    def split(self, rows: Array) -> list[Array]:
        """Return each part's columns."""
        return np.split(rows, np.cumsum([part.width for part in self.parts])[:-1], axis=1)

    def stack(self, values: Sequence[Any]) -> Any:
        if self.form == "vector":
            return np.asarray(values).reshape(len(values), self.width)
        pairs = zip(self.keys, self.parts, strict=True)
        return self._join([part.stack([value[key] for value in values]) for key, part in pairs])

    def unstack(self, batch: Any) -> list[Any]:
        if self.form == "vector":
            return list(batch)
        parts = [part.unstack(batch[key]) for key, part in zip(self.keys, self.parts, strict=True)]
        return [self._join(values) for values in zip(*parts, strict=True)]

    def encode(self, batch: Any) -> Array:
        if self.form == "vector":
            batch = np.asarray(batch).reshape(-1, self.width).T
        pairs = zip(self.keys, self.parts, strict=True)
        return np.column_stack([part.encode(batch[key]) for key, part in pairs])

    def decode(self, rows: Array) -> Any:
        pairs = zip(self.parts, self.split(rows), strict=True)
        batches = [part.decode(columns) for part, columns in pairs]
        return np.column_stack(batches) if self.form == "vector" else self._join(batches)

    def _join(self, items: Sequence[Any]) -> Any:
        return dict(zip(self.names, items, strict=True)) if self.form == "dict" else tuple(items)

    def __str__(self) -> str:
        return "; ".join(f"{key} ({part})" for key, part in zip(self.keys, self.parts, strict=True))


Space = Finite | Box | Product
CONSTANT = Finite(range(1))


def seconds(times: Array) -> Array:
    """Return durations in seconds, or dates in seconds since 1970."""
    times = times.astype(f"{times.dtype.kind}8[us]")
    return np.asarray((times - np.zeros((), times.dtype)) / np.timedelta64(1, "s"))


def in_seconds(space: Space) -> Space:
    """Return the space with the same rows, and with plain numbers in place of dates and durations."""
    if isinstance(space, Product):
        return replace(space, parts=tuple(map(in_seconds, space.parts)))
    return Box(space.shape) if isinstance(space, Box) and space.is_time else space


def grid(*counts: int) -> Finite | Product:
    """Return the space of `Discrete(n)` for one count, or of `MultiDiscrete` for several."""
    parts = tuple(Finite(range(count)) for count in counts)
    return parts[0] if len(parts) == 1 else Product(parts, "vector")


def is_finite(space: Space) -> bool:
    """Return whether the space's values can be numbered in 64 bits."""
    return space.counts is not None and math.prod(space.counts) < 2**62


def table_shape(space: Space) -> tuple[int, ...]:
    """Return the axes of a table over the space."""
    if space.counts is None or not is_finite(space):
        raise NotApplicableError(f"A table needs discrete values; found {space}.")
    return space.counts


def size(space: Space) -> int:
    """Return the number of values in a finite space."""
    return math.prod(table_shape(space))


def to_index(space: Space, rows: Array) -> IntArray:
    """Return each row's number among the values of a finite space."""
    if isinstance(space, Finite):
        return rows
    return np.asarray(np.ravel_multi_index(tuple(rows.T), table_shape(space)), dtype=np.int64)


def from_index(space: Space, index: IntArray) -> Array:
    """Return the rows that `to_index` numbers so."""
    if isinstance(space, Finite):
        return index
    return np.column_stack(np.unravel_index(index, table_shape(space)))


def values_at(space: Space, index: IntArray) -> Any:
    """Return the batch of values with the given numbers."""
    return space.decode(from_index(space, index))


def in_words(space: Space, row: Array) -> str:
    """Return one row's value as a message shows it."""
    (value,) = space.unstack(space.decode(np.asarray(row)[None]))
    return repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)


def to_numbers(space: Space, rows: Array) -> Array:
    """Return rows as a matrix of floats, with numeric labels as their values."""
    if isinstance(space, Product):
        return np.column_stack(
            [to_numbers(*pair) for pair in zip(space.parts, space.split(rows), strict=True)]
        )
    if isinstance(space, Finite) and isinstance(space.labels[0], str):
        raise OpegymError(f"Expected numeric features; found {space}.")
    numbers = rows if isinstance(space, Box) else space.decode(rows)
    return np.asarray(numbers, dtype=np.float64).reshape(len(rows), space.width)


def joint_mask(allowed: object, actions: Space) -> Array:
    """Return which actions are allowed, from one mask for each part of the action, end to end."""
    parts = np.split(np.array(allowed, dtype=bool).ravel(), np.cumsum(table_shape(actions))[:-1])
    return np.asarray(reduce(np.logical_and.outer, parts)).ravel()


def to_json(space: Space) -> dict[str, Any]:
    """Return the space as plain data, for a file's metadata."""
    if isinstance(space, Product):
        parts = [to_json(part) for part in space.parts]
        return {"kind": space.form, "parts": parts, "names": list(space.names)}
    if isinstance(space, Box):
        # JSON has no infinity, so the bounds are text.
        low, high = (bound and [repr(x) for x in bound] for bound in (space.low, space.high))
        return {"kind": "box", "shape": space.shape, "dtype": space.dtype, "low": low, "high": high}
    if isinstance(space.labels, range):
        return {"kind": "range", "start": space.labels.start, "count": len(space.labels)}
    return {"kind": "labels", "labels": list(space.labels)}


def from_json(data: dict[str, Any]) -> Space:
    """Return the space that `to_json` described. Damage raises `ValueError`, `TypeError` or the like."""
    if data["kind"] == "range":
        start = whole_number("start", data["start"], -(2**63), 2**63 - 1)
        count = whole_number("count", data["count"], 1, 2**63 - max(start, 1))
        return Finite(range(start, start + count))
    if data["kind"] == "labels":
        if not all(isinstance(label, str | int | float) for label in data["labels"]):
            raise TypeError(f"the labels are {listing(data['labels'])}")
        return Finite(data["labels"])
    if data["kind"] == "box":
        low, high = (data[end] and tuple(map(float, data[end])) for end in ("low", "high"))
        shape = tuple(whole_number("shape", size, 0) for size in data["shape"])
        box = Box(shape, data["dtype"], low, high)
        if np.dtype(box.dtype).kind not in "biuf" and not box.is_time:
            raise TypeError(f"the type of number is {box.dtype!r}")
        return box
    space = Product(tuple(map(from_json, data["parts"])), data["kind"], tuple(data["names"]))
    if space.form not in ("vector", "tuple", "dict") or len(space.keys) != len(space.parts):
        raise ValueError(f"a {space.form!r} of {len(space.parts)} parts is named {space.names}")
    return space

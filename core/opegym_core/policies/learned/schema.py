"""The columns and labels that a policy was learned on, and other observations in those terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opegym_core.arrays import Array, BoolArray, FloatArray, IntArray, row_keys
from opegym_core.data import spaces
from opegym_core.data.columns import column_values, find_column, named_columns
from opegym_core.data.labels import OFFSET, UNSEEN, for_print, places
from opegym_core.data.lazy import pd
from opegym_core.data.log import LogInfo
from opegym_core.data.spaces import Box, Label, Space
from opegym_core.errors import OpegymError, listing

#: Fewer rows than this may all be new by chance, as when rows come one at a time.
_ROWS_TO_REFUSE = 10


class Column(NamedTuple):
    """One column of an observation. It holds one of `labels`, or else a number, date or duration."""

    name: str
    labels: Sequence[Label] | None
    time: Box | None = None

    @property
    def holds_numbers(self) -> bool:
        return self.labels is None or not isinstance(self.labels[0], str | bool)

    def numbers(self, values: Array) -> Array:
        """Return values as numbers, and times in seconds. Neither stands in for the other."""
        try:
            if self.time and values.dtype.kind in "OUT":
                text = pd.Series(values).map(str, "ignore").replace(OFFSET, r"\1", regex=True)
                is_date = "date" in self.time.dtype
                values = np.asarray(
                    pd.to_datetime(text, format="ISO8601") if is_date else pd.to_timedelta(text)
                )
            if self.time and values.dtype.kind == np.dtype(self.time.dtype).kind:
                return spaces.seconds(values)
            if (self.time or values.dtype.kind in "mM") and not pd.isna(values).all():
                raise TypeError(f"It has the type {values.dtype}.")
            return np.asarray(pd.to_numeric(pd.Series(values)).to_numpy(float, na_value=np.nan))
        except (TypeError, ValueError) as error:
            needed = self.time or "numbers"
            raise OpegymError(
                f"The policy needs {needed} in the column {self.name!r}. {error}"
            ) from error

    def in_words(self, number: float) -> str:
        if self.time is None:
            return f"{number:.15g}"
        return str(for_print(str(pd.Series(self.time.decode(np.array([number])))[0])))

    def contrast(self, unseen: Array) -> str:
        """Return words that set some unseen categories beside the known ones."""
        found = [for_print(cell) for cell in pd.Series(unseen).drop_duplicates().tolist()]
        known = [for_print(label) for label in self.labels or ()]
        return f"has {listing(found, 4)}, and the policy knows {listing(known, 6)}"

    def none_known(self, unseen: Array) -> OpegymError:
        return OpegymError(
            f"No value in the column {self.name!r} is a label that the policy was learned on. The "
            f"column {self.contrast(unseen)}. Write the labels as its log did."
        )


@dataclass(frozen=True)
class Schema:
    """Observations and actions, with the names that a lone column of each has."""

    observations: Space
    actions: Space
    observation_name: str = "observation"
    action_name: str = "action"

    @classmethod
    def of(cls, info: LogInfo) -> "Schema":
        return cls(
            info.observation_space, info.action_space, info.observation_name, info.action_name
        )

    @cached_property
    def columns(self) -> list[Column]:
        """One for each column of a log's observation rows, named as `as_frame` names them."""
        return [
            Column(name, None, part if part.is_time else None)
            if isinstance(part, Box)
            else Column(name, part.labels)
            for name, part in named_columns(self.observations, self.observation_name)
        ]

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def action_labels(self) -> list[Any]:
        """The actions in order. One that has several columns is a tuple."""
        rows = spaces.from_index(self.actions, np.arange(spaces.size(self.actions)))
        parts = [column.tolist() for column in column_values(self.actions, rows)]
        return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))

    @property
    def has_observations(self) -> bool:
        return self.observations != spaces.CONSTANT

    @property
    def has_names(self) -> bool:
        """Whether the columns were named by a user, and not merely numbered."""
        has_keys = bool(getattr(self.observations, "names", ()))
        return has_keys or self.observation_name != "observation"

    def columns_among(self, names: list[str], by_name: bool) -> list[int]:
        """Return the index of each of the columns among others: `by_name`, or else in order."""
        if not self.has_observations:
            return []
        if not by_name and len(names) == len(self.names):
            return list(range(len(names)))
        found = {name: find_column(names, name) for name in self.names}
        if missing := [name for name, match in found.items() if match is None]:
            raise OpegymError(
                f"The policy needs the column{'s' * (len(missing) > 1)} {listing(missing)} in its "
                f"observation; found {listing(names) or 'none'}."
            )
        return [names.index(str(match)) for match in found.values()]

    def actions_in(self, other: "Schema") -> IntArray:
        """Return each action's index among the other's, or `UNSEEN`."""
        own, theirs = self.actions, other.actions
        if own == theirs:
            return np.arange(spaces.size(own))
        if not spaces.is_finite(theirs) or own.width != theirs.width:
            raise OpegymError(f"The policy's actions are {own}, but here they are {theirs}.")
        return places(other.action_labels, self.action_labels)


class Features:
    """Observations in a schema's terms, each column of which can be read as numbers or as codes.

    `rows` are a log's by (row, column), with `UNSEEN` for an unseen category and NaN for no number.
    `values` has the same as labels and numbers, with one array for each column.
    """

    def __init__(self, schema: Schema, rows: Array, values: Sequence[Array] | None = None) -> None:
        self.schema, self._given = schema, values
        self.rows = rows.reshape(len(rows), len(schema.columns))
        self._numbers: dict[int, FloatArray] = {}
        #: For what a learner works out from these rows.
        self.cache: dict[Any, Any] = {}

    @classmethod
    def of(cls, schema: Schema, values: Sequence[Array], count: int) -> "Features":
        """Return `count` observations from their `values`, which are none if the log had none."""
        if not schema.has_observations:
            return cls(schema, np.zeros(count, dtype=np.int64))
        coded = [
            column.numbers(held) if column.labels is None else places(column.labels, held)
            for column, held in zip(schema.columns, values, strict=True)
        ]
        return cls(schema, np.column_stack(coded), values)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def values(self) -> Sequence[Array]:
        return self._given or column_values(self.schema.observations, self.rows)

    def numbers(self, column: int) -> FloatArray:
        """Return the values themselves, so that a whole number need not have been in the log."""
        if column not in self._numbers:
            self._numbers[column] = self.schema.columns[column].numbers(self.values[column])
        return self._numbers[column]

    def codes(self, column: int) -> IntArray:
        """Return each row's index among the column's labels, or `UNSEEN`."""
        return self.rows[:, column].astype(np.int64)

    def to_frame(self) -> "pd.DataFrame":
        """Return the observations under the user's names, as numbers or as the log's labels."""
        return pd.DataFrame(
            {
                column.name: self.numbers(index) if column.holds_numbers else self._text(index)
                for index, column in enumerate(self.schema.columns)
            }
        )

    def _text(self, column: int) -> Array:
        known = np.asarray(self.schema.columns[column].labels, dtype=object)[self.codes(column)]
        return np.where(self.codes(column) == UNSEEN, self.values[column], known).astype(str)

    def unseen(self, columns: list[int]) -> tuple[BoolArray, str]:
        """Return which rows have an unseen category in the columns, and a sentence on the worst one.

        A few are normal, but a column in which nothing is known is refused.
        """
        unseen, cause = self.rows[:, columns] == UNSEEN, ""
        if unseen.any():
            worst = int(unseen.sum(axis=0).argmax())
            column = self.schema.columns[columns[worst]]
            cells = self.values[columns[worst]][unseen[:, worst]]
            if len(cells) == len(self) >= _ROWS_TO_REFUSE:
                raise column.none_known(cells)
            cause = f" The column {column.name!r} {column.contrast(cells)}."
        return np.asarray(unseen.any(axis=1)), cause


class Lookup:
    """Finds rows of codes or numbers among those of a matrix."""

    def __init__(self, known: Array) -> None:
        self._keys, self._index = np.unique(row_keys(known.astype(float)), return_index=True)

    def __call__(self, rows: Array) -> IntArray:
        """Return each row's index among the known ones, or `UNSEEN`."""
        keys = row_keys(rows.astype(float))
        nearest = np.searchsorted(self._keys[:-1], keys)
        return np.where(self._keys[nearest] == keys, self._index[nearest], UNSEEN)
